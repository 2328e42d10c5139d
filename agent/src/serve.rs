//! The agent's two doors: a root-only socket, and read-only HTTP.

pub mod http;
mod interfaces;
mod metrics;
pub mod socket;

use std::{collections::VecDeque, io, sync::Arc, time::Duration};

use tokio::task::AbortHandle;
use tracing::warn;
use weir_api::protocol::{Refusal, RefusalKind};

use crate::{k8s::Watch, reconcile::Inbox, view::View};

/// The most clients of one door. Together they stay under the usual limit of
/// 1,024 descriptors.
const MAX_CONNECTIONS: usize = 256;

/// What answers requests on the socket.
#[derive(Clone)]
pub struct Service {
    pub view: Arc<View>,
    pub inbox: Inbox,
    /// Absent without Kubernetes.
    pub watch: Option<Watch>,
}

pub fn failed(error: impl Into<anyhow::Error>) -> Refusal {
    RefusalKind::Failed.because(format!("{:#}", error.into()))
}

/// Open connections. Past the limit the oldest is closed, so that silent
/// clients cannot keep a new one out.
#[derive(Default)]
struct Connections(VecDeque<AbortHandle>);

impl Connections {
    /// Serves a connection for at most `lifetime`.
    fn spawn(&mut self, lifetime: Duration, serve: impl Future<Output: Send> + Send + 'static) {
        self.0.retain(|task| !task.is_finished());
        if self.0.len() >= MAX_CONNECTIONS {
            self.0.pop_front().iter().for_each(AbortHandle::abort);
        }
        let task = tokio::spawn(async move { drop(tokio::time::timeout(lifetime, serve).await) });
        self.0.push_back(task.abort_handle());
    }
}

/// Accepting fails when descriptors run out, and at once again if retried.
async fn back_off(error: io::Error) {
    warn!("cannot accept a connection: {error}");
    tokio::time::sleep(Duration::from_millis(100)).await;
}
