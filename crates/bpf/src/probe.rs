//! Finding out what the kernel can do by trying it, since vendors backport.

use std::{
    os::fd::AsFd,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use nix::sched::{CloneFlags, unshare};
use weir_api::{
    rate::Rate,
    status::{AttachMethod, Pacer},
};
use weir_dataplane::maps::class;
use weir_net::{
    link::IfIndex,
    netlink::Netlink,
    netns::Netns,
    tc::{
        filter::{self, Filter, TcAttachType},
        pacer::{self, PacerSpec},
    },
};

use crate::{Position, loader, stub, sys};

const LOOPBACK: IfIndex = IfIndex(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Features {
    pub pacer: Pacer,
    pub attach: AttachMethod,
    /// Whether a hook in front of a pacer is attached as a filter of that pacer.
    pub(crate) filters_on_pacers: bool,
    /// How long it took to attach by tcx. Zero without tcx.
    pub(crate) attach_time: Duration,
}

impl Features {
    /// Finds out whether Weir can run here, with its real programs. It changes
    /// nothing on the node. The error says what is missing.
    pub fn probe() -> Result<Self> {
        let features = Self::detect()?;
        loader::verify_built_in(features.attach)?;
        Ok(features)
    }

    /// Tries each feature in a namespace of its own.
    pub(crate) fn detect() -> Result<Self> {
        let probe = || {
            unshare(CloneFlags::CLONE_NEWNET)
                .context("cannot make a network namespace; CAP_SYS_ADMIN is needed")?;
            Netns::current()?.cookie().context("Weir needs Linux 5.18 or later")?;
            let netlink = Netlink::open()?;
            let (attach, attach_time) = attach_method(&netlink)?;
            let pacer = best_pacer(&netlink)?;
            let filters_on_pacers = attach == AttachMethod::Clsact
                && (pacer == Pacer::Htb || install(&netlink, PacerSpec::FqUnderPrio).is_ok());
            Ok(Self { attach, attach_time, pacer, filters_on_pacers })
        };
        thread::spawn(probe).join().map_err(|_| anyhow!("the kernel probe panicked"))?
    }
}

pub(crate) fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let start = Instant::now();
    (work(), start.elapsed())
}

fn attach_method(netlink: &Netlink) -> Result<(AttachMethod, Duration)> {
    let program = stub::load_empty().context(
        "cannot load a TC program; CONFIG_BPF_SYSCALL, CAP_BPF and CAP_NET_ADMIN are needed",
    )?;
    let (link, time) =
        timed(|| sys::attach_tcx(program.as_fd(), LOOPBACK, TcAttachType::Egress, Position::First));
    if link.is_ok() {
        return Ok((AttachMethod::Tcx, time));
    }
    let filter = Filter { priority: 1, handle: 1, ..Filter::default() };
    (filter::ensure_clsact(netlink, LOOPBACK, TcAttachType::Egress))
        .and_then(|_| {
            filter::add(netlink, LOOPBACK, TcAttachType::Egress.into(), &filter, program.as_fd())
        })
        .context("the kernel has neither tcx nor the modules sch_ingress and cls_bpf")?;
    Ok((AttachMethod::Clsact, Duration::ZERO))
}

fn install(netlink: &Netlink, spec: PacerSpec) -> weir_net::Result<()> {
    pacer::set(netlink, LOOPBACK, &pacer::root(netlink, LOOPBACK)?, class::QDISC, spec)
}

fn best_pacer(netlink: &Netlink) -> Result<Pacer> {
    if install(netlink, PacerSpec::Fq).is_ok() {
        return Ok(Pacer::Fq);
    }
    install(netlink, PacerSpec::Htb { rate: Rate::MIN, burst: Duration::ZERO, share: None })
        .context("the kernel has neither of the modules sch_fq and sch_htb")?;
    Ok(Pacer::Htb)
}
