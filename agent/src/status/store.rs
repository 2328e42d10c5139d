//! What the controller last found, for others to read without ever waiting for it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::sync::broadcast;
use tracing::{info, warn};
use weir_api::{
    condition::Condition,
    names::AttachmentId,
    node_config::{Mode, NodeConfig},
    rate::Direction,
    status::KubernetesStatus,
    text::Printable,
};

use super::{
    attachments::AttachmentSnapshot, counters::AgentCounters, events::PodEvent,
    link_counters::LinkCounters, pools::LinkSnapshot,
};
use crate::sync::lock;

/// A controller that has been silent for this long is stuck.
const MAX_SILENCE: Duration = Duration::from_secs(60);
/// The most that wait for the next round of Events.
const MAX_POD_EVENTS: usize = 1024;

/// What holds for the whole node.
#[derive(Debug, Default)]
pub struct Settings {
    /// The node config's mode, or the Node annotation's.
    pub mode: Mode,
    pub config: Arc<NodeConfig>,
    /// Of the file as it was last read, accepted or not.
    pub config_sha256: Option<String>,
    pub conditions: Vec<Condition>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Readiness {
    /// Some attachment that was there at the start has yet to be reconciled.
    Starting,
    /// There are attachments, and the agent can serve none of them.
    Failing,
    Ready,
}

pub struct StatusStore {
    pub counters: AgentCounters,
    pub link_counters: Arc<LinkCounters>,
    attachments: Mutex<BTreeMap<AttachmentId, Arc<AttachmentSnapshot>>>,
    settings: Mutex<Arc<Settings>>,
    kubernetes: Mutex<Option<KubernetesStatus>>,
    /// The shared links, and what is wrong with any.
    links: Mutex<(Vec<LinkSnapshot>, Vec<Condition>)>,
    advertising: Mutex<Option<Condition>>,
    pod_events: broadcast::Sender<PodEvent>,
    readiness: Mutex<Readiness>,
    heartbeat: Mutex<Instant>,
}

impl StatusStore {
    pub fn new() -> Result<Self> {
        Ok(Self {
            counters: AgentCounters::new()?,
            link_counters: Arc::new(LinkCounters::open()?),
            attachments: Mutex::default(),
            settings: Mutex::default(),
            kubernetes: Mutex::default(),
            links: Mutex::default(),
            advertising: Mutex::default(),
            pod_events: broadcast::Sender::new(MAX_POD_EVENTS),
            readiness: Mutex::new(Readiness::Starting),
            heartbeat: Mutex::new(Instant::now()),
        })
    }

    pub fn publish(&self, snapshot: AttachmentSnapshot) {
        let snapshot = Arc::new(snapshot);
        let old = lock(&self.attachments).insert(snapshot.status.id, snapshot.clone());
        snapshot.log_changes(old.as_deref());
    }

    pub fn withdraw(&self, id: AttachmentId) {
        lock(&self.attachments).remove(&id);
    }

    pub fn attachment(&self, id: AttachmentId) -> Option<Arc<AttachmentSnapshot>> {
        lock(&self.attachments).get(&id).cloned()
    }

    /// By namespace, pod and interface, and then oldest first.
    pub fn attachments(&self) -> Vec<Arc<AttachmentSnapshot>> {
        let mut all: Vec<_> = lock(&self.attachments).values().cloned().collect();
        all.sort_by(|a, b| a.order().cmp(&b.order()));
        all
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

    pub fn kubernetes(&self) -> Option<KubernetesStatus> {
        lock(&self.kubernetes).clone()
    }

    pub fn set_links(&self, links: Vec<LinkSnapshot>, conditions: Vec<Condition>) {
        let mut current = lock(&self.links);
        for link in links.iter().filter(|link| !current.0.contains(link)) {
            let [ingress, egress] = Direction::BOTH
                .map(|it| link.capacities[it].map_or("off".to_owned(), |rate| rate.to_string()));
            info!(link = %Printable(&link.name), %ingress, %egress, "sharing");
        }
        for condition in conditions.iter().filter(|it| !current.1.contains(it)) {
            warn!(reason = ?condition.reason, "{}", Printable(&condition.message));
        }
        *current = (links, conditions);
    }

    pub fn links(&self) -> (Vec<LinkSnapshot>, Vec<Condition>) {
        lock(&self.links).clone()
    }

    /// `problem` is why the Node's extended resources are not as they should be.
    pub fn set_advertising(&self, problem: Option<Condition>) {
        *lock(&self.advertising) = problem;
    }

    pub fn advertising(&self) -> Option<Condition> {
        lock(&self.advertising).clone()
    }

    /// It never waits.
    pub fn send_pod_event(&self, event: PodEvent) {
        // Without Kubernetes nobody listens.
        let _ = self.pod_events.send(event);
    }

    pub fn pod_events(&self) -> broadcast::Receiver<PodEvent> {
        self.pod_events.subscribe()
    }

    /// What is wrong with pods' limits now, each with the pod's UID if known.
    pub fn pod_warnings(&self) -> Vec<(Option<String>, PodEvent)> {
        let mut warnings = Vec::new();
        for snapshot in self.attachments() {
            for event in PodEvent::warnings(&snapshot.status) {
                warnings.push((snapshot.pod_uid.clone(), event));
            }
        }
        warnings
    }

    pub fn set_readiness(&self, readiness: Readiness) {
        *lock(&self.readiness) = readiness;
    }

    pub fn readiness(&self) -> Readiness {
        *lock(&self.readiness)
    }

    pub fn has_started(&self) -> bool {
        self.readiness() != Readiness::Starting
    }

    pub fn is_ready(&self) -> bool {
        self.readiness() == Readiness::Ready
    }

    pub fn heartbeat(&self) {
        *lock(&self.heartbeat) = Instant::now();
    }

    pub fn is_healthy(&self) -> bool {
        lock(&self.heartbeat).elapsed() < MAX_SILENCE
    }
}
