//! What a pod has on its bond that the network must be told about. It is read
//! whenever it changes, so that a switch has nothing to look up.

use std::{fs, net::IpAddr};

use anyhow::Result;
use ipnet::IpNet;
use rtnetlink::packet_route::link::LinkFlags;
use weir_api::names::Mac;
use weir_net::{
    address,
    link::{IfIndex, Link, VlanTag},
    netlink::Netlink,
    netns::Netns,
};

use super::frames::{FrameBuilder, vlan_tag};

/// The most interfaces and addresses announced for one bond, so that no pod
/// can hold up another's failover.
const MAX_INTERFACES: usize = 256;
pub const MAX_ADDRESSES: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Announcement {
    Addresses,
    /// Only for the switches.
    Rarp,
}

/// The bond itself, or a VLAN or macvlan on it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Interface {
    pub index: IfIndex,
    /// `None` where it is the bond's.
    pub mac: Option<Mac>,
    pub tags: Vec<VlanTag>,
    pub addresses: Vec<IpNet>,
    pub is_router: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct AnnounceSet {
    pub mac: Option<Mac>,
    pub interfaces: Vec<Interface>,
}

impl AnnounceSet {
    /// `links` are those that may sit on `bond`.
    pub fn read(netns: &Netns, netlink: &Netlink, bond: &Link, links: &[Link]) -> Result<Self> {
        let mut addresses = address::list(netlink)?;
        addresses.retain(|address| !address.is_tentative);
        let mut found = vec![(bond, Vec::new())];
        let (mut interfaces, mut room) = (Vec::new(), MAX_ADDRESSES);
        while let Some((link, tags)) = found.pop().filter(|_| interfaces.len() < MAX_INTERFACES) {
            for upper in links.iter().filter(|upper| upper.parent() == Some(link.index)) {
                if upper.is(LinkFlags::Up) && upper.index != link.index {
                    found.push((upper, tags.iter().copied().chain(upper.vlan_tag()).collect()));
                }
            }
            let own = addresses.iter().filter(|address| address.link == link.index);
            let addresses: Vec<_> = own.map(|address| address.net).take(room).collect();
            room -= addresses.len();
            let forwarding = format!("/proc/sys/net/ipv6/conf/{}/forwarding", link.name);
            let is_router = netns.run(|| fs::read(forwarding))?.is_ok_and(|on| on != b"0\n");
            let mac = link.mac.filter(|_| link.mac != bond.mac);
            interfaces.push(Interface { index: link.index, mac, tags, addresses, is_router });
        }
        Ok(Self { mac: bond.mac, interfaces })
    }

    /// What tells the network where each interface is. `mac` is the bond's, and `vlan` the uplink's.
    pub fn frames(&self, mac: Mac, vlan: u16, kind: Announcement) -> impl Iterator<Item = Vec<u8>> {
        self.interfaces.iter().flat_map(
            move |Interface { mac: own, tags, addresses, is_router, .. }| {
                let tags: Vec<_> = vlan_tag(vlan).into_iter().chain(tags.clone()).collect();
                let sender = FrameBuilder { mac: own.unwrap_or(mac), tags: &tags };
                if kind == Announcement::Rarp || addresses.is_empty() {
                    return vec![sender.rarp()];
                }
                addresses.iter().map(|net| sender.announcement(net.addr(), *is_router)).collect()
            },
        )
    }

    /// The VLAN on which `target` is a neighbour.
    pub fn tags_toward(&self, target: IpAddr) -> &[VlanTag] {
        let reaches = |it: &&Interface| it.addresses.iter().any(|net| net.contains(&target));
        self.interfaces.iter().find(reaches).map_or(&[], |interface| &interface.tags)
    }

    pub fn has(&self, index: IfIndex, address: &IpNet) -> bool {
        self.interfaces.iter().any(|it| it.index == index && it.addresses.contains(address))
    }
}
