//! The kernel's table of neighbours' MAC addresses.

use std::net::IpAddr;

use rtnetlink::{
    packet_core::NLM_F_CREATE,
    packet_route::{
        RouteNetlinkMessage,
        neighbour::{NeighbourAttribute, NeighbourFlags, NeighbourMessage},
    },
};
use weir_api::names::Mac;

use crate::{Result, address::family, link::IfIndex, netlink::Netlink};

/// The length of `struct ndmsg`.
const HEADER_LEN: usize = 12;

fn about(link: IfIndex, address: IpAddr) -> NeighbourMessage {
    let mut message = NeighbourMessage::default();
    message.header.family = family(address);
    message.header.ifindex = link.0;
    message.attributes.push(NeighbourAttribute::Destination(address.into()));
    message
}

/// `None` if the kernel does not know it now.
pub fn mac(netlink: &Netlink, link: IfIndex, address: IpAddr) -> Option<Mac> {
    let query = RouteNetlinkMessage::GetNeighbour(about(link, address));
    let bodies = netlink.request("read a neighbour", query, 0).ok()?;
    let (_, mac) =
        bodies.first()?.attributes(HEADER_LEN).find(|(it, _)| *it == libc::NDA_LLADDR)?;
    mac.try_into().ok().map(Mac)
}

/// Has the kernel ask for the address, as it would before sending there.
pub fn solicit(netlink: &Netlink, link: IfIndex, address: IpAddr) -> Result<()> {
    create(netlink, link, address, NeighbourFlags::Use)
}

/// The same with an entry that does not count against the table's size, which all pods share.
pub fn solicit_outside_limit(netlink: &Netlink, link: IfIndex, address: IpAddr) -> Result<()> {
    create(netlink, link, address, NeighbourFlags::Use | NeighbourFlags::ExtLearned)
}

fn create(netlink: &Netlink, link: IfIndex, address: IpAddr, flags: NeighbourFlags) -> Result<()> {
    let mut message = about(link, address);
    message.header.flags = flags;
    let action = format_args!("ask who has {address}");
    netlink.request(action, RouteNetlinkMessage::NewNeighbour(message), NLM_F_CREATE).map(drop)
}
