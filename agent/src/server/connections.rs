//! Bounds on a listener's clients.

use std::{collections::VecDeque, io, time::Duration};

use tokio::task::AbortHandle;
use tracing::warn;

/// Open connections. Past the limit the oldest is closed, so that silent
/// clients cannot keep a new one out.
pub struct Connections {
    tasks: VecDeque<AbortHandle>,
    limit: usize,
    lifetime: Duration,
}

impl Connections {
    pub const fn new(limit: usize, lifetime: Duration) -> Self {
        Self { tasks: VecDeque::new(), limit, lifetime }
    }

    pub fn spawn(&mut self, serve: impl Future<Output: Send> + Send + 'static) {
        self.tasks.retain(|task| !task.is_finished());
        if self.tasks.len() >= self.limit
            && let Some(oldest) = self.tasks.pop_front()
        {
            oldest.abort();
        }
        let limited = tokio::time::timeout(self.lifetime, serve);
        self.tasks.push_back(tokio::spawn(async move { drop(limited.await) }).abort_handle());
    }
}

/// Accepting fails when descriptors run out, and at once again if retried.
pub async fn back_off(error: io::Error) {
    warn!("cannot accept a connection: {error}");
    tokio::time::sleep(Duration::from_millis(100)).await;
}
