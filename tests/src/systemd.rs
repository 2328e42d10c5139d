//! A real systemd, as PID 1 of namespaces inside the sandbox.
//!
//! It shares the sandbox's network and files. It has none of the distribution's
//! units, and cannot reach the machine's sysctls, devices, clock or modules.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};

use crate::{
    cgroup::Cgroup,
    cluster::overlay,
    process::{CommandExt, Daemon, search_path},
    sandbox::mount_new,
    unpacked,
    wait::eventually,
};

/// Where packages put their units. It is empty at boot.
const UNITS: &str = "/usr/lib/systemd/system";
const TARGETS: [&str; 4] = ["sysinit", "basic", "multi-user", "shutdown"];

/// Runs as PID 1, in a mount namespace whose changes do not reach the sandbox.
const BOOT: &str = r#"
    mkdir /sys/fs/cgroup/init
    echo 0 >/sys/fs/cgroup/init/cgroup.procs
    exec unshare --cgroup sh -ec '
        umount /sys/fs/cgroup
        mount -t cgroup2 cgroup2 /sys/fs/cgroup
        mount -o remount,bind,ro /sys
        mount --bind /proc/sys /proc/sys
        mount --bind /proc/sys/net /proc/sys/net
        mount -o remount,bind,ro /proc/sys
        mount -t tmpfs tmpfs /tmp
        mkdir /tmp/dev
        mount -t tmpfs -o mode=755 tmpfs /tmp/dev
        cp -a /dev/null /dev/zero /dev/random /dev/urandom /tmp/dev
        mount --no-mtab --move /tmp/dev /dev
        exec setpriv --bounding-set=-sys_boot,-sys_module,-sys_time,-syslog,-audit_control \
            /usr/lib/systemd/systemd --unit=multi-user.target --log-target=null
    '
"#;

/// Use it from the thread that started it: only that has its cgroup namespace.
#[derive(Debug)]
pub struct Systemd {
    /// In the sandbox's PID namespace.
    pid: String,
    _parent: Daemon,
    _cgroup: Cgroup,
}

impl Systemd {
    /// Returns once it has reached `multi-user.target`.
    pub fn boot() -> Result<Self> {
        let cgroup = Cgroup::enter()?;
        unpacked::install("systemd")?;
        replace_units()?;
        // Services must see the namespaces of pods that come later.
        mount(None::<&str>, "/run", None::<&str>, MsFlags::MS_SHARED, None::<&str>)?;

        let mut unshare = Command::new("unshare");
        unshare.args(["--pid", "--uts", "--ipc", "--kill-child", "--mount-proc"]);
        unshare.args(["--propagation", "slave", "sh", "-ec", BOOT]);
        unshare.env_clear().env("PATH", search_path()).env("container", "weir-test");
        // Generators would make units of the machine's disks and init scripts.
        unshare.env("SYSTEMD_GENERATOR_PATH", "/run/none");
        let parent = Daemon::spawn("systemd", &mut unshare)?;
        eventually("systemd listens", || Ok(fs::metadata("/run/systemd/private")?))?;
        let pid = child_of(&parent)?;
        let systemd = Self { pid, _parent: parent, _cgroup: cgroup };
        eventually("systemd has booted", || systemd.systemctl("is-active multi-user.target"))?;
        Ok(systemd)
    }

    /// Runs a program among systemd's processes, with `args` split at spaces.
    pub fn run(&self, program: &str, args: &str) -> Result<String> {
        let mut enter = Command::new("nsenter");
        enter.args(["--all", "--target", &self.pid, program]).args(args.split_whitespace());
        enter.env_clear().env("PATH", search_path()).text()
    }

    pub fn systemctl(&self, args: &str) -> Result<String> {
        self.run("systemctl", args)
    }

    pub fn property(&self, unit: &str, name: &str) -> Result<String> {
        Ok(self.systemctl(&format!("show --value --property {name} {unit}"))?.trim().to_owned())
    }
}

fn replace_units() -> Result<()> {
    overlay("/etc")?;
    let dirs = ["/etc/systemd", "/usr/local/lib/systemd", UNITS];
    for dir in dirs.into_iter().filter(|dir| Path::new(dir).exists()) {
        mount_new("tmpfs", dir)?;
    }
    for target in TARGETS {
        fs::write(format!("{UNITS}/{target}.target"), "[Unit]\nAllowIsolate=yes\n")?;
    }
    // There is no journal.
    let log = Daemon::log_path("services");
    let every_service = Path::new(UNITS).join("service.d");
    fs::create_dir(&every_service)?;
    let output = format!("[Service]\nStandardOutput=append:{}\n", log.display());
    Ok(fs::write(every_service.join("log.conf"), output)?)
}

/// Not every kernel lists a process's children.
fn child_of(parent: &Daemon) -> Result<String> {
    let line = format!("\nPPid:\t{}\n", parent.pid());
    let is_child = |process: &fs::DirEntry| {
        fs::read_to_string(process.path().join("status")).is_ok_and(|text| text.contains(&line))
    };
    let child = fs::read_dir("/proc")?.flatten().find(is_child).context("systemd has ended")?;
    Ok(child.file_name().to_string_lossy().into_owned())
}
