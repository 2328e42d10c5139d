//! `weir-agent run`: starts the parts, and waits for a signal.

use std::{
    fs::{File, TryLockError},
    path::Path,
    sync::Arc,
    thread,
};

use anyhow::{Context, Result, anyhow, bail};
use nix::{
    errno::Errno,
    fcntl::{Flock, FlockArg},
};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{info, warn};
use weir_api::store::{self, AgentDirs};

use crate::{
    cli::{Dirs, RunArgs},
    config::ConfigFile,
    install::keeper,
    janitor,
    kernel::{self, Kernel, Maps},
    reconcile::Reconciler,
    serve::{self, Service},
    view::View,
};

/// Proof that no other agent uses these folders. The kernel lets go of it when
/// the process ends, however it ends.
pub struct SoleAgent {
    _locks: [Flock<File>; 2],
}

impl SoleAgent {
    /// Makes the folders if need be.
    pub fn claim(dirs: &Dirs) -> Result<Self> {
        store::create_private_dir(&dirs.run().records())
            .with_context(|| format!("cannot create the run dir {}", dirs.run_dir.display()))?;
        let run_lock = lock(&dirs.run_dir)?;
        kernel::prepare_bpf_dir(&dirs.bpf())?;
        Ok(Self { _locks: [run_lock, lock(&dirs.bpf_dir)?] })
    }
}

/// Whether an agent holds these folders.
pub fn is_running(dirs: &Dirs) -> bool {
    let is_held = |dir: File| matches!(dir.try_lock(), Err(TryLockError::WouldBlock));
    [&dirs.run_dir, &dirs.bpf_dir].into_iter().any(|dir| File::open(dir).is_ok_and(is_held))
}

fn lock(dir: &Path) -> Result<Flock<File>> {
    let file = File::open(dir).with_context(|| format!("cannot open {}", dir.display()))?;
    Flock::lock(file, FlockArg::LockExclusiveNonblock).map_err(|(_, errno)| match errno {
        Errno::EWOULDBLOCK => anyhow!("another weir-agent is already using {}", dir.display()),
        _ => anyhow!("cannot lock {}: {errno}", dir.display()),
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
    let _sole = SoleAgent::claim(&args.dirs)?;
    let outcome = runtime.block_on(serve_until_signal(args));
    // Everything is pinned, and every step can be cut short, so there is
    // nothing to wait for.
    runtime.shutdown_background();
    outcome
}

async fn serve_until_signal(args: RunArgs) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // All that can refuse the start comes before the programs are swapped.
    let config = ConfigFile::open(args.config.clone(), &args.dirs)?;
    let connection = args.kube.connection().await?;
    let http = serve::http::bind(args.listen).await?;
    let socket = serve::socket::bind(&args.dirs.run())?;
    let (kernel, feeds) = Kernel::load(args.dirs.bpf(), args.programs.as_deref())?;
    announce(&args.dirs)?;

    let features = kernel.features();
    info!(version = env!("CARGO_PKG_VERSION"), pacer = %features.pacer, attach = %features.attach, listen = %args.listen, "started");
    let view = Arc::new(View::new(
        Maps::open(&args.dirs.bpf())?,
        kernel.bonds.tables,
        features,
        args.dirs.bpf(),
    )?);
    let (mut reconciler, inbox) = Reconciler::new(kernel, args.dirs.clone(), config, view.clone())?;
    let watch = connection.map(|connection| {
        let saved = reconciler.expect_cluster(&connection.node_name);
        connection.start(saved, args.dirs.run(), view.clone(), inbox.clone())
    });
    let (alive, died) = tokio::sync::oneshot::channel::<()>();
    thread::Builder::new().name("reconcile".into()).spawn(move || {
        let _alive = alive;
        reconciler.run();
    })?;

    keeper::spawn(args.dirs.state_dir.clone(), view.clone())?;
    janitor::spawn(args.dirs.clone())?;

    let service = Service { view, inbox: inbox.clone(), watch };
    tokio::spawn(serve::http::serve(http, service.view.clone()));
    tokio::spawn(serve::socket::serve(socket, service));
    feeds.spawn(move |slot| inbox.wake(slot))?;
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        _ = died => bail!("the reconciler has stopped"),
    }
    info!("stopping; programs and limits stay in place");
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
