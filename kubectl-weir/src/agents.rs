//! Finding the agents, and asking them all at once through the API server's proxy.

use std::{
    collections::BTreeMap,
    error::Error,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, Config,
    api::ListParams,
    config::{KubeConfigOptions, Kubeconfig},
    core::Request,
};
use serde::de::DeserializeOwned;
use tokio::{runtime::Runtime, time::timeout};
use weir_api::{names::PodName, routes, status::AttachmentStatus};
use weir_view::{live::Sample, remarks};

const SELECTOR: &str = "app.kubernetes.io/name=weir,app.kubernetes.io/component=agent";
const AT_ONCE: usize = 64;
/// How long `top` goes by one list of the agents' pods.
const LIST_LIFETIME: Duration = Duration::from_secs(15);

pub struct Options {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    /// Whom to act as.
    pub user: Option<String>,
    /// The agents' own.
    pub namespace: String,
    pub node: Option<String>,
    pub timeout: Duration,
}

pub struct Agents {
    runtime: Runtime,
    client: Client,
    options: Options,
    /// By node: the agent as the proxy names it, or why it cannot be asked.
    targets: BTreeMap<String, Result<String, String>>,
    listed: Option<Instant>,
}

/// By node.
pub struct Answers<T> {
    pub given: BTreeMap<String, T>,
    /// With the reason.
    pub silent: BTreeMap<String, String>,
}

impl<T> Answers<T> {
    pub fn ensure_any(self) -> Result<Self> {
        ensure!(!self.given.is_empty(), "{}", remarks::silence(&self.silent).join(". "));
        Ok(self)
    }
}

impl Agents {
    pub fn connect(options: Options) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let client = runtime
            .block_on(client(&options))
            .map_err(|error| anyhow!("cannot use the kubeconfig: {error}"))?;
        Ok(Self { runtime, client, options, targets: BTreeMap::new(), listed: None })
    }

    pub fn default_namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// From now on only the pod's node is asked, if the user may read the pod and has named
    /// no node.
    pub fn narrow_to(&mut self, pod: &PodName) {
        if self.options.node.is_some() {
            return;
        }
        let api = Api::<Pod>::namespaced(self.client.clone(), &pod.namespace);
        let found = self
            .runtime
            .block_on(async { timeout(self.options.timeout, api.get(&pod.name)).await });
        if let Ok(Ok(pod)) = found {
            self.options.node = pod.spec.and_then(|spec| spec.node_name);
        }
    }

    pub fn sample(&mut self, is_wanted: impl Fn(&AttachmentStatus) -> bool) -> Result<Sample> {
        let Answers { given, silent } = self.ask(routes::ATTACHMENTS)?.ensure_any()?;
        let listings = given.into_iter().map(|(node, listing)| (Some(node), listing)).collect();
        let mut sample = Sample { listings, silent_nodes: silent };
        sample.retain(is_wanted);
        Ok(sample)
    }

    pub fn ask<T: DeserializeOwned>(&mut self, route: &str) -> Result<Answers<T>> {
        if self.listed.is_none_or(|at| at.elapsed() > LIST_LIFETIME) {
            self.targets = self.runtime.block_on(self.find())?;
            self.listed = Some(Instant::now());
        }
        let this = &*self;
        let one = |(node, target): (&String, &Result<String, String>)| {
            let (node, target) = (node.clone(), target.clone());
            async move { (node, async { this.get(&target?, route).await }.await) }
        };
        let outcomes = stream::iter(&self.targets).map(one).buffer_unordered(AT_ONCE);
        let mut answers = Answers { given: BTreeMap::new(), silent: BTreeMap::new() };
        for (node, outcome) in self.runtime.block_on(outcomes.collect::<Vec<_>>()) {
            match outcome {
                Ok(answer) => drop(answers.given.insert(node, answer)),
                Err(cause) => drop(answers.silent.insert(node, cause)),
            }
        }
        Ok(answers)
    }

    async fn find(&self) -> Result<BTreeMap<String, Result<String, String>>> {
        let Options { namespace, node, .. } = &self.options;
        let mut params = ListParams::default().labels(SELECTOR).match_any();
        params.field_selector = node.as_ref().map(|node| format!("spec.nodeName={node}"));
        let api = Api::<Pod>::namespaced(self.client.clone(), namespace);
        let pods = (timeout(6 * self.options.timeout, api.list(&params)).await)
            .context("the API server does not answer")?
            .map_err(|error| anyhow!("cannot list the agents in {namespace}: {}", cause(&error)))?;
        let mut targets = BTreeMap::new();
        for pod in pods {
            let Some(node) = pod.spec.as_ref().and_then(|spec| spec.node_name.clone()) else {
                continue;
            };
            // During a rollout, a node may have two.
            if !matches!(targets.get(&node), Some(Ok(_))) {
                targets.insert(node, target(&pod));
            }
        }
        if targets.is_empty() {
            let place = node.as_ref().map(|node| format!(" on the node {node}; check --node, or"));
            let place = place.as_deref().unwrap_or(";");
            bail!(
                "the namespace {namespace} has no agent{place} give Weir's with --weir-namespace"
            );
        }
        Ok(targets)
    }

    async fn get<T: DeserializeOwned>(&self, target: &str, route: &str) -> Result<T, String> {
        let Options { namespace, timeout: limit, .. } = &self.options;
        let request = Request::new(format!("/api/v1/namespaces/{namespace}/pods"));
        let request = request
            .get_subresource(&format!("proxy{route}"), target)
            .map_err(|it| it.to_string())?;
        match timeout(*limit, self.client.request(request)).await {
            Err(_) => Err(format!(
                "nothing came in {limit:?}; the API server must be able to reach {target}"
            )),
            Ok(Err(kube::Error::Api(status))) if status.code == 404 => {
                Err("its agent has gone, or is of a release without these routes".to_owned())
            }
            Ok(answer) => answer.map_err(|error| cause(&error)),
        }
    }
}

async fn client(options: &Options) -> Result<Client> {
    let choice = KubeConfigOptions { context: options.context.clone(), ..Default::default() };
    let mut config = match &options.kubeconfig {
        Some(path) => Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &choice).await?,
        None if choice.context.is_some() => Config::from_kubeconfig(&choice).await?,
        None => Config::infer().await?,
    };
    config.auth_info.impersonate = options.user.clone().or(config.auth_info.impersonate);
    config.default_retry = false;
    Ok(Client::try_from(config)?)
}

/// `POD:PORT`.
fn target(pod: &Pod) -> Result<String, String> {
    let name = pod.metadata.name.as_deref().unwrap_or_default();
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or("Pending");
    if phase != "Running" {
        return Err(format!("its agent's pod {name} is {phase}"));
    }
    let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    let mut ports = containers.flat_map(|container| container.ports.iter().flatten());
    let port = ports.find(|port| port.name.as_deref() == Some("metrics"));
    let port = port.ok_or_else(|| format!("its agent's pod {name} has no port named metrics"))?;
    Ok(format!("{name}:{}", port.container_port))
}

/// The API server's own message, or else the root cause.
fn cause(error: &kube::Error) -> String {
    if let kube::Error::Api(status) = error {
        return status.message.trim().to_owned();
    }
    let causes = std::iter::successors(Some(error as &dyn Error), |error| (*error).source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}
