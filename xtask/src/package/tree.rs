//! A folder of files on their way into an archive.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::shell::{Run, root, target_dir};

pub struct Tree(TempDir);

impl Tree {
    pub fn new() -> Result<Self> {
        Ok(Self(TempDir::new_in(target_dir())?))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The path of `name`, whose folder now exists.
    pub fn place(&self, name: &str) -> Result<PathBuf> {
        let path = self.path(name);
        fs::create_dir_all(path.parent().context("no parent")?)?;
        Ok(path)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> Result<()> {
        Ok(fs::write(self.place(name)?, bytes)?)
    }

    pub fn link(&self, name: &str, target: &str) -> Result<()> {
        Ok(symlink(target, self.place(name)?)?)
    }

    /// Copies a file or a folder.
    pub fn copy(&self, source: &Path, name: &str) -> Result<()> {
        Command::new("cp").arg("-RT").arg(source).arg(self.place(name)?).run()
    }

    pub fn copy_licences(&self, dir: &str) -> Result<()> {
        (["LICENSE-APACHE", "LICENSE-MIT"].into_iter())
            .try_for_each(|name| self.copy(&root().join(name), &format!("{dir}/{name}")))
    }

    /// Clears every trace of the builder's umask and clock.
    pub fn normalise(&self) -> Result<&Path> {
        let top = self.0.path();
        Command::new("chmod").args(["-R", "u=rwX,go=rX,g-s"]).arg(top).run()?;
        let touch = ["-exec", "touch", "--no-dereference", "--date", &format!("@{}", epoch())];
        Command::new("find").arg(top).args(touch).args(["{}", "+"]).run()?;
        Ok(top)
    }

    /// Writes a tar archive, compressed unless `gzip` is 0.
    pub fn tar(&self, archive: &Path, gzip: u8) -> Result<()> {
        let top = self.normalise()?;
        let entries = fs::read_dir(top)?.map(|entry| Ok(entry?.file_name()));
        let mut names = entries.collect::<Result<Vec<_>>>()?;
        names.sort();
        Command::new("tar")
            .args(["--create", "--format=ustar", "--sort=name"])
            .args(["--owner=0", "--group=0", "--numeric-owner"])
            .args((gzip > 0).then(|| format!("--use-compress-program=gzip --no-name -{gzip}")))
            .arg("--file")
            .arg(archive)
            .args(names)
            .current_dir(top)
            .run()
    }
}

/// The time of every packaged file: `SOURCE_DATE_EPOCH`, or the last commit's.
pub fn epoch() -> u64 {
    let mut git = Command::new("git");
    git.args(["log", "-1", "--format=%ct"]).current_dir(root());
    let text = env::var("SOURCE_DATE_EPOCH").ok().or_else(|| git.text().ok());
    text.and_then(|text| text.parse().ok()).unwrap_or(0)
}
