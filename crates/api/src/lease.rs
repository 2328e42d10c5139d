//! An address lease that the runtime will not release by itself, with all that
//! it takes to do so. It is kept in the state dir, to outlast a reboot.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    names::{AttachmentId, ContainerId, IfName},
    store::{self, StoreError, Versioned},
};

/// An IPAM plugin and what it is told on every call.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct IpamPlugin {
    pub program: PathBuf,
    /// Its standard input.
    pub config: String,
    pub cni_path: String,
    pub cni_args: String,
    pub timeout_seconds: u32,
    /// The root folder that it runs under.
    pub root: RootId,
}

/// Tells the host's root folder from a container's: its file system and inode.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RootId(pub u64, pub u64);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Lease {
    pub container_id: ContainerId,
    pub interface: IfName,
    pub plugin: IpamPlugin,
}

impl Versioned for Lease {
    const VERSION: u32 = 1;
}

impl Lease {
    pub fn id(&self) -> AttachmentId {
        AttachmentId::new(&self.container_id, &self.interface)
    }
}

/// The leases in a state dir.
#[derive(Debug, Clone)]
pub struct Leases(PathBuf);

impl Leases {
    pub fn in_state_dir(state_dir: &Path) -> Self {
        Self(state_dir.join("leases"))
    }

    pub fn dir(&self) -> &Path {
        &self.0
    }

    fn path(&self, id: AttachmentId) -> PathBuf {
        self.0.join(format!("{id}.json"))
    }

    pub fn ids(&self) -> Result<Vec<AttachmentId>, StoreError> {
        store::ids_in(&self.0)
    }

    pub fn load(&self, id: AttachmentId) -> Result<Option<Lease>, StoreError> {
        store::load(&self.path(id))
    }

    /// Returns once the lease is on disk, so that a power cut cannot lose it.
    pub fn save(&self, lease: &Lease) -> Result<(), StoreError> {
        let path = self.path(lease.id());
        store::save(&path, lease)?;
        let synced = [&path, &self.0].iter().try_for_each(|path| File::open(path)?.sync_all());
        synced.map_err(|cause| StoreError::Io { action: "write", path, cause })
    }

    pub fn remove(&self, id: AttachmentId) -> Result<(), StoreError> {
        store::remove(&self.path(id))
    }
}
