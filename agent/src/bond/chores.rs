//! The thread that does for the monitor whatever may have to wait.

use std::sync::{Arc, Weak, atomic::Ordering::SeqCst, mpsc};

use anyhow::Result;
use tracing::warn;
use weir_dataplane::bond::{BondId, Choice};
use weir_net::netlink::Netlink;

use super::{
    monitor::Signals,
    tenant::{Tenant, Tended},
};
use crate::{kernel::Tables, view::View};

pub enum Chore {
    /// Weak, so that a queue keeps no namespace alive.
    Tend(Weak<Tenant>),
    Report(BondId, Choice),
}

#[derive(Clone)]
pub struct Chores(mpsc::Sender<Chore>);

impl Chores {
    pub fn new() -> (Self, mpsc::Receiver<Chore>) {
        let (sender, receiver) = mpsc::channel();
        (Self(sender), receiver)
    }

    /// A tenant is queued once, so a pod that keeps changing only waits its turn.
    pub fn tend(&self, tenant: &Arc<Tenant>) {
        if !tenant.is_queued.swap(true, SeqCst) {
            // If the thread is gone, so is the process in a moment.
            let _ = self.0.send(Chore::Tend(Arc::downgrade(tenant)));
        }
    }

    pub fn report(&self, id: BondId, choice: Choice) {
        let _ = self.0.send(Chore::Report(id, choice));
    }
}

/// Tends a tenant on the calling thread.
pub fn tend(tenant: &Tenant, tables: Tables, host: &Netlink, monitor: &Signals) -> Result<()> {
    let tended = tenant.tend(tables, host);
    // After an error, some of the work may be done.
    if !matches!(tended, Ok(Tended::Quietly)) {
        let (bond, slot) = (tenant.bond, tenant.slot);
        monitor.post(move |monitor| monitor.announce(bond, slot));
    }
    tended.map(drop)
}

pub fn run(queue: mpsc::Receiver<Chore>, host: &Netlink, monitor: &Signals, view: &View) {
    let board = &view.bonds;
    for chore in queue {
        match chore {
            Chore::Report(id, choice) => {
                for (pod, message) in board.report(id, choice) {
                    view.notify_switch(pod, message);
                }
            }
            Chore::Tend(tenant) => {
                let Some(tenant) = tenant.upgrade() else { continue };
                tenant.is_queued.store(false, SeqCst);
                // The next audit tries again.
                if let Err(error) = tend(&tenant, board.tables, host, monitor) {
                    let record = &tenant.record;
                    warn!(pod = %record.pod_name(), interface = %record.interface, "{error:#}");
                }
            }
        }
    }
}
