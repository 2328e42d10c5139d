//! What the API server says about this node, its pods and their namespaces.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use serde::{Deserialize, Serialize};
use weir_api::{
    annotations::Annotations,
    names::{AttachmentId, PodName},
    rate::PerDirection,
    record::Record,
    sharing::Guarantee,
    traffic_policy::{Labels, TrafficPolicy},
};

use crate::{annotated::Annotated, keys::Object};

/// Every namespace has its name in this label, so it is not kept.
pub const NAMESPACE_NAME_LABEL: &str = "kubernetes.io/metadata.name";
/// A tenant may put a megabyte of labels on each pod, so only the first by name are kept. One
/// more than this is kept, to show that there were too many.
pub const MAX_POD_LABELS: usize = 256;
/// The node's key in [`Cluster::last_good`]. No namespace has a slash in its name.
const NODE: &str = "/";

/// Empty without Kubernetes. Of the annotations, it holds only those that are meant for Weir.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Cluster {
    pub node: Annotations,
    pub namespaces: BTreeMap<String, Annotations>,
    pub pods: BTreeMap<PodName, PodInfo>,
    /// The last that was known of pods that have left the API but still run, as
    /// after `kubectl delete --force`.
    pub departed: BTreeMap<AttachmentId, PodInfo>,
    /// By namespace, and for the node: what each key that has a bad value had before.
    pub last_good: BTreeMap<String, Annotations>,
    /// By name. One that cannot be read is as it last could be.
    pub policies: BTreeMap<String, Arc<TrafficPolicy>>,
    /// What is wrong with each such policy.
    pub invalid_policies: BTreeMap<String, String>,
    pub node_labels: Labels,
    /// Of those that have any.
    pub namespace_labels: BTreeMap<String, Labels>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodInfo {
    /// The UID that the runtime sends. A static pod's is not its mirror's.
    pub uid: String,
    pub annotations: Annotations,
    /// What each key that has a bad value had before.
    #[serde(skip_serializing_if = "Annotations::is_empty")]
    pub last_good: Annotations,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// Empty while the pod has no sandbox.
    pub addresses: Vec<IpAddr>,
    pub host_network: bool,
    pub is_terminating: bool,
    /// What its containers request together, until it has finished.
    pub guarantees: PerDirection<Guarantee>,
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

    /// The pod's annotations: the API server's once it has answered, until then the runtime's.
    pub(crate) fn of_pod<'a>(&'a self, record: &'a Record) -> Annotated<'a> {
        let pod = self.pod_of(record);
        Annotated {
            object: Object::Pod,
            annotations: Some(pod.map_or(&record.limits.annotations, |pod| &pod.annotations)),
            last_good: pod.map(|pod| &pod.last_good),
        }
    }

    pub(crate) fn of_namespace(&self, record: &Record) -> Annotated<'_> {
        let last_good = record.pod.as_ref().and_then(|pod| self.last_good.get(&pod.namespace));
        Annotated { object: Object::Namespace, annotations: self.namespace_of(record), last_good }
    }

    pub(crate) fn of_node(&self) -> Annotated<'_> {
        Annotated {
            object: Object::Node,
            annotations: Some(&self.node),
            last_good: self.last_good.get(NODE),
        }
    }

    fn namespace_of(&self, record: &Record) -> Option<&Annotations> {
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
            if let Some(pod) =
                record.pod.as_ref().filter(|it| !self.namespaces.contains_key(&it.namespace))
                && let Some(labels) = old.namespace_labels.get(&pod.namespace)
            {
                self.namespace_labels.insert(pod.namespace.clone(), labels.clone());
            }
            if let (Some(pod), Some(known)) = (&record.pod, old.namespace_of(record)) {
                self.namespaces.entry(pod.namespace.clone()).or_insert_with(|| known.clone());
            }
        }
        self.namespaces.retain(|_, annotations| !annotations.is_empty());
        self.keep_good_values(old);
        if self.policies.is_empty() {
            // Nothing reads them, and they would be saved at each change.
            self.node_labels.clear();
            self.namespace_labels.clear();
            self.pods.values_mut().for_each(|pod| pod.labels.clear());
        }
        self
    }

    fn keep_good_values(&mut self, old: &Self) {
        let earlier = [Some(&old.node), old.last_good.get(NODE)];
        self.last_good = [(NODE.to_owned(), last_good(Object::Node, &self.node, earlier))].into();
        for (name, annotations) in &self.namespaces {
            let earlier = [old.namespaces.get(name), old.last_good.get(name)];
            self.last_good.insert(name.clone(), last_good(Object::Namespace, annotations, earlier));
        }
        self.last_good.retain(|_, kept| !kept.is_empty());
        for (name, pod) in &mut self.pods {
            let known = old.pods.get(name).filter(|known| known.uid == pod.uid);
            let earlier = [known.map(|it| &it.annotations), known.map(|it| &it.last_good)];
            pod.last_good = last_good(Object::Pod, &pod.annotations, earlier);
        }
    }
}

/// For each key with a bad value in `now`, the first good value among `earlier`.
fn last_good(object: Object, now: &Annotations, earlier: [Option<&Annotations>; 2]) -> Annotations {
    let mut kept = Annotations::new();
    for (key, _) in now.iter().filter(|(key, value)| object.refuses(key, value)) {
        let mut values = earlier.into_iter().filter_map(|it| it?.get(key));
        if let Some(good) = values.find(|value| !object.refuses(key, value)) {
            kept.insert(key.clone(), good.clone());
        }
    }
    kept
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
