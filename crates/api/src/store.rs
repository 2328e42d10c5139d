//! Versioned JSON files that are replaced whole or not at all.

use std::{
    fs,
    io::{self, Read},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    file::{TempFile, remove_if_exists},
    names::AttachmentId,
};

/// The largest file that is read or written.
pub const MAX_FILE_BYTES: u64 = 4 << 20;

/// A stored format. The file is the value's JSON object plus a `version` key.
pub trait Versioned: Serialize + DeserializeOwned {
    const VERSION: u32;
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("{} is damaged: {cause}", path.display())]
    Damaged { path: PathBuf, cause: serde_json::Error },
    #[error("{} has format version {found}; this release reads {known}", path.display())]
    Version { path: PathBuf, found: u32, known: u32 },
}

fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> StoreError {
    move |cause| StoreError::Io { action, path: path.to_owned(), cause }
}

fn too_large() -> io::Error {
    io::Error::new(io::ErrorKind::FileTooLarge, format!("larger than {MAX_FILE_BYTES} bytes"))
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    version: u32,
    #[serde(flatten)]
    value: T,
}

/// Reads a whole file of at most [`MAX_FILE_BYTES`].
pub fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(too_large());
    }
    Ok(bytes)
}

/// `None` if there is no such file.
pub fn load<T: Versioned>(path: &Path) -> Result<Option<T>, StoreError> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
    }

    let bytes = match read_bounded(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        other => other.map_err(failed("read", path))?,
    };
    let damaged = |cause| StoreError::Damaged { path: path.to_owned(), cause };
    let Header { version } = serde_json::from_slice(&bytes).map_err(damaged)?;
    if version != T::VERSION {
        return Err(StoreError::Version {
            path: path.to_owned(),
            found: version,
            known: T::VERSION,
        });
    }
    let envelope: Envelope<T> = serde_json::from_slice(&bytes).map_err(damaged)?;
    Ok(Some(envelope.value))
}

/// Writes for root's eyes only, making the folder if need be. A power cut may
/// undo it, or leave the file empty.
pub fn save<T: Versioned>(path: &Path, value: &T) -> Result<(), StoreError> {
    write(path, value, |_| Ok(())).map_err(failed("write", path))
}

/// As [`save`], and on the disk when it returns: for files that outlast a reboot.
pub fn save_synced<T: Versioned>(path: &Path, value: &T) -> Result<(), StoreError> {
    let write_and_sync = || {
        write(path, value, fs::File::sync_all)?;
        match std::path::absolute(path)?.parent() {
            Some(dir) => fs::File::open(dir)?.sync_all(),
            None => Ok(()),
        }
    };
    write_and_sync().map_err(failed("write", path))
}

fn write<T: Versioned>(
    path: &Path,
    value: &T,
    finish: fn(&fs::File) -> io::Result<()>,
) -> io::Result<()> {
    let bytes = serde_json::to_vec(&Envelope { version: T::VERSION, value })?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(too_large());
    }
    if let Some(dir) = path.parent() {
        create_private_dir(dir)?;
    }
    TempFile::write(&temp_path(path), &bytes, finish)?.persist(path)
}

/// Removes the file and any temporary one that a killed writer left. A missing
/// file is no error.
pub fn remove(path: &Path) -> Result<(), StoreError> {
    for file in [&temp_path(path), path] {
        remove_if_exists(file).map_err(failed("remove", file))?;
    }
    Ok(())
}

/// Each file has one writer at a time. Every release uses this name, and so
/// clears what another has left.
fn temp_path(path: &Path) -> PathBuf {
    path.with_extension("draft")
}

pub fn create_private_dir(path: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Where the agent keeps its state, for the plugin and `weirctl` to use while
/// it is away.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AgentDirs {
    pub bpf_dir: PathBuf,
    pub state_dir: PathBuf,
}

impl Versioned for AgentDirs {
    const VERSION: u32 = 1;
}

/// The attachments that have a file in `dir`.
pub fn ids_in(dir: &Path) -> Result<Vec<AttachmentId>, StoreError> {
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        other => other.map_err(failed("list", dir))?,
    };
    let mut ids = Vec::new();
    for entry in entries {
        let name = entry.map_err(failed("list", dir))?.file_name();
        let stem = name.to_str().and_then(|name| name.strip_suffix(".json"));
        ids.extend(stem.and_then(|stem| stem.parse::<AttachmentId>().ok()));
    }
    Ok(ids)
}
