//! How other threads reach the monitor.

use std::sync::{Arc, atomic::AtomicBool, mpsc};

use anyhow::{Context, Result};
use nix::sys::eventfd::{EfdFlags, EventFd};
use weir_dataplane::{
    bond::{BondId, MemberIndex, MemberMask},
    maps::Slot,
};
use weir_net::{link::IfIndex, watch::LinkWatcher};

use crate::bond::{port::BondPort, spec::BondSpec};

pub enum MonitorCommand {
    /// Starts or changes a bond. The reply lists the links that are new to it, whose
    /// state the caller must [`LinkWatcher::ask`] for: it may be stale by now.
    Configure(Box<BondSpec>, mpsc::Sender<Vec<IfIndex>>),
    Remove(BondId, mpsc::Sender<()>),
    AddPort(Arc<BondPort>, mpsc::Sender<Result<()>>),
    RemovePort(Arc<BondPort>),
    /// Starts or stops following the host's links, for the uplinks.
    WatchHost(Option<Arc<LinkWatcher>>, mpsc::Sender<Result<()>>),
    /// Tells the network where one pod is.
    Announce(BondId, Slot),
    /// To a member, or else to the best standby. The reply says whether it could take over.
    Switch(BondId, Option<MemberIndex>, mpsc::Sender<bool>),
    /// Replaces the drained members. The reply comes once traffic has moved.
    Drain(BondId, MemberMask, mpsc::Sender<()>),
    /// The tracing programs report lost carriers from now on.
    StopPolling,
}

pub struct MonitorHandle {
    /// Set when one of the host's links changes.
    pub host_changed: AtomicBool,
    pub(super) waker: EventFd,
    commands: mpsc::Sender<MonitorCommand>,
}

impl MonitorHandle {
    pub(super) fn new() -> Result<(Arc<Self>, mpsc::Receiver<MonitorCommand>)> {
        let (commands, receiver) = mpsc::channel();
        let waker = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok((Arc::new(Self { host_changed: true.into(), waker, commands }), receiver))
    }

    pub fn send(&self, command: MonitorCommand) {
        // If the monitor is gone, the process is about to be.
        let _ = self.commands.send(command);
        let _ = self.waker.write(1);
    }

    /// Sends a command, and waits for its reply.
    pub fn call<T>(&self, command: impl FnOnce(mpsc::Sender<T>) -> MonitorCommand) -> Result<T> {
        let (reply, answer) = mpsc::channel();
        self.send(command(reply));
        answer.recv().context("the failover thread has stopped")
    }
}
