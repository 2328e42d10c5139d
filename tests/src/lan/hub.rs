//! Cables with a real driver at each end: virtio-net NICs that a hub inside QEMU
//! joins in pairs. `cargo xtask bench` gives its virtual machine two such pairs.

use std::{path::Path, time::Duration};

use anyhow::{Result, ensure};

/// The network namespace in which the NICs wait.
pub(super) const SPARES: &str = "/dev/hubs/net";
/// The whole machine's processes. A sandbox's own `/proc` hides the kernel's.
pub(super) const PROC: &str = "/dev/hubs/proc";
/// Like a NIC's interrupt moderation, so that a poll finds many frames.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(2);

pub(crate) fn probe() -> Result<()> {
    ensure!(Path::new(SPARES).exists(), "only the benchmark's virtual machine has virtio-net hubs");
    Ok(())
}
