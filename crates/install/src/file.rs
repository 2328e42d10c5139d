//! Replacing a file so that no reader ever sees half of it.

use std::{
    fs,
    io::{self, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
};

use crate::InstallError;

/// Its suffix is none that a runtime loads.
const DRAFT_NAME: &str = ".weir.draft";

/// Keeps Weir's other processes out of a folder until it is dropped.
pub fn lock(dir: &Path) -> Result<fs::File, InstallError> {
    let handle = fs::File::open(dir).map_err(InstallError::io("open", dir))?;
    handle.lock().map_err(InstallError::io("lock", dir))?;
    Ok(handle)
}

/// A missing file is no error.
pub fn remove(path: &Path) -> Result<(), InstallError> {
    match fs::remove_file(path) {
        Err(cause) if path.symlink_metadata().is_ok() => {
            Err(InstallError::io("remove", path)(cause))
        }
        _ => Ok(()),
    }
}

/// A file under a hidden name, removed unless it is published. It lies in its
/// final folder: containerd misses a rename from any other.
pub struct Draft {
    dir: PathBuf,
    path: PathBuf,
}

impl Draft {
    /// Takes the name, clearing what a killed writer left there.
    pub fn reserve(dir: &Path) -> Result<Self, InstallError> {
        let draft = Self { dir: dir.to_owned(), path: dir.join(DRAFT_NAME) };
        remove(&draft.path)?;
        Ok(draft)
    }

    pub fn executable(dir: &Path, bytes: &[u8]) -> Result<Self, InstallError> {
        Self::write(dir, bytes, |file| file.set_permissions(fs::Permissions::from_mode(0o755)))
    }

    /// With the mode and owner of `model`. A config may hold credentials.
    pub fn like(dir: &Path, bytes: &[u8], model: &fs::Metadata) -> Result<Self, InstallError> {
        Self::write(dir, bytes, |file| {
            file.set_permissions(model.permissions())?;
            fchown(file, Some(model.uid()), Some(model.gid()))
        })
    }

    fn write(
        dir: &Path,
        bytes: &[u8],
        finish: impl FnOnce(&fs::File) -> io::Result<()>,
    ) -> Result<Self, InstallError> {
        let draft = Self::reserve(dir)?;
        let write = || {
            let mut options = fs::OpenOptions::new();
            let mut file = options.write(true).create_new(true).mode(0o600).open(&draft.path)?;
            file.write_all(bytes)?;
            finish(&file)?;
            // After a power cut, an empty file here would stop every pod.
            file.sync_all()
        };
        write().map_err(InstallError::writing(dir))?;
        Ok(draft)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn publish(self, path: &Path) -> Result<(), InstallError> {
        fs::rename(&self.path, path).map_err(InstallError::writing(&self.dir))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        // Gone already if it was published; otherwise the next writer clears it.
        let _ = fs::remove_file(&self.path);
    }
}
