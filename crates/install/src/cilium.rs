//! The configs that Cilium sets aside when it has `cni.exclusive`.
//!
//! No runtime reads them. But Cilium's chaining copies from them, and an operator
//! may rename them back.

use std::path::{Path, PathBuf};

use crate::{
    InstallError,
    config_file::{has_extension, is_list, is_lone, paths_in},
};

const EXTENSION: &str = "cilium_bak";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SetAside {
    pub path: PathBuf,
    /// Where it was before.
    pub former: PathBuf,
}

pub fn set_aside(dir: &Path) -> Result<Vec<SetAside>, InstallError> {
    let mut files = Vec::new();
    for path in paths_in(dir)? {
        let former = path.with_extension("");
        let was_config = is_list(&former) || is_lone(&former);
        if has_extension(&path, EXTENSION) && was_config && path.is_file() {
            files.push(SetAside { path, former });
        }
    }
    Ok(files)
}

/// Where Cilium would put the config at `path`.
pub(crate) fn aside(path: &Path) -> PathBuf {
    path.with_added_extension(EXTENSION)
}
