//! The last view, on disk. An agent that restarts while the API server is away
//! would otherwise fall back on what the runtime said at ADD, and lift caps.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};
use tracing::warn;
use weir_api::{
    annotations::{Annotations, INTERFACES},
    names::{AttachmentId, PodName},
    paths::RunDir,
    store::{self, Versioned},
};

use super::{Cluster, PodFacts};

/// A longer `weir/interfaces` is left out, so that a few pods cannot fill the
/// file. Only an ADD reads it, and no limit depends on it.
const MAX_INTERFACES_BYTES: usize = 4 << 10;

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
    pods: Vec<(PodName, PodFacts)>,
    departed: BTreeMap<AttachmentId, PodFacts>,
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
        let Saved { node, namespaces, pods, departed, .. } =
            loaded.ok()?.filter(|saved| saved.node_name == self.node_name)?;
        Some(Cluster { node, namespaces, pods: pods.into_iter().collect(), departed })
    }

    pub fn save(&self, cluster: &Cluster) {
        let Cluster { node, namespaces, mut pods, mut departed } = cluster.clone();
        for pod in pods.values_mut().chain(departed.values_mut()) {
            (pod.annotations)
                .retain(|key, value| key != INTERFACES || value.len() <= MAX_INTERFACES_BYTES);
        }
        let (node_name, pods) = (self.node_name.clone(), pods.into_iter().collect());
        let saved = Saved { node_name, node, namespaces, pods, departed };
        if let Err(error) = store::save(&self.path, &saved) {
            warn!("{error}");
        }
    }
}
