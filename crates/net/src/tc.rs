//! Traffic control: qdiscs, BPF filters, and Weir's pacers.

pub mod bandwidth_plugin;
pub mod filter;
pub mod pacer;
pub mod qdisc;

use rtnetlink::{
    packet_core::DefaultNla,
    packet_route::tc::{TcAttribute, TcMessage},
};

use self::filter::TcAttachType;
use crate::{
    Result,
    link::{IfIndex, Link},
    netlink::Netlink,
};

/// The length of `struct tcmsg`.
const HEADER_LEN: usize = 20;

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

/// Removes Weir's filters and pacer from one link.
pub fn strip_link(netlink: &Netlink, link: &Link) -> Result<()> {
    let [ingress, egress] = [TcAttachType::Ingress, TcAttachType::Egress]
        .map(|side| filter::remove_ours(netlink, link.index, side));
    ingress.and(egress).and(pacer::remove(netlink, link.index))
}
