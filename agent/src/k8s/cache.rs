//! What the API server has shown, and how far it can be trusted.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
};

use tokio::sync::{
    Notify,
    watch::{Receiver, Ref, Sender},
};
use tracing::{info, warn};
use weir_api::{
    annotations::Annotations, names::PodName, status::KubernetesStatus, text::Printable,
    traffic_policy::Labels,
};
use weir_policy::cluster::{Cluster, PodInfo};

use super::object::{Key, Kind, Metadata, Object};
use crate::{controller::commands::ControllerHandle, status::store::StatusStore};

/// The methods that change it say whether anything that Weir reads has changed.
/// Most updates are to other fields.
#[derive(Debug)]
pub struct WatchCache {
    /// With every namespace, annotated or not.
    pub cluster: Cluster,
    has_saved_view: bool,
    /// By [`Kind`].
    states: [WatchState; 4],
}

#[derive(Debug, Default)]
struct WatchState {
    has_synced: bool,
    /// Whether changes arrive as they happen, as far as anyone can tell.
    is_current: bool,
    error: Option<String>,
    /// The resource version from which the watch resumes.
    version: String,
    /// Objects that were asked for by name, in a version that the watch has yet
    /// to reach. What it says of them until then is out of date.
    ahead: BTreeMap<Key, Object>,
}

/// Resource versions of one kind are decimal numbers that only grow. Where they
/// are anything else, no order is known.
fn is_older(version: &str, than: &str) -> bool {
    matches!((version.parse::<u128>(), than.parse::<u128>()), (Ok(a), Ok(b)) if a < b)
}

impl WatchCache {
    fn new(saved: Cluster) -> Self {
        let has_saved_view = saved != Cluster::default();
        let cluster = Cluster { departed: BTreeMap::new(), ..saved };
        Self { cluster, has_saved_view, states: Default::default() }
    }

    /// Whether every kind has been listed, however long ago.
    pub fn has_synced(&self) -> bool {
        self.states.iter().all(|state| state.has_synced)
    }

    fn is_connected(&self) -> bool {
        self.has_synced() && self.error().is_none()
    }

    /// Whether the API server answers, even if it refuses the policies.
    pub fn is_reachable(&self) -> bool {
        let works = |kind| kind == Kind::Policy || self.states[kind as usize].error.is_none();
        self.has_synced() && Kind::ALL.into_iter().all(works)
    }

    pub fn error(&self) -> Option<&str> {
        self.states.iter().find_map(|state| state.error.as_deref())
    }

    pub fn is_current(&self, kind: Kind) -> bool {
        self.states[kind as usize].is_current
    }

    pub fn version(&self, kind: Kind) -> &str {
        &self.states[kind as usize].version
    }

    pub fn pod(&self, name: &PodName, uid: Option<&str>) -> Option<&PodInfo> {
        self.cluster.pods.get(name).filter(|pod| pod.is(uid))
    }

    /// Whether the pod's object of this kind is here, and is kept up to date.
    pub fn covers(&self, kind: Kind, pod: &PodName, uid: Option<&str>) -> bool {
        let is_known = match kind {
            // No policy is a pod's own, so there is none to ask for by name.
            Kind::Policy => return self.states[kind as usize].has_synced,
            Kind::Node => true,
            Kind::Namespace => self.cluster.namespaces.contains_key(&pod.namespace),
            Kind::Pod => self.pod(pod, uid).is_some(),
        };
        is_known && self.is_current(kind)
    }

    /// Whether a first list says other things of an object than the saved view does. Of
    /// missing objects only a policy matters, since no other lifts a pod's limit.
    pub fn contradicts(&self, kind: Kind, objects: &[Object]) -> bool {
        let Cluster { policies, namespace_labels, .. } = &self.cluster;
        let differs = |object: &Object| {
            let Metadata { name, annotations, labels, uid, .. } = &object.metadata;
            // Labels are saved only while there are policies, and nothing empty is saved.
            let differs = |saved_annotations: Option<&Annotations>,
                           saved_labels: Option<&Labels>| {
                let is = |listed: &Labels, saved: Option<&Labels>| {
                    saved.map_or(listed.is_empty(), |it| it == listed)
                };
                !is(annotations, saved_annotations)
                    || (!policies.is_empty() && !is(labels, saved_labels))
            };
            match kind {
                Kind::Node => differs(Some(&self.cluster.node), Some(&self.cluster.node_labels)),
                Kind::Namespace => {
                    differs(self.cluster.namespaces.get(name), namespace_labels.get(name))
                }
                Kind::Pod => (self.pod(&object.pod_name(), Some(uid)))
                    .is_some_and(|saved| differs(Some(&saved.annotations), Some(&saved.labels))),
                Kind::Policy => object
                    .policy
                    .iter()
                    .flatten()
                    .any(|it| policies.get(name).map(Arc::as_ref) != Some(it)),
            }
        };
        let lacks_a_policy = kind == Kind::Policy && objects.len() < policies.len();
        self.has_saved_view && (lacks_a_policy || objects.iter().any(differs))
    }

    /// Puts a whole list in place in one step, so that no half of it is acted on.
    pub fn replace(&mut self, kind: Kind, objects: Vec<Object>, version: String) -> bool {
        match kind {
            Kind::Node => {}
            Kind::Namespace => {
                self.cluster.namespaces.clear();
                self.cluster.namespace_labels.clear();
            }
            Kind::Policy => {
                let listed: BTreeSet<_> = objects.iter().map(|it| &it.metadata.name).collect();
                self.cluster.policies.retain(|name, _| listed.contains(name));
                self.cluster.invalid_policies.clear();
            }
            Kind::Pod => self.cluster.pods.clear(),
        }
        self.advance(kind, version);
        let state = &mut self.states[kind as usize];
        state.has_synced = true;
        state.is_current = true;
        state.error = None;
        let ahead: Vec<_> = state.ahead.values().cloned().collect();
        for object in objects.into_iter().chain(ahead) {
            self.insert(kind, object);
        }
        true
    }

    /// Takes in a watch's new or modified object.
    pub fn apply(&mut self, kind: Kind, object: Object) -> bool {
        self.advance(kind, object.metadata.resource_version.clone());
        if self.states[kind as usize].ahead.contains_key(&object.key()) {
            return false;
        }
        self.insert(kind, object)
    }

    /// Takes in a watch's deleted object.
    pub fn delete(&mut self, kind: Kind, object: &Object) -> bool {
        self.advance(kind, object.metadata.resource_version.clone());
        if self.states[kind as usize].ahead.contains_key(&object.key()) {
            return false;
        }
        match kind {
            // Its pods run on, in the mode that they had.
            Kind::Node => false,
            Kind::Namespace => {
                let removed = self.cluster.namespaces.remove(&object.metadata.name);
                self.cluster.namespace_labels.remove(&object.metadata.name);
                removed.is_some_and(|annotations| !annotations.is_empty())
            }
            Kind::Policy => {
                self.cluster.policies.remove(&object.metadata.name);
                self.cluster.invalid_policies.remove(&object.metadata.name);
                true
            }
            Kind::Pod => self.cluster.pods.remove(&object.pod_name()).is_some(),
        }
    }

    /// Notes that the watch has shown every change up to `version`.
    pub fn advance(&mut self, kind: Kind, version: String) {
        let state = &mut self.states[kind as usize];
        state.ahead.retain(|_, object| is_older(&version, &object.metadata.resource_version));
        state.version = version;
    }

    /// Takes in an object that was asked for by name, unless the watch or another
    /// answer has overtaken it.
    pub fn apply_fetched(&mut self, kind: Kind, object: Object) -> bool {
        let state = &mut self.states[kind as usize];
        let version = &object.metadata.resource_version;
        let known = match state.ahead.get(&object.key()) {
            Some(other) => &other.metadata.resource_version,
            None => &state.version,
        };
        if version == known || is_older(version, known) {
            return false;
        }
        state.ahead.insert(object.key(), object.clone());
        self.insert(kind, object);
        true
    }

    /// Lets the other kinds go on without the policies, of which the known ones stay.
    pub fn go_without_policies(&mut self) -> bool {
        !mem::replace(&mut self.states[Kind::Policy as usize].has_synced, true)
    }

    /// Whether nothing but the policies keeps the controller from its first view.
    pub fn lacks_only_policies(&self) -> bool {
        Kind::ALL
            .into_iter()
            .all(|kind| kind == Kind::Policy || self.states[kind as usize].has_synced)
    }

    fn insert(&mut self, kind: Kind, object: Object) -> bool {
        let cluster = &mut self.cluster;
        let reads_labels = !cluster.policies.is_empty();
        match kind {
            Kind::Node => {
                let Metadata { annotations, labels, .. } = object.metadata;
                set(&mut cluster.node, annotations)
                    | (set(&mut cluster.node_labels, labels) && reads_labels)
            }
            // A new namespace without annotations concerns no node.
            Kind::Namespace => {
                let Metadata { name, annotations, labels, .. } = object.metadata;
                let old = cluster.namespace_labels.remove(&name).unwrap_or_default();
                let is_relabelled = reads_labels && old != labels;
                if !labels.is_empty() {
                    cluster.namespace_labels.insert(name.clone(), labels);
                }
                set(cluster.namespaces.entry(name).or_default(), annotations) | is_relabelled
            }
            Kind::Pod => {
                let (name, pod) = (object.pod_name(), object.into_pod());
                let is_changed = cluster.pods.get(&name) != Some(&pod);
                cluster.pods.insert(name, pod);
                is_changed
            }
            Kind::Policy => {
                let name = object.metadata.name;
                cluster.invalid_policies.remove(&name);
                match object.policy {
                    Some(Ok(policy)) => drop(cluster.policies.insert(name, Arc::new(policy))),
                    Some(Err(problem)) => drop(cluster.invalid_policies.insert(name, problem)),
                    None => {}
                }
                true
            }
        }
    }
}

/// Says whether that was a change.
fn set<T: PartialEq>(place: &mut T, value: T) -> bool {
    mem::replace(place, value) != *place
}

/// The cache as the tasks share it. It passes each change on to the controller
/// and to the status.
pub struct SharedCache {
    cache: Sender<WatchCache>,
    /// Ends the pause of every watch that is waiting to try again.
    pub retry_now: Notify,
    node_name: String,
    status: Arc<StatusStore>,
    controller: ControllerHandle,
}

impl SharedCache {
    pub fn new(
        saved: Cluster,
        node_name: String,
        status: Arc<StatusStore>,
        controller: ControllerHandle,
    ) -> Self {
        let cache = Sender::new(WatchCache::new(saved));
        let shared = Self { cache, retry_now: Notify::new(), node_name, status, controller };
        shared.update(|_| false);
        shared
    }

    pub fn borrow(&self) -> Ref<'_, WatchCache> {
        self.cache.borrow()
    }

    pub fn subscribe(&self) -> Receiver<WatchCache> {
        self.cache.subscribe()
    }

    /// `change` says whether the controller has anything new to learn. It hears
    /// nothing until every kind is listed: pods without their Node could be
    /// enforced in observe mode, and without their namespaces go uncapped.
    pub fn update(&self, change: impl FnOnce(&mut WatchCache) -> bool) {
        self.cache.send_modify(|cache| {
            let was_connected = cache.is_connected();
            if change(cache) && cache.has_synced() {
                self.controller.set_cluster(cache.cluster.clone());
            }
            if cache.is_connected() && !was_connected {
                info!(pods = cache.cluster.pods.len(), "connected to the API server");
            }
            self.status.set_kubernetes(KubernetesStatus {
                node: self.node_name.clone(),
                connected: cache.is_connected(),
                error: cache.error().map(str::to_owned),
            });
        });
    }

    pub fn set_current(&self, kind: Kind) {
        self.update(|cache| {
            let state = &mut cache.states[kind as usize];
            state.is_current = true;
            state.error = None;
            false
        });
    }

    /// Without a `cause`, nothing is reported unless the next attempt fails.
    pub fn set_interrupted(&self, kind: Kind, cause: Option<&str>) {
        let error = cause.map(|cause| format!("cannot watch {kind}: {}", Printable(cause)));
        self.update(|cache| {
            let state = &mut cache.states[kind as usize];
            if let Some(error) = &error
                && state.error.as_ref() != Some(error)
            {
                warn!("{error}; limits stay as they are");
            }
            state.is_current = false;
            state.error = error;
            false
        });
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const CAP: &str = "weir/max-egress-bandwidth";

    fn shop(version: u32, cap: &str) -> Object {
        let metadata = json!({
            "name": "shop", "resourceVersion": version.to_string(), "annotations": {CAP: cap},
        });
        serde_json::from_value(json!({"metadata": metadata})).unwrap()
    }

    fn cap(cache: &WatchCache) -> Option<&str> {
        Some(&cache.cluster.namespaces.get("shop")?[CAP])
    }

    #[test]
    fn a_fetched_object_stands_until_the_watch_reaches_it() {
        let (mut cache, kind) = (WatchCache::new(Cluster::default()), Kind::Namespace);
        assert!(cache.apply_fetched(kind, shop(10, "1M")));
        assert!(!cache.apply_fetched(kind, shop(9, "1G")));
        cache.replace(kind, vec![shop(6, "1G")], "7".to_owned());
        assert!(!cache.delete(kind, &shop(8, "1G")));
        assert!(!cache.apply(kind, shop(9, "1G")));
        assert_eq!((cap(&cache), cache.version(kind)), (Some("1M"), "9"));
        assert!(cache.apply(kind, shop(11, "2M")));
        assert_eq!(cap(&cache), Some("2M"));
    }

    #[test]
    fn a_late_answer_does_not_bring_back_a_deleted_object() {
        let (mut cache, kind) = (WatchCache::new(Cluster::default()), Kind::Namespace);
        cache.replace(kind, vec![shop(9, "1M")], "9".to_owned());
        assert!(cache.delete(kind, &shop(10, "1M")));
        assert!(!cache.apply_fetched(kind, shop(9, "1M")));
        assert_eq!(cap(&cache), None);
    }
}
