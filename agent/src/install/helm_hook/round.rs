//! Waiting for a DaemonSet that does its work in an init container.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::Pod};
use kube::{Api, Client, api::ListParams, core::Selector};
use weir_api::text::Printable;

const POLL: Duration = Duration::from_secs(1);

/// How far the nodes have got.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Round {
    /// Each failed node, with the end of its log.
    pub failures: Vec<String>,
    /// How many have neither finished nor failed.
    pub silent: usize,
}

pub async fn wait(client: &Client, daemon_set: &str, timeout: Duration) -> Result<Round> {
    let start = Instant::now();
    loop {
        // A failure ends the wait no sooner: Helm would remove the DaemonSet
        // from under the other nodes.
        match look(client, daemon_set).await {
            Ok(round) if round.silent == 0 => return Ok(round),
            outcome if start.elapsed() > timeout => return outcome,
            _ => tokio::time::sleep(POLL).await,
        }
    }
}

async fn look(client: &Client, name: &str) -> Result<Round> {
    let daemon_set = Api::<DaemonSet>::default_namespaced(client.clone()).get(name).await?;
    let status = daemon_set.status.filter(|status| status.observed_generation.is_some());
    let nodes = status.context("the DaemonSet has no status yet")?.desired_number_scheduled;
    let selector = Selector::try_from(daemon_set.spec.unwrap_or_default().selector)?;
    let pods = Api::<Pod>::default_namespaced(client.clone());
    let mut pods = pods.list(&ListParams::default().labels_from(&selector)).await?.items;
    // The pods of an earlier attempt may still be there.
    pods.retain(|pod| {
        let mut owners = pod.metadata.owner_references.iter().flatten();
        owners.any(|owner| Some(&owner.uid) == daemon_set.metadata.uid.as_ref())
    });
    Ok(Round::of(usize::try_from(nodes)?, &pods))
}

impl Round {
    fn of(nodes: usize, pods: &[Pod]) -> Self {
        let mut round = Self { failures: Vec::new(), silent: nodes };
        for pod in pods {
            let init =
                pod.status.as_ref().and_then(|s| s.init_container_statuses.as_ref()?.first());
            let states = init.into_iter().flat_map(|init| [&init.state, &init.last_state]);
            let Some(end) = states.flatten().find_map(|state| state.terminated.as_ref()) else {
                continue;
            };
            round.silent = round.silent.saturating_sub(1);
            if end.exit_code != 0 {
                let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref());
                let log = Printable(end.message.as_deref().unwrap_or("it failed").trim());
                round.failures.push(format!("{}: {log}", node.unwrap_or_default()));
            }
        }
        round
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(node: &str, state: Value, last: Value) -> Pod {
        let init = json!({"name": "", "image": "", "imageID": "", "ready": false,
                          "restartCount": 0, "state": state, "lastState": last});
        serde_json::from_value(json!({
            "spec": {"nodeName": node, "containers": []},
            "status": {"initContainerStatuses": [init]},
        }))
        .unwrap()
    }

    #[test]
    fn each_node_is_done_failed_or_silent() {
        let ended = |code| json!({"terminated": {"exitCode": code, "message": "bonds\n"}});
        let waiting = json!({"waiting": {}});
        let pods = [
            pod("done", ended(0), json!({})),
            pod("done-on-retry", ended(0), ended(1)),
            pod("backing-off", waiting.clone(), ended(1)),
            pod("pulling", waiting, json!({})),
        ];
        let expected = Round { failures: vec!["backing-off: bonds".into()], silent: 2 };
        assert_eq!(Round::of(5, &pods), expected);
    }
}
