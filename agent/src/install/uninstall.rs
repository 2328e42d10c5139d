//! `weir-agent uninstall`: leaves the node as it was, with its pods talking.
//! It needs no working agent, and can be repeated after a failure.

use std::{
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use nix::{
    sys::{
        signal::{Signal, kill},
        socket::{getsockopt, sockopt::PeerCredentials},
    },
    unistd::Pid,
};
use weir_api::{
    record::Kind,
    store::{self, AgentDirs},
    text::Printable,
};
use weir_install::{
    PLUGIN, Setup, binary,
    restore::{self, Outcome},
};
use weir_wiring::{
    link_record::LinkRecords,
    presence::{self, Presence},
};

use super::{CniDirs, clear, plugin_source};
use crate::{
    dirs::Dirs,
    k8s::{KubeArgs, resources},
    lock::{self, InstanceLock},
};

/// Covers an agent's pod that is still being deleted.
const AGENT_TIMEOUT: Duration = Duration::from_secs(60);
/// How many bonded pods a refusal names.
const NAMED: usize = 10;

#[derive(Debug, clap::Args)]
pub struct UninstallArgs {
    #[command(flatten)]
    cni: CniDirs,
    /// Go on although pods use bonds, which cuts those links, or cannot be reached
    #[arg(long)]
    force: bool,
    /// How a refusal tells its reader to go on anyway
    #[arg(long, env = "WEIR_HOW_TO_FORCE", default_value = "give --force", hide = true)]
    how_to_force: String,
    /// Change nothing, and fail if pods use bonds
    #[arg(long)]
    check: bool,
    /// Leave the plugin's file: CRI-O and Multus call it to delete a pod that started under Weir
    #[arg(long)]
    keep_binary: bool,
    /// Take Weir's extended resources off the Node, in this cluster
    #[arg(long, env = "WEIR_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// This node's name in that cluster [default: the host name, in lower case]
    #[arg(long, env = "WEIR_NODE_NAME", value_name = "NAME")]
    node_name: Option<String>,
    #[command(flatten)]
    dirs: Dirs,
}

/// What could not be undone. Each step goes on past these.
#[derive(Default)]
pub struct Failures(usize);

impl Failures {
    pub fn note<T, E: Into<anyhow::Error>>(&mut self, outcome: Result<T, E>) -> Option<T> {
        let report = |error: E| {
            eprintln!("error: {:#}", error.into());
            self.0 += 1;
        };
        outcome.map_err(report).ok()
    }
}

pub fn uninstall(args: &UninstallArgs) -> Result<()> {
    let mut dirs = args.dirs.clone();
    if let Ok(Some(announced)) = store::load::<AgentDirs>(&dirs.run().agent_dirs()) {
        dirs.bpf_dir = announced.bpf_dir;
    }
    if !args.force {
        refuse_while_bonded(&dirs, &args.how_to_force)?;
    }
    if args.check {
        return Ok(());
    }
    let recorded = Setup::load(&dirs.state_dir).inspect_err(|error| eprintln!("warning: {error}"));
    let setup = args.cni.resolve(recorded.ok().flatten())?;
    let has_run = dirs.run_dir.exists() || dirs.bpf_dir.exists();
    let instance_lock = has_run.then(|| stop_agent(&dirs)).transpose()?;

    // The config goes first and the plugin last, so that a pod can start at
    // every moment.
    let mut failures = Failures::default();
    let may_be_called =
        setup.conf_dir.as_ref().is_some_and(|dir| restore_configs(dir, &mut failures));
    if let Some(instance_lock) = &instance_lock {
        clear::pods(instance_lock, &dirs, args.force, &mut failures);
    }
    for dir in setup.bin_dirs.iter().filter(|_| !args.keep_binary) {
        failures.note(remove_plugin(dir, may_be_called));
    }
    if resources::marker(&dirs.state_dir).exists() {
        failures.note(withdraw_resources(args));
    }
    let Failures(count) = failures;
    ensure!(count == 0, "{count} steps failed; run it again when their causes are mended");
    Setup::remove(&dirs.state_dir)?;
    clear::folders(&dirs)
}

fn withdraw_resources(args: &UninstallArgs) -> Result<()> {
    let Some(kubeconfig) = &args.kubeconfig else {
        println!(
            "the Node may still offer weir/egress-guarantee and weir/ingress-guarantee: Helm's \
             uninstall removes them, and so does this command with --kubeconfig"
        );
        return Ok(());
    };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let kube = KubeArgs::of(kubeconfig.clone(), args.node_name.clone());
        let connection = kube.connection().await?.context("there is no cluster")?;
        resources::withdraw(connection.client(), Some(connection.node_name())).await
    })
}

fn refuse_while_bonded(dirs: &Dirs, how_to_force: &str) -> Result<()> {
    let run_dir = dirs.run();
    let mut bonds: Vec<String> = (run_dir.record_ids()?.into_iter())
        .filter_map(|id| run_dir.load_record(id).ok().flatten())
        .filter(|record| matches!(record.kind, Kind::Bonded(_)))
        .filter(|record| {
            let links = LinkRecords::of(&run_dir).load_for(record);
            !matches!(presence::locate(&record.netns, links.as_ref()), Ok(Presence::Gone))
        })
        .map(|record| format!("{} ({})", record.pod_name(), record.interface))
        .collect();
    if bonds.is_empty() {
        return Ok(());
    }
    bonds.sort();
    if bonds.len() > NAMED {
        let more = bonds.drain(NAMED..).count();
        bonds.push(format!("and {more} more"));
    }
    bail!(
        "bonds are in use by {}; delete those pods first, or {how_to_force} to cut their links",
        Printable(&bonds.join(", "))
    )
}

/// A running agent would put everything back.
fn stop_agent(dirs: &Dirs) -> Result<InstanceLock> {
    let start = Instant::now();
    while lock::is_running(dirs) && start.elapsed() < AGENT_TIMEOUT {
        let peer = UnixStream::connect(dirs.run().socket()).ok();
        let peer = peer.and_then(|socket| getsockopt(&socket, PeerCredentials).ok());
        // An agent in another PID namespace shows as 0, and is its owner's to stop.
        if let Some(pid) = peer.map(|peer| peer.pid()).filter(|pid| *pid > 0) {
            println!("stopping the agent, process {pid}");
            kill(Pid::from_raw(pid), Signal::SIGTERM).ok();
        }
        thread::sleep(Duration::from_millis(200));
    }
    InstanceLock::claim(dirs).context("nothing was removed")
}

/// Returns whether a config may still name the plugin.
fn restore_configs(dir: &Path, failures: &mut Failures) -> bool {
    let before = failures.0;
    for outcome in failures.note(restore::all(dir)).unwrap_or_default() {
        failures.note(outcome).inspect(report);
    }
    let users = failures.note(restore::users(dir)).unwrap_or_default();
    for path in &users {
        println!("{}: still names {PLUGIN}, so the plugin stays", path.display());
    }
    !users.is_empty() || failures.0 > before
}

fn report(outcome: &Outcome) {
    let (path, what) = match outcome {
        Outcome::Restored(path) => (path, "restored"),
        Outcome::Removed(path) => (path, "removed"),
        Outcome::KeptForMultus(path) => (
            path,
            "stays without Weir's entry, since Multus reads it; delete it, and restart Multus",
        ),
        Outcome::KeptForPlugin(path) => (
            path,
            "stays without Weir's entry, since another plugin was added to it; delete it, and \
             restart that plugin's installer",
        ),
    };
    println!("{}: {what}", path.display());
}

fn remove_plugin(dir: &Path, may_be_called: bool) -> Result<()> {
    binary::remove_aliases(dir)?;
    if !may_be_called && binary::remove(&plugin_source()?, dir)? {
        println!("{}: removed", dir.join(PLUGIN).display());
    }
    Ok(())
}
