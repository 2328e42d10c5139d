//! A link's own counters.

use rtnetlink::packet_route::{RouteNetlinkMessage, link::LinkAttribute};
use weir_api::rate::PerDirection;
use weir_dataplane::maps::Volume;

use crate::{
    NetError, Result,
    link::{self, IfIndex},
    netlink::Netlink,
    nsid::NetnsId,
};

fn read(netlink: &Netlink, netns: NetnsId, index: IfIndex) -> Result<PerDirection<Volume>> {
    let target = LinkAttribute::IfNetnsId(netns.0.cast_signed());
    let query =
        RouteNetlinkMessage::GetLink(link::change(index).append_extra_attribute(target).build());
    let action = format_args!("read the counters of link {index}");
    let bodies = netlink.request(action, query, 0)?;
    let mut attributes = bodies.iter().flat_map(|body| body.attributes(link::HEADER_LEN));
    let stats = attributes.find(|(kind, _)| *kind == libc::IFLA_STATS64);
    // The start of `struct rtnl_link_stats64`.
    let Some(&[rx_packets, tx_packets, rx_bytes, tx_bytes]) =
        stats.and_then(|(_, value)| value.as_chunks::<8>().0.first_chunk())
    else {
        return Err(NetError::new(action, nix::errno::Errno::ENODATA));
    };
    let volume = |bytes, packets| Volume {
        bytes: u64::from_ne_bytes(bytes),
        packets: u64::from_ne_bytes(packets),
    };
    Ok(PerDirection { ingress: volume(rx_bytes, rx_packets), egress: volume(tx_bytes, tx_packets) })
}

/// What these links of the namespace `netns` have received and sent, together. It needs no
/// socket there, which would keep the namespace alive. On most virtual links a GSO packet
/// counts once.
pub fn sum(netlink: &Netlink, netns: NetnsId, links: &[IfIndex]) -> Result<PerDirection<Volume>> {
    let mut total = PerDirection::<Volume>::default();
    for index in links {
        let volumes = read(netlink, netns, *index)?;
        total = PerDirection::from_fn(|direction| total[direction] + volumes[direction]);
    }
    Ok(total)
}
