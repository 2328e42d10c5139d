//! Making sure that only one agent uses a node's folders.

use std::{
    fs::{File, TryLockError},
    path::Path,
};

use anyhow::{Context, Result, anyhow};
use nix::{
    errno::Errno,
    fcntl::{Flock, FlockArg},
};
use weir_api::store;

use crate::dirs::Dirs;

/// Proof that no other agent uses these folders. The kernel lets go of it when
/// the process ends, however it ends.
pub struct InstanceLock {
    _locks: [Flock<File>; 2],
}

impl InstanceLock {
    /// Makes the folders if need be.
    pub fn claim(dirs: &Dirs) -> Result<Self> {
        store::create_private_dir(&dirs.run().records())
            .with_context(|| format!("cannot create the run dir {}", dirs.run_dir.display()))?;
        let run_lock = lock(&dirs.run_dir)?;
        weir_bpf::prepare_bpf_dir(&dirs.bpf())?;
        Ok(Self { _locks: [run_lock, lock(&dirs.bpf_dir)?] })
    }
}

/// Whether an agent holds these folders.
pub fn is_running(dirs: &Dirs) -> bool {
    let is_held = |dir: File| matches!(dir.try_lock(), Err(TryLockError::WouldBlock));
    [&dirs.run_dir, &dirs.bpf_dir].into_iter().any(|dir| File::open(dir).is_ok_and(is_held))
}

fn lock(dir: &Path) -> Result<Flock<File>> {
    let file = File::open(dir).with_context(|| format!("cannot open {}", dir.display()))?;
    Flock::lock(file, FlockArg::LockExclusiveNonblock).map_err(|(_, errno)| match errno {
        Errno::EWOULDBLOCK => anyhow!("another weir-agent is already using {}", dir.display()),
        _ => anyhow!("cannot lock {}: {errno}", dir.display()),
    })
}
