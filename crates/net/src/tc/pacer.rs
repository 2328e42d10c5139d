//! The qdiscs that release what the shaper has scheduled, and the ifb that
//! holds one inside a pod.

use std::{io, time::Duration};

use nix::errno::Errno;
use rtnetlink::{
    LinkMessageBuilder, LinkUnspec,
    packet_core::NLM_F_CREATE,
    packet_route::{
        RouteNetlinkMessage,
        link::{AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InfoKind, LinkAttribute},
    },
};
use weir_api::rate::Rate;
use weir_dataplane::maps::class;

use super::{
    message, nested,
    qdisc::{Qdisc, ROOT},
};
use crate::{
    NetError, Result,
    link::{self, IfIndex, Link},
    netlink::Netlink,
};

/// A last bound on memory. The shaper's horizon is meant to drop first, since
/// its drops are counted by reason.
const QUEUE_PACKETS: u32 = 32_768;
/// The kernel's default `gso_max_segs`.
const GSO_MAX_SEGS: u32 = 65_535;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PacerSpec {
    /// Releases each packet at its timestamp.
    Fq,
    /// Releases bulk packets at the rate. Sparse ones leave at once and are
    /// charged to the same parent class, just as they are to the clock.
    Htb { rate: Rate, burst: Duration },
}

impl PacerSpec {
    pub const fn kind(self) -> &'static str {
        match self {
            Self::Fq => "fq",
            Self::Htb { .. } => "htb",
        }
    }
}

/// Who owns a link's root qdisc.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Root {
    Default,
    Ours(Qdisc),
    Foreign(Qdisc),
}

impl Netlink {
    pub fn root(&self, link: IfIndex) -> Result<Root> {
        Ok(match self.qdisc(link, ROOT)? {
            None | Some(Qdisc { handle: 0, .. }) => Root::Default,
            Some(qdisc) if qdisc.handle == class::QDISC => Root::Ours(qdisc),
            Some(qdisc) => Root::Foreign(qdisc),
        })
    }

    /// Installs the pacer, or changes it in place if `root` is ours already.
    pub fn set_pacer(&self, link: IfIndex, root: &Root, spec: PacerSpec) -> Result<()> {
        let exists = match root {
            Root::Ours(qdisc) if qdisc.kind == spec.kind() => true,
            Root::Ours(_) => self.delete_qdisc(link, ROOT).map(|()| false)?,
            Root::Default | Root::Foreign(_) => false,
        };
        let PacerSpec::Htb { rate, burst } = spec else {
            return self.set_qdisc(link, ROOT, class::QDISC, "fq", fq_options());
        };
        // The qdisc itself cannot be changed, and has nothing that would.
        if !exists {
            self.set_qdisc(link, ROOT, class::QDISC, "htb", htb_options())?;
        }
        let (limit, any) = (rate.bits_per_second() / 8, Rate::MAX.bits_per_second() / 8);
        self.set_class(link, class::QDISC, class::LIMIT, class_options(limit, limit, burst))?;
        self.set_class(link, class::LIMIT, class::SPARSE, class_options(any, any, burst))?;
        // With next to no rate of its own, this class must borrow the limit's.
        self.set_class(link, class::LIMIT, class::BULK, class_options(1, any, burst))?;
        let fifo = class::QDISC + (1 << 16);
        self.set_qdisc(link, class::BULK, fifo, "pfifo", QUEUE_PACKETS.to_ne_bytes().to_vec())
    }

    fn set_class(&self, link: IfIndex, parent: u32, class: u32, options: Vec<u8>) -> Result<()> {
        let change = RouteNetlinkMessage::NewTrafficClass(message(
            link,
            parent,
            class,
            Some(("htb", options)),
        ));
        self.request("set up an htb class", change, NLM_F_CREATE).map(drop)
    }

    /// Removes Weir's pacer, if the link has it, and the GSO cap that came with
    /// it.
    pub fn remove_pacer(&self, link: &Link) -> Result<()> {
        if !matches!(self.root(link.index)?, Root::Ours(_)) {
            return Ok(());
        }
        self.cap_gso(link, GSO_MAX_SEGS)?;
        self.delete_qdisc(link.index, ROOT)
    }

    /// Sets how many segments new sockets put in one packet.
    pub fn cap_gso(&self, link: &Link, segments: u32) -> Result<()> {
        let most = if link.tso_max_segs == 0 { GSO_MAX_SEGS } else { link.tso_max_segs };
        let segments = segments.min(most).min(GSO_MAX_SEGS);
        if segments == link.gso_max_segs {
            return Ok(());
        }
        let change =
            link::change(link.index).append_extra_attribute(LinkAttribute::GsoMaxSegs(segments));
        self.set_link(format_args!("set gso_max_segs of {}", link.name), change.build())
    }

    /// The ifb that queues ingress for the link `served`, if there is one.
    pub fn ifb(&self, served: IfIndex) -> Result<Option<Link>> {
        Ok(self.link_by_name(&ifb_name(served))?.filter(|link| link.is_kind("ifb")))
    }

    /// Makes that ifb, and leaves it down.
    pub fn add_ifb(&self, served: &Link) -> Result<Link> {
        let name = ifb_name(served.index);
        let ifb = LinkMessageBuilder::<LinkUnspec>::new_with_info_kind(InfoKind::Ifb)
            .name(name.as_str())
            .mtu(served.mtu)
            .txqueuelen(1000);
        self.add_link(format_args!("create the ifb {name}"), ifb.build())?;
        let gone = || NetError::new(format_args!("find {name}"), io::Error::from(Errno::ENODEV));
        self.ifb(served.index)?.ok_or_else(gone)
    }

    /// Sets the ifb up, with no IPv6 address of its own.
    pub fn raise_ifb(&self, ifb: &Link) -> Result<()> {
        if ifb.up {
            return Ok(());
        }
        let no_address = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
        let change = link::change(ifb.index)
            .append_extra_attribute(LinkAttribute::AfSpecUnspec(vec![no_address]));
        match self.set_link(format_args!("turn off IPv6 on {}", ifb.name), change.build()) {
            Err(error) if !error.is(Errno::EAFNOSUPPORT) => Err(error),
            _ => self.set_link(
                format_args!("set {} up", ifb.name),
                link::change(ifb.index).up().build(),
            ),
        }
    }

    pub fn remove_ifb(&self, served: IfIndex) -> Result<()> {
        self.ifb(served)?.map_or(Ok(()), |ifb| self.delete_link(&ifb))
    }
}

fn ifb_name(served: IfIndex) -> String {
    format!("weirq{served}")
}

fn fq_options() -> Vec<u8> {
    const TCA_FQ_PLIMIT: u16 = 1;
    const TCA_FQ_FLOW_PLIMIT: u16 = 2;
    const TCA_FQ_RATE_ENABLE: u16 = 5;
    nested(&[
        (TCA_FQ_PLIMIT, &QUEUE_PACKETS.to_ne_bytes()),
        (TCA_FQ_FLOW_PLIMIT, &QUEUE_PACKETS.to_ne_bytes()),
        // With this on, TCP would hand its own pacing to `fq` by the timestamps
        // that the shaper overwrites.
        (TCA_FQ_RATE_ENABLE, &0u32.to_ne_bytes()),
    ])
}

fn htb_options() -> Vec<u8> {
    const TCA_HTB_INIT: u16 = 2;
    const TCA_HTB_DIRECT_QLEN: u16 = 5;
    // `struct tc_htb_glob`: version, rate2quantum, default class, and two unused.
    let global = [3, 10, class::BULK & 0xffff, 0, 0].map(u32::to_ne_bytes);
    nested(&[
        (TCA_HTB_INIT, global.as_flattened()),
        (TCA_HTB_DIRECT_QLEN, &QUEUE_PACKETS.to_ne_bytes()),
    ])
}

/// `rate` and `ceil` are in bytes per second.
fn class_options(rate: u64, ceil: u64, burst: Duration) -> Vec<u8> {
    const TCA_HTB_PARMS: u16 = 1;
    const TCA_HTB_RATE64: u16 = 6;
    const TCA_HTB_CEIL64: u16 = 7;
    const NANOS_PER_TICK: u128 = 64;
    const QUANTUM: u32 = 64 << 10;
    // `struct tc_ratespec`. Naming a link layer spares us a rate table.
    let spec = |rate: u64| {
        let rate = u32::try_from(rate).unwrap_or(u32::MAX);
        [[0, 1, 0, 0], [0; 4], rate.to_ne_bytes()]
    };
    let buffer = u32::try_from(burst.as_nanos() / NANOS_PER_TICK).unwrap_or(u32::MAX);
    // The rest of `struct tc_htb_opt`: buffer, cbuffer, quantum, level, prio.
    let rest = [buffer, buffer, QUANTUM, 0, 0].map(u32::to_ne_bytes);
    let parameters = [&spec(rate)[..], &spec(ceil), &rest].concat();
    nested(&[
        (TCA_HTB_PARMS, parameters.as_flattened()),
        (TCA_HTB_RATE64, &rate.to_ne_bytes()),
        (TCA_HTB_CEIL64, &ceil.to_ne_bytes()),
    ])
}
