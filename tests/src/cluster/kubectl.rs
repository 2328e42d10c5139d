//! The manifests that `kubectl` takes, and the objects that it gives.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::images;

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

pub(super) fn address_if_ready(list: &Value, wanted: &Value) -> Result<String> {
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
