//! BPF filters under `clsact`, for kernels without tcx.

use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;
use rtnetlink::{
    packet_core::{DefaultNla, NLM_F_CREATE, NLM_F_EXCL},
    packet_route::{
        RouteNetlinkMessage,
        tc::{
            TcAction, TcActionAttribute, TcActionMirror, TcActionMirrorOption, TcActionOption,
            TcActionType, TcBpfFlags, TcFilterBpfOption, TcMessage, TcMirror, TcMirrorActionType,
        },
    },
};

use super::{HEADER_LEN, encode, message, qdisc};
use crate::{
    Result,
    error::unless,
    link::IfIndex,
    netlink::{self, Body, Netlink},
};

/// What the name of each of Weir's filters starts with.
const NAME_PREFIX: &str = "weir_";

const TCA_BPF_ACT: u16 = 1;
const TCA_BPF_NAME: u16 = 7;

/// Which of a link's two hooks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TcAttachType {
    Ingress,
    Egress,
}

impl TcAttachType {
    pub(super) const fn parent(self) -> u32 {
        match self {
            Self::Ingress => 0xffff_fff2,
            Self::Egress => 0xffff_fff3,
        }
    }
}

/// What a filter does with its program's result.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// The result is the verdict.
    Direct,
    /// Unless the result is 0, the packet goes out of this link.
    Redirect(IfIndex),
}

/// An action list with one `mirred` redirect. rtnetlink has no type for the list itself.
fn mirred(target: IfIndex) -> TcFilterBpfOption {
    let mut parameters = TcMirror::default();
    parameters.generic.action = TcActionType::Stolen;
    parameters.eaction = TcMirrorActionType::EgressRedir;
    parameters.ifindex = target.0;
    let mut action = TcAction::default();
    action.attributes = vec![
        TcActionAttribute::Kind(TcActionMirror::KIND.to_owned()),
        TcActionAttribute::Options(vec![TcActionOption::Mirror(TcActionMirrorOption::Parms(
            parameters,
        ))]),
    ];
    TcFilterBpfOption::Other(DefaultNla::new(TCA_BPF_ACT, encode(&action)))
}

/// A filter of any kind.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Filter {
    pub priority: u16,
    pub handle: u32,
    /// Only BPF filters have one.
    pub name: Option<String>,
}

impl Filter {
    pub fn is_ours(&self) -> bool {
        self.name.as_ref().is_some_and(|name| name.starts_with(NAME_PREFIX))
    }

    fn parse(body: &Body) -> Self {
        let attribute = |wanted| body.attributes(HEADER_LEN).find(|(kind, _)| *kind == wanted);
        let is_bpf =
            attribute(libc::TCA_KIND).is_some_and(|(_, kind)| netlink::text(kind) == "bpf");
        let name = (attribute(libc::TCA_OPTIONS).filter(|_| is_bpf))
            .and_then(|(_, options)| {
                netlink::attributes(options).find(|(kind, _)| *kind == TCA_BPF_NAME)
            })
            .map(|(_, name)| netlink::text(name));
        Self { priority: (body.field(16) >> 16) as u16, handle: body.field(8), name }
    }
}

fn bpf_message(
    link: IfIndex,
    side: TcAttachType,
    priority: u16,
    handle: u32,
    options: Vec<u8>,
) -> TcMessage {
    let mut message = message(link, side.parent(), handle, Some(("bpf", options)));
    message.header.info = u32::from(priority) << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
    message
}

/// Gives the link a `clsact` qdisc unless it has that or `ingress`, and
/// says whether filters can go on `side`. An `ingress` qdisc would take an
/// egress filter, and run it at ingress.
pub fn ensure_clsact(netlink: &Netlink, link: IfIndex, side: TcAttachType) -> Result<bool> {
    match qdisc::get(netlink, link, qdisc::INGRESS)? {
        Some(existing) => Ok(side == TcAttachType::Ingress || existing.kind == "clsact"),
        None => qdisc::set(netlink, link, qdisc::INGRESS, 0xffff_0000, "clsact", Vec::new())
            .map(|()| true),
    }
}

pub fn remove_unused_clsact(netlink: &Netlink, link: IfIndex) -> Result<()> {
    let is_unused = qdisc::get(netlink, link, qdisc::INGRESS)?
        .is_some_and(|qdisc| qdisc.kind == "clsact")
        && list(netlink, link, TcAttachType::Ingress)?.is_empty()
        && list(netlink, link, TcAttachType::Egress)?.is_empty();
    if is_unused { qdisc::delete(netlink, link, qdisc::INGRESS) } else { Ok(()) }
}

/// The filters of the default chain, in the order in which they run.
pub fn list(netlink: &Netlink, link: IfIndex, side: TcAttachType) -> Result<Vec<Filter>> {
    const TCA_CHAIN: u16 = 11;
    let query = RouteNetlinkMessage::GetTrafficFilter(message(link, side.parent(), 0, None));
    let bodies = netlink.dump(format_args!("list the filters of link {link}"), query)?;
    Ok((bodies.iter())
        .filter(|body| {
            body.attributes(HEADER_LEN).all(|(kind, value)| kind != TCA_CHAIN || value == [0; 4])
        })
        .map(Filter::parse)
        // Handle 0 only announces a priority.
        .filter(|filter| filter.handle != 0)
        .collect())
}

/// Adds a filter, ahead of others of its priority. Fails with
/// `EINVAL` if filters of another kind or protocol have the priority.
pub fn add(
    netlink: &Netlink,
    link: IfIndex,
    side: TcAttachType,
    filter: &Filter,
    program: BorrowedFd<'_>,
    action: Action,
) -> Result<()> {
    let options = [
        TcFilterBpfOption::ProgFd(program.as_raw_fd().cast_unsigned()),
        TcFilterBpfOption::ProgName(filter.name.clone().unwrap_or_default()),
        match action {
            Action::Direct => TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
            Action::Redirect(target) => mirred(target),
        },
    ];
    let options = encode(&options.as_slice());
    let message = bpf_message(link, side, filter.priority, filter.handle, options);
    let flags = NLM_F_CREATE | NLM_F_EXCL;
    netlink
        .request("add a BPF filter", RouteNetlinkMessage::NewTrafficFilter(message), flags)
        .map(drop)
}

pub fn delete(netlink: &Netlink, link: IfIndex, side: TcAttachType, filter: &Filter) -> Result<()> {
    let message = bpf_message(link, side, filter.priority, filter.handle, Vec::new());
    let deletion = RouteNetlinkMessage::DelTrafficFilter(message);
    unless(&[Errno::ENOENT, Errno::ENODEV], netlink.request("delete a BPF filter", deletion, 0))
}
