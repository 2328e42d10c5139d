//! Where Weir keeps things on a node.

use std::path::{Path, PathBuf};

use crate::{
    names::AttachmentId,
    record::Record,
    store::{self, StoreError},
};

pub const DEFAULT_RUN_DIR: &str = "/run/weir";
pub const DEFAULT_STATE_DIR: &str = "/var/lib/weir";
pub const DEFAULT_BPF_DIR: &str = "/sys/fs/bpf/weir";

/// The folder that the plugin, the agent and `weirctl` share. It lasts until
/// the next reboot.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RunDir(pub PathBuf);

impl RunDir {
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The agent's root-only socket.
    pub fn socket(&self) -> PathBuf {
        self.0.join("agent.sock")
    }

    /// Holds [`crate::store::AgentDirs`].
    pub fn agent_dirs(&self) -> PathBuf {
        self.0.join("agent.json")
    }

    /// Holds [`crate::node_config::LastGood`].
    pub fn last_good_config(&self) -> PathBuf {
        self.0.join("last-good-config.json")
    }

    pub fn records(&self) -> PathBuf {
        self.0.join("attachments")
    }

    pub fn record(&self, id: AttachmentId) -> PathBuf {
        self.records().join(format!("{id}.json"))
    }

    /// The attachments that have a record, readable or not.
    pub fn record_ids(&self) -> Result<Vec<AttachmentId>, StoreError> {
        store::ids_in(&self.records())
    }

    pub fn load_record(&self, id: AttachmentId) -> Result<Option<Record>, StoreError> {
        store::load(&self.record(id))
    }

    pub fn save_record(&self, record: &Record) -> Result<(), StoreError> {
        store::save(&self.record(record.id()), record)
    }

    pub fn remove_record(&self, id: AttachmentId) -> Result<(), StoreError> {
        store::remove(&self.record(id))
    }
}

/// The agent's folder in the BPF file system.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BpfDir(pub PathBuf);

impl BpfDir {
    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn maps(&self) -> PathBuf {
        self.0.join("maps")
    }

    pub fn map(&self, name: &str) -> PathBuf {
        self.maps().join(name)
    }

    pub fn all_links(&self) -> PathBuf {
        self.0.join("links")
    }

    /// Every link pinned for one attachment. Removing the folder detaches them.
    pub fn links(&self, id: AttachmentId) -> PathBuf {
        self.all_links().join(id.to_string())
    }
}
