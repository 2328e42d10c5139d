//! Following the records' folder, for what the plugin did while it could not
//! tell the agent.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, SystemTime},
};

use tracing::warn;
use weir_api::{
    names::AttachmentId, paths::RunDir, record::Record, store::StoreError, text::Printable,
};

use super::{Entry, Reconciler};

/// File times are coarse, so a folder this fresh may change again unseen.
const SETTLING: Duration = Duration::from_secs(2);

/// Tells one version of a file from the next.
type Stamp = (u64, u64, SystemTime);

fn stamp(path: &Path) -> Option<Stamp> {
    let metadata = fs::metadata(path).ok()?;
    Some((metadata.ino(), metadata.len(), metadata.modified().ok()?))
}

pub struct Records {
    run_dir: RunDir,
    folder: Option<Stamp>,
    files: BTreeMap<AttachmentId, Option<Stamp>>,
    damaged: BTreeMap<AttachmentId, String>,
    unlisted: Option<String>,
    /// Attachments whose record has gone with no sign of a DEL.
    pub unrecorded: BTreeMap<AttachmentId, String>,
}

impl Records {
    pub fn new(run_dir: RunDir) -> Self {
        Self {
            run_dir,
            folder: None,
            files: BTreeMap::new(),
            damaged: BTreeMap::new(),
            unlisted: None,
            unrecorded: BTreeMap::new(),
        }
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.unlisted.iter().chain(self.damaged.values()).chain(self.unrecorded.values()).cloned()
    }

    /// Every record's ID, unless nothing has changed or the folder is unreadable.
    fn list_if_changed(&mut self) -> Option<BTreeSet<AttachmentId>> {
        let folder = stamp(&self.run_dir.records());
        let is_fresh =
            folder.is_some_and(|(.., modified)| modified.elapsed().is_ok_and(|age| age < SETTLING));
        if folder == self.folder
            && !is_fresh
            && self.unlisted.is_none()
            && self.unrecorded.is_empty()
        {
            return None;
        }
        self.folder = folder;
        let ids = self.run_dir.record_ids();
        self.unlisted = ids.as_ref().err().map(StoreError::to_string);
        Some(ids.ok()?.into_iter().collect())
    }

    fn has_changed(&self, id: AttachmentId) -> bool {
        self.files.get(&id) != Some(&stamp(&self.run_dir.record(id)))
    }

    fn load(&mut self, id: AttachmentId) -> Result<Option<Record>, String> {
        let path = self.run_dir.record(id);
        self.files.insert(id, stamp(&path));
        let loaded = match self.run_dir.load_record(id) {
            Ok(Some(record)) if record.id() != id => {
                Err(format!("{} is another attachment's", path.display()))
            }
            other => other.map_err(|error| Printable(&error.to_string()).to_string()),
        };
        match &loaded {
            Ok(_) => drop(self.damaged.remove(&id)),
            Err(cause) => {
                let problem = format!("{cause}; what is in the kernel for it stays until DEL");
                warn!("{problem}");
                self.damaged.insert(id, problem);
            }
        }
        loaded
    }
}

impl Reconciler {
    /// Takes in new and changed records, and lets go of what has none.
    pub(super) fn rescan(&mut self) {
        let Some(ids) = self.records.list_if_changed() else { return };
        for id in &ids {
            if self.records.has_changed(*id) {
                // A damaged record is among the problems now.
                let _ = self.reload(*id);
            }
        }
        self.records.files.retain(|id, _| ids.contains(id));
        self.records.damaged.retain(|id, _| ids.contains(id));

        let pinned =
            self.kernel.attachments().inspect_err(|error| warn!("{error:#}")).unwrap_or_default();
        let known: BTreeSet<_> = self.entries.keys().copied().chain(pinned).collect();
        self.records.unrecorded.clear();
        for id in known.difference(&ids) {
            let path = self.records.run_dir.record(*id);
            // The plugin may have written it since the folder was listed.
            if !matches!(path.try_exists(), Ok(false)) {
                continue;
            }
            if self.kernel.has_pin_dir(*id) {
                let problem = format!(
                    "{} is missing; what is in the kernel for it stays until DEL",
                    path.display()
                );
                self.records.unrecorded.insert(*id, problem);
            } else {
                self.drop_attachment(*id);
            }
        }
        self.overrides.retain(|id| ids.contains(&id) || self.records.unrecorded.contains_key(&id));
    }

    /// Reads one record, and says whether it exists.
    pub(super) fn reload(&mut self, id: AttachmentId) -> Result<bool, String> {
        let Some(record) = self.records.load(id)? else { return Ok(false) };
        let entry = self.entries.entry(id).or_insert_with(|| Entry::new(record.clone()));
        entry.is_released &= entry.record.created_micros == record.created_micros;
        entry.record = record;
        entry.hurry();
        Ok(true)
    }
}
