//! Finding out what the kernel can do by trying it, since vendors backport.

use std::{os::fd::AsFd, thread, time::Duration};

use anyhow::{Context, Result, anyhow};
use nix::sched::{CloneFlags, unshare};
use weir_api::{
    rate::Rate,
    status::{AttachMethod, Pacer},
};
use weir_net::{
    link::IfIndex,
    netlink::Netlink,
    tc::{
        filter::{Action, Filter, Side},
        pacer::PacerSpec,
    },
};

use super::{Position, stub, sys};

const LOOPBACK: IfIndex = IfIndex(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Features {
    pub pacer: Pacer,
    pub attach: AttachMethod,
}

impl Features {
    /// Tries each feature in a namespace of its own. The error says what is
    /// missing.
    pub fn probe() -> Result<Self> {
        let probe = || {
            unshare(CloneFlags::CLONE_NEWNET)
                .context("cannot make a network namespace; CAP_SYS_ADMIN is needed")?;
            let netlink = Netlink::open()?;
            Ok(Self { attach: attach_method(&netlink)?, pacer: pacer(&netlink)? })
        };
        thread::spawn(probe).join().map_err(|_| anyhow!("the kernel probe panicked"))?
    }
}

fn attach_method(netlink: &Netlink) -> Result<AttachMethod> {
    let program = stub::load_empty().context(
        "cannot load a TC program; CONFIG_BPF_SYSCALL, CAP_BPF and CAP_NET_ADMIN are needed",
    )?;
    if sys::attach_tcx(program.as_fd(), LOOPBACK, Side::Egress, Position::First).is_ok() {
        return Ok(AttachMethod::Tcx);
    }
    let filter = Filter { priority: 1, handle: 1, name: None };
    (netlink.ensure_clsact(LOOPBACK, Side::Egress))
        .and_then(|_| {
            netlink.add_filter(LOOPBACK, Side::Egress, &filter, program.as_fd(), Action::Direct)
        })
        .context("the kernel has neither tcx nor the modules sch_ingress and cls_bpf")?;
    Ok(AttachMethod::Clsact)
}

fn pacer(netlink: &Netlink) -> Result<Pacer> {
    let install = |spec| netlink.set_pacer(LOOPBACK, &netlink.root(LOOPBACK)?, spec);
    if install(PacerSpec::Fq).is_ok() {
        return Ok(Pacer::Fq);
    }
    install(PacerSpec::Htb { rate: Rate::MIN, burst: Duration::ZERO })
        .context("the kernel has neither of the modules sch_fq and sch_htb")?;
    Ok(Pacer::Htb)
}
