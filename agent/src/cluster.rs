//! What the API server says about this node, its pods and their namespaces.

use std::collections::BTreeMap;

use weir_api::{annotations::Annotations, names::PodName, record::Record};

/// Empty without Kubernetes. It holds only the annotations that Weir reads.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Cluster {
    pub node: Annotations,
    pub namespaces: BTreeMap<String, Annotations>,
    pub pods: BTreeMap<PodName, PodFacts>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PodFacts {
    pub uid: String,
    pub annotations: Annotations,
}

impl Cluster {
    /// The record's pod, and not a later one of the same name.
    pub fn pod_of(&self, record: &Record) -> Option<&PodFacts> {
        let pod = self.pods.get(record.pod.as_ref()?)?;
        record.pod_uid.as_ref().is_none_or(|uid| *uid == pod.uid).then_some(pod)
    }

    pub fn namespace_of(&self, record: &Record) -> Option<&Annotations> {
        self.namespaces.get(&record.pod.as_ref()?.namespace)
    }
}
