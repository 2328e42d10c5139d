//! `cargo xtask vm`: runs a command as root on another kernel, in QEMU. The
//! machine sees the host's files read-only, and no network leads out of it.

mod hubs;
mod kernel;

use std::{
    env, fmt,
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Command, ExitCode, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::{
    setup::{apt, cache},
    shell::{Run, search_path, target_dir},
};

const QEMU: &str = "qemu-system-x86_64";
/// With these two features, programs copy and clear memory by an instruction that the emulator
/// runs a byte at a time.
const EMULATED_CPU: &str = "max,-erms,-fsrm";
/// On a busy host the check of the timer fails, and the kernel panics. Debian's kernel clears each
/// new page, which under emulation would be most of what a received frame costs.
const KERNEL_OPTIONS: &str =
    "console=ttyS0 loglevel=2 panic=-1 mitigations=off tsc=reliable no_timer_check init_on_alloc=0";

/// The guest died of the emulator, not of what it ran. The kernel patches its own
/// code behind a breakpoint, as when a tracing program attaches, and now and then
/// another emulated CPU still runs that breakpoint after it has been removed.
/// Emulating on one thread would avoid it, at twice the time.
#[derive(Debug)]
pub struct StaleBreakpoint;

impl fmt::Display for StaleBreakpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the emulator ran a breakpoint that the kernel had removed")
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Kernel {
    /// With fq and tcx
    #[value(name = "6.12")]
    V6_12,
    /// With fq and clsact
    #[value(name = "6.1")]
    V6_1,
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::V6_12 => "6.12",
            Self::V6_1 => "6.1",
        })
    }
}

/// A machine's network devices.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Nics {
    None,
    /// Pairs that lead only to each other.
    Hubs,
}

/// What a machine's clock goes by.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Clock {
    Real,
    /// A nanosecond for each instruction of its one CPU, so that it sees no stall of the emulator.
    Instructions,
}

#[derive(clap::Args)]
pub struct Args {
    kernel: Kernel,
    /// Run in the current folder; only /run and target/bench are writable
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let vm = Vm::prepare(args.kernel)?;
    Ok(vm.run(&args.command, &[], &target_dir().join("bench"))?.into())
}

pub struct Vm {
    kernel: Kernel,
    dir: PathBuf,
    nics: Nics,
    clock: Clock,
}

impl Vm {
    pub fn prepare(kernel: Kernel) -> Result<Self> {
        ensure!(env::consts::ARCH == "x86_64", "the virtual machines need an x86-64 host");
        apt::install(&["busybox-static", "kmod", "qemu-system-x86"])?;
        Ok(Self { kernel, dir: kernel::fetch(kernel)?, nics: Nics::None, clock: Clock::Real })
    }

    pub fn with(self, nics: Nics, clock: Clock) -> Self {
        Self { nics, clock, ..self }
    }

    /// Boots, runs `command` with `vars` set, and returns its exit status. It
    /// can write to the host's folder `writable`.
    pub fn run(&self, command: &[String], vars: &[(&str, String)], writable: &Path) -> Result<u8> {
        fs::create_dir_all(writable)?;
        let control = tempfile::tempdir_in(target_dir())?;
        let control = control.path();
        fs::write(control.join("script"), self.script(command, vars, writable)?)?;
        let modprobe =
            format!("#!/bin/sh\nexec /sbin/modprobe -d {} \"$@\"\n", quote(self.dir.display()));
        fs::write(control.join("modprobe"), modprobe)?;

        let mut qemu = Command::new("setpriv");
        qemu.args(["--pdeathsig", "KILL", QEMU]);
        self.machine(&mut qemu, self.clock == Clock::Real && self.has_kvm()?);
        qemu.arg("-initrd").arg(self.dir.join("initrd"));
        if self.nics == Nics::Hubs {
            hubs::add_to(&mut qemu);
        }
        for (tag, path, access) in
            [("host", Path::new("/"), "on"), ("control", control, "off"), ("out", writable, "off")]
        {
            let path = path.to_string_lossy().replace(',', ",,");
            qemu.arg("-virtfs").arg(format!(
                "local,path={path},mount_tag={tag},readonly={access},\
                 security_model=none,multidevs=remap"
            ));
        }
        let console = control.join("console");
        let log = console.to_string_lossy().replace(',', ",,");
        qemu.arg("-chardev").arg(format!("stdio,id=console,logfile={log}"));
        qemu.args(["-serial", "chardev:console"]).stdin(Stdio::null()).run()?;
        let console = String::from_utf8_lossy(&fs::read(console)?).into_owned();
        ensure!(!console.contains("int3: 0000 [#1]"), StaleBreakpoint);
        let status = fs::read_to_string(control.join("status")).ok();
        status.and_then(|text| text.trim().parse().ok()).context("the virtual machine crashed")
    }

    fn script(&self, command: &[String], vars: &[(&str, String)], out: &Path) -> Result<String> {
        let defaults = [("PATH", search_path()), ("WEIR_TEST_STAGE", self.kernel.to_string())];
        let vars = defaults.iter().chain(vars).map(|(key, value)| format!("{key}={value}"));
        let words: Vec<_> = vars.chain(command.iter().cloned()).map(quote).collect();
        let nics = if self.nics == Nics::Hubs { hubs::script() } else { String::new() };
        Ok(format!(
            "install /run/control/modprobe /run/modprobe
             echo /run/modprobe >/proc/sys/kernel/modprobe
             /run/modprobe tun
             {nics}
             /bin/busybox mount -t 9p -o trans=virtio,version=9p2000.L out {}
             cd {}
             exec /usr/bin/env TMPDIR=/run/tmp {} </dev/null\n",
            quote(out.display()),
            quote(env::current_dir()?.display()),
            words.join(" ")
        ))
    }

    fn machine(&self, qemu: &mut Command, kvm: bool) {
        let (accel, cpu, cpus) = match self.clock {
            _ if kvm => ("kvm", "host", "2"),
            Clock::Real => ("tcg,thread=multi", EMULATED_CPU, "2"),
            Clock::Instructions => {
                qemu.args(["-icount", "shift=0,sleep=off"]);
                ("tcg,thread=single", EMULATED_CPU, "1")
            }
        };
        qemu.args(["-accel", accel, "-cpu", cpu, "-smp", cpus, "-m", "2048", "-no-reboot"])
            .args(["-nodefaults", "-nic", "none", "-display", "none"])
            .args(["-append", KERNEL_OPTIONS])
            .arg("-kernel")
            .arg(self.dir.join("vmlinuz"));
    }

    /// A nested machine can have a `/dev/kvm` that runs nothing, so a kernel has
    /// to get as far as missing its root. The answer holds until the next boot.
    fn has_kvm(&self) -> Result<bool> {
        if File::options().read(true).write(true).open("/dev/kvm").is_err() {
            return Ok(false);
        }
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let answer = cache::entry("kvm", &boot, |dir| {
            let mut qemu = Command::new("timeout");
            self.machine(qemu.args(["--signal", "KILL", "8", QEMU, "-serial", "stdio"]), true);
            let works = qemu.text().is_ok_and(|console| console.contains("Unable to mount root"));
            Ok(fs::create_dir_all(dir.join(if works { "works" } else { "fails" }))?)
        })?;
        Ok(answer.join("works").exists())
    }
}

fn quote(word: impl fmt::Display) -> String {
    format!("'{}'", word.to_string().replace('\'', r"'\''"))
}
