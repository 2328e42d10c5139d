//! Following this Node, its pods, and the namespaces.

use std::{
    collections::BTreeMap,
    error::Error,
    hash::{BuildHasher, RandomState},
    pin::pin,
    time::{Duration, Instant},
};

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use kube::{
    Api, Client,
    api::ApiResource,
    runtime::watcher::{self, Event},
};
use tracing::{info, warn};
use weir_api::text::Printable;

use super::{Publisher, object::Object};
use crate::cluster::Cluster;

/// How long one request watches. It bounds how long a dead connection goes unseen.
pub const WATCH_SECONDS: u32 = 60;
const MIN_PAUSE: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_secs(30);
/// The API server's word for a watch that has fallen too far behind.
const GONE: u16 = 410;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Node,
    Namespaces,
    Pods,
}

/// What the three watches have shown.
#[derive(Debug)]
pub struct Seen {
    /// With every namespace, annotated or not.
    pub cluster: Cluster,
    /// By [`Kind`].
    states: [State; 3],
}

#[derive(Debug, Default)]
struct State {
    was_listed: bool,
    /// Why what is known may be stale.
    error: Option<String>,
}

impl Seen {
    pub fn starting_from(saved: Cluster) -> Self {
        let cluster = Cluster { departed: BTreeMap::new(), ..saved };
        Self { cluster, states: Default::default() }
    }

    /// Whether every kind has been listed, however long ago.
    pub fn is_whole(&self) -> bool {
        self.states.iter().all(|state| state.was_listed)
    }

    pub fn is_connected(&self) -> bool {
        self.is_whole() && self.error().is_none()
    }

    pub fn error(&self) -> Option<&str> {
        self.states.iter().find_map(|state| state.error.as_deref())
    }
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Node, Self::Namespaces, Self::Pods];

    pub fn api(self, client: Client) -> Api<Object> {
        let resource = match self {
            Self::Node => ApiResource::erase::<Node>(&()),
            Self::Namespaces => ApiResource::erase::<Namespace>(&()),
            Self::Pods => ApiResource::erase::<Pod>(&()),
        };
        Api::all_with(client, &resource)
    }

    const fn noun(self) -> &'static str {
        match self {
            Self::Node => "the Node",
            Self::Namespaces => "namespaces",
            Self::Pods => "pods",
        }
    }

    fn config(self, node_name: &str) -> watcher::Config {
        let config = watcher::Config::default().timeout(WATCH_SECONDS);
        match self {
            Self::Node => config.fields(&format!("metadata.name={node_name}")),
            Self::Namespaces => config,
            Self::Pods => config.fields(&format!("spec.nodeName={node_name}")),
        }
    }

    /// Says whether anything that Weir reads has changed. Most updates are to
    /// other fields.
    fn apply(self, cluster: &mut Cluster, object: Object) -> bool {
        fn put<K: Ord, V: PartialEq>(map: &mut BTreeMap<K, V>, key: K, value: V) -> bool {
            let is_new = map.get(&key) != Some(&value);
            map.insert(key, value);
            is_new
        }

        match self {
            Self::Node => {
                std::mem::replace(&mut cluster.node, object.into_annotations()) != cluster.node
            }
            Self::Namespaces => {
                put(&mut cluster.namespaces, object.name(), object.into_annotations())
            }
            Self::Pods => put(&mut cluster.pods, object.pod_name(), object.into_pod()),
        }
    }

    fn delete(self, cluster: &mut Cluster, object: &Object) -> bool {
        match self {
            // Its pods run on, in the mode that they had.
            Self::Node => false,
            Self::Namespaces => cluster.namespaces.remove(&object.name()).is_some(),
            Self::Pods => cluster.pods.remove(&object.pod_name()).is_some(),
        }
    }

    /// Puts a whole list in place in one step, so that no half of it is acted on.
    fn replace(self, seen: &mut Seen, objects: Vec<Object>) {
        match self {
            Self::Node => {}
            Self::Namespaces => seen.cluster.namespaces.clear(),
            Self::Pods => seen.cluster.pods.clear(),
        }
        for object in objects {
            self.apply(&mut seen.cluster, object);
        }
        seen.states[self as usize] = State { was_listed: true, error: None };
    }
}

/// Lists and watches one kind for ever.
pub(super) async fn follow(client: Client, kind: Kind, publisher: Publisher) {
    let api = kind.api(client);
    let mut pause = MIN_PAUSE;
    loop {
        let started = Instant::now();
        let cause = watch_until_error(api.clone(), kind, &publisher).await;
        let error = format!("cannot watch {}: {}", kind.noun(), Printable(&cause));
        publisher.update(|seen| {
            if seen.states[kind as usize].error.replace(error.clone()).as_ref() != Some(&error) {
                warn!("{error}; limits stay as they are");
            }
            false
        });
        if started.elapsed() > MAX_PAUSE {
            pause = MIN_PAUSE;
        }
        tokio::time::sleep(jittered(pause)).await;
        pause = (pause * 2).min(MAX_PAUSE);
    }
}

/// A resumed watch gives no sign that it works, so each error is followed by a
/// new list, which does.
async fn watch_until_error(api: Api<Object>, kind: Kind, publisher: &Publisher) -> String {
    let mut events = pin!(watcher::watcher(api, kind.config(&publisher.node_name)));
    let mut listed = Vec::new();
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(object)) => listed.push(object),
            Ok(Event::InitDone) if kind == Kind::Node && listed.is_empty() => {
                return format!("there is no Node {}; check --node-name", publisher.node_name);
            }
            Ok(Event::InitDone) => publisher.update(|seen| {
                let was_connected = seen.is_connected();
                kind.replace(seen, std::mem::take(&mut listed));
                if seen.is_connected() && !was_connected {
                    info!(pods = seen.cluster.pods.len(), "connected to the API server");
                }
                true
            }),
            Ok(Event::Apply(new)) => publisher.update(|seen| kind.apply(&mut seen.cluster, new)),
            Ok(Event::Delete(old)) => publisher.update(|seen| kind.delete(&mut seen.cluster, &old)),
            // The watcher lists again by itself.
            Err(watcher::Error::WatchError(status)) if status.code == GONE => {
                tokio::time::sleep(MIN_PAUSE).await;
            }
            Err(error) => return describe(&error),
        }
    }
    "the watch has ended".to_owned()
}

/// The API server's own message, or else the root cause: the layers between say
/// nothing that an operator can use.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    match (error.downcast_ref::<kube::Error>(), error.source()) {
        (Some(kube::Error::Api(status)), _) => status.message.clone(),
        (_, Some(source)) => describe(source),
        (_, None) => error.to_string(),
    }
}

/// Between half and all of `pause`, so that nodes do not come back in step.
pub fn jittered(pause: Duration) -> Duration {
    let share = RandomState::new().hash_one(()) as f64 / u64::MAX as f64;
    pause.mul_f64(0.5 + share / 2.0)
}
