//! Holding `helm upgrade` until the running agents have read the new node config.
//!
//! The kubelet rewrites a ConfigMap's file only when it next looks at the pod, which takes about
//! a minute. A change to the pod's annotations makes it look at once.

use std::{
    net::SocketAddr,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result, bail};
use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, Config,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use weir_api::{routes, status::ConfigStatus, text::Printable};

const ANNOTATION: &str = "reload.weir.cni/requested";
const AT_ONCE: usize = 64;
const POLL: Duration = Duration::from_millis(250);
/// The polls between two changes of the annotation.
const POLLS: u32 = 12;
/// An agent that is silent for this long is taken to be behind a firewall.
const ANSWER: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The agents' pods
    pods: Vec<String>,
    /// The SHA-256 of the node config's text
    #[arg(long)]
    sha256: String,
    #[arg(long)]
    timeout_seconds: u32,
}

enum Outcome {
    /// The agent has the config, or its pod has gone and the next one starts with it.
    InForce,
    Refused(String),
}

/// A node that cannot be asked must not fail an upgrade, so it is only named.
pub async fn wait(client: &Client, args: &Args) -> Result<()> {
    let api = &Api::<Pod>::default_namespaced(client.clone());
    let deadline = Instant::now() + Duration::from_secs(args.timeout_seconds.into());
    let one =
        |pod| async move { (pod, timeout_at(deadline, reload(api, pod, &args.sha256)).await) };
    let mut outcomes =
        stream::iter(args.pods.iter().map(String::as_str)).map(one).buffer_unordered(AT_ONCE);
    let mut in_force = 0;
    while let Some((pod, outcome)) = outcomes.next().await {
        match outcome.context("it has not read the new config in time").flatten() {
            Ok(Outcome::InForce) => in_force += 1,
            Ok(Outcome::Refused(problem)) => bail!("{pod}: {}", Printable(&problem)),
            Err(error) => println!("warning: {pod}: {}", Printable(&format!("{error:#}"))),
        }
    }
    println!("The node config is in force on {in_force} of {} running agents.", args.pods.len());
    Ok(())
}

async fn reload(api: &Api<Pod>, name: &str, sha256: &str) -> Result<Outcome> {
    loop {
        // First, so that the config also reaches an agent that cannot be asked.
        let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs().to_string();
        let patch = Patch::Merge(json!({"metadata": {"annotations": {ANNOTATION: now}}}));
        let pod = match api.patch(name, &PatchParams::default(), &patch).await {
            Err(kube::Error::Api(status)) if status.code == 404 => return Ok(Outcome::InForce),
            other => other?,
        };
        if pod.metadata.deletion_timestamp.is_some() {
            return Ok(Outcome::InForce);
        }
        let address = address_of(&pod).context("it has no address")?;
        // The client would look for root certificates, which the image lacks and HTTP does not need.
        let mut config = Config::new(format!("http://{address}").parse()?);
        config.root_cert = Some(Vec::new());
        let agent = Client::try_from(config)?;
        for _ in 0..POLLS {
            let request = hyper::Request::get(routes::CONFIG).body(Vec::new())?;
            let status: ConfigStatus = timeout(ANSWER, agent.request(request))
                .await
                .with_context(|| format!("{address} does not answer"))??;
            if status.sha256.as_deref() == Some(sha256) {
                return Ok(status.problem.map_or(Outcome::InForce, Outcome::Refused));
            }
            sleep(POLL).await;
        }
    }
}

fn address_of(pod: &Pod) -> Option<SocketAddr> {
    let ports = pod.spec.as_ref()?.containers.iter().flat_map(|it| it.ports.iter().flatten());
    let port = ports.into_iter().find(|port| port.name.as_deref() == Some("metrics"))?;
    let ip = pod.status.as_ref()?.host_ip.as_ref()?.parse().ok()?;
    Some(SocketAddr::new(ip, port.container_port.try_into().ok()?))
}
