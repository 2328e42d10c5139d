//! What the chart's hooks need, in an image that has no shell.

mod reload;
mod revision;
mod round;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kube::Client;
use tokio::signal::unix::{SignalKind, signal};

use self::round::Round;
use crate::k8s::resources;

#[derive(Debug, clap::Subcommand)]
pub enum Hook {
    /// Do nothing until SIGTERM
    Idle,
    /// Wait until the init container of a DaemonSet in this pod's namespace has run on every node
    Wait(WaitArgs),
    /// Wait until agents in this pod's namespace have read a node config, and fail if one refuses it
    Reload(reload::Args),
}

#[derive(Debug, clap::Args)]
pub struct WaitArgs {
    daemon_set: String,
    #[arg(long)]
    timeout_seconds: u32,
    /// Succeed at the timeout, unless a node has reported a failure
    #[arg(long)]
    allow_silent_nodes: bool,
    /// Also take Weir's extended resources off every Node
    #[arg(long)]
    withdraw_resources: bool,
    /// The Secrets of Helm's, of which one is marked as deployed again after a failure
    #[arg(long, env = "WEIR_RELEASE_SECRETS", value_delimiter = ',', value_name = "NAME")]
    release_secrets: Vec<String>,
}

pub fn run(hook: Hook) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        match hook {
            Hook::Idle => signal(SignalKind::terminate())?.recv().await.context("no signals"),
            Hook::Reload(args) => reload::wait(&Client::try_default().await?, &args).await,
            Hook::Wait(args) => {
                let client = Client::try_default().await?;
                let outcome = wait(&client, &args).await;
                if outcome.is_err() && !args.release_secrets.is_empty() {
                    revision::keep_deployed(&client, &args.release_secrets).await;
                }
                outcome
            }
        }
    })
}

async fn wait(client: &Client, args: &WaitArgs) -> Result<()> {
    let timeout = Duration::from_secs(args.timeout_seconds.into());
    let round = round::wait(client, &args.daemon_set, timeout).await;
    let withdrawn =
        if args.withdraw_resources { resources::withdraw(client, None).await } else { Ok(()) };
    let Round { failures, silent } = round?;
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    ensure!(
        silent == 0 || args.allow_silent_nodes,
        "{silent} nodes did not finish in {timeout:?}; run `weir-agent uninstall` on each node that \
         has an unready pod of the DaemonSet {}",
        args.daemon_set
    );
    withdrawn
}
