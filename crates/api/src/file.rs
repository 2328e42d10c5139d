//! Replacing a file so that no reader ever sees half of it.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{OpenOptionsExt, symlink},
    path::Path,
};

use tempfile::TempPath;

/// A file under a temporary name, removed unless it is persisted.
///
/// The caller picks the name, and keeps other writers away from it. Random names
/// would pile up, one for each killed writer; a fixed one is cleared by the next.
#[derive(Debug)]
pub struct TempFile(TempPath);

impl TempFile {
    /// Writes `bytes` for the owner's eyes only, and closes the file. Before that,
    /// `finish` may change its mode or sync it.
    pub fn write(
        path: &Path,
        bytes: &[u8],
        finish: impl FnOnce(&File) -> io::Result<()>,
    ) -> io::Result<Self> {
        let temp = Self::claim(path)?;
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        file.write_all(bytes)?;
        finish(&file)?;
        Ok(temp)
    }

    pub fn symlink(path: &Path, target: &Path) -> io::Result<Self> {
        let temp = Self::claim(path)?;
        symlink(target, path)?;
        Ok(temp)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Renames it over `path`.
    pub fn persist(self, path: &Path) -> io::Result<()> {
        Ok(self.0.persist(path)?)
    }

    fn claim(path: &Path) -> io::Result<Self> {
        remove_if_exists(path)?;
        TempPath::try_from_path(path).map(Self)
    }
}

/// A missing file is no error, not even on a read-only file system.
pub fn remove_if_exists(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error)
            if error.kind() != io::ErrorKind::NotFound && path.symlink_metadata().is_ok() =>
        {
            Err(error)
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(dir: &Path) -> Vec<std::ffi::OsString> {
        fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name()).collect()
    }

    #[test]
    fn killed_and_failed_writers_leave_nothing_that_accumulates() {
        let dir = tempfile::tempdir().unwrap();
        let (temp, path) = (dir.path().join("temp"), dir.path().join("file"));
        let write = |bytes: &[u8]| TempFile::write(&temp, bytes, |_| Ok(())).unwrap();
        for _ in 0..3 {
            std::mem::forget(write(b"from a killed writer"));
        }
        assert_eq!(names(dir.path()), ["temp"]);
        write(b"good").persist(&path).unwrap();

        TempFile::write(&temp, b"bad", |_| Err(io::Error::other("no room"))).unwrap_err();
        assert_eq!(names(dir.path()), ["file"]);
        assert_eq!(fs::read(path).unwrap(), b"good");
    }
}
