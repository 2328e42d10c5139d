//! The qdiscs that release what the shaper has scheduled.

use std::time::Duration;

use rtnetlink::{packet_core::NLM_F_CREATE, packet_route::RouteNetlinkMessage};
use weir_api::rate::Rate;
use weir_dataplane::maps::class;

use super::{
    message,
    qdisc::{self, Qdisc, ROOT},
};
use crate::{
    Result,
    link::IfIndex,
    netlink::{Netlink, nested},
};

/// A last bound on memory. The shaper's horizon is meant to drop first, since
/// its drops are counted by reason.
const QUEUE_PACKETS: u32 = 32_768;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PacerSpec {
    /// Releases each packet at its timestamp.
    Fq,
    /// The same, under a `prio` that only serves to hold a filter: `fq` takes none.
    FqUnderPrio,
    /// Releases bulk packets at the rate. Sparse ones leave at once and are
    /// charged to the same parent class, just as they are to the clock.
    ///
    /// With a `share`, the classes for pools are there too, and start at that rate.
    Htb { rate: Rate, burst: Duration, share: Option<Rate> },
}

impl PacerSpec {
    pub const fn kind(self) -> &'static str {
        match self {
            Self::Fq => "fq",
            Self::FqUnderPrio => "prio",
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

pub fn root(netlink: &Netlink, link: IfIndex) -> Result<Root> {
    Ok(match qdisc::get(netlink, link, ROOT)? {
        None | Some(Qdisc { handle: 0, .. }) => Root::Default,
        Some(qdisc) if matches!(qdisc.handle, class::QDISC | class::SIDE_QDISC) => {
            Root::Ours(qdisc)
        }
        Some(qdisc) => Root::Foreign(qdisc),
    })
}

/// Installs the pacer under `handle`, or changes it in place if `root` is ours already.
/// It fails if another program's root is there, even one that came after `root` was read.
pub fn set(
    netlink: &Netlink,
    link: IfIndex,
    root: &Root,
    handle: u32,
    spec: PacerSpec,
) -> Result<()> {
    let exists = match root {
        Root::Ours(qdisc) if qdisc.kind == spec.kind() && qdisc.handle == handle => true,
        Root::Ours(qdisc) => qdisc::delete(netlink, link, ROOT, qdisc).map(|()| false)?,
        Root::Default | Root::Foreign(_) => false,
    };
    let child = handle + (1 << 16);
    match spec {
        PacerSpec::Fq => qdisc::set(netlink, link, ROOT, handle, "fq", fq_options()),
        PacerSpec::FqUnderPrio => {
            if !exists {
                qdisc::set(netlink, link, ROOT, handle, "prio", prio_options())?;
            }
            qdisc::set(netlink, link, handle | 1, child, "fq", fq_options())
        }
        PacerSpec::Htb { rate, burst, share } => {
            // The qdisc itself cannot be changed, and has nothing that would.
            if !exists {
                qdisc::set(netlink, link, ROOT, handle, "htb", htb_options())?;
            }
            let [limit, sparse, bulk] =
                [class::LIMIT, class::SPARSE, class::BULK].map(|it| handle | it);
            let (rate, any) = (rate.bits_per_second() / 8, Rate::MAX.bits_per_second() / 8);
            set_class(netlink, link, handle, limit, class_options(rate, rate, burst))?;
            set_class(netlink, link, limit, sparse, class_options(any, any, burst))?;
            // With next to no rate of its own, this class must borrow the limit's.
            set_class(netlink, link, limit, bulk, class_options(1, any, burst))?;
            let fifo = || QUEUE_PACKETS.to_ne_bytes().to_vec();
            qdisc::set(netlink, link, bulk, child, "pfifo", fifo())?;
            let Some(share) = share else { return Ok(()) };
            for minor in [class::LINK, class::BUDGET, class::LINK_AND_BUDGET, class::EXEMPT] {
                let change = share_class(link, handle | minor, share, burst);
                netlink.request("set up an htb class", change, NLM_F_CREATE)?;
                // Behind the handles of the pacers and their children.
                let child = class::SIDE_QDISC + (minor << 16);
                qdisc::set(netlink, link, handle | minor, child, "pfifo", fifo())?;
            }
            Ok(())
        }
    }
}

/// Changes the rate of one of the `htb` pacer's classes for pools.
pub fn set_share(
    netlink: &Netlink,
    link: IfIndex,
    class: u32,
    rate: Rate,
    burst: Duration,
) -> Result<()> {
    netlink.request("change an htb class", share_class(link, class, rate, burst), 0).map(drop)
}

/// It borrows from the limit's class up to `rate`, unless it is for exempt traffic.
fn share_class(link: IfIndex, class: u32, rate: Rate, burst: Duration) -> RouteNetlinkMessage {
    let (handle, rate) = (class & !0xffff, rate.bits_per_second() / 8);
    let (parent, own) =
        if class == handle | class::EXEMPT { (handle, rate) } else { (handle | class::LIMIT, 1) };
    let options = class_options(own, rate, burst);
    RouteNetlinkMessage::NewTrafficClass(message(link, parent, class, Some(("htb", options))))
}

fn set_class(
    netlink: &Netlink,
    link: IfIndex,
    parent: u32,
    class: u32,
    options: Vec<u8>,
) -> Result<()> {
    let change =
        RouteNetlinkMessage::NewTrafficClass(message(link, parent, class, Some(("htb", options))));
    netlink.request("set up an htb class", change, NLM_F_CREATE).map(drop)
}

/// Removes Weir's pacer, if the link has it.
pub fn remove(netlink: &Netlink, link: IfIndex) -> Result<()> {
    match root(netlink, link)? {
        Root::Ours(qdisc) => qdisc::delete(netlink, link, ROOT, &qdisc),
        Root::Default | Root::Foreign(_) => Ok(()),
    }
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

/// `struct tc_prio_qopt`: the fewest bands that it takes, and every priority in the first.
fn prio_options() -> Vec<u8> {
    [&2i32.to_ne_bytes()[..], &[0; 16]].concat()
}

fn htb_options() -> Vec<u8> {
    const TCA_HTB_INIT: u16 = 2;
    const TCA_HTB_DIRECT_QLEN: u16 = 5;
    // `struct tc_htb_glob`: version, rate2quantum, default class, and two unused.
    let global = [3, 10, class::BULK, 0, 0].map(u32::to_ne_bytes);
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
