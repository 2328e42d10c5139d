//! One new cgroup, which a cluster, a runtime or systemd takes for the root of a pure v2 tree.
//!
//! Cgroups are the one thing that the sandbox's end does not remove.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, unshare};

use crate::{
    sandbox::{self, mount_new},
    wait::eventually,
};

const PREFIX: &str = "weir-test.";

#[derive(Debug)]
pub struct Cgroup {
    dir: PathBuf,
    /// Opened before the last change of namespace, which hides the way back.
    parent_procs: fs::File,
}

impl Cgroup {
    /// Moves this process in. Its v1 cgroups, and so its limits, stay as they are.
    pub fn enter() -> Result<Self> {
        sandbox::require()?;
        // A mount from the machine's own cgroup namespace would reset the
        // options of the machine's mount.
        unshare(CloneFlags::CLONE_NEWCGROUP)?;
        let parent = sandbox::scratch("cgroup");
        fs::create_dir(&parent)?;
        mount_new("cgroup2", &parent)?;
        remove_abandoned(&parent);

        let parent_procs = fs::File::options().write(true).open(parent.join("cgroup.procs"))?;
        let dir = tempfile::Builder::new().prefix(PREFIX).tempdir_in(&parent)?.keep();
        let cgroup = Self { dir, parent_procs };
        join(&cgroup.dir)?;
        unshare(CloneFlags::CLONE_NEWCGROUP)?;
        mount_new("cgroup2", "/sys/fs/cgroup")?;
        fs::create_dir(cgroup.dir.join("node"))?;
        join(&cgroup.dir.join("node"))?;
        Ok(cgroup)
    }

    /// Leaves, and ends every process that was started inside.
    fn remove(&mut self) -> Result<()> {
        std::io::Write::write_all(&mut self.parent_procs, b"0")?;
        fs::write(self.dir.join("cgroup.kill"), "1")?;
        eventually("the cgroup's processes end", || {
            // Once it is empty, another case may take it for abandoned.
            if self.dir.exists() { remove_if_empty(&self.dir) } else { Ok(()) }
        })
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        if let Err(error) = self.remove() {
            eprintln!("cannot remove the case's cgroup: {error:#}");
        }
    }
}

fn join(dir: &Path) -> Result<()> {
    fs::write(dir.join("cgroup.procs"), "0").with_context(|| format!("join {}", dir.display()))
}

/// Removes the empty cgroups of cases that were killed.
fn remove_abandoned(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        // A new one is empty too, but has no `node` yet.
        if entry.file_name().to_string_lossy().starts_with(PREFIX)
            && entry.path().join("node").exists()
        {
            remove_if_empty(&entry.path()).ok();
        }
    }
}

fn remove_if_empty(dir: &Path) -> Result<()> {
    ensure!(fs::read_to_string(dir.join("cgroup.events"))?.contains("populated 0"), "in use");
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        if path.is_dir() {
            remove_if_empty(&path)?;
        }
    }
    Ok(fs::remove_dir(dir)?)
}
