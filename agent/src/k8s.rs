//! The agent's dealings with Kubernetes. Only an ADD waits for them, and not for
//! long: with the API server away, the last [`Cluster`] stands.

mod backoff;
mod cache;
mod client;
mod event_limiter;
mod events;
mod lookup;
mod object;
pub mod resources;
mod taint;
mod watch;

use std::sync::Arc;

use weir_api::{annotations::Annotations, names::PodName, paths::RunDir, protocol::Request};
use weir_policy::cluster::Cluster;

pub use self::client::{Connection, KubeArgs};
use self::{cache::SharedCache, lookup::Lookup, object::Kind, watch::Reflector};
use crate::{
    controller::commands::ControllerHandle, dirs::Dirs, status::store::StatusStore,
    supervisor::Supervisor,
};

/// The running watch.
#[derive(Clone)]
pub struct Watch {
    cache: Arc<SharedCache>,
    lookup: Arc<Lookup>,
    run_dir: RunDir,
}

impl Watch {
    /// Spawns every task of this module. `saved` answers questions about pods
    /// until the API server does.
    pub fn start(
        supervisor: &Supervisor,
        connection: Connection,
        saved: Cluster,
        dirs: &Dirs,
        status: Arc<StatusStore>,
        controller: ControllerHandle,
    ) -> Self {
        let Connection { api, startup_taint } = connection;
        let cache =
            Arc::new(SharedCache::new(saved, api.node_name.clone(), status.clone(), controller));

        for kind in Kind::ALL {
            supervisor.spawn_task("watch", Reflector::new(api.clone(), kind, cache.clone()).run());
        }
        let events = events::report(api.clone(), status.clone(), cache.subscribe());
        supervisor.spawn_task("Event sender", events);
        let marker = resources::marker(&dirs.state_dir);
        let resources =
            resources::advertise(api.clone(), status.clone(), cache.subscribe(), marker);
        supervisor.spawn_task("resource advertiser", resources);
        if let Some(key) = startup_taint {
            // This one is meant to end.
            tokio::spawn(taint::remove_when_ready(api.clone(), key, status, cache.subscribe()));
        }

        Self { lookup: Arc::new(Lookup::new(api, cache.clone())), cache, run_dir: dirs.run() }
    }

    /// Holds up a request of an ADD until the controller has been told of the pod
    /// and its namespace, so that their limits hold from the first packet.
    pub async fn catch_up(&self, request: &Request) {
        if let Some((pod, uid)) = self.pod_of(request).await {
            self.lookup.catch_up(&pod, uid.as_deref()).await;
        }
    }

    /// The pod's annotations, if the API server has shown it.
    pub fn annotations(&self, pod: &PodName, uid: Option<&str>) -> Option<Annotations> {
        Some(self.cache.borrow().pod(pod, uid)?.annotations.clone())
    }

    async fn pod_of(&self, request: &Request) -> Option<(PodName, Option<String>)> {
        match request {
            Request::Interfaces { pod, pod_uid, .. } => Some((pod.clone()?, pod_uid.clone())),
            Request::Apply { id } => {
                let (run_dir, id) = (self.run_dir.clone(), *id);
                let loaded = tokio::task::spawn_blocking(move || run_dir.load_record(id)).await;
                // The controller reports a record that cannot be read.
                let Ok(Ok(Some(record))) = loaded else { return None };
                if record.parent.is_some() {
                    // The primary interface has had the wait.
                    return None;
                }
                Some((record.pod?, record.pod_uid))
            }
            _ => None,
        }
    }
}
