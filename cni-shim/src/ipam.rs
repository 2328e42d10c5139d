//! Finding the IPAM plugin, and getting addresses from it.

use std::{
    fs::File,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use weir_api::{
    lease::{IpamPlugin, Lease},
    names::AttachmentId,
    paths::RunDir,
    text::Quoted,
};

use crate::{
    config::{self, IpamConfig},
    env::{Environment, Key},
    error::{Code, Result},
    result::Allocation,
};

/// How long DEL waits for an IPAM plugin that has outlived its ADD.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(10);

/// Finds the plugin in `CNI_PATH`. It will get `input` untouched.
pub fn find(environment: &Environment, config: &IpamConfig, input: &str) -> Result<IpamPlugin> {
    let cni_path = environment.text("CNI_PATH");
    if cni_path.is_empty() {
        return Err(Code::ENVIRONMENT.because("CNI_PATH is not set, and ipam needs it"));
    }
    let program = (cni_path.split(':').filter(|dir| !dir.is_empty()))
        .filter_map(|dir| std::path::absolute(Path::new(dir).join(&config.plugin)).ok())
        .find(|program| program.is_file())
        .ok_or_else(|| {
            let (plugin, dirs) = (Quoted(&config.plugin), Quoted(cni_path));
            Code::CONFIG.because(format_args!("ipam.type: no plugin {plugin} in CNI_PATH {dirs}"))
        })?;
    Ok(IpamPlugin {
        program,
        config: input.to_owned(),
        cni_path: cni_path.to_owned(),
        cni_args: environment.text("CNI_ARGS").to_owned(),
        timeout_seconds: config.timeout_seconds,
        root: weir_wiring::ipam::own_root(),
    })
}

pub fn lease(key: &Key, plugin: IpamPlugin) -> Lease {
    Lease { container_id: key.container_id.clone(), interface: key.interface.clone(), plugin }
}

/// Runs IPAM's ADD. The attachment's record must exist.
///
/// If we are killed the plugin runs on, as killing it too could leave half a
/// lease. It inherits a lock on the record, for [`wait_for_orphan`].
pub fn allocate(run_dir: &RunDir, lease: &Lease, netns: &Path) -> Result<Allocation> {
    let path = run_dir.record(lease.id());
    let lock = || -> std::io::Result<File> {
        let record = File::open(&path)?;
        record.lock_shared()?;
        fcntl(&record, FcntlArg::F_SETFD(FdFlag::empty()))?;
        Ok(record)
    };
    let _lock =
        lock().map_err(|error| Code::IO.because(format_args!("cannot lock {path:?}: {error}")))?;
    let output = weir_wiring::ipam::call(lease, "ADD", Some(netns))?;
    let problem = match Allocation::parse(&config::decode("the IPAM result", &output)) {
        Ok(allocation) if allocation.addressing.ips.is_empty() => "no address".to_owned(),
        Ok(allocation) => return Ok(allocation),
        Err(error) => format!("a bad result: {error}"),
    };
    let program = &lease.plugin.program;
    Err(Code::IPAM.because(format_args!("the IPAM plugin {program:?} gave {problem}")))
}

/// Waits for the IPAM plugin of a killed ADD, which would otherwise take its
/// lease after DEL has released it.
pub fn wait_for_orphan(run_dir: &RunDir, id: AttachmentId) {
    let Ok(record) = File::open(run_dir.record(id)) else { return };
    let started = Instant::now();
    while matches!(record.try_lock(), Err(std::fs::TryLockError::WouldBlock))
        && started.elapsed() < ORPHAN_TIMEOUT
    {
        thread::sleep(Duration::from_millis(10));
    }
}
