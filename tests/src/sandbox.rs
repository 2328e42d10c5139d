//! Fresh mount, network and PID namespaces around a process.
//!
//! All that a case makes (processes, links, pins, files) belongs to those
//! namespaces, so the kernel removes it however the case ends.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{self, Command},
    sync::atomic::{AtomicBool, Ordering},
};

use anyhow::{Context, Result, ensure};
use nix::{
    mount::{MsFlags, mount},
    sys::resource::{Resource, getrlimit, setrlimit},
    unistd::{Pid, geteuid, getppid},
};

use crate::process::CommandExt;

/// Scratch space inside the sandbox.
pub const SCRATCH: &str = "/run/rig";
/// Every file here is printed when a case fails.
pub const LOGS: &str = "/run/rig/logs";

const MARKER: &str = "WEIR_TEST_SANDBOX";

static PREPARED: AtomicBool = AtomicBool::new(false);

/// A command that runs this program again, in a new sandbox. The sandbox dies
/// with the thread that spawns it.
pub fn command() -> Result<Command> {
    ensure!(geteuid().is_root(), "namespaces and eBPF need root: use `cargo xtask`, or sudo");
    let mut command = Command::new("setpriv");
    command
        .args(["--pdeathsig", "KILL", "unshare", "--mount", "--net", "--pid"])
        .args(["--kill-child", "--mount-proc"])
        // The shell stays as PID 1, to reap orphans.
        .args(["sh", "-c", r#""$@"; exit $?"#, "sandbox"])
        .arg(env::current_exe()?)
        .env(MARKER, "1")
        .env("PATH", crate::process::search_path())
        .env("TMPDIR", "/run/tmp");
    Ok(command)
}

/// Whether [`command`] started this process.
pub fn is_inside() -> bool {
    env::var_os(MARKER).is_some() && getppid() == Pid::from_raw(1)
}

/// Returns in a prepared copy of this program in a new sandbox. The original
/// exits with that copy's status.
pub fn enter() -> Result<()> {
    if is_inside() {
        return prepare();
    }
    let status = command()?.args(env::args_os().skip(1)).status().context("start a sandbox")?;
    process::exit(status.code().unwrap_or(1))
}

/// Gives a new sandbox its own `/run`, `/var/lib`, `/sys` and BPF file system,
/// so that every program in it can use its default paths.
pub fn prepare() -> Result<()> {
    ensure!(is_inside(), "refusing to mount over the machine's own folders");
    mount_new("tmpfs", "/run")?;
    mount_new("sysfs", "/sys")?;
    mount_new("bpf", "/sys/fs/bpf")?;
    for dir in [LOGS, "/run/netns", "/run/tmp"] {
        fs::create_dir_all(dir)?;
    }
    hide_var_lib()?;
    Command::new("ip").args(["link", "set", "lo", "up"]).text()?;
    PREPARED.store(true, Ordering::Relaxed);
    Ok(())
}

/// The guard of everything that would change the machine's own network.
pub fn require() -> Result<()> {
    ensure!(PREPARED.load(Ordering::Relaxed), "the rig works only inside a sandbox");
    Ok(())
}

/// Mounts a new file system of the type `kind`.
pub fn mount_new(kind: &str, target: impl AsRef<Path>) -> Result<()> {
    let target = target.as_ref();
    mount(Some(kind), target, Some(kind), MsFlags::empty(), None::<&str>)
        .with_context(|| format!("mount {kind} on {}", target.display()))
}

pub fn bind(source: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<()> {
    let (source, target) = (source.as_ref(), target.as_ref());
    mount(Some(source), target, None::<&str>, MsFlags::MS_BIND | MsFlags::MS_REC, None::<&str>)
        .with_context(|| format!("bind {} to {}", source.display(), target.display()))
}

fn hide_var_lib() -> Result<()> {
    let (real, fresh) = (Path::new("/var/lib"), Path::new(SCRATCH).join("var-lib"));
    fs::create_dir(&fresh)?;
    // Build servers keep their checkouts there.
    let exe = env::current_exe()?;
    if let Some(top) = exe.strip_prefix(real).ok().and_then(|rest| rest.iter().next()) {
        fs::create_dir(fresh.join(top))?;
        bind(real.join(top), fresh.join(top))?;
    }
    bind(fresh, real)
}

/// A path in the sandbox's scratch space.
pub fn scratch(name: &str) -> PathBuf {
    Path::new(SCRATCH).join(name)
}

/// Prints the end of every log to standard error.
pub fn print_logs() {
    const LINES: usize = 60;
    for entry in fs::read_dir(LOGS).into_iter().flatten().flatten() {
        let bytes = fs::read(entry.path()).unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        eprintln!("--- {} ---", entry.file_name().display());
        for line in text.lines().skip(text.lines().count().saturating_sub(LINES)) {
            eprintln!("{line}");
        }
    }
}

/// Lets this process open as many files as the machine allows.
pub fn allow_many_files() -> Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most, most)?)
}
