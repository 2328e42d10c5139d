//! Taking a pod over from the stock `bandwidth` plugin.
//!
//! Only what was there when Weir first saw the interface is removed, and only
//! once: whatever comes later, or comes back, has an owner that still runs.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracing::{info, warn};
use weir_api::{
    condition::Effect,
    names::AttachmentId,
    node_config::Mode,
    paths::RunDir,
    rate::{Direction, PerDirection},
    record::{Kind, Record},
    store::{self, Versioned},
};
use weir_net::{
    link::LinkHandle,
    netlink::Netlink,
    tc::bandwidth_plugin::{self, BandwidthShaper},
};
use weir_policy::limits::Plan;
use weir_wiring::endpoint::Endpoint;

use super::apply::{Applied, Stage};

/// The stock shapers that are still to be replaced. In observe mode that may be
/// weeks and many restarts away.
pub struct Takeover {
    path: PathBuf,
    stored: Stored,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Stored {
    attachments: BTreeMap<AttachmentId, PerDirection<bool>>,
    /// The plugin's ifbs that no longer get packets. Its CHECK looks for them, so each stays
    /// until its pod ends. The plugin may have left the chain by then.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    ifbs: BTreeMap<AttachmentId, String>,
}

impl Versioned for Stored {
    const VERSION: u32 = 1;
}

impl Takeover {
    pub const FILE: &str = "stock-shapers.json";

    pub fn load(run_dir: &RunDir) -> Self {
        let path = run_dir.path().join(Self::FILE);
        let stored = store::load(&path).inspect_err(|error| warn!("{error}"));
        Self { stored: stored.ok().flatten().unwrap_or_default(), path }
    }

    /// Notes what is on an interface that Weir has not touched yet.
    pub fn survey(&mut self, record: &Record, endpoint: &Endpoint<'_>) {
        let is_another_plugins = matches!(record.kind, Kind::Chained | Kind::Adopted);
        let Some(end) = endpoint.host_end().filter(|_| is_another_plugins) else { return };
        match bandwidth_plugin::find(end.netlink, end.link) {
            Ok(BandwidthShaper { tbf, ifb }) => {
                self.set(record.id(), PerDirection { ingress: tbf, egress: ifb.is_some() });
            }
            Err(error) => warn!(pod = %record.pod_name(), "{error}"),
        }
    }

    pub fn is_pending(&self, id: AttachmentId) -> bool {
        self.stored.attachments.contains_key(&id)
    }

    /// Runs `apply`, and again after each part of a stock shaper that it makes
    /// needless. So egress is never without a limit, and ingress, where both
    /// want the same root qdisc, only between two steps. Without a `plan`
    /// nothing is removed.
    pub fn around(
        &mut self,
        record: &Record,
        endpoint: &Endpoint<'_>,
        plan: Option<&Plan>,
        stage: Stage,
        mut apply: impl FnMut(Stage) -> Result<Applied>,
    ) -> Result<Applied> {
        let mut outcome = apply(stage)?;
        let (Some(plan), Some(end)) =
            (plan.filter(|it| it.mode == Mode::Enforce), endpoint.host_end())
        else {
            return Ok(outcome);
        };
        // Egress first: on kernels without tcx, its `ingress` qdisc is in the way.
        for direction in [Direction::Egress, Direction::Ingress] {
            let mut left = self.stored.attachments.get(&record.id()).copied().unwrap_or_default();
            let is_uncovered = direction == Direction::Egress
                && outcome.conditions.iter().any(|it| {
                    it.direction == Some(direction)
                        && it.reason.effect() == Some(Effect::NotEnforced)
                });
            // With no word on this direction, the stock limit may be from static keys.
            if !left[direction] || plan.directions[direction].source.is_none() || is_uncovered {
                continue;
            }
            if direction == Direction::Egress
                && let Some(ifb) = bandwidth_plugin::find(end.netlink, end.link)?.ifb
            {
                self.stored.ifbs.insert(record.id(), ifb.name);
                self.save();
            }
            remove(end, direction)?;
            let applied = apply(Stage::Full);
            info!(pod = %record.pod_name(), %direction, "replaced the stock plugin's shaper");
            left[direction] = false;
            self.set(record.id(), left);
            // What the second pass made is no repair.
            outcome = Applied { created: outcome.created, ..applied? };
        }
        Ok(outcome)
    }

    pub fn release(&mut self, id: AttachmentId, host: &Netlink) -> Result<()> {
        self.set(id, PerDirection::default());
        if let Some(ifb) = self.stored.ifbs.get(&id) {
            bandwidth_plugin::remove_ifb(host, ifb)?;
            self.stored.ifbs.remove(&id);
            self.save();
        }
        Ok(())
    }

    fn set(&mut self, id: AttachmentId, left: PerDirection<bool>) {
        let has_changed = if left.ingress || left.egress {
            self.stored.attachments.insert(id, left) != Some(left)
        } else {
            self.stored.attachments.remove(&id).is_some()
        };
        if has_changed {
            self.save();
        }
    }

    fn save(&self) {
        let saved = if self.stored.attachments.is_empty() && self.stored.ifbs.is_empty() {
            store::remove(&self.path)
        } else {
            store::save(&self.path, &self.stored)
        };
        saved.unwrap_or_else(|error| warn!("{error}"));
    }
}

fn remove(end: LinkHandle<'_>, direction: Direction) -> weir_net::Result<()> {
    match direction {
        Direction::Egress => bandwidth_plugin::remove_egress(end.netlink, end.link),
        Direction::Ingress => bandwidth_plugin::remove_ingress(end.netlink, end.link),
    }
}
