//! Taking in what the API server says.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::Reconciler;
use crate::cluster::{Cluster, ClusterFile};

/// How long a first start waits for the API server before it is ready without.
/// Until then the Node's mode is unknown, and a stock shaper stays where it is.
const FIRST_ANSWER: Duration = Duration::from_secs(10);

/// How far the reconciler's [`Cluster`] can be trusted.
#[derive(Default)]
pub struct Source {
    /// Absent without Kubernetes.
    file: Option<ClusterFile>,
    awaited_until: Option<Instant>,
    /// Whether the view is the API server's, and not the one from the file.
    pub is_live: bool,
}

impl Source {
    pub fn is_awaited(&self) -> bool {
        self.awaited_until.is_some_and(|deadline| Instant::now() < deadline)
    }
}

impl Reconciler {
    /// Starts from the view that the last agent had, and returns it. Call it
    /// before the first visit.
    pub fn expect_cluster(&mut self, node_name: &str) -> Cluster {
        let file = ClusterFile::new(&self.dirs.run(), node_name);
        match file.load() {
            Some(cluster) => self.cluster = Arc::new(cluster),
            None => self.source.awaited_until = Some(Instant::now() + FIRST_ANSWER),
        }
        self.source.file = Some(file);
        Cluster::clone(&self.cluster)
    }

    /// Whether a stock shaper may go: the Node's mode is known, if there is a
    /// Node, and the standard annotations are Weir's to enforce.
    pub(super) fn may_take_over(&self) -> bool {
        self.source.awaited_until.is_none() && self.config.current().standard_annotations
    }

    pub(super) fn take_cluster(&mut self, cluster: Cluster) {
        let records = self.entries.values().map(|entry| &entry.record);
        let cluster = cluster.succeeding(&self.cluster, records);
        if let Some(file) = &self.source.file
            && (cluster != *self.cluster || !self.source.is_live)
        {
            file.save(&cluster);
        }
        self.cluster = Arc::new(cluster);
        (self.source.is_live, self.source.awaited_until) = (true, None);
        self.replan();
        // Before the first tick, no record has been read to say which are in use.
        self.rescan();
        self.keep_uplinks();
        self.adopt();
    }
}
