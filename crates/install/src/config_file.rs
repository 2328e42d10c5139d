//! One network config, read and written as text.

use std::{
    ffi::OsStr,
    fs, io,
    path::{Path, PathBuf},
};

use weir_api::{
    store::read_bounded,
    text::{decode_json, decode_verbatim},
};

use crate::{InstallError, file};

/// A config file as it was at one moment.
pub struct ConfigFile {
    pub path: PathBuf,
    pub text: String,
}

impl ConfigFile {
    pub fn read(path: &Path) -> Result<Self, InstallError> {
        let read =
            || decode_verbatim(&read_bounded(path)?).map(str::to_owned).map_err(io::Error::other);
        Ok(Self { path: path.to_owned(), text: read().map_err(InstallError::io("read", path))? })
    }

    /// Puts `text` in this file, unless it has changed since it was read.
    pub fn replace(&self, text: &str) -> Result<(), InstallError> {
        if !self.path.is_symlink() {
            return self.write_derived(&self.path, text);
        }
        let target = self.path.canonicalize().map_err(InstallError::io("follow", &self.path))?;
        self.write_derived(&target, text)?;
        file::prompt_reload(folder_of(&self.path));
        Ok(())
    }

    /// Writes `text` to `destination` with this file's mode and owner, unless this
    /// file has changed since it was read.
    pub fn write_derived(&self, destination: &Path, text: &str) -> Result<(), InstallError> {
        let (path, folder) = (&self.path, folder_of(destination));
        let contended = || InstallError::Contended { path: path.clone() };
        let model = path.metadata().map_err(|_| contended())?;
        let temp = file::temp_like(folder, text.as_bytes(), &model)?;
        if !Self::read(path).is_ok_and(|now| now.text == self.text) {
            return Err(contended());
        }
        temp.persist(destination).map_err(InstallError::writing(folder))
    }
}

/// A config's text as a runtime reads it, which is not fit to be written back.
pub fn read_lossy(path: &Path) -> Result<String, InstallError> {
    let bytes = read_bounded(path).map_err(InstallError::io("read", path))?;
    Ok(decode_json(&bytes).0.into_owned())
}

/// Every entry of a folder, in the order of their names. A missing folder has none.
pub fn paths_in(dir: &Path) -> Result<Vec<PathBuf>, InstallError> {
    let list = || fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect();
    let mut paths: Vec<PathBuf> = match list() {
        Err::<_, io::Error>(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        other => other.map_err(InstallError::io("list", dir))?,
    };
    paths.sort();
    Ok(paths)
}

pub fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension() == Some(OsStr::new(extension))
}

pub fn is_list(path: &Path) -> bool {
    has_extension(path, "conflist")
}

/// Whether a runtime takes a file of this name for a network of one plugin.
pub fn is_lone(path: &Path) -> bool {
    has_extension(path, "conf") || has_extension(path, "json")
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}
