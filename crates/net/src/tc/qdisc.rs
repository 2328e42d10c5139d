//! Reading, setting and deleting qdiscs.

use nix::errno::Errno;
use rtnetlink::{
    packet_core::{NLM_F_CREATE, NLM_F_ECHO, NLM_F_EXCL, NLM_F_REPLACE},
    packet_route::RouteNetlinkMessage,
};

use super::{HEADER_LEN, message};
use crate::{
    Result,
    error::unless,
    link::IfIndex,
    netlink::{self, Netlink},
};

/// The parent of a link's egress qdisc.
pub const ROOT: u32 = 0xffff_ffff;
/// The parent of a link's `clsact` or `ingress` qdisc.
pub const INGRESS: u32 = 0xffff_fff1;
/// The handle of that qdisc.
pub const INGRESS_HANDLE: u32 = 0xffff_0000;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Qdisc {
    pub kind: String,
    /// Zero for one that the kernel put there by default.
    pub handle: u32,
}

/// Asks for the one qdisc, since a dump would list every pod's.
pub fn get(netlink: &Netlink, link: IfIndex, parent: u32) -> Result<Option<Qdisc>> {
    let query = RouteNetlinkMessage::GetQueueDiscipline(message(link, parent, 0, None));
    let bodies =
        match netlink.request(format_args!("read the qdisc of link {link}"), query, NLM_F_ECHO) {
            // EINVAL is how the kernel declines to show its placeholder qdisc.
            Err(error) if error.is(Errno::ENOENT) || error.is(Errno::EINVAL) => {
                return Ok(None);
            }
            other => other?,
        };
    Ok(bodies.first().and_then(|body| {
        let (_, kind) = body.attributes(HEADER_LEN).find(|(kind, _)| *kind == libc::TCA_KIND)?;
        Some(Qdisc { kind: netlink::text(kind), handle: body.field(8) })
    }))
}

/// The link and the handle of every qdisc in the namespace.
pub fn handles(netlink: &Netlink) -> Result<Vec<(IfIndex, u32)>> {
    let query = RouteNetlinkMessage::GetQueueDiscipline(message(IfIndex(0), 0, 0, None));
    let bodies = netlink.dump("list qdiscs", query)?;
    Ok(bodies.iter().map(|body| (IfIndex(body.field(4)), body.field(8))).collect())
}

/// Adds a qdisc that has no options. It fails if another has come meanwhile.
pub(super) fn add(
    netlink: &Netlink,
    link: IfIndex,
    parent: u32,
    handle: u32,
    kind: &str,
) -> Result<()> {
    let message = message(link, parent, handle, Some((kind, Vec::new())));
    let change = RouteNetlinkMessage::NewQueueDiscipline(message);
    netlink
        .request(format_args!("add the {kind} qdisc"), change, NLM_F_CREATE | NLM_F_EXCL)
        .map(drop)
}

/// Changes the qdisc in place if it has this handle, and otherwise replaces
/// it, which drops what it has queued. Of roots it replaces only the kernel's
/// default, since any other may be another program's.
pub(super) fn set(
    netlink: &Netlink,
    link: IfIndex,
    parent: u32,
    handle: u32,
    kind: &str,
    options: Vec<u8>,
) -> Result<()> {
    let change = RouteNetlinkMessage::NewQueueDiscipline(message(
        link,
        parent,
        handle,
        Some((kind, options)),
    ));
    let flags = if parent == ROOT { NLM_F_CREATE } else { NLM_F_CREATE | NLM_F_REPLACE };
    netlink.request(format_args!("set up the {kind} qdisc"), change, flags).map(drop)
}

/// Deletes `qdisc` if it is still there. One that has taken its place stays.
pub fn delete(netlink: &Netlink, link: IfIndex, parent: u32, qdisc: &Qdisc) -> Result<()> {
    let message = message(link, parent, qdisc.handle, Some((&qdisc.kind, Vec::new())));
    let deletion = RouteNetlinkMessage::DelQueueDiscipline(message);
    let action = format_args!("delete the qdisc of link {link}");
    // EINVAL says that the handle or the kind differs.
    unless(&[Errno::ENOENT, Errno::ENODEV, Errno::EINVAL], netlink.request(action, deletion, 0))
}
