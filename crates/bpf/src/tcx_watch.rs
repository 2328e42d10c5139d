//! Noticing that a tcx link has been detached or displaced. The kernel sends no
//! event for either, so the links are polled.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    os::fd::AsFd,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use weir_api::names::AttachmentId;
use weir_dataplane::maps::Hook;
use weir_net::{link::IfIndex, tc::filter::TcAttachType};

use crate::sys::{self, Position};

/// An attachment, one of its hooks, and which of the hook's instances.
pub(crate) type HookKey = (AttachmentId, Hook, usize);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Check {
    OnHost {
        link: IfIndex,
        side: TcAttachType,
        position: Position,
        program: u32,
    },
    /// Its place among other programs can be read only from inside the pod, which
    /// costs too much for a poll.
    InPod {
        link_id: u32,
    },
}

impl Check {
    fn passes(self) -> io::Result<bool> {
        Ok(match self {
            Self::OnHost { link, side, position, program } => {
                position.holds(program, &sys::query_tcx(link, side)?)
            }
            Self::InPod { link_id } => {
                sys::link_info(sys::open_link(link_id)?.as_fd())?.link.0 != 0
            }
        })
    }
}

/// Its clones share one set of links.
#[derive(Clone, Default)]
pub struct TcxWatch(Arc<Mutex<BTreeMap<HookKey, Check>>>);

impl TcxWatch {
    fn checks(&self) -> MutexGuard<'_, BTreeMap<HookKey, Check>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn insert(&self, key: HookKey, check: Check) {
        self.checks().insert(key, check);
    }

    pub(crate) fn remove(&self, key: HookKey) {
        self.checks().remove(&key);
    }

    pub(crate) fn remove_all(&self, id: AttachmentId) {
        self.checks().retain(|(attachment, ..), _| *attachment != id);
    }

    /// The attachments with a link that is out of place. Each such link is reported
    /// once. Every check waits for RTNL, and the thread must be in the host's namespace.
    pub fn poll(&self) -> BTreeSet<AttachmentId> {
        let checks: Vec<_> = self.checks().iter().map(|(key, check)| (*key, *check)).collect();
        let mut broken = BTreeSet::new();
        for (key, check) in checks {
            if check.passes().unwrap_or(false) {
                continue;
            }
            // It may have been replaced or removed on purpose meanwhile.
            let mut current = self.checks();
            if current.get(&key) == Some(&check) {
                current.remove(&key);
                broken.insert(key.0);
            }
        }
        broken
    }
}
