//! BPF filters under `clsact`, for kernels without tcx.

use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;
use rtnetlink::{
    packet_core::{NLM_F_CREATE, NLM_F_EXCL},
    packet_route::{RouteNetlinkMessage, tc::TcMessage},
};

use super::{HEADER_LEN, TCA_ACT_KIND, TCA_ACT_OPTIONS, TCA_MIRRED_PARMS, message, nested, qdisc};
use crate::{
    Result,
    error::unless,
    link::IfIndex,
    netlink::{self, Body, Netlink},
};

/// What the name of each of Weir's filters starts with.
const NAME_PREFIX: &str = "weir_";

const TCA_BPF_ACT: u16 = 1;
const TCA_BPF_FD: u16 = 6;
const TCA_BPF_NAME: u16 = 7;
const TCA_BPF_FLAGS: u16 = 8;
const TCA_BPF_FLAG_ACT_DIRECT: u32 = 1;

/// Which of a link's two hooks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Ingress,
    Egress,
}

impl Side {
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

/// An action list with one `mirred` redirect.
fn mirred(target: IfIndex) -> Vec<u8> {
    const TC_ACT_STOLEN: u32 = 4;
    const TCA_EGRESS_REDIR: u32 = 1;
    // `struct tc_mirred`: index, capab, action, refcnt, bindcnt, eaction, ifindex.
    let parameters = [0, 0, TC_ACT_STOLEN, 0, 0, TCA_EGRESS_REDIR, target.0].map(u32::to_ne_bytes);
    let options = nested(&[(TCA_MIRRED_PARMS, parameters.as_flattened())]);
    nested(&[(1, &nested(&[(TCA_ACT_KIND, b"mirred\0"), (TCA_ACT_OPTIONS, &options)]))])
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
    side: Side,
    priority: u16,
    handle: u32,
    options: Vec<u8>,
) -> TcMessage {
    let mut message = message(link, side.parent(), handle, Some(("bpf", options)));
    message.header.info = u32::from(priority) << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
    message
}

impl Netlink {
    /// Gives the link a `clsact` qdisc unless it has that or `ingress`, and
    /// says whether filters can go on `side`. An `ingress` qdisc would take an
    /// egress filter, and run it at ingress.
    pub fn ensure_clsact(&self, link: IfIndex, side: Side) -> Result<bool> {
        match self.qdisc(link, qdisc::INGRESS)? {
            Some(existing) => Ok(side == Side::Ingress || existing.kind == "clsact"),
            None => self
                .set_qdisc(link, qdisc::INGRESS, 0xffff_0000, "clsact", Vec::new())
                .map(|()| true),
        }
    }

    pub fn remove_unused_clsact(&self, link: IfIndex) -> Result<()> {
        let is_unused =
            self.qdisc(link, qdisc::INGRESS)?.is_some_and(|qdisc| qdisc.kind == "clsact")
                && self.filters(link, Side::Ingress)?.is_empty()
                && self.filters(link, Side::Egress)?.is_empty();
        if is_unused { self.delete_qdisc(link, qdisc::INGRESS) } else { Ok(()) }
    }

    /// The filters of the default chain, in the order in which they run.
    pub fn filters(&self, link: IfIndex, side: Side) -> Result<Vec<Filter>> {
        const TCA_CHAIN: u16 = 11;
        let query = RouteNetlinkMessage::GetTrafficFilter(message(link, side.parent(), 0, None));
        let bodies = self.dump(format_args!("list the filters of link {link}"), query)?;
        Ok((bodies.iter())
            .filter(|body| {
                body.attributes(HEADER_LEN)
                    .all(|(kind, value)| kind != TCA_CHAIN || value == [0; 4])
            })
            .map(Filter::parse)
            // Handle 0 only announces a priority.
            .filter(|filter| filter.handle != 0)
            .collect())
    }

    /// Adds a filter, ahead of others of its priority. Fails with
    /// `EINVAL` if filters of another kind or protocol have the priority.
    pub fn add_filter(
        &self,
        link: IfIndex,
        side: Side,
        filter: &Filter,
        program: BorrowedFd<'_>,
        action: Action,
    ) -> Result<()> {
        let name = format!("{}\0", filter.name.as_deref().unwrap_or_default());
        let (action_kind, action) = match action {
            Action::Direct => (TCA_BPF_FLAGS, TCA_BPF_FLAG_ACT_DIRECT.to_ne_bytes().to_vec()),
            Action::Redirect(target) => (TCA_BPF_ACT, mirred(target)),
        };
        let options = nested(&[
            (TCA_BPF_FD, &program.as_raw_fd().to_ne_bytes()),
            (TCA_BPF_NAME, name.as_bytes()),
            (action_kind, &action),
        ]);
        let message = bpf_message(link, side, filter.priority, filter.handle, options);
        let flags = NLM_F_CREATE | NLM_F_EXCL;
        self.request("add a BPF filter", RouteNetlinkMessage::NewTrafficFilter(message), flags)
            .map(drop)
    }

    pub fn delete_filter(&self, link: IfIndex, side: Side, filter: &Filter) -> Result<()> {
        let message = bpf_message(link, side, filter.priority, filter.handle, Vec::new());
        let deletion = RouteNetlinkMessage::DelTrafficFilter(message);
        unless(&[Errno::ENOENT, Errno::ENODEV], self.request("delete a BPF filter", deletion, 0))
    }
}
