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
    condition::{Condition, Reason},
    names::AttachmentId,
    paths::RunDir,
    record::Record,
    store::StoreError,
    text::Printable,
};

/// File times are coarse, so a folder this fresh may change again unseen.
const SETTLING: Duration = Duration::from_secs(2);

/// Tells one version of a file from the next.
type Stamp = (u64, u64, SystemTime);

fn stamp(path: &Path) -> Option<Stamp> {
    let metadata = fs::metadata(path).ok()?;
    Some((metadata.ino(), metadata.len(), metadata.modified().ok()?))
}

/// The folder after a change.
pub struct Scan {
    pub ids: BTreeSet<AttachmentId>,
    pub changed: Vec<Record>,
}

pub struct Records {
    run_dir: RunDir,
    folder: Option<Stamp>,
    files: BTreeMap<AttachmentId, Option<Stamp>>,
    damaged: BTreeMap<AttachmentId, String>,
    unlisted: Option<String>,
    /// Attachments whose record has gone with no sign of a DEL.
    missing: BTreeSet<AttachmentId>,
}

impl Records {
    pub fn new(run_dir: RunDir) -> Self {
        Self {
            run_dir,
            folder: None,
            files: BTreeMap::new(),
            damaged: BTreeMap::new(),
            unlisted: None,
            missing: BTreeSet::new(),
        }
    }

    pub fn conditions(&self) -> Vec<Condition> {
        let damaged = self.unlisted.iter().chain(self.damaged.values());
        let mut conditions: Vec<_> =
            damaged.map(|it| Condition::new(Reason::DamagedRecord, it)).collect();
        for id in &self.missing {
            let path = self.run_dir.record(*id);
            let message = format!(
                "{} is missing; what is in the kernel for it stays until DEL",
                path.display()
            );
            conditions.push(Condition::new(Reason::MissingRecord, message));
        }
        conditions
    }

    pub fn has_damaged(&self) -> bool {
        !self.damaged.is_empty()
    }

    /// Reads the new and changed records. `None` if there is nothing to learn.
    pub fn scan(&mut self) -> Option<Scan> {
        let ids = self.list_if_changed()?;
        let mut changed = Vec::new();
        for id in &ids {
            if self.has_changed(*id) {
                // A damaged record is among the conditions now.
                changed.extend(self.load(*id).ok().flatten());
            }
        }
        self.files.retain(|id, _| ids.contains(id));
        self.damaged.retain(|id, _| ids.contains(id));
        self.missing.clear();
        Some(Scan { ids, changed })
    }

    /// The plugin may have written or removed it since the last scan.
    pub fn is_absent(&self, id: AttachmentId) -> bool {
        matches!(self.run_dir.record(id).try_exists(), Ok(false))
    }

    pub fn set_missing(&mut self, id: AttachmentId, is_missing: bool) {
        if is_missing {
            self.missing.insert(id);
        } else {
            self.missing.remove(&id);
        }
    }

    /// Every record's ID, unless nothing has changed or the folder is unreadable.
    fn list_if_changed(&mut self) -> Option<BTreeSet<AttachmentId>> {
        let folder = stamp(&self.run_dir.records());
        let is_fresh =
            folder.is_some_and(|(.., modified)| modified.elapsed().is_ok_and(|age| age < SETTLING));
        if folder == self.folder && !is_fresh && self.unlisted.is_none() && self.missing.is_empty()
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

    pub fn load(&mut self, id: AttachmentId) -> Result<Option<Record>, String> {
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
