//! Noticing what something else has done to the attachments, without entering any pod.

use std::{collections::BTreeSet, thread, time::Duration};

use tracing::warn;
use weir_api::names::AttachmentId;
use weir_bpf::TcxWatch;
use weir_net::changes::{ChangeWatcher, Changes};

/// With the repair itself, within a second.
const INTERVAL: Duration = Duration::from_millis(600);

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
        loop {
            thread::sleep(INTERVAL);
            let hooks = self.tcx.poll();
            let changes = self.changes.as_mut().map(ChangeWatcher::read).unwrap_or_default();
            let drift = Drift { changes, hooks };
            if drift != Drift::default() {
                report(drift);
            }
        }
    }
}
