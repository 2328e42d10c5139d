//! Changes to the runtime's folders.

use std::{
    fs, io,
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::Path,
};

use weir_api::file::{TempFile, remove_if_exists};

use crate::InstallError;

/// Its suffix is none that a runtime loads. It lies in the final folder, since
/// containerd misses a rename from any other.
const TEMP_NAME: &str = ".weir.draft";

/// Keeps Weir's other processes out of a folder until it is dropped.
pub fn lock(dir: &Path) -> Result<fs::File, InstallError> {
    let handle = fs::File::open(dir).map_err(InstallError::io("open", dir))?;
    handle.lock().map_err(InstallError::io("lock", dir))?;
    Ok(handle)
}

/// A missing file is no error.
pub fn remove(path: &Path) -> Result<(), InstallError> {
    remove_if_exists(path).map_err(InstallError::io("remove", path))
}

/// A runtime watches only its own folder, and reloads when a file there comes and goes.
pub fn prompt_reload(dir: &Path) {
    drop(TempFile::write(&dir.join(TEMP_NAME), b"", |_| Ok(())));
}

pub fn temp_executable(dir: &Path, bytes: &[u8]) -> Result<TempFile, InstallError> {
    write_synced(dir, bytes, |file| file.set_permissions(fs::Permissions::from_mode(0o755)))
}

/// With the mode and owner of `model`. A config may hold credentials.
pub fn temp_like(dir: &Path, bytes: &[u8], model: &fs::Metadata) -> Result<TempFile, InstallError> {
    write_synced(dir, bytes, |file| {
        file.set_permissions(model.permissions())?;
        fchown(file, Some(model.uid()), Some(model.gid()))
    })
}

pub fn temp_symlink(dir: &Path, target: &Path) -> Result<TempFile, InstallError> {
    TempFile::symlink(&dir.join(TEMP_NAME), target).map_err(InstallError::writing(dir))
}

fn write_synced(
    dir: &Path,
    bytes: &[u8],
    set_access: impl FnOnce(&fs::File) -> io::Result<()>,
) -> Result<TempFile, InstallError> {
    let finish = |file: &fs::File| {
        set_access(file)?;
        // After a power cut, an empty file here would stop every pod.
        file.sync_all()
    };
    TempFile::write(&dir.join(TEMP_NAME), bytes, finish).map_err(InstallError::writing(dir))
}
