//! Using the cluster as an operator does.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{Cluster, images};
use crate::{
    process::CommandExt,
    wait::{eventually_within, secs},
};

/// The manifest of a pod in `default` that has BusyBox and runs an iperf3 server.
pub fn tools_pod(name: &str, annotations: Value) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "default", "annotations": annotations},
        "spec": {
            "automountServiceAccountToken": false,
            "terminationGracePeriodSeconds": 1,
            "containers": [{"name": "tools", "image": images::TOOLS}],
        },
    })
}

impl Cluster {
    /// Runs `kubectl` with `args`, split at spaces.
    pub fn kubectl(&self, args: &str) -> Result<String> {
        self.command("kubectl").args(args.split_whitespace()).text()
    }

    /// What `kubectl get ARGS` finds.
    pub fn get(&self, args: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.kubectl(&format!("get {args} -o json"))?)?)
    }

    /// The error holds the API server's message.
    pub fn apply(&self, manifest: &Value) -> Result<()> {
        let mut apply = self.command("kubectl");
        apply.args(["apply", "--validate=false", "-f", "-"]);
        let output = apply.feed(manifest.to_string().as_bytes())?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(())
    }

    /// Creates the pods together, waits until they run, and gives their addresses.
    pub fn run_pods(&self, pods: &[Value]) -> Result<Vec<String>> {
        // A new namespace refuses pods until it has its service account.
        eventually_within(secs(30), "the pods are accepted", || {
            self.apply(&json!({"apiVersion": "v1", "kind": "List", "items": pods}))
        })?;
        eventually_within(secs(120 + pods.len() as u64 * 3), "the pods run", || {
            let found = self.get("pods --all-namespaces")?;
            pods.iter().map(|pod| address_if_ready(&found, &pod["metadata"])).collect()
        })
        .with_context(|| self.warnings())
    }

    /// The cluster's Warning events, for an error message.
    pub fn warnings(&self) -> String {
        let selector = "type=Warning,reason!=MissingClusterDNS";
        self.kubectl(&format!("get events --all-namespaces --field-selector {selector}"))
            .unwrap_or_default()
    }
}

fn address_if_ready(list: &Value, wanted: &Value) -> Result<String> {
    let pod = (list["items"].as_array().into_iter().flatten())
        .find(|pod| ["namespace", "name"].iter().all(|key| pod["metadata"][key] == wanted[key]))
        .context("no such pod")?;
    ensure!(is_ready(pod), "{} is not ready: {}", wanted["name"], pod["status"]);
    Ok(pod["status"]["podIP"].as_str().context("no address")?.to_owned())
}

/// Of a pod or a node.
pub fn is_ready(object: &Value) -> bool {
    (object["status"]["conditions"].as_array().into_iter().flatten())
        .any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}
