//! The veth pairs that Weir makes.

use std::os::fd::{AsFd, AsRawFd};

use rtnetlink::{
    LinkMessageBuilder, LinkUnspec, LinkVeth,
    packet_route::link::{InfoData, InfoKind, InfoVeth},
};
use weir_api::names::{AttachmentId, IfName, Mac};
use weir_net::{
    Result,
    link::{self, Link},
    netlink::Netlink,
    netns::Netns,
};

/// The name of the pair's other end: a routed attachment's host end, or a
/// bond's port. It follows from the ID so that DEL finds it with no record.
pub fn outer_name(id: AttachmentId) -> IfName {
    format!("weir{:.11}", id.to_string()).parse().expect("15 letters and digits are a name")
}

/// A locally administered address for the attachment.
pub fn mac_for(id: AttachmentId) -> Mac {
    let [.., a, b, c, d, e, f] = id.0;
    Mac([a & 0xfc | 0x02, b, c, d, e, f])
}

/// Another, for the member of a bond that has this place among its links.
pub fn member_mac(id: AttachmentId, place: usize) -> Mac {
    let Mac(mut octets) = mac_for(id);
    octets[0] ^= 0x08;
    octets[5] ^= place as u8;
    Mac(octets)
}

/// The pod's end of a new pair.
#[derive(Debug, Clone, Copy)]
pub struct InnerEnd<'a> {
    pub netns: &'a Netns,
    pub name: &'a IfName,
    pub mac: Option<Mac>,
    pub mtu: Option<u32>,
}

/// Makes both ends in one step, down, with the outer one in this socket's
/// namespace, and returns that one.
pub fn add(netlink: &Netlink, id: AttachmentId, inner: InnerEnd<'_>) -> Result<Link> {
    let name = outer_name(id);
    // udev replaces an address that the kernel picked, some time later.
    let mut mac = mac_for(id);
    mac.0[0] ^= 0x04;
    let mut outer = LinkMessageBuilder::<LinkVeth>::new_with_info_kind(InfoKind::Veth)
        .name(name.as_str())
        .address(mac.0.to_vec());
    let mut peer =
        LinkUnspec::new_with_name(inner.name.as_str()).setns_by_fd(inner.netns.as_fd().as_raw_fd());
    if let Some(mac) = inner.mac {
        peer = peer.address(mac.0.to_vec());
    }
    if let Some(mtu) = inner.mtu {
        (outer, peer) = (outer.mtu(mtu), peer.mtu(mtu));
    }
    let message = outer.set_info_data(InfoData::Veth(InfoVeth::Peer(peer.build()))).build();
    link::add(netlink, format_args!("make the veth pair {} and {name}", inner.name), message)?;
    link::existing(netlink, &name)
}
