//! Starting the monitor's and the chores' threads.

#![expect(unsafe_code, reason = "nix does not wrap sched_setscheduler")]

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    process,
    sync::Arc,
    thread,
};

use anyhow::Result;
use aya::maps::{MapData, RingBuf};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tracing::{debug, error};
use weir_net::netlink::Netlink;

use super::{
    chores::{self, Chores},
    monitor::{Monitor, Signals},
};
use crate::view::View;

pub fn start(carriers: RingBuf<MapData>, view: Arc<View>) -> Result<Arc<Signals>> {
    // Each bonded pod holds a few descriptors.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;

    let (chores, queue) = Chores::new();
    let board = &view.bonds;
    let (monitor, signals) = Monitor::new(board.tables, carriers, chores, board.is_traced.clone())?;
    spawn("failover", move || {
        run_ahead_of_pods();
        monitor.run();
    })?;
    let (host, copy) = (Netlink::open()?, signals.clone());
    spawn("bond-chores", move || chores::run(queue, &host, &copy, &view))?;
    Ok(signals)
}

/// An agent that cannot fail over must not look healthy. A new one finds
/// everything pinned.
fn spawn(name: &'static str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    thread::Builder::new().name(name.to_owned()).spawn(move || {
        let _ = catch_unwind(AssertUnwindSafe(work));
        error!("the {name} thread has stopped");
        process::exit(1);
    })?;
    Ok(())
}

/// The lowest real-time priority, so that busy cores do not delay a failover.
fn run_ahead_of_pods() {
    // SAFETY: zeros are a valid `sched_param`, which the kernel only reads.
    let status = unsafe {
        let mut priority: libc::sched_param = std::mem::zeroed();
        priority.sched_priority = 1;
        let policy = libc::SCHED_RR | libc::SCHED_RESET_ON_FORK;
        libc::syscall(libc::SYS_sched_setscheduler, 0, policy, &raw const priority)
    };
    if status != 0 {
        debug!("failover runs at normal priority; more would need CAP_SYS_NICE");
    }
}
