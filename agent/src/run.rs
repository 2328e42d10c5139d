//! `weir-agent run`: starts the parts, and waits for a signal.

use std::{sync::Arc, thread};

use anyhow::{Result, bail};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{info, warn};
use weir_api::store::{self, AgentDirs};

use crate::{
    cli::{Dirs, RunArgs},
    config::ConfigFile,
    install::keeper,
    janitor,
    k8s::Watch,
    kernel::{Kernel, Maps},
    reconcile::Reconciler,
    serve::{self, Service},
    sole::SoleAgent,
    view::View,
};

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
        let saved = reconciler.expect_cluster(connection.node_name());
        Watch::start(connection, saved, args.dirs.run(), view.clone(), inbox.clone())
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
