//! IP addresses on links.

use std::net::IpAddr;

use ipnet::IpNet;
use rtnetlink::{
    packet_core::{NLM_F_CREATE, NLM_F_REPLACE},
    packet_route::{
        AddressFamily, RouteNetlinkMessage,
        address::{AddressAttribute, AddressFlags, AddressMessage},
    },
};

use crate::{
    Result,
    link::{IfIndex, Link},
    netlink::{Body, Netlink},
};

/// Whether an address's subnet is reached directly over its link.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Subnet {
    OnLink,
    Elsewhere,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Address {
    pub link: IfIndex,
    pub net: IpNet,
    /// Set by hand or by a plugin: neither link-local nor about to expire.
    pub configured: bool,
    /// Not yet known to be unique, or known not to be.
    pub is_tentative: bool,
}

impl Address {
    fn parse(body: &Body) -> Option<Self> {
        let &[_, prefix_len, flags, scope] = body.bytes().first_chunk()?;
        let find = |wanted| body.attributes(8).find(|(kind, _)| *kind == wanted);
        let (_, bytes) = find(libc::IFA_LOCAL).or_else(|| find(libc::IFA_ADDRESS))?;
        let ip = (<[u8; 4]>::try_from(bytes).map(IpAddr::from))
            .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from));
        Some(Self {
            link: IfIndex(body.field(4)),
            net: IpNet::new(ip.ok()?, prefix_len).ok()?,
            configured: u32::from(flags) & libc::IFA_F_PERMANENT != 0
                && scope == libc::RT_SCOPE_UNIVERSE,
            is_tentative: u32::from(flags) & (libc::IFA_F_TENTATIVE | libc::IFA_F_DADFAILED) != 0,
        })
    }
}

pub(crate) fn family(ip: IpAddr) -> AddressFamily {
    if ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

/// The address is usable at once: IPAM has already made it unique.
pub fn add(netlink: &Netlink, link: &Link, net: IpNet, subnet: Subnet) -> Result<()> {
    let mut flags = AddressFlags::empty();
    flags.set(AddressFlags::Nodad, net.addr().is_ipv6());
    flags.set(AddressFlags::Noprefixroute, subnet == Subnet::Elsewhere);
    let mut message = AddressMessage::default();
    message.header.family = family(net.addr());
    message.header.prefix_len = net.prefix_len();
    message.header.index = link.index.0;
    message.attributes = vec![
        AddressAttribute::Local(net.addr()),
        AddressAttribute::Address(net.addr()),
        AddressAttribute::Flags(flags),
    ];
    if let IpNet::V4(net) = net
        && net.prefix_len() < 31
    {
        message.attributes.push(AddressAttribute::Broadcast(net.broadcast()));
    }
    let action = format_args!("add the address {net} to {}", link.name);
    let message = RouteNetlinkMessage::NewAddress(message);
    netlink.request(action, message, NLM_F_CREATE | NLM_F_REPLACE).map(drop)
}

/// Every address in the namespace.
pub fn list(netlink: &Netlink) -> Result<Vec<Address>> {
    let message = RouteNetlinkMessage::GetAddress(AddressMessage::default());
    Ok(netlink.dump("list addresses", message)?.iter().filter_map(Address::parse).collect())
}
