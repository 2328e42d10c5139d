//! The record of an installation.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use weir_api::store::{self, StoreError, Versioned};

use crate::binary::Alias;

/// What `weir-agent install` put where. A running agent keeps it so, and
/// `uninstall` undoes it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Setup {
    /// The release that installed the plugin. No other repairs it, or an old
    /// agent would undo an upgrade.
    pub release: String,
    pub bin_dirs: Vec<PathBuf>,
    pub aliases: Vec<Alias>,
    /// `None` after `--no-conflist`.
    pub conf_dir: Option<PathBuf>,
}

impl Versioned for Setup {
    const VERSION: u32 = 1;
}

impl Setup {
    /// `None` where `install` has not run.
    pub fn load(state_dir: &Path) -> Result<Option<Self>, StoreError> {
        store::load(&Self::path(state_dir))
    }

    pub fn save(&self, state_dir: &Path) -> Result<(), StoreError> {
        store::save_synced(&Self::path(state_dir), self)
    }

    pub fn remove(state_dir: &Path) -> Result<(), StoreError> {
        store::remove(&Self::path(state_dir))
    }

    fn path(state_dir: &Path) -> PathBuf {
        state_dir.join("install.json")
    }
}
