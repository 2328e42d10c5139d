//! The controller's view of the cluster, and its copy on disk. An agent that restarts
//! while the API server is away would otherwise fall back on what the runtime said at
//! ADD, and lift caps.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use tracing::warn;
use weir_api::{
    annotations::{Annotations, INTERFACES},
    names::{AttachmentId, PodName},
    paths::RunDir,
    record::Record,
    store::{self, Versioned},
    traffic_policy::{Labels, TrafficPolicy},
};
use weir_policy::cluster::{Cluster, PodInfo};

/// A longer `weir/interfaces` is left out, so that a few pods cannot fill the
/// file. Only an ADD reads it, and no limit depends on it.
const MAX_INTERFACES_BYTES: usize = 4 << 10;

/// How long a first start waits for the API server before it is ready without.
/// Until then the Node's mode is unknown, and a stock shaper stays where it is.
const FIRST_ANSWER: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Source {
    /// The API server has never answered on this node.
    Awaited {
        until: Instant,
    },
    /// The last agent's view, or an empty one without Kubernetes.
    Saved,
    Live,
}

pub struct ClusterState {
    current: Arc<Cluster>,
    source: Source,
    /// Absent without Kubernetes.
    file: Option<ClusterFile>,
}

impl ClusterState {
    /// Without a `node_name` there is no Kubernetes.
    pub fn load(run_dir: &RunDir, node_name: Option<&str>, now: Instant) -> Self {
        let file = node_name.map(|name| ClusterFile::new(run_dir, name));
        let (current, source) = match file.as_ref().map(ClusterFile::load) {
            Some(None) => (Cluster::default(), Source::Awaited { until: now + FIRST_ANSWER }),
            saved => (saved.flatten().unwrap_or_default(), Source::Saved),
        };
        Self { current: Arc::new(current), source, file }
    }

    pub const fn current(&self) -> &Arc<Cluster> {
        &self.current
    }

    /// Whether the API server's first answer is still worth waiting for.
    pub fn is_awaited(&self, now: Instant) -> bool {
        matches!(self.source, Source::Awaited { until } if now < until)
    }

    /// Whether the Node's annotations are known, if there is a Node.
    pub const fn is_known(&self) -> bool {
        !matches!(self.source, Source::Awaited { .. })
    }

    pub fn is_live(&self) -> bool {
        self.source == Source::Live
    }

    /// Takes in the API server's view, keeping what `records` need and it has lost.
    pub fn replace<'a>(&mut self, cluster: Cluster, records: impl Iterator<Item = &'a Record>) {
        let cluster = cluster.succeeding(&self.current, records);
        if let Some(file) = &self.file
            && (cluster != *self.current || !self.is_live())
        {
            file.save(&cluster);
        }
        self.current = Arc::new(cluster);
        self.source = Source::Live;
    }
}

pub struct ClusterFile {
    path: PathBuf,
    node_name: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Saved {
    node_name: String,
    node: Annotations,
    namespaces: BTreeMap<String, Annotations>,
    pods: Vec<(PodName, PodInfo)>,
    departed: BTreeMap<AttachmentId, PodInfo>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    last_good: BTreeMap<String, Annotations>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    policies: BTreeMap<String, Arc<TrafficPolicy>>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    invalid_policies: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    node_labels: Labels,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    namespace_labels: BTreeMap<String, Labels>,
}

impl Versioned for Saved {
    const VERSION: u32 = 1;
}

impl ClusterFile {
    pub const FILE: &str = "cluster.json";

    pub fn new(run_dir: &RunDir, node_name: &str) -> Self {
        Self { path: run_dir.path().join(Self::FILE), node_name: node_name.to_owned() }
    }

    pub fn load(&self) -> Option<Cluster> {
        let loaded = store::load::<Saved>(&self.path)
            .inspect_err(|error| warn!("the last view of the cluster is lost: {error}"));
        let saved = loaded.ok()?.filter(|saved| saved.node_name == self.node_name)?;
        Some(Cluster {
            node: saved.node,
            namespaces: saved.namespaces,
            pods: saved.pods.into_iter().collect(),
            departed: saved.departed,
            last_good: saved.last_good,
            policies: saved.policies,
            invalid_policies: saved.invalid_policies,
            node_labels: saved.node_labels,
            namespace_labels: saved.namespace_labels,
        })
    }

    pub fn save(&self, cluster: &Cluster) {
        let mut cluster = cluster.clone();
        for pod in cluster.pods.values_mut().chain(cluster.departed.values_mut()) {
            (pod.annotations)
                .retain(|key, value| key != INTERFACES || value.len() <= MAX_INTERFACES_BYTES);
        }
        let saved = Saved {
            node_name: self.node_name.clone(),
            node: cluster.node,
            namespaces: cluster.namespaces,
            pods: cluster.pods.into_iter().collect(),
            departed: cluster.departed,
            last_good: cluster.last_good,
            policies: cluster.policies,
            invalid_policies: cluster.invalid_policies,
            node_labels: cluster.node_labels,
            namespace_labels: cluster.namespace_labels,
        };
        if let Err(error) = store::save(&self.path, &saved) {
            warn!("{error}");
        }
    }
}
