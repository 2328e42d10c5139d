//! What the reconciler last found, for scrapes and `weirctl` to read without
//! ever waiting for it. Counters come from the maps at the moment of reading.

mod notice;
mod row;

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use tokio::sync::broadcast;
use weir_api::{
    names::{AttachmentId, PodName},
    node_config::{Mode, NodeConfig},
    paths::BpfDir,
    status::{AttachmentStatus, KubernetesStatus, Listing, NodeStatus},
};

pub use self::{
    notice::{Notice, Reason},
    row::{Fault, Row},
};
use crate::{
    bond::Board,
    kernel::{Features, Maps, Tables, monotonic_nanos},
    sync::lock,
    telemetry::Telemetry,
};

/// A reconciler that has been silent for this long is stuck.
const MAX_SILENCE: Duration = Duration::from_secs(60);

/// The most notices that wait for the next round of Events.
const MAX_NOTICES: usize = 1024;

/// What holds for the whole node.
#[derive(Debug, Default)]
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
    settings: Mutex<Arc<Settings>>,
    kubernetes: Mutex<Option<KubernetesStatus>>,
    notices: broadcast::Sender<Notice>,
    is_ready: AtomicBool,
    heartbeat: Mutex<Instant>,
}

impl View {
    pub fn new(maps: Maps, tables: Tables, features: Features, bpf_dir: BpfDir) -> Result<Self> {
        Ok(Self {
            telemetry: Telemetry::new()?,
            bonds: Arc::new(Board::new(tables)),
            rows: Mutex::default(),
            settings: Mutex::default(),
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
        *lock(&self.settings) = Arc::new(new);
    }

    pub fn settings(&self) -> Arc<Settings> {
        lock(&self.settings).clone()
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
        let settings = self.settings();
        let mut problems = settings.problems.clone();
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
            mode: settings.mode,
            kubernetes,
            problems,
        })
    }
}
