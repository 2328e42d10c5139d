//! The kernel's features, and the BPF file system.

use std::{
    env, fs,
    os::unix::fs::MetadataExt,
    path::Path,
    process::{Command, Stdio},
};

use nix::sys::{
    stat::{major, minor},
    statfs::{BPF_FS_MAGIC, statfs},
};
use weir_dataplane::maps::LAYOUT;

use super::{Evidence, Finding};

const AGENT: &str = "weir-agent";
const MOUNT_ON_HOST: &str = "Mount one on the host (`mount -t bpf bpf /sys/fs/bpf`), give the agent \
     that mount with HostToContainer propagation, and restart the agent. A systemd unit must not \
     have a mount namespace of its own.";

/// The probe is the agent's own, so that the two cannot disagree. It works in a
/// throwaway namespace.
pub fn features(evidence: &Evidence) -> Finding {
    let beside = env::current_exe().map(|path| path.with_file_name(AGENT)).ok();
    let program = beside.filter(|path| path.is_file()).unwrap_or_else(|| AGENT.into());
    let said = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    match (Command::new(program).arg("probe").stdin(Stdio::null()).output(), &evidence.status) {
        (Ok(output), _) if output.status.success() => Finding::ok(said(&output.stdout)),
        (Ok(output), _) => Finding::failed(
            said(&output.stderr).trim_start_matches("weir-agent: "),
            "Load the module or grant the capability that it names, or use a kernel that has the \
             feature; 6.1 and later are tested.",
        ),
        (Err(_), Ok(status)) => {
            Finding::ok(format!("attaches by {}, paces with {}", status.attach, status.pacer))
        }
        (Err(error), Err(_)) => {
            Finding::skipped(format!("cannot run {AGENT} to probe it: {error}"))
        }
    }
}

pub fn bpffs(evidence: &Evidence) -> Finding {
    let dir = evidence.bpf_dir.path();
    let shown = dir.display();
    if evidence.status.is_ok() && !evidence.bpf_dir.map(LAYOUT).exists() {
        let detail = format!(
            "the agent's pins in {shown} cannot be seen from here: its BPF file system is private, \
             and every limit ends with the agent"
        );
        return Finding::failed(detail, MOUNT_ON_HOST);
    }
    let nearest = dir.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(dir);
    if !statfs(nearest).is_ok_and(|stats| stats.filesystem_type() == BPF_FS_MAGIC) {
        return Finding::failed(format!("{shown} is not on a BPF file system"), MOUNT_ON_HOST);
    }
    if is_private(nearest) {
        let detail = format!(
            "{shown} is on a BPF file system that the host does not share: every limit ends with \
             this container"
        );
        return Finding::failed(detail, MOUNT_ON_HOST);
    }
    Finding::ok(format!("{shown} is on the host's BPF file system"))
}

/// On a host, process 1 must have the file system too. In a pod, process 1 is
/// the agent, and the sign of a mount from the host is that it propagates.
fn is_private(path: &Path) -> bool {
    let Ok(device) = fs::metadata(path).map(|metadata| metadata.dev()) else { return false };
    let device = format!("{}:{}", major(device), minor(device));
    let mounts_of = |process: &str| {
        let table = fs::read_to_string(format!("/proc/{process}/mountinfo")).ok()?;
        let lines = table.lines().filter(|line| line.split(' ').nth(2) == Some(&device));
        Some(lines.map(str::to_owned).collect::<Vec<_>>())
    };
    let propagates = |line: &String| line.contains(" master:") || line.contains(" shared:");
    mounts_of("1").is_some_and(|mounts| mounts.is_empty())
        || (env::var_os("KUBERNETES_SERVICE_HOST").is_some()
            && mounts_of("self").is_some_and(|mounts| !mounts.iter().any(propagates)))
}
