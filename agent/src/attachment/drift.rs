//! Noticing what something else has done to the attachments, without entering any pod.

use std::{
    collections::BTreeSet,
    thread,
    time::{Duration, Instant},
};

use tracing::warn;
use weir_api::names::AttachmentId;
use weir_bpf::TcxWatch;
use weir_net::changes::{ChangeWatcher, Changes};

/// How often tcx links are polled. With the repair itself, within a second.
const INTERVAL: Duration = Duration::from_millis(600);
/// How long another program gets to finish a change that netlink has announced. It also
/// bounds how often a pod can make the agent look.
const SETTLING_TIME: Duration = Duration::from_millis(100);

/// Where something may be out of place.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Drift {
    pub changes: Changes,
    /// The attachments and uplinks with a tcx link that is detached or displaced.
    pub hooks: BTreeSet<AttachmentId>,
}

pub struct DriftWatcher {
    changes: Option<ChangeWatcher>,
    tcx: TcxWatch,
}

impl DriftWatcher {
    pub fn open(tcx: TcxWatch) -> Self {
        let changes = ChangeWatcher::open().inspect_err(|error| {
            warn!("{error}; a deleted qdisc comes back only with the next resync")
        });
        Self { changes: changes.ok(), tcx }
    }

    /// It needs a thread of its own, since polling waits for RTNL.
    pub fn run(mut self, report: impl Fn(Drift)) {
        let mut next_poll = Instant::now() + INTERVAL;
        loop {
            if let Some(changes) = &self.changes {
                changes.wait(next_poll.saturating_duration_since(Instant::now() + SETTLING_TIME));
            }
            thread::sleep(SETTLING_TIME);
            let mut hooks = BTreeSet::new();
            if Instant::now() >= next_poll {
                hooks = self.tcx.poll();
                next_poll = Instant::now() + INTERVAL;
            }
            let changes = self.changes.as_mut().map(ChangeWatcher::read).unwrap_or_default();
            let drift = Drift { changes, hooks };
            if drift != Drift::default() {
                report(drift);
            }
        }
    }
}
