//! The agent's dealings with Kubernetes. Nothing else waits for them: with the
//! API server away, the last [`Cluster`] stands.

mod connect;
mod events;
mod ledger;
mod object;
mod taint;
mod watch;

use std::{sync::Arc, time::Duration};

use tokio::sync::watch::{Receiver, Sender};
use weir_api::{
    annotations::Annotations, names::PodName, paths::RunDir, protocol::Request,
    status::KubernetesStatus,
};

pub use self::connect::{Connection, KubeArgs};
use self::watch::{Kind, Seen};
use crate::{cluster::Cluster, reconcile::Inbox, view::View};

/// How long an ADD waits for the watch to show its pod. The plugin gives a pod
/// with no known limit one second in all.
const POD_PATIENCE: Duration = Duration::from_millis(600);

/// The running watch.
#[derive(Clone)]
pub struct Watch {
    seen: Receiver<Seen>,
    run_dir: RunDir,
}

/// Where the watch's news goes.
#[derive(Clone)]
struct Publisher {
    seen: Sender<Seen>,
    node_name: String,
    view: Arc<View>,
    inbox: Inbox,
}

impl Connection {
    /// `saved` answers questions about pods until the API server does.
    pub fn start(self, saved: Cluster, run_dir: RunDir, view: Arc<View>, inbox: Inbox) -> Watch {
        let Self { client, node_name, startup_taint } = self;
        let (sender, seen) = tokio::sync::watch::channel(Seen::starting_from(saved));
        let publisher =
            Publisher { seen: sender, node_name: node_name.clone(), view: view.clone(), inbox };
        publisher.update(|_| false);
        for kind in Kind::ALL {
            tokio::spawn(watch::follow(client.clone(), kind, publisher.clone()));
        }
        if let Some(key) = startup_taint {
            let (client, node_name) = (client.clone(), node_name.clone());
            tokio::spawn(taint::remove_when_ready(
                client,
                node_name,
                key,
                view.clone(),
                seen.clone(),
            ));
        }
        tokio::spawn(events::report(client, node_name, view, seen.clone()));
        Watch { seen, run_dir }
    }
}

impl Publisher {
    /// `change` says whether the reconciler has anything new to learn. It hears
    /// nothing until every kind is listed: pods without their Node could be
    /// enforced in observe mode, and without their namespaces go uncapped.
    fn update(&self, change: impl FnOnce(&mut Seen) -> bool) {
        self.seen.send_modify(|seen| {
            if change(seen) && seen.is_whole() {
                self.inbox.set_cluster(Cluster::clone(&seen.cluster));
            }
            self.view.set_kubernetes(KubernetesStatus {
                node: self.node_name.clone(),
                connected: seen.is_connected(),
                error: seen.error().map(str::to_owned),
            });
        });
    }
}

impl Watch {
    /// Holds up a request of an ADD until the reconciler has been told of the pod
    /// and its namespace, so that a cap holds from the first packet. The kubelet
    /// saw the pod earlier, so there is hardly ever a wait.
    pub async fn catch_up(&self, request: &Request) {
        let Some((pod, uid)) = self.pod_of(request) else { return };
        let mut seen = self.seen.clone();
        let caught_up = seen.wait_for(|seen| {
            let cluster = &seen.cluster;
            let is_known = cluster.pods.get(&pod).is_some_and(|facts| facts.is(uid.as_deref()))
                && cluster.namespaces.contains_key(&pod.namespace);
            (is_known && seen.is_whole()) || seen.error().is_some()
        });
        // What comes later is applied then.
        let _ = tokio::time::timeout(POD_PATIENCE, caught_up).await;
    }

    /// The pod's annotations, if the watch has shown it.
    pub fn annotations(&self, pod: &PodName, uid: Option<&str>) -> Option<Annotations> {
        let seen = self.seen.borrow();
        seen.cluster.pods.get(pod).filter(|facts| facts.is(uid)).map(|it| it.annotations.clone())
    }

    fn pod_of(&self, request: &Request) -> Option<(PodName, Option<String>)> {
        match request {
            Request::Interfaces { pod, pod_uid, .. } => Some((pod.clone()?, pod_uid.clone())),
            Request::Apply { id } => {
                let record = self.run_dir.load_record(*id).ok()??;
                // The primary interface has had the wait.
                record.parent.is_none().then_some((record.pod?, record.pod_uid))
            }
            _ => None,
        }
    }
}
