//! Limits from `weirctl set`. They outlast the agent, but not their pod.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};
use tracing::warn;
use weir_api::{
    names::AttachmentId,
    paths::RunDir,
    record::Record,
    store::{self, StoreError, Versioned},
};
use weir_policy::limits::Override;

pub struct Overrides {
    path: PathBuf,
    stored: Stored,
}

#[derive(Default, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Stored {
    attachments: BTreeMap<AttachmentId, Override>,
}

impl Versioned for Stored {
    const VERSION: u32 = 1;
}

impl Overrides {
    pub const FILE: &str = "overrides.json";

    pub fn load(run_dir: &RunDir) -> Self {
        let path = run_dir.path().join(Self::FILE);
        let stored = store::load(&path)
            .inspect_err(|error| warn!("limits from weirctl set are lost: {error}"));
        Self { stored: stored.ok().flatten().unwrap_or_default(), path }
    }

    pub fn get(&self, record: &Record) -> Override {
        self.stored.attachments.get(&record.id()).copied().unwrap_or_default()
    }

    /// Changes nothing unless the change could be saved.
    pub fn change(
        &mut self,
        ids: &[AttachmentId],
        change: impl Fn(&mut Override),
    ) -> Result<(), StoreError> {
        let mut next = self.stored.clone();
        ids.iter().for_each(|id| change(next.attachments.entry(*id).or_default()));
        next.attachments.retain(|_, chosen| *chosen != Override::default());
        self.save(&next)?;
        self.stored = next;
        Ok(())
    }

    /// Forgets the overrides of attachments that have ended.
    pub fn retain(&mut self, is_alive: impl Fn(AttachmentId) -> bool) {
        let before = self.stored.attachments.len();
        self.stored.attachments.retain(|id, _| is_alive(*id));
        if self.stored.attachments.len() != before
            && let Err(error) = self.save(&self.stored)
        {
            warn!("{error}");
        }
    }

    fn save(&self, stored: &Stored) -> Result<(), StoreError> {
        if stored.attachments.is_empty() {
            store::remove(&self.path)
        } else {
            store::save(&self.path, stored)
        }
    }
}
