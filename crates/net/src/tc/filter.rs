//! TC filters: Weir's BPF filters, for kernels without tcx, and what others have attached.

use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;
use rtnetlink::{
    packet_core::{NLM_F_CREATE, NLM_F_EXCL},
    packet_route::{
        RouteNetlinkMessage,
        tc::{TcBpfFlags, TcFilterBpfOption, TcMessage},
    },
};
use weir_dataplane::maps::class;

use super::{HEADER_LEN, message, qdisc};
use crate::{
    Result,
    error::unless,
    link::IfIndex,
    netlink::{self, Netlink},
};

/// What the name of each of Weir's filters starts with.
const NAME_PREFIX: &str = "weir_";
/// A qdisc has no place for a note of who made it, so the handles of Weir's filters tell.
/// Both are away from the 1 that other CNIs use, and expect to find their own under.
pub const FIRST_HANDLE_IN_OWN_QDISC: u32 = 0x5745;
pub const FIRST_HANDLE_IN_FOREIGN_QDISC: u32 = 0x6745;

const ETH_P_ALL: u16 = (libc::ETH_P_ALL as u16).to_be();
const TCA_BPF_NAME: u16 = 7;

/// Which of a link's two hooks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TcAttachType {
    Ingress,
    Egress,
}

/// Where a filter sits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Parent {
    /// On a `clsact` qdisc, or on an `ingress` one.
    Clsact(TcAttachType),
    /// On Weir's own root qdisc.
    Pacer,
}

impl From<TcAttachType> for Parent {
    fn from(side: TcAttachType) -> Self {
        Self::Clsact(side)
    }
}

impl Parent {
    pub(super) const fn handle(self) -> u32 {
        match self {
            Self::Clsact(TcAttachType::Ingress) => 0xffff_fff2,
            Self::Clsact(TcAttachType::Egress) => 0xffff_fff3,
            Self::Pacer => class::QDISC,
        }
    }
}

/// A filter of any kind.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Filter {
    pub priority: u16,
    pub handle: u32,
    /// Only BPF filters have one.
    pub name: Option<String>,
    pub is_bpf: bool,
    pub takes_all_protocols: bool,
    /// The link out of which its `mirred` action sends packets.
    pub redirects_to: Option<IfIndex>,
}

impl Filter {
    pub fn is_ours(&self) -> bool {
        self.name.as_ref().is_some_and(|name| name.starts_with(NAME_PREFIX))
    }

    pub fn is_in_own_qdisc(&self) -> bool {
        self.is_ours() && self.handle < FIRST_HANDLE_IN_FOREIGN_QDISC
    }

    /// Reads a message's body. `None` for one outside the default chain, and for one that
    /// only announces a priority.
    pub fn parse(body: &[u8]) -> Option<Self> {
        const TCA_CHAIN: u16 = 11;
        let (header, attributes) = body.split_first_chunk::<HEADER_LEN>()?;
        let (handle, info) = (netlink::number(&header[8..])?, netlink::number(&header[16..])?);
        let attribute = |kind| netlink::attribute(attributes, kind);
        if handle == 0 || attribute(TCA_CHAIN).is_some_and(|chain| chain != [0; 4]) {
            return None;
        }
        let kind = netlink::text(attribute(libc::TCA_KIND)?);
        let options = attribute(libc::TCA_OPTIONS).unwrap_or_default();
        let is_bpf = kind == "bpf";
        Some(Self {
            priority: (info >> 16) as u16,
            handle,
            name: netlink::attribute(options, TCA_BPF_NAME).filter(|_| is_bpf).map(netlink::text),
            is_bpf,
            takes_all_protocols: info as u16 == ETH_P_ALL,
            redirects_to: redirect_target(&kind, options),
        })
    }
}

fn redirect_target(kind: &str, options: &[u8]) -> Option<IfIndex> {
    const TCA_ACT_KIND: u16 = 1;
    const TCA_ACT_OPTIONS: u16 = 2;
    const TCA_MIRRED_PARMS: u16 = 2;
    const TCA_EGRESS_REDIR: u32 = 1;
    // Each classifier has its own number for the list of actions.
    let list = match kind {
        "matchall" => 2,
        "basic" | "flower" => 3,
        "u32" => 7,
        _ => return None,
    };
    let (_, mirred) = netlink::attributes(netlink::attribute(options, list)?)
        .find(|(_, action)| netlink::attribute(action, TCA_ACT_KIND) == Some(b"mirred\0"))?;
    let parameters =
        netlink::attribute(netlink::attribute(mirred, TCA_ACT_OPTIONS)?, TCA_MIRRED_PARMS)?;
    // `struct tc_mirred` ends with `eaction` and `ifindex`.
    let field = |offset| netlink::number(parameters.get(offset..)?);
    (field(20)? == TCA_EGRESS_REDIR).then_some(IfIndex(field(24)?))
}

fn bpf_message(link: IfIndex, parent: Parent, filter: &Filter, options: Vec<u8>) -> TcMessage {
    let mut message = message(link, parent.handle(), filter.handle, Some(("bpf", options)));
    message.header.info = u32::from(filter.priority) << 16 | u32::from(ETH_P_ALL);
    message
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Clsact {
    Made,
    Found,
    /// An `ingress` qdisc has its place. That would take an egress filter, and run it
    /// at ingress.
    NoRoom,
}

/// Gives the link a `clsact` qdisc, unless it has that or `ingress`.
pub fn ensure_clsact(netlink: &Netlink, link: IfIndex, side: TcAttachType) -> Result<Clsact> {
    match qdisc::get(netlink, link, qdisc::INGRESS)? {
        Some(found) if side == TcAttachType::Ingress || found.kind == "clsact" => Ok(Clsact::Found),
        Some(_) => Ok(Clsact::NoRoom),
        None => qdisc::add(netlink, link, qdisc::INGRESS, qdisc::INGRESS_HANDLE, "clsact")
            .map(|()| Clsact::Made),
    }
}

/// The filters of the default chain, in the order in which they run.
pub fn list(netlink: &Netlink, link: IfIndex, parent: impl Into<Parent>) -> Result<Vec<Filter>> {
    let query = message(link, parent.into().handle(), 0, None);
    let action = format_args!("list the filters of link {link}");
    let bodies = netlink.dump(action, RouteNetlinkMessage::GetTrafficFilter(query))?;
    Ok(bodies.iter().filter_map(|body| Filter::parse(body.bytes())).collect())
}

/// The filters on both sides of the link's `clsact` qdisc.
pub fn list_both_sides(netlink: &Netlink, link: IfIndex) -> Result<Vec<Filter>> {
    let mut filters = list(netlink, link, TcAttachType::Ingress)?;
    filters.extend(list(netlink, link, TcAttachType::Egress)?);
    Ok(filters)
}

/// Adds a filter, ahead of others of its priority. Fails with
/// `EINVAL` if filters of another kind or protocol have the priority.
pub fn add(
    netlink: &Netlink,
    link: IfIndex,
    parent: Parent,
    filter: &Filter,
    program: BorrowedFd<'_>,
) -> Result<()> {
    let mut options = vec![
        TcFilterBpfOption::ProgFd(program.as_raw_fd().cast_unsigned()),
        TcFilterBpfOption::ProgName(filter.name.clone().unwrap_or_default()),
        TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
    ];
    if parent == Parent::Pacer {
        // A program can set only the minor number.
        options.push(TcFilterBpfOption::ClassId(class::QDISC.into()));
    }
    let message = bpf_message(link, parent, filter, netlink::emit(&options.as_slice()));
    let flags = NLM_F_CREATE | NLM_F_EXCL;
    netlink
        .request("add a BPF filter", RouteNetlinkMessage::NewTrafficFilter(message), flags)
        .map(drop)
}

/// Deletes one of Weir's filters, and with the last one a `clsact` that Weir has made.
pub fn delete(netlink: &Netlink, link: IfIndex, parent: Parent, filter: &Filter) -> Result<()> {
    if parent != Parent::Pacer
        && filter.is_in_own_qdisc()
        && list_both_sides(netlink, link)? == std::slice::from_ref(filter)
    {
        let clsact = qdisc::Qdisc { kind: "clsact".to_owned(), handle: qdisc::INGRESS_HANDLE };
        return qdisc::delete(netlink, link, qdisc::INGRESS, &clsact);
    }
    let message = bpf_message(link, parent, filter, Vec::new());
    let deletion = RouteNetlinkMessage::DelTrafficFilter(message);
    unless(&[Errno::ENOENT, Errno::ENODEV], netlink.request("delete a BPF filter", deletion, 0))
}

pub fn remove_ours(netlink: &Netlink, link: IfIndex, side: TcAttachType) -> Result<()> {
    for filter in list(netlink, link, side)?.iter().filter(|filter| filter.is_ours()) {
        delete(netlink, link, side.into(), filter)?;
    }
    Ok(())
}
