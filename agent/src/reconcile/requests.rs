//! Answers to the requests that change something.

use serde::Serialize;
use serde_json::Value;
use tracing::{info, warn};
use weir_api::{
    names::AttachmentId,
    protocol::{Refusal, RefusalKind, Request, Target},
    rate::Direction,
    status::AttachmentStatus,
};

use super::Reconciler;
use crate::{limits::Override, serve::failed};

fn encode(value: impl Serialize) -> Result<Value, Refusal> {
    serde_json::to_value(value).map_err(failed)
}

impl Reconciler {
    pub(super) fn answer(&mut self, request: Request) -> Result<Value, Refusal> {
        match request {
            Request::Apply { id } => encode(self.apply(id)?),
            Request::Release { id } => {
                self.entries.entry(id).and_modify(|entry| entry.is_released = true);
                self.overrides.retain(|other| other != id);
                self.records.unrecorded.remove(&id);
                encode(self.release(id).map_err(failed)?)
            }
            Request::Set { target, limits } => encode(self.set(&target, |chosen| {
                for direction in Direction::BOTH {
                    chosen[direction] = limits[direction].or(chosen[direction]);
                }
            })?),
            Request::Unset { target } => {
                encode(self.set(&target, |chosen| *chosen = Override::default())?)
            }
            Request::Bypass { on } => {
                warn!(on, "bypass changed");
                encode(self.kernel.maps.set_bypass(on).map_err(failed)?)
            }
            Request::Uplink { uplink, vlan, namespace } => {
                encode(self.grant_uplink(&uplink, vlan, &namespace)?)
            }
            Request::Failover { target, to } => encode(self.fail_over(&target, to.as_deref())?),
            Request::Status | Request::List | Request::Bonds | Request::Interfaces { .. } => {
                Err(RefusalKind::Failed.because("the socket answers this"))
            }
        }
    }

    fn apply(&mut self, id: AttachmentId) -> Result<AttachmentStatus, Refusal> {
        if !self.reload(id).map_err(|cause| RefusalKind::Failed.because(cause))? {
            let path = self.dirs.run().record(id);
            return Err(
                RefusalKind::Unknown.because(format!("there is no record {}", path.display()))
            );
        }
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.is_released = false;
        }
        self.visit(id).map_err(failed)?;
        self.view.attachment(id).map_err(failed)
    }

    fn set(
        &mut self,
        target: &Target,
        change: impl Fn(&mut Override),
    ) -> Result<Vec<AttachmentStatus>, Refusal> {
        let ids = self.find(target)?;
        self.overrides.change(&ids, change).map_err(failed)?;
        info!(pod = %target.pod, "limits changed by weirctl");
        let mut changed = Vec::new();
        for id in ids {
            self.entries.entry(id).and_modify(|entry| entry.hurry());
            self.visit(id).map_err(failed)?;
            changed.push(self.view.attachment(id).map_err(failed)?);
        }
        Ok(changed)
    }

    /// The named interface of a pod, or else all of them.
    pub(super) fn find(&self, target: &Target) -> Result<Vec<AttachmentId>, Refusal> {
        let of_pod: Vec<_> = (self.entries.values())
            .filter(|entry| entry.is_served() && entry.record.pod_name() == target.pod)
            .map(|entry| &entry.record)
            .collect();
        let ids: Vec<_> = (of_pod.iter())
            .filter(|record| target.interface.as_ref().is_none_or(|name| *name == record.interface))
            .map(|record| record.id())
            .collect();
        let names: Vec<_> = of_pod.iter().map(|record| record.interface.as_str()).collect();
        let message = match &target.interface {
            _ if !ids.is_empty() => return Ok(ids),
            Some(name) if !names.is_empty() => {
                format!("{} has no interface {name}; it has {}", target.pod, names.join(", "))
            }
            _ => format!("there is no pod {} on this node; `weirctl list` shows them", target.pod),
        };
        Err(RefusalKind::Unknown.because(message))
    }
}
