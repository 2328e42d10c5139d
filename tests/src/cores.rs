//! Keeping a thread on one CPU.

use anyhow::Result;
use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};

const THIS_THREAD: Pid = Pid::from_raw(0);

/// The CPUs that the calling thread may use.
pub fn allowed() -> Result<Vec<usize>> {
    let set = sched_getaffinity(THIS_THREAD)?;
    Ok((0..CpuSet::count()).filter(|&core| set.is_set(core) == Ok(true)).collect())
}

/// Runs `work` on this thread, on `core` alone.
pub fn on<T>(core: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (before, mut only) = (sched_getaffinity(THIS_THREAD)?, CpuSet::new());
    only.set(core)?;
    sched_setaffinity(THIS_THREAD, &only)?;
    let result = work();
    sched_setaffinity(THIS_THREAD, &before)?;
    result
}
