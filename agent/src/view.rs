//! What the reconciler last found, for scrapes and `weirctl` to read without
//! ever waiting for it. Counters come from the maps at the moment of reading.

mod notice;
mod row;

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use nix::time::{ClockId, clock_gettime};
use tokio::sync::{broadcast, watch};
use weir_api::{
    names::{AttachmentId, PodName},
    node_config::{Mode, NodeConfig},
    paths::BpfDir,
    rate::Direction,
    status::{AttachmentStatus, KubernetesStatus, Listing, NodeStatus},
};
use weir_dataplane::maps::Way;

pub use self::{
    notice::{Notice, Reason},
    row::{Fault, Row},
};
use crate::{
    bond::Board,
    kernel::{Features, Maps, Tables},
    telemetry::Telemetry,
};

/// A reconciler that has been silent for this long is stuck.
const MAX_SILENCE: Duration = Duration::from_secs(60);

/// The most notices that wait for the next round of Events.
const MAX_NOTICES: usize = 1024;

/// What holds for the whole node.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Settings {
    /// The node config's mode, or the Node annotation's.
    pub mode: Mode,
    pub config: Arc<NodeConfig>,
    pub config_is_valid: bool,
    pub problems: Vec<String>,
}

pub struct View {
    pub telemetry: Telemetry,
    pub bonds: Arc<Board>,
    maps: Maps,
    features: Features,
    bpf_dir: BpfDir,
    rows: Mutex<BTreeMap<AttachmentId, Arc<Row>>>,
    settings: watch::Sender<Settings>,
    kubernetes: Mutex<Option<KubernetesStatus>>,
    notices: broadcast::Sender<Notice>,
    is_ready: AtomicBool,
    heartbeat: Mutex<Instant>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub const fn way_of(direction: Direction) -> Way {
    match direction {
        Direction::Ingress => Way::Ingress,
        Direction::Egress => Way::Egress,
    }
}

/// The clock that the programs read.
pub fn monotonic_nanos() -> Result<u64> {
    Ok(Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC)?).as_nanos() as u64)
}

impl View {
    pub fn new(maps: Maps, tables: Tables, features: Features, bpf_dir: BpfDir) -> Result<Self> {
        Ok(Self {
            telemetry: Telemetry::new()?,
            bonds: Arc::new(Board::new(tables)),
            rows: Mutex::default(),
            settings: watch::Sender::default(),
            kubernetes: Mutex::default(),
            notices: broadcast::Sender::new(MAX_NOTICES),
            is_ready: AtomicBool::new(false),
            heartbeat: Mutex::new(Instant::now()),
            maps,
            features,
            bpf_dir,
        })
    }

    pub fn publish(&self, id: AttachmentId, row: Row) {
        let row = Arc::new(row);
        let old = lock(&self.rows).insert(id, row.clone());
        row.log_news(old.as_deref());
    }

    pub fn withdraw(&self, id: AttachmentId) {
        lock(&self.rows).remove(&id);
    }

    pub fn set_settings(&self, new: Settings) {
        self.settings.send_if_modified(|settings| std::mem::replace(settings, new) != *settings);
    }

    /// The settings now, and word of each change.
    pub fn settings(&self) -> watch::Receiver<Settings> {
        self.settings.subscribe()
    }

    pub fn set_kubernetes(&self, status: KubernetesStatus) {
        *lock(&self.kubernetes) = Some(status);
    }

    /// Tells a pod's owner that its bond has switched. It never waits.
    pub fn notify_switch(&self, pod: PodName, message: String) {
        // Without Kubernetes nobody listens.
        let _ = self.notices.send(Notice { pod, reason: Reason::BondSwitched, message });
    }

    pub fn notices(&self) -> broadcast::Receiver<Notice> {
        self.notices.subscribe()
    }

    /// What is wrong with pods' limits now, each with the pod's UID if known.
    pub fn complaints(&self) -> Vec<(Option<String>, Notice)> {
        self.rows().iter().flat_map(|row| row.complaints()).collect()
    }

    pub fn set_ready(&self) {
        self.is_ready.store(true, Relaxed);
    }

    pub fn is_ready(&self) -> bool {
        self.is_ready.load(Relaxed)
    }

    pub fn beat(&self) {
        *lock(&self.heartbeat) = Instant::now();
    }

    pub fn is_healthy(&self) -> bool {
        lock(&self.heartbeat).elapsed() < MAX_SILENCE
    }

    /// By namespace, pod and interface, and then oldest first.
    fn rows(&self) -> Vec<Arc<Row>> {
        let mut rows: Vec<_> = lock(&self.rows).values().cloned().collect();
        rows.sort_by(|a, b| a.order().cmp(&b.order()));
        rows
    }

    pub fn attachment(&self, id: AttachmentId) -> Result<AttachmentStatus> {
        let row = lock(&self.rows).get(&id).cloned();
        let status = row.map(|row| row.read(&self.maps, self.maps.bypass()?, monotonic_nanos()?));
        status.transpose()?.flatten().context("the attachment is not ready, or has ended")
    }

    pub fn listing(&self) -> Result<Listing> {
        let (bypass, sampled_nanos) = (self.maps.bypass()?, monotonic_nanos()?);
        let attachments = (self.rows().iter())
            .filter_map(|row| {
                row.read(&self.maps, bypass, monotonic_nanos().unwrap_or(sampled_nanos)).transpose()
            })
            .collect::<Result<_>>()?;
        Ok(Listing { sampled_nanos, attachments })
    }

    pub fn status(&self) -> Result<NodeStatus> {
        let Settings { mode, mut problems, .. } = self.settings.borrow().clone();
        let kubernetes = lock(&self.kubernetes).clone();
        let away = kubernetes.as_ref().and_then(|kubernetes| kubernetes.error.as_ref());
        problems.extend(away.map(|error| format!("{error}; limits stay as they are")));
        let rows = self.rows();
        problems.extend(rows.iter().flat_map(|row| row.problems()));
        problems.extend(self.bonds.problems());
        Ok(NodeStatus {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            ready: self.is_ready(),
            bypass: self.maps.bypass()?,
            pacer: self.features.pacer,
            attach: self.features.attach,
            bpf_dir: self.bpf_dir.0.clone(),
            attachments: rows.len(),
            limited: rows.iter().filter(|row| row.is_limited()).count(),
            mode,
            kubernetes,
            problems,
        })
    }
}
