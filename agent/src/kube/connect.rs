//! Which API server, if any. Only `--kubeconfig` and a pod's own service account
//! count: neither `KUBECONFIG`, `~/.kube` nor a proxy in the environment is used.

use std::{
    env,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use tracing::info;
use weir_api::text::Quoted;

use super::watch::WATCH_SECONDS;

const TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The server ends each watch in time, so a longer silence is a dead connection.
const READ_TIMEOUT: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 3);

#[derive(Debug, clap::Args)]
pub struct KubeArgs {
    /// Watch this cluster [default: the one whose pod this is, or else none]
    #[arg(long, env = "WEIR_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// This node's name in the cluster [default: the host name, in lower case]
    #[arg(long, env = "WEIR_NODE_NAME", value_name = "NAME")]
    node_name: Option<String>,
    /// Remove the taint with this key from the Node, once the agent is ready
    #[arg(long, env = "WEIR_STARTUP_TAINT", value_name = "KEY")]
    startup_taint: Option<String>,
}

/// A client that has not sent anything yet.
pub struct Connection {
    pub(super) client: Client,
    pub node_name: String,
    pub(super) startup_taint: Option<String>,
}

impl KubeArgs {
    /// `None` where there is no Kubernetes.
    pub async fn connection(&self) -> Result<Option<Connection>> {
        let startup_taint = self.startup_taint.clone().filter(|key| !key.is_empty());
        let mut config = match &self.kubeconfig {
            Some(path) => (from_file(path).await)
                .with_context(|| format!("cannot use --kubeconfig {}", path.display()))?,
            None if env::var_os("KUBERNETES_SERVICE_HOST").is_some()
                && Path::new(TOKEN).exists() =>
            {
                Config::incluster().context("cannot use the pod's service account")?
            }
            None => {
                ensure!(
                    startup_taint.is_none(),
                    "--startup-taint needs a cluster; give --kubeconfig"
                );
                info!("no --kubeconfig and no service account: running without Kubernetes");
                return Ok(None);
            }
        };
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        config.read_timeout = Some(READ_TIMEOUT);
        // Each caller has its own backoff, and reports the failure meanwhile.
        config.default_retry = false;
        let node_name = self.node_name()?;
        info!(server = %config.cluster_url, node = node_name, "watching Kubernetes");
        let client = Client::try_from(config).context("cannot set up the Kubernetes client")?;
        Ok(Some(Connection { client, node_name, startup_taint }))
    }

    fn node_name(&self) -> Result<String> {
        let name = match self.node_name.as_deref().filter(|name| !name.is_empty()) {
            Some(name) => name.trim().to_ascii_lowercase(),
            None => nix::unistd::gethostname()?.to_string_lossy().to_ascii_lowercase(),
        };
        // It goes into field selectors and paths.
        ensure!(
            (1..=253).contains(&name.len())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c)),
            "--node-name: {} is not a Node's name: up to 253 letters, digits, '-' and '.'",
            Quoted(&name)
        );
        Ok(name)
    }
}

async fn from_file(path: &Path) -> Result<Config> {
    let file = Kubeconfig::read_from(path)?;
    let names_proxy = (file.clusters.iter().filter_map(|named| named.cluster.as_ref()))
        .any(|cluster| cluster.proxy_url.is_some());
    let mut config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
    config.proxy_url = config.proxy_url.filter(|_| names_proxy);
    Ok(config)
}
