//! The thread that does for the monitor whatever may have to wait.

use std::sync::{Arc, Weak, atomic::Ordering::SeqCst, mpsc};

use anyhow::Result;
use tracing::warn;
use weir_api::text::Printable;
use weir_dataplane::bond::{ActiveState, BondId};
use weir_wiring::endpoint::Host;

use super::{
    failover::commands::{MonitorCommand, MonitorHandle},
    port::{BondPort, Synced},
};
use crate::status::bonds::BondStatusStore;

pub enum Task {
    /// Weak, so that a queue keeps no namespace alive.
    SyncLinks(Weak<BondPort>),
    ReportSwitch(BondId, ActiveState),
}

#[derive(Clone)]
pub struct Worker(mpsc::Sender<Task>);

impl Worker {
    pub fn new() -> (Self, mpsc::Receiver<Task>) {
        let (sender, receiver) = mpsc::channel();
        (Self(sender), receiver)
    }

    /// A port is queued once, so a pod that keeps changing only waits its turn.
    pub fn sync_links(&self, port: &Arc<BondPort>) {
        if !port.is_queued.swap(true, SeqCst) {
            // If the thread is gone, the process is about to be.
            let _ = self.0.send(Task::SyncLinks(Arc::downgrade(port)));
        }
    }

    pub fn report(&self, id: BondId, state: ActiveState) {
        let _ = self.0.send(Task::ReportSwitch(id, state));
    }
}

/// Syncs a port's links on the calling thread.
pub fn sync_links(port: &BondPort, host: &Host, monitor: &MonitorHandle) -> Result<()> {
    let synced = port.sync_links(host);
    // After an error, some of the work may be done.
    if !matches!(synced, Ok(Synced::Unchanged)) {
        monitor.send(MonitorCommand::Announce(port.bond, port.slot));
    }
    synced.map(drop)
}

pub fn run(
    tasks: mpsc::Receiver<Task>,
    host: &Host,
    monitor: &MonitorHandle,
    status: &BondStatusStore,
) {
    for task in tasks {
        match task {
            Task::ReportSwitch(id, state) => status.report(id, state),
            Task::SyncLinks(port) => {
                let Some(port) = port.upgrade() else { continue };
                port.is_queued.store(false, SeqCst);
                // The next resync tries again.
                if let Err(error) = sync_links(&port, host, monitor) {
                    let record = &port.record;
                    warn!(pod = %record.pod_name(), interface = %record.interface, "{}", Printable(&format!("{error:#}")));
                }
            }
        }
    }
}
