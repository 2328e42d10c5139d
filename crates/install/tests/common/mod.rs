//! Making folders of configs, and looking at them.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use tempfile::TempDir;
use weir_install::{
    conf_dir::{self, Ensured},
    conflist::Stock,
    inspect,
    restore::{self, Outcome},
};

pub fn folder(files: &[(&str, &str)]) -> TempDir {
    let dir = TempDir::new().unwrap();
    for (name, text) in files {
        let path = dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o640)).unwrap();
    }
    dir
}

/// Every entry at any depth, hidden ones too, with its mode and text.
pub fn contents(dir: &Path) -> BTreeMap<PathBuf, (u32, String)> {
    let mut found = BTreeMap::new();
    for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            found.extend(contents(&path));
        }
        let mode = path.symlink_metadata().unwrap().mode();
        let text = fs::read_to_string(&path).unwrap_or_default();
        found.insert(path, (mode, text));
    }
    found
}

/// The plugins that a runtime with libcni 1.3 calls.
pub fn chain(dir: &Path) -> Vec<String> {
    inspect(dir).unwrap().unwrap().plugins.into_iter().map(|plugin| plugin.kind).collect()
}

pub fn ensure(dir: &Path) -> Ensured {
    conf_dir::ensure(dir, Stock::Replace).unwrap()
}

pub fn restore(dir: &Path) -> Vec<Outcome> {
    restore::all(dir).unwrap().into_iter().map(Result::unwrap).collect()
}
