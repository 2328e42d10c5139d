//! Limits, classes and guarantees from `weirctl set`. They outlast the agent, but not their pod.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use tracing::{info, warn};
use weir_api::{
    names::AttachmentId,
    paths::RunDir,
    rate::{Limit, PerDirection},
    record::Record,
    sharing::ShareTerms,
    store::{self, StoreError, Versioned},
};
use weir_policy::limits::Override;

use super::commands::OverrideChange;

pub struct Overrides {
    path: PathBuf,
    clock: BootClock,
    stored: Stored,
}

/// Turns an [`Instant`] into the time since boot, which a later agent understands too.
#[derive(Debug, Clone, Copy)]
pub struct BootClock {
    at: Instant,
    uptime: Duration,
}

impl BootClock {
    pub fn read(now: Instant) -> Self {
        Self { at: now, uptime: Duration::from_nanos(weir_bpf::monotonic_nanos().unwrap_or(0)) }
    }

    fn millis(self, now: Instant) -> u64 {
        (self.uptime + now.saturating_duration_since(self.at)).as_millis() as u64
    }
}

#[derive(Default, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Stored {
    attachments: BTreeMap<AttachmentId, PerDirection<Option<Limit>>>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    shares: BTreeMap<AttachmentId, ShareTerms>,
    /// Overrides from `--for`. They outrank the lasting ones, and no two set the same field.
    /// Release 0.1.0 ignores this key, so a rollback ends them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    temporary: Vec<Temporary>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Temporary {
    attachment: AttachmentId,
    chosen: Override,
    /// Since boot.
    until_millis: u64,
}

impl Stored {
    fn lasting(&self, id: AttachmentId) -> Override {
        Override {
            limits: self.attachments.get(&id).copied().unwrap_or_default(),
            share: self.shares.get(&id).copied().unwrap_or_default(),
        }
    }

    fn get(&self, id: AttachmentId) -> Override {
        let own = self.temporary.iter().filter(|it| it.attachment == id);
        own.fold(self.lasting(id), |all, it| it.chosen.or(all))
    }

    fn change(&mut self, id: AttachmentId, change: OverrideChange, now_millis: u64) {
        for earlier in self.temporary.iter_mut().filter(|it| it.attachment == id) {
            earlier.chosen = match change {
                OverrideChange::Set(chosen) | OverrideChange::SetFor(chosen, _) => {
                    earlier.chosen.without(chosen)
                }
                OverrideChange::Unset => Override::default(),
            };
        }
        let Override { limits, share } = match change {
            OverrideChange::Set(chosen) => chosen.or(self.lasting(id)),
            OverrideChange::Unset => Override::default(),
            OverrideChange::SetFor(chosen, span) => {
                let until_millis = now_millis + span.as_millis() as u64;
                self.temporary.push(Temporary { attachment: id, chosen, until_millis });
                self.lasting(id)
            }
        };
        self.attachments.insert(id, limits);
        self.shares.insert(id, share);
        self.attachments.retain(|_, limits| *limits != PerDirection::default());
        self.shares.retain(|_, share| !share.is_empty());
        self.temporary.retain(|it| it.chosen != Override::default());
    }

    fn len(&self) -> usize {
        self.attachments.len() + self.shares.len() + self.temporary.len()
    }
}

impl Versioned for Stored {
    const VERSION: u32 = 1;
}

impl Overrides {
    pub const FILE: &str = "overrides.json";

    pub fn load(run_dir: &RunDir, clock: BootClock) -> Self {
        let path = run_dir.path().join(Self::FILE);
        let stored = store::load(&path)
            .inspect_err(|error| warn!("limits from weirctl set are lost: {error}"));
        Self { stored: stored.ok().flatten().unwrap_or_default(), path, clock }
    }

    pub fn get(&self, record: &Record) -> Override {
        self.stored.get(record.id())
    }

    /// Changes nothing unless the change could be saved.
    pub fn change(
        &mut self,
        ids: &[AttachmentId],
        change: OverrideChange,
        now: Instant,
    ) -> Result<(), StoreError> {
        let mut next = self.stored.clone();
        for id in ids {
            next.change(*id, change, self.clock.millis(now));
        }
        self.save(&next)?;
        self.stored = next;
        Ok(())
    }

    /// Ends the overrides whose time is up, and says whether there were any.
    pub fn expire(&mut self, now: Instant) -> bool {
        let (before, now_millis) = (self.stored.len(), self.clock.millis(now));
        for ended in self.stored.temporary.extract_if(.., |it| it.until_millis <= now_millis) {
            info!(attachment = %ended.attachment, "the time of a weirctl set is up");
        }
        self.save_if_shorter(before)
    }

    /// Forgets the overrides of attachments that have ended.
    pub fn retain(&mut self, is_alive: impl Fn(AttachmentId) -> bool) {
        let before = self.stored.len();
        self.stored.attachments.retain(|id, _| is_alive(*id));
        self.stored.shares.retain(|id, _| is_alive(*id));
        self.stored.temporary.retain(|it| is_alive(it.attachment));
        self.save_if_shorter(before);
    }

    fn save_if_shorter(&self, before: usize) -> bool {
        let is_shorter = self.stored.len() != before;
        if is_shorter && let Err(error) = self.save(&self.stored) {
            warn!("{error}");
        }
        is_shorter
    }

    fn save(&self, stored: &Stored) -> Result<(), StoreError> {
        if stored.len() == 0 { store::remove(&self.path) } else { store::save(&self.path, stored) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limits(ingress: &str, egress: &str) -> Override {
        let limits = PerDirection { ingress: ingress.parse().ok(), egress: egress.parse().ok() };
        Override { limits, ..Override::default() }
    }

    #[test]
    fn what_was_set_before_holds_again_when_the_time_is_up() {
        let dir = tempfile::tempdir().unwrap();
        let (run_dir, id, start) =
            (RunDir(dir.path().into()), AttachmentId([1; 16]), Instant::now());
        let (secs, clock) = (Duration::from_secs, BootClock { at: start, uptime: Duration::ZERO });
        let mut overrides = Overrides::load(&run_dir, clock);
        for change in [
            OverrideChange::Set(limits("", "5M")),
            OverrideChange::SetFor(limits("1M", "unlimited"), secs(60)),
            OverrideChange::SetFor(limits("2M", ""), secs(90)),
        ] {
            overrides.change(&[id], change, start).unwrap();
        }

        // The next agent starts 50 seconds later.
        let mut overrides = Overrides::load(&run_dir, BootClock { at: start, uptime: secs(50) });
        for (after, holds) in
            [(9, limits("2M", "unlimited")), (10, limits("2M", "5M")), (40, limits("", "5M"))]
        {
            assert_eq!(overrides.expire(start + secs(after)), after != 9);
            assert_eq!(overrides.stored.get(id), holds, "after {after} s");
        }

        let temporary = OverrideChange::SetFor(limits("1M", "1M"), secs(60));
        for (later, holds) in [
            (OverrideChange::Set(limits("", "7M")), limits("1M", "7M")),
            (OverrideChange::Unset, limits("", "")),
        ] {
            overrides.change(&[id], temporary, start).unwrap();
            overrides.change(&[id], later, start).unwrap();
            assert_eq!(overrides.stored.get(id), holds);
        }
    }
}
