//! Cables with a real driver at each end: virtio-net NICs that a hub inside QEMU
//! joins in pairs. `cargo xtask bench` gives its virtual machine two such pairs.

use std::{fs, path::Path, process::Command, time::Duration};

use anyhow::{Context, Result, ensure};

use super::{Cable, Lan};
use crate::{ns::Ns, process::CommandExt};

/// The network namespace in which the NICs wait.
const SPARES: &str = "/dev/hubs/net";
/// The whole machine's processes. A sandbox's own `/proc` hides the kernel's.
const PROC: &str = "/dev/hubs/proc";
/// Like a NIC's interrupt moderation, so that a poll finds many frames.
const POLL_INTERVAL: Duration = Duration::from_millis(2);

pub(crate) fn probe() -> Result<()> {
    ensure!(Path::new(SPARES).exists(), "only the benchmark's virtual machine has virtio-net hubs");
    Ok(())
}

impl Lan {
    /// Gives `node` the machine's two links, so it works once. Each is polled by
    /// a thread of its own, for [`Cable::poll_time`].
    pub fn hub_cables(&self, node: &Ns) -> Result<[Cable; 2]> {
        Ok([self.hub_cable(node, "hub0")?, self.hub_cable(node, "hub1")?])
    }

    fn hub_cable(&self, node: &Ns, name: &str) -> Result<Cable> {
        let port = format!("to-{name}");
        for (link, ns) in [(name, node), (&port, &self.switch)] {
            let mut ip = Command::new("nsenter");
            ip.arg(format!("--net={SPARES}"));
            ip.args(["ip", "link", "set", link, "netns", ns.name()]).text()?;
        }
        self.switch.ip(&format!("link set {port} up master br0"))?;
        let interval = POLL_INTERVAL.as_nanos();
        for (key, value) in
            [("threaded", 1), ("napi_defer_hard_irqs", 2), ("gro_flush_timeout", interval)]
        {
            fs::write(format!("/sys/class/net/{name}/{key}"), value.to_string())
                .with_context(|| format!("set {key} of {name}"))?;
        }
        self.plugged(name, port, None)
    }
}

impl Cable {
    /// For a link of [`Lan::hub_cables`]: how long its threads have run. They do
    /// the driver's work, and all that the stack does with a frame on arrival.
    pub fn poll_time(&self) -> Result<Duration> {
        let prefix = format!("napi/{}-", self.name);
        let mut times = Vec::new();
        for task in fs::read_dir(PROC)? {
            let task = task?.path();
            if fs::read_to_string(task.join("comm")).is_ok_and(|name| name.starts_with(&prefix)) {
                let stats = fs::read_to_string(task.join("schedstat"))?;
                let nanos = stats.split(' ').next().unwrap_or_default().parse()?;
                times.push(Duration::from_nanos(nanos));
            }
        }
        ensure!(!times.is_empty(), "no thread polls {}", self.name);
        Ok(times.into_iter().sum())
    }
}
