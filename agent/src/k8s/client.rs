//! Which API server, if any, and the requests for objects. Only `--kubeconfig`
//! and a pod's own service account count: neither `KUBECONFIG`, `~/.kube` nor a
//! proxy in the environment is used.

use std::{
    env,
    error::Error,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use futures_util::{Stream, StreamExt};
use kube::{
    Client, Config,
    api::{
        GetParams, ListParams, ObjectList, Patch, PatchParams, VersionMatch, WatchEvent,
        WatchParams,
    },
    config::{KubeConfigOptions, Kubeconfig},
    core::Request,
};
use serde_json::Value;
use tracing::info;
use weir_api::{names::PodName, text::Quoted};

use super::{
    object::{Kind, Object, PolicyObject},
    watch::{WATCH_MARGIN, WATCH_SECONDS},
};

const TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than any watch may last, since the client hides this timeout in a stream.
const READ_TIMEOUT: Duration =
    Duration::from_secs(*WATCH_SECONDS.end() as u64 + 2 * WATCH_MARGIN.as_secs());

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

impl KubeArgs {
    pub const fn of(kubeconfig: PathBuf, node_name: Option<String>) -> Self {
        Self { kubeconfig: Some(kubeconfig), node_name, startup_taint: None }
    }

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
        Ok(Some(Connection { api: ApiClient { client, node_name }, startup_taint }))
    }

    fn node_name(&self) -> Result<String> {
        let name = match self.node_name.as_deref().filter(|name| !name.is_empty()) {
            Some(name) => name.trim().to_ascii_lowercase(),
            None => nix::unistd::gethostname()?.to_string_lossy().to_ascii_lowercase(),
        };
        ensure!(
            is_valid_name(&name),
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

/// A client that has not sent anything yet.
pub struct Connection {
    pub(super) api: ApiClient,
    pub(super) startup_taint: Option<String>,
}

impl Connection {
    pub fn node_name(&self) -> &str {
        &self.api.node_name
    }

    pub const fn client(&self) -> &Client {
        &self.api.client
    }
}

/// How recent a list has to be.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Freshness {
    /// Whatever the API server's cache holds.
    Any,
    /// From that cache, once it has reached this resource version.
    NotOlderThan(String),
    /// A consistent read, which may go to etcd.
    MostRecent,
}

/// The API server, as one node sees it.
#[derive(Clone)]
pub struct ApiClient {
    pub client: Client,
    pub node_name: String,
}

impl ApiClient {
    /// In one piece: a request for pages would bypass the API server's cache.
    pub async fn list(
        &self,
        kind: Kind,
        freshness: &Freshness,
    ) -> kube::Result<ObjectList<Object>> {
        let params = ListParams { field_selector: self.selector(kind), ..ListParams::default() };
        let params = match freshness {
            Freshness::Any => params.match_any(),
            Freshness::NotOlderThan(version) => {
                params.at(version).matching(VersionMatch::NotOlderThan)
            }
            Freshness::MostRecent => params,
        };
        self.send_list(kind, Request::new(kind.path()), &params).await
    }

    /// The pod, its namespace or the Node, as it is now. The agent has no right to
    /// `get`, but a list by name reads one key just the same.
    pub async fn find(&self, kind: Kind, pod: &PodName) -> kube::Result<Option<Object>> {
        let (PodName { namespace, name }, node) = (pod, &self.node_name);
        let (path, selector) = match kind {
            Kind::Policy => return Ok(None),
            Kind::Node => (kind.path().to_owned(), format!("metadata.name={node}")),
            Kind::Namespace => (kind.path().to_owned(), format!("metadata.name={namespace}")),
            Kind::Pod => (
                format!("/api/v1/namespaces/{namespace}/pods"),
                format!("metadata.name={name},spec.nodeName={node}"),
            ),
        };
        let params = ListParams::default().fields(&selector);
        Ok(self.send_list(kind, Request::new(path), &params).await?.items.pop())
    }

    /// The changes after `version`, with bookmarks.
    pub async fn watch(
        &self,
        kind: Kind,
        version: &str,
        seconds: u32,
    ) -> kube::Result<impl Stream<Item = kube::Result<WatchEvent<Object>>> + use<>> {
        let params = WatchParams { field_selector: self.selector(kind), ..WatchParams::default() };
        let (params, request) = (params.timeout(seconds), Request::new(kind.path()));
        let request = match kind {
            Kind::Node | Kind::Namespace => request.watch_metadata(&params, version),
            Kind::Pod | Kind::Policy => request.watch(&params, version),
        };
        let request = request.map_err(kube::Error::BuildRequest)?;
        if kind != Kind::Policy {
            return Ok(self.client.request_events::<Object>(request).await?.left_stream());
        }
        let events = self.client.request_events::<PolicyObject>(request).await?;
        let events = events.map(|event| {
            Ok(match event? {
                WatchEvent::Added(policy) => WatchEvent::Added(policy.into()),
                WatchEvent::Modified(policy) => WatchEvent::Modified(policy.into()),
                WatchEvent::Deleted(policy) => WatchEvent::Deleted(policy.into()),
                WatchEvent::Bookmark(bookmark) => WatchEvent::Bookmark(bookmark),
                WatchEvent::Error(status) => WatchEvent::Error(status),
            })
        });
        Ok(events.right_stream())
    }

    pub async fn get_node(&self) -> kube::Result<Object> {
        let request = Request::new(Kind::Node.path()).get(&self.node_name, &GetParams::default());
        self.client.request(request.map_err(kube::Error::BuildRequest)?).await
    }

    pub async fn patch_node(&self, merge: Value) -> kube::Result<Object> {
        let (params, patch) = (PatchParams::default(), Patch::Merge(merge));
        let request = Request::new(Kind::Node.path()).patch(&self.node_name, &params, &patch);
        self.client.request(request.map_err(kube::Error::BuildRequest)?).await
    }

    async fn send_list(
        &self,
        kind: Kind,
        request: Request,
        params: &ListParams,
    ) -> kube::Result<ObjectList<Object>> {
        let request = match kind {
            Kind::Node | Kind::Namespace => request.list_metadata(params),
            Kind::Pod | Kind::Policy => request.list(params),
        };
        let request = request.map_err(kube::Error::BuildRequest)?;
        if kind != Kind::Policy {
            return self.client.request(request).await;
        }
        let ObjectList::<PolicyObject> { types, metadata, items } =
            self.client.request(request).await?;
        Ok(ObjectList { types, metadata, items: items.into_iter().map(Object::from).collect() })
    }

    fn selector(&self, kind: Kind) -> Option<String> {
        match kind {
            Kind::Node => Some(format!("metadata.name={}", self.node_name)),
            Kind::Namespace | Kind::Policy => None,
            Kind::Pod => Some(format!("spec.nodeName={}", self.node_name)),
        }
    }
}

/// Whether an object's name can go into a field selector and a path.
pub fn is_valid_name(name: &str) -> bool {
    (1..=253).contains(&name.len())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
}

/// The API server's own message, or else the root cause: the layers between say
/// nothing that an operator can use.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    match (error.downcast_ref::<kube::Error>(), error.source()) {
        (Some(kube::Error::Api(status)), _) => status.message.clone(),
        (_, Some(source)) => describe(source),
        (_, None) => error.to_string(),
    }
}
