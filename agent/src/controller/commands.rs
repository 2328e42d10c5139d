//! How the rest of the agent reaches the controller's thread.

use std::{
    sync::{Arc, Mutex, mpsc},
    time::Duration,
};

use tokio::sync::oneshot;
use weir_api::{
    bond::VlanId,
    bond_status::{BondListing, BondTarget},
    names::{AttachmentId, UplinkName},
    protocol::{Refusal, Target, UplinkGrant},
};
use weir_dataplane::maps::Slot;
use weir_policy::{cluster::Cluster, limits::Override};

use crate::{attachment::drift::Drift, bond::manager::DrainChange, sync::lock};

pub type Reply<T> = oneshot::Sender<Result<T, Refusal>>;

/// Holds a view of the cluster until the controller takes it, or a newer one replaces it.
pub type LatestCluster = Arc<Mutex<Option<Cluster>>>;

/// What `weirctl set` or `unset` asks for.
#[derive(Debug, Clone, Copy)]
pub enum OverrideChange {
    Set(Override),
    SetFor(Override, Duration),
    Unset,
}

pub enum Command {
    /// Answered once the limits are in force.
    Apply(AttachmentId, Reply<()>),
    Release(AttachmentId, Reply<()>),
    /// The reply lists what it was about.
    Override {
        target: Target,
        change: OverrideChange,
        reply: Reply<Vec<AttachmentId>>,
    },
    Bypass(bool, Reply<()>),
    Uplink {
        uplink: UplinkName,
        vlan: Option<VlanId>,
        namespace: String,
        reply: Reply<UplinkGrant>,
    },
    Failover {
        target: BondTarget,
        to: Option<String>,
        reply: Reply<BondListing>,
    },
    Drain {
        target: BondTarget,
        link: String,
        change: DrainChange,
        reply: Reply<BondListing>,
    },
    /// The slot's ingress comes by a path that misses the host end.
    NeedsQueue(Slot),
    Drift(Drift),
    Cluster(LatestCluster),
}

#[derive(Clone)]
pub struct ControllerHandle {
    commands: mpsc::Sender<Command>,
    cluster: LatestCluster,
}

impl ControllerHandle {
    pub fn new() -> (Self, mpsc::Receiver<Command>) {
        let (commands, receiver) = mpsc::channel();
        (Self { commands, cluster: LatestCluster::default() }, receiver)
    }

    pub fn send(&self, command: Command) {
        // If the controller is gone, the process is about to be.
        let _ = self.commands.send(command);
    }

    pub async fn call<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> Result<T, Refusal> {
        let (reply, answer) = oneshot::channel();
        self.send(command(reply));
        answer.await.unwrap_or_else(|_| Err(Refusal::failed("weir-agent is stopping")))
    }

    /// Replaces the view of the cluster, ahead of any later command.
    pub fn set_cluster(&self, cluster: Cluster) {
        let mut latest = lock(&self.cluster);
        if latest.replace(cluster).is_none() {
            self.send(Command::Cluster(self.cluster.clone()));
        }
    }
}
