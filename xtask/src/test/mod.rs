//! `cargo xtask test`: the lints, the unit tests, and the end-to-end tests on
//! each kernel.

pub mod cluster;
mod deny;
mod missing;
mod tally;

use std::{
    env, fs,
    io::{BufRead, BufReader},
    process::{Command, ExitCode, Stdio},
    thread,
    time::Instant,
};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use tally::Tally;

use crate::{
    ebpf,
    rig::{Machine, Profile, STAGE},
    setup::{self, conda},
    shell::{Run, at_lowest_priority, cargo, git, step, target_dir},
    vm::{Kernel, StaleBreakpoint, Vm},
};

/// How often a stage starts again after a fault of the emulator's.
const MAX_REBOOTS: usize = 5;
const CLIPPY: &str = "clippy --workspace --all-targets --locked -- -D warnings";
const CLIPPY_OF_FUZZ: &str =
    "clippy --manifest-path fuzz/Cargo.toml --no-default-features -- -D warnings";
/// The kernel patches its packet path when the first user of one of these features comes,
/// and when the last goes. Under traffic that can crash the emulator, so each gets a user
/// that stays, on the virtual machine's own unused links.
const HOLD_STATIC_KEYS: &str = "tc qdisc add dev lo clsact
    tc filter add dev lo ingress u32 match u8 0 0
    echo 1 > /sys/class/net/lo/queues/rx-0/rps_cpus
    ip link add wg0 up type wireguard
    nft 'table netdev t { chain c { type filter hook ingress device lo priority 0; }; }
         table ip t { chain c { type filter hook input priority 0; }; }'
    exec \"$@\"";
/// Tells the rig where the previous release's programs are.
const PREVIOUS_RELEASE: &str = "WEIR_TEST_PREVIOUS_RELEASE";
/// Tells the rig where podman and systemd are.
const UNPACKED: &str = "WEIR_TEST_UNPACKED";
/// It outranks the seed in a property test's own config.
const SEED: &str = "PROPTEST_RNG_SEED";

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Stage {
    /// rustfmt, clippy, cargo-deny, and the committed eBPF object against its sources
    Lints,
    Unit,
    /// End to end, on this machine's kernel
    Host,
    /// End to end, in QEMU
    #[value(name = "6.12")]
    Linux6_12,
    /// End to end, in QEMU
    #[value(name = "6.1")]
    Linux6_1,
    /// End to end, in a Kubernetes cluster
    Cluster,
}

#[derive(clap::Args)]
pub struct Args {
    /// Run only the tests whose names contain this, without the lints
    filter: Option<String>,
    /// Run only these stages
    #[arg(long, value_delimiter = ',', value_name = "STAGES")]
    on: Vec<Stage>,
    /// Test the release build, as a run with no filter and no --on does
    #[arg(long)]
    release: bool,
    /// Show what passing end-to-end tests print
    #[arg(long)]
    nocapture: bool,
}

impl Stage {
    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    fn machine(self) -> Machine {
        match self {
            Self::Linux6_12 => Machine::Vm(Kernel::V6_12),
            Self::Linux6_1 => Machine::Vm(Kernel::V6_1),
            _ => Machine::Host,
        }
    }

    /// Gets what the stage's cases need, and returns their environment.
    fn prepare(self) -> Result<Vec<(&'static str, String)>> {
        if let Machine::Vm(kernel) = self.machine() {
            Vm::prepare(kernel)?;
        }
        let path = if self == Self::Cluster { cluster::tools() } else { setup::clients() }?;
        let mut vars = vec![(STAGE, self.name()), ("PATH", path)];
        if self == Self::Cluster {
            vars.push((UNPACKED, setup::unpacked::fetch()?.to_string_lossy().into_owned()));
        }
        Ok(vars)
    }
}

/// `cargo xtask setup`.
pub fn set_up() -> Result<()> {
    setup::rig()?;
    setup::previous::programs()?;
    conda::optional(ebpf::set_up())?;
    for stage in Stage::value_variants() {
        stage.prepare()?;
    }
    // Last, since it fails on a machine with no client for conda-forge.
    deny::program().map(drop)
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let mut stages = args.on.clone();
    if stages.is_empty() {
        stages.extend(Stage::value_variants());
        stages.retain(|&stage| stage != Stage::Lints || args.filter.is_none());
    }
    let whole = args.filter.is_none() && args.on.is_empty();
    let profile = if whole || args.release { Profile::Release } else { Profile::Dev };

    let (mut tally, mut harness, mut times) = (Tally::default(), None, Vec::new());
    if whole {
        // The lints and unit tests are compiled while it runs.
        stages.sort_by_key(|&stage| stage != Stage::Host);
        let start = Instant::now();
        harness = Some(build_while_setting_up(profile)?);
        times.push(format!("build {} s", start.elapsed().as_secs()));
    }
    for &stage in &stages {
        let (start, failures) = (Instant::now(), tally.failures().len());
        let outcome = match stage {
            Stage::Lints => lints(&mut tally),
            Stage::Unit => unit_tests(args, &mut tally),
            _ => {
                let built = harness.take().map_or_else(|| profile.build("weir-e2e"), Ok)?;
                let harness = harness.insert(built);
                thread::scope(|scope| {
                    if whole && stage == Stage::Host {
                        scope.spawn(compile_ahead);
                    }
                    end_to_end(stage, harness, profile, args, &mut tally)
                })
            }
        };
        // A stage can fail without a failed test: it may not build, or crash.
        if let Some(error) = outcome.err().filter(|_| tally.failures().len() == failures) {
            tally.fail(format!("the stage {}: {error:#}", stage.name()));
        }
        times.push(format!("{} {} s", stage.name(), start.elapsed().as_secs()));
    }
    if args.on.is_empty() {
        tally.fail_cases_that_never_ran();
    }
    if is_ci() {
        tally.fail_missing_tools();
    }
    ensure!(!tally.is_empty() || stages == [Stage::Lints], "no test matches");
    step(format_args!("Took: {}", times.join(", ")));
    if let Some(restarts) = tally.restarts() {
        println!("{restarts}");
    }
    for line in tally.missing_tools().lines() {
        println!("{line}");
    }
    for failure in tally.failures() {
        println!("FAILED: {failure}");
    }
    println!("{}", tally.summary());
    Ok(if tally.failures().is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn is_ci() -> bool {
    env::var("CI").is_ok_and(|value| value == "true")
}

/// Downloads wait for the network, and the build for the processor.
fn build_while_setting_up(profile: Profile) -> Result<String> {
    setup::rig()?;
    thread::scope(|scope| {
        // The stage that lacks something tries again, and reports any error.
        scope.spawn(|| set_up().ok());
        profile.build("weir-e2e")
    })
}

/// Uses the processor time that the host's cases leave idle.
fn compile_ahead() {
    for args in [CLIPPY, "test --workspace --locked --no-run", CLIPPY_OF_FUZZ] {
        // The stage itself runs it again, and reports any error.
        let _ = at_lowest_priority(&cargo(args)).output();
    }
}

fn lints(tally: &mut Tally) -> Result<()> {
    step("Lints");
    cargo("fmt --all --check").run()?;
    cargo("fmt --check --manifest-path dataplane-ebpf/Cargo.toml").run()?;
    cargo(CLIPPY).run()?;
    cargo("fmt --check --manifest-path fuzz/Cargo.toml").run()?;
    cargo(CLIPPY_OF_FUZZ).run()?;
    if conda::optional(deny::check())?.is_none() {
        tally.skip_for_lack_of("cargo-deny", "the check of licences, sources and duplicates");
    }
    if conda::optional(ebpf::run(&ebpf::Args { check: true }))?.is_none() {
        tally.skip_for_lack_of("rust-src", "the lints of the kernel programs");
        return Ok(());
    }
    ebpf::clippy()
}

/// A commit always tries the same cases, and the next one tries others.
fn seed_of_commit() -> u64 {
    let hash = git().args(["rev-parse", "HEAD"]).text().unwrap_or_default();
    hash.get(..16).and_then(|digits| u64::from_str_radix(digits, 16).ok()).unwrap_or(1)
}

fn unit_tests(args: &Args, tally: &mut Tally) -> Result<()> {
    let seed = env::var(SEED).unwrap_or_else(|_| seed_of_commit().to_string());
    step(format_args!("Unit tests, with {SEED}={seed}"));
    let mut child = cargo("test --workspace --no-fail-fast --")
        .args(&args.filter)
        .env(SEED, seed)
        .stdout(Stdio::piped())
        .spawn()?;
    for line in BufReader::new(child.stdout.take().context("no output")?).lines() {
        let line = line?;
        println!("{line}");
        tally.unit_test(&line);
    }
    ensure!(child.wait()?.success(), "`cargo test` failed");
    Ok(())
}

fn end_to_end(
    stage: Stage,
    harness: &str,
    profile: Profile,
    args: &Args,
    tally: &mut Tally,
) -> Result<()> {
    let name = stage.name();
    let cases = Command::new(harness).arg("--list").args(&args.filter).env(STAGE, &name).text()?;
    if cases.is_empty() {
        return Ok(());
    }
    let mut vars = stage.prepare()?;
    if stage == Stage::Cluster {
        cluster::build_products(profile, &cases)?;
    }
    let upgrades = cases.lines().filter(|line| line.starts_with("upgrade::"));
    let upgrades: Vec<_> = upgrades.map(|line| line.trim_end_matches(": test")).collect();
    if !upgrades.is_empty() {
        match setup::previous::programs()? {
            Some(dir) => vars.push((PREVIOUS_RELEASE, dir.to_string_lossy().into_owned())),
            None if is_ci() => bail!("this checkout lacks the previous release: fetch its history"),
            None => tally.allow_skipping(&upgrades),
        }
    }
    let out = target_dir().join("e2e");
    let report = out.join(format!("{name}.txt"));
    fs::create_dir_all(&out)?;
    fs::write(&report, "")?;
    vars.push(("WEIR_TEST_REPORT", report.to_string_lossy().into_owned()));
    let mut command = Vec::new();
    if stage.machine() != Machine::Host {
        command.extend(["sh", "-c", HOLD_STATIC_KEYS, "sh"].map(str::to_owned));
    }
    command.push(harness.to_owned());
    command.extend(args.filter.clone());
    command.extend(args.nocapture.then(|| "--nocapture".to_owned()));

    step(format_args!("End-to-end tests: {name}"));
    let mut passed = stage.machine().run(&command, &vars, &out);
    for _ in 0..MAX_REBOOTS {
        if !passed.as_ref().is_err_and(|error| error.is::<StaleBreakpoint>()) {
            break;
        }
        // The harness leaves out the cases that are in the report, so none gets a second try.
        step(format_args!("Starting {name} again: {StaleBreakpoint}"));
        tally.restart(&name);
        passed = stage.machine().run(&command, &vars, &out);
    }
    fs::read_to_string(report)?.lines().for_each(|line| tally.case(&name, line));
    ensure!(passed?, "the harness failed");
    Ok(())
}
