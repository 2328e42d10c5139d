//! `weir-agent run`: starts the parts, and waits for a signal.

mod ring_buffers;

use std::{
    env,
    net::{AddrParseError, SocketAddr},
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Instant,
};

use anyhow::{Result, bail};
use clap::Args;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::SetOnce,
};
use tracing::{info, warn};
use weir_api::{
    status::Pacer,
    store::{self, AgentDirs},
};
use weir_bpf::{AnnouncementMap, Datapath, Features, FloodLists, PoolMaps};
use weir_net::netlink::Netlink;
use weir_policy::cluster::Cluster;

use crate::{
    attachment::drift,
    bond::{
        drains::Drains, failover::Failover, flooder::Flooder, manager::BondManager,
        port::PortOutputs,
    },
    controller::{
        Controller,
        cluster::ClusterState,
        commands::{Command, ControllerHandle},
        config::ConfigFile,
        gc,
        node::Node,
    },
    dirs::Dirs,
    install::cni_config_watcher,
    k8s::{KubeArgs, Watch},
    lock::InstanceLock,
    server::{http, service::Service, socket},
    sharing::htb_rates::HtbRates,
    status::{bonds::BondStatusStore, reader::StatusReader, store::StatusStore},
    supervisor::Supervisor,
};

#[derive(Debug, Args)]
pub struct RunArgs {
    #[command(flatten)]
    dirs: Dirs,
    /// Where to serve /metrics, /healthz and /readyz
    #[arg(
        long,
        env = "WEIR_LISTEN",
        default_value = "127.0.0.1:9718",
        value_name = "ADDRESS:PORT",
        value_parser = parse_listen
    )]
    listen: SocketAddr,
    /// The node config, in YAML or JSON. It is read again when it changes.
    #[arg(long, env = "WEIR_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Load the kernel programs from this object, in place of the built-in one
    #[arg(long, env = "WEIR_PROGRAMS", value_name = "FILE")]
    programs: Option<PathBuf>,
    #[command(flatten)]
    kube: KubeArgs,
}

/// Also takes an IPv6 address without brackets, which is how Kubernetes gives
/// the node's.
fn parse_listen(text: &str) -> Result<SocketAddr, AddrParseError> {
    text.parse().or_else(|error| match text.rsplit_once(':') {
        Some((address, port)) => format!("[{address}]:{port}").parse(),
        None => Err(error),
    })
}

pub fn run(args: RunArgs) -> Result<()> {
    if !nix::unistd::geteuid().is_root() {
        bail!("the agent must run as root, to load programs and enter pods' namespaces");
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(4)
        .build()?;
    let _lock = InstanceLock::claim(&args.dirs)?;
    let outcome = runtime.block_on(serve_until_signal(args));
    // Everything is pinned, and every step can be cut short, so there is
    // nothing to wait for.
    runtime.shutdown_background();
    outcome
}

async fn serve_until_signal(args: RunArgs) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (supervisor, mut stopped) = Supervisor::new();
    supervisor.watch_for_panics();
    start(args, &supervisor).await?;
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        Some(part) = stopped.recv() => bail!("the {part} has stopped"),
    }
    info!("stopping; programs and limits stay in place");
    Ok(())
}

async fn start(args: RunArgs, supervisor: &Supervisor) -> Result<()> {
    let RunArgs { dirs, listen, programs, .. } = args;
    // Each bonded pod holds a few descriptors, and each waiting DEL holds one.
    let (_, max_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, max_files, max_files)?;

    // All that can refuse the start comes before the programs are swapped.
    let config = ConfigFile::open(args.config, &dirs.run())?;
    let connection = args.kube.connection().await?;
    let http = http::bind(listen).await?;
    let socket = socket::bind(&dirs.run())?;

    // An ADD that comes while the programs load is kept waiting.
    let (status, service) = (Arc::new(StatusStore::new()?), Arc::new(SetOnce::new()));
    let serve = socket::serve(socket, max_files, status.clone(), service.clone());
    supervisor.spawn_task("socket", serve);
    let bpf_dir = dirs.bpf();
    let load = move || Datapath::load(bpf_dir, programs.as_deref());
    let (datapath, rings, tracer) = tokio::task::spawn_blocking(load).await??;
    announce(&dirs)?;
    let Features { pacer, attach, .. } = datapath.features;
    info!(version = env!("CARGO_PKG_VERSION"), %pacer, %attach, %listen, "started");

    let bond_status = Arc::new(BondStatusStore::new(datapath.bonds.arrays, status.clone()));
    let reader =
        StatusReader::open(status.clone(), bond_status.clone(), datapath.features, dirs.bpf())?;
    let reader = Arc::new(reader);
    let failover =
        Failover::start(supervisor, datapath.bonds.arrays, rings.carriers, tracer, &bond_status)?;
    let flooder = Flooder::new(datapath.bonds.arrays, FloodLists::open(&dirs.bpf())?);
    supervisor.spawn_thread("flooder", move || flooder.run(rings.deferred))?;
    let outputs = PortOutputs {
        arrays: datapath.bonds.arrays,
        announcements: Arc::new(Mutex::new(AnnouncementMap::open(&dirs.bpf())?)),
        status: bond_status,
    };
    let bonds = BondManager::new(outputs, failover, Drains::load(&dirs.run()));
    let tcx = datapath.hooks.watch.clone();
    let htb_rates = HtbRates::default();
    if pacer == Pacer::Htb {
        let (rates, maps, host) =
            (htb_rates.clone(), PoolMaps::open(&dirs.bpf())?, Netlink::open()?);
        supervisor.spawn_thread("htb rates", move || rates.run(maps, &host))?;
    }
    let node = Node::new(datapath, bonds, htb_rates, &status, &dirs)?;

    let (controller, commands) = ControllerHandle::new();
    let node_name = connection.as_ref().map(|connection| connection.node_name());
    let cluster = ClusterState::load(&dirs.run(), node_name, Instant::now());
    let watch = connection.map(|connection| {
        let saved = Cluster::clone(cluster.current());
        Watch::start(supervisor, connection, saved, &dirs, status.clone(), controller.clone())
    });
    let (watcher, handle) = (drift::DriftWatcher::open(tcx), controller.clone());
    supervisor.spawn_thread("drift watcher", move || {
        watcher.run(|drift| handle.send(Command::Drift(drift)));
    })?;
    let worker = Controller::new(node, dirs.run(), config, cluster, status.clone(), Instant::now());
    supervisor.spawn_thread("controller", move || worker.run(&commands))?;

    ring_buffers::spawn(supervisor, rings.wakeups, rings.drops, controller.clone())?;
    cni_config_watcher::spawn(supervisor, dirs.state_dir.clone(), status)?;
    supervisor.spawn_thread("collector", move || gc::run(&dirs))?;
    supervisor.spawn_task("HTTP server", http::serve(http, reader.clone()));
    // Nothing else sets it.
    let _ = service.set(Service { reader, controller, watch });
    Ok(())
}

/// Tells the plugin and `weirctl` where the pins are.
fn announce(dirs: &Dirs) -> Result<()> {
    let announced = AgentDirs {
        bpf_dir: std::path::absolute(&dirs.bpf_dir)?,
        state_dir: std::path::absolute(&dirs.state_dir)?,
    };
    // A full run dir must not keep the agent from the pods that it has.
    if let Err(error) = store::save(&dirs.run().agent_dirs(), &announced) {
        warn!("{error}");
    }
    Ok(())
}
