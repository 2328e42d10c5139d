//! What a pod has on its bond that the network must be told about. It is read
//! whenever it changes, so that a switch has nothing to look up.

use std::{fs, net::IpAddr};

use anyhow::Result;
use ipnet::IpNet;
use rtnetlink::packet_route::{RouteNetlinkMessage, address::AddressMessage, link::LinkFlags};
use weir_api::names::Mac;
use weir_net::{
    link::IfIndex,
    netlink::{Body, Netlink},
    netns::Netns,
};

use super::facts::{Facts, Tag, attribute};

/// The most interfaces and addresses announced for one bond, so that no pod
/// can hold up another's failover.
const MAX_INTERFACES: usize = 256;
const MAX_ADDRESSES: usize = 1024;

/// The bond itself, or a VLAN or macvlan on it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Interface {
    pub index: IfIndex,
    /// `None` where it is the bond's.
    pub mac: Option<Mac>,
    pub tags: Vec<Tag>,
    pub addresses: Vec<IpNet>,
    pub is_router: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Inventory {
    pub mac: Option<Mac>,
    pub interfaces: Vec<Interface>,
}

impl Inventory {
    /// `links` are those that may sit on `bond`.
    pub fn read(netns: &Netns, netlink: &Netlink, bond: &Facts, links: &[Facts]) -> Result<Self> {
        let query = RouteNetlinkMessage::GetAddress(AddressMessage::default());
        let bodies = netlink.dump("list addresses", query)?;
        let addresses: Vec<_> = bodies.iter().filter_map(usable_address).collect();
        let mut found = vec![(bond, Vec::new())];
        let (mut interfaces, mut room) = (Vec::new(), MAX_ADDRESSES);
        while let Some((link, tags)) = found.pop().filter(|_| interfaces.len() < MAX_INTERFACES) {
            for upper in links.iter().filter(|upper| upper.parent() == Some(link.index)) {
                if upper.is(LinkFlags::Up) && upper.index != link.index {
                    found.push((upper, tags.iter().copied().chain(upper.tag()).collect()));
                }
            }
            let own = addresses.iter().filter(|(index, _)| *index == link.index);
            let addresses: Vec<_> = own.map(|(_, net)| *net).take(room).collect();
            room -= addresses.len();
            let forwarding = format!("/proc/sys/net/ipv6/conf/{}/forwarding", link.name);
            let is_router = netns.run(|| fs::read(forwarding))?.is_ok_and(|on| on != b"0\n");
            let mac = link.mac.filter(|_| link.mac != bond.mac);
            interfaces.push(Interface { index: link.index, mac, tags, addresses, is_router });
        }
        Ok(Self { mac: bond.mac, interfaces })
    }

    /// The VLAN on which `target` is a neighbour.
    pub fn tags_toward(&self, target: IpAddr) -> &[Tag] {
        let reaches = |it: &&Interface| it.addresses.iter().any(|net| net.contains(&target));
        self.interfaces.iter().find(reaches).map_or(&[], |interface| &interface.tags)
    }

    pub fn has(&self, index: IfIndex, address: &IpNet) -> bool {
        self.interfaces.iter().any(|it| it.index == index && it.addresses.contains(address))
    }
}

/// An address that is not yet known to be unique must not be announced.
fn usable_address(body: &Body) -> Option<(IfIndex, IpNet)> {
    let (&[_, prefix_len, flags, ..], rest) = body.bytes().split_first_chunk::<8>()?;
    let bytes = attribute(rest, libc::IFA_LOCAL).or_else(|| attribute(rest, libc::IFA_ADDRESS))?;
    let ip = (<[u8; 4]>::try_from(bytes).map(IpAddr::from))
        .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from));
    let is_usable = u32::from(flags) & (libc::IFA_F_TENTATIVE | libc::IFA_F_DADFAILED) == 0;
    is_usable.then_some((IfIndex(body.field(4)), IpNet::new(ip.ok()?, prefix_len).ok()?))
}
