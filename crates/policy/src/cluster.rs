//! What the API server says about this node, its pods and their namespaces.

use std::{collections::BTreeMap, net::IpAddr};

use serde::{Deserialize, Serialize};
use weir_api::{
    annotations::Annotations,
    names::{AttachmentId, PodName},
    record::Record,
};

/// Empty without Kubernetes. It holds only the annotations that Weir reads.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Cluster {
    pub node: Annotations,
    pub namespaces: BTreeMap<String, Annotations>,
    pub pods: BTreeMap<PodName, PodInfo>,
    /// The last that was known of pods that have left the API but still run, as
    /// after `kubectl delete --force`.
    pub departed: BTreeMap<AttachmentId, PodInfo>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodInfo {
    /// The UID that the runtime sends. A static pod's is not its mirror's.
    pub uid: String,
    pub annotations: Annotations,
    /// Empty while the pod has no sandbox.
    pub addresses: Vec<IpAddr>,
    pub host_network: bool,
    pub is_terminating: bool,
}

impl Cluster {
    /// The record's pod, and not a later one of the same name.
    pub fn pod_of(&self, record: &Record) -> Option<&PodInfo> {
        let departed = self.departed.get(&record.id());
        departed
            .filter(|pod| pod.is(record.pod_uid.as_deref()))
            .or_else(|| self.live_pod_of(record))
    }

    /// The record's pod, if the API still has it.
    pub fn live_pod_of(&self, record: &Record) -> Option<&PodInfo> {
        self.pods.get(record.pod.as_ref()?).filter(|pod| pod.is(record.pod_uid.as_deref()))
    }

    pub fn namespace_of(&self, record: &Record) -> Option<&Annotations> {
        self.namespaces.get(&record.pod.as_ref()?.namespace)
    }

    /// Takes over from `old` whatever `records` need and the API no longer has,
    /// so that deleting an object lifts no limit from a pod that still runs.
    pub fn succeeding<'a>(mut self, old: &Self, records: impl Iterator<Item = &'a Record>) -> Self {
        for record in records {
            if let Some(known) = old.pod_of(record)
                && self.live_pod_of(record).is_none_or(|live| live.uid != known.uid)
            {
                self.departed.insert(record.id(), known.clone());
            }
            if let (Some(pod), Some(known)) = (&record.pod, old.namespace_of(record)) {
                self.namespaces.entry(pod.namespace.clone()).or_insert_with(|| known.clone());
            }
        }
        self.namespaces.retain(|_, annotations| !annotations.is_empty());
        self
    }
}

impl PodInfo {
    /// Some runtimes send no UID, and then the name has to do.
    pub fn is(&self, uid: Option<&str>) -> bool {
        uid.is_none_or(|uid| uid == self.uid)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn record(uid: Option<&str>) -> Record {
        serde_json::from_value(json!({
            "containerId": "c1", "interface": "eth0", "network": "n", "createdMicros": 1,
            "netns": {"path": "/run/netns/a", "cookie": 1}, "phase": "ready",
            "kind": {"type": "chained"}, "pod": {"namespace": "shop", "name": "web"}, "podUid": uid,
        }))
        .unwrap()
    }

    fn cluster(uid: &str, cap: Option<&str>) -> Cluster {
        let cap = cap.map(|cap| ("weir/max-egress-bandwidth".to_owned(), cap.to_owned()));
        let pod = PodInfo { uid: uid.into(), ..PodInfo::default() };
        Cluster {
            namespaces: [("shop".to_owned(), cap.into_iter().collect())].into(),
            pods: [("shop/web".parse().unwrap(), pod)].into(),
            ..Cluster::default()
        }
    }

    #[test]
    fn facts_last_as_long_as_the_attachment() {
        for record in [record(Some("first")), record(None)] {
            let records = || [&record].into_iter();
            let gone = Cluster::default().succeeding(&cluster("first", Some("1M")), records());
            assert_eq!(gone.pod_of(&record).unwrap().uid, "first");
            assert_eq!(gone.namespace_of(&record).unwrap().len(), 1);

            let replaced = cluster("second", None).succeeding(&gone, records());
            assert_eq!(replaced.pod_of(&record).unwrap().uid, "first");
            assert_eq!(replaced.namespace_of(&record), None, "the cap was taken off");

            assert_eq!(Cluster::default().succeeding(&gone, [].into_iter()), Cluster::default());
        }
    }
}
