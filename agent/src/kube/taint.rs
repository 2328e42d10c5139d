//! Removing the taint that keeps pods off a new node until Weir can limit them.

use std::{sync::Arc, time::Duration};

use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::{sync::watch::Receiver, time::sleep};
use tracing::{info, warn};
use weir_api::text::Printable;

use super::{
    object::Object,
    watch::{Kind, Seen, describe, jittered},
};
use crate::view::View;

const POLL: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(60);

pub async fn remove_when_ready(
    client: Client,
    node_name: String,
    key: String,
    view: Arc<View>,
    mut seen: Receiver<Seen>,
) {
    // Without the namespaces, their caps would not hold for the first pods.
    if seen.wait_for(Seen::is_whole).await.is_err() {
        return;
    }
    while !view.is_ready() {
        sleep(POLL).await;
    }
    let (nodes, mut pause) = (Kind::Node.api(client), POLL);
    while let Err(error) = remove(&nodes, &node_name, &key).await {
        warn!(key, "cannot remove the start-up taint: {}", Printable(&describe(&error)));
        pause = (pause * 2).min(MAX_PAUSE);
        sleep(jittered(pause)).await;
    }
}

async fn remove(nodes: &Api<Object>, name: &str, key: &str) -> kube::Result<()> {
    let node = nodes.get(name).await?;
    let (ours, others): (Vec<_>, Vec<_>) =
        node.spec.taints.into_iter().partition(|taint| taint["key"] == key);
    if !ours.is_empty() {
        // The version makes the patch fail if someone has changed the list since.
        let metadata = json!({"resourceVersion": node.metadata.resource_version});
        let patch = Patch::Merge(json!({"metadata": metadata, "spec": {"taints": others}}));
        nodes.patch(name, &PatchParams::default(), &patch).await?;
        info!(key, "removed the start-up taint");
    }
    Ok(())
}
