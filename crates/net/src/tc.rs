//! Traffic control: qdiscs, BPF filters, and Weir's pacers.

pub mod filter;
pub mod pacer;
pub mod qdisc;
pub mod stock;

use rtnetlink::{
    packet_core::{DefaultNla, Emitable},
    packet_route::tc::{TcAttribute, TcMessage},
};
use weir_api::names::IfName;

use self::filter::Side;
use crate::{
    Result,
    ends::{self, HostEnd},
    link::{IfIndex, Link},
    netlink::Netlink,
    netns::Netns,
};

/// The length of `struct tcmsg`.
const HEADER_LEN: usize = 20;

const TCA_ACT_KIND: u16 = 1;
const TCA_ACT_OPTIONS: u16 = 2;
const TCA_MIRRED_PARMS: u16 = 2;

/// A message about the object `handle` under `parent`. `kind` comes with its
/// encoded options, which rtnetlink has no types for.
fn message(link: IfIndex, parent: u32, handle: u32, kind: Option<(&str, Vec<u8>)>) -> TcMessage {
    let mut message = TcMessage::with_index(link.0 as i32);
    message.header.parent = parent.into();
    message.header.handle = handle.into();
    if let Some((kind, options)) = kind {
        message.attributes.push(TcAttribute::Kind(kind.to_owned()));
        if !options.is_empty() {
            message
                .attributes
                .push(TcAttribute::Other(DefaultNla::new(libc::TCA_OPTIONS, options)));
        }
    }
    message
}

/// Encodes nested attributes.
fn nested(attributes: &[(u16, &[u8])]) -> Vec<u8> {
    let attributes: Vec<_> =
        attributes.iter().map(|(kind, value)| DefaultNla::new(*kind, value.to_vec())).collect();
    let mut bytes = vec![0; attributes.as_slice().buffer_len()];
    attributes.as_slice().emit(&mut bytes);
    bytes
}

/// Removes Weir's filters, pacers and ifb from a pod's interface and its host
/// end. The name counts only where the index is unknown. It carries on past errors, and returns the first.
pub fn strip(
    host: &Netlink,
    netns: &Netns,
    interface: &IfName,
    index: Option<IfIndex>,
) -> Result<()> {
    let pod = netns.netlink()?;
    let link = match index {
        Some(index) => pod.link_by_index(index)?,
        None => pod.link_by_name(interface.as_str())?,
    };
    let Some(link) = link else { return Ok(()) };
    let host_end = ends::host_end(host, netns, &pod, &link).and_then(|end| match end {
        Some(HostEnd::OnHost(end)) => strip_link(host, &end),
        Some(HostEnd::InPod(end)) => strip_link(&pod, &end),
        None => Ok(()),
    });
    host_end.and(strip_link(&pod, &link)).and(pod.remove_ifb(link.index))
}

/// Removes Weir's filters and pacer from one link.
pub fn strip_link(netlink: &Netlink, link: &Link) -> Result<()> {
    let filters = [Side::Ingress, Side::Egress].map(|side| {
        (netlink.filters(link.index, side)?.iter())
            .filter(|filter| filter.is_ours())
            .try_for_each(|filter| netlink.delete_filter(link.index, side, filter))
    });
    let pacer = netlink.remove_pacer(link);
    filters
        .into_iter()
        .collect::<Result<()>>()
        .and(pacer)
        .and(netlink.remove_unused_clsact(link.index))
}
