//! Bonds in eBPF. Three threads share the work:
//!
//! - the reconciler, through [`Bonds`], puts programs and map entries in place;
//! - the [`monitor`] chooses each bond's active member, and announces a switch;
//! - [`chores`] does what follows a switch but may have to wait for RTNL.

mod board;
mod chores;
mod driver;
mod facts;
mod frames;
mod inventory;
mod members;
mod monitor;
mod selector;
mod serve;
mod sockets;
mod spec;
mod switch;
mod sysfs;
mod tenant;
mod threads;
mod uplinks;

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::SeqCst, mpsc},
    thread,
    time::Duration,
};

use anyhow::Result;
use tracing::info;
use weir_api::{
    bond::BondRecord,
    names::AttachmentId,
    record::{Kind, Record},
};
use weir_dataplane::{bond::BondId, maps::Slot};

pub use self::{
    board::Board,
    serve::Visit,
    uplinks::{give_back_uplinks, wishes},
};
use self::{monitor::Signals, spec::Spec, tenant::Tenant, uplinks::Uplinks};
use crate::{
    kernel::{Kernel, Tracer},
    view::View,
};

/// How long the node's first bond waits for the tracing programs.
const TRACER_PATIENCE: Duration = Duration::from_secs(3);

/// The reconciler's hold on the node's bonds.
pub struct Bonds {
    board: Arc<Board>,
    monitor: Arc<Signals>,
    /// Until the first bond needs it.
    tracer: Option<Tracer>,
    served: BTreeMap<AttachmentId, Served>,
    uplinks: Uplinks,
}

/// One bonded attachment.
struct Served {
    slot: Slot,
    /// Which of the attachment's records.
    created: u64,
    tenant: Option<Arc<Tenant>>,
    /// For a bond over the pod's own links.
    spec: Option<Spec>,
}

pub fn wiring(record: &Record) -> Option<&BondRecord> {
    match &record.kind {
        Kind::Bonded(wiring) => Some(wiring),
        _ => None,
    }
}

impl Bonds {
    pub fn start(kernel: &mut Kernel, view: &Arc<View>) -> Result<Self> {
        let board = view.bonds.clone();
        let tracer = kernel.take_tracer();
        board.is_traced.store(tracer.as_ref().is_some_and(Tracer::is_attached), SeqCst);
        let monitor = threads::start(kernel.carriers()?, view.clone())?;
        Ok(Self { board, monitor, tracer, served: BTreeMap::new(), uplinks: Uplinks::default() })
    }

    /// Once this returns, the agent holds nothing in the attachment's namespace
    /// and leaves its links alone. Its pins and map entries are the kernel's to free.
    pub fn release(&mut self, id: AttachmentId) -> Result<()> {
        let Some(Served { slot, tenant, .. }) = self.served.remove(&id) else { return Ok(()) };
        self.board.remove_user(slot);
        self.board.withdraw(BondId::own(slot));
        tenant.iter().for_each(|tenant| tenant.release());
        self.monitor.call(move |monitor| {
            tenant.iter().for_each(|tenant| monitor.leave(tenant));
            monitor.remove(BondId::own(slot));
        })
    }

    /// On a thread of its own: it reads all the kernel's types, and waits for RCU.
    fn start_tracing(&mut self) {
        let Some(tracer) = self.tracer.take() else { return };
        let (is_traced, is_upgrade) = (self.board.is_traced.clone(), tracer.is_attached());
        let (running, finished) = mpsc::channel::<()>();
        let attach = move || {
            let _running = running;
            match tracer.attach() {
                Ok(()) => is_traced.store(true, SeqCst),
                Err(error) if is_upgrade => info!("the earlier tracing programs stay: {error:#}"),
                Err(error) => info!("bonds fail over only while the agent runs: {error:#}"),
            }
        };
        if thread::Builder::new().name("tracer".into()).spawn(attach).is_ok() && !is_upgrade {
            let _ = finished.recv_timeout(TRACER_PATIENCE);
        }
    }
}
