//! How the rest of the agent reaches the reconciler's thread.

use std::sync::mpsc;

use serde_json::Value;
use tokio::sync::oneshot;
use weir_api::protocol::{Refusal, RefusalKind, Request};
use weir_dataplane::maps::Slot;

use crate::cluster::Cluster;

pub(super) enum Command {
    Request(Request, oneshot::Sender<Result<Value, Refusal>>),
    Wake(Slot),
    Cluster(Cluster),
}

#[derive(Clone)]
pub struct Inbox(mpsc::Sender<Command>);

impl Inbox {
    pub(super) fn new() -> (Self, mpsc::Receiver<Command>) {
        let (sender, receiver) = mpsc::channel();
        (Self(sender), receiver)
    }

    pub async fn request(&self, request: Request) -> Result<Value, Refusal> {
        let (reply, answer) = oneshot::channel();
        self.send(Command::Request(request, reply));
        answer.await.unwrap_or_else(|_| Err(RefusalKind::Failed.because("weir-agent is stopping")))
    }

    /// Has an attachment visited soon.
    pub fn wake(&self, slot: Slot) {
        self.send(Command::Wake(slot));
    }

    /// Replaces the view of the cluster, ahead of any later request.
    pub fn set_cluster(&self, cluster: Cluster) {
        self.send(Command::Cluster(cluster));
    }

    fn send(&self, command: Command) {
        // If the reconciler is gone, the process is about to be.
        let _ = self.0.send(command);
    }
}
