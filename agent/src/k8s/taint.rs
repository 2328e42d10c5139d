//! Removing the taint that keeps pods off a new node until Weir can limit them.

use std::{sync::Arc, time::Duration};

use backon::BackoffBuilder;
use serde_json::json;
use tokio::{sync::watch::Receiver, time::sleep};
use tracing::{info, warn};
use weir_api::text::Printable;

use super::{
    backoff::{MAX_WINDOW, WINDOWS, full_jitter},
    cache::WatchCache,
    client::{ApiClient, describe},
};
use crate::status::store::StatusStore;

const POLL: Duration = Duration::from_millis(100);

pub async fn remove_when_ready(
    api: ApiClient,
    key: String,
    status: Arc<StatusStore>,
    mut cache: Receiver<WatchCache>,
) {
    // Without the namespaces, their caps would not hold for the first pods.
    if cache.wait_for(WatchCache::has_synced).await.is_err() {
        return;
    }
    while !status.is_ready() {
        sleep(POLL).await;
    }
    let mut windows = WINDOWS.build();
    while let Err(error) = remove(&api, &key).await {
        warn!(key, "cannot remove the start-up taint: {}", Printable(&describe(&error)));
        sleep(full_jitter(windows.next().unwrap_or(MAX_WINDOW))).await;
    }
}

async fn remove(api: &ApiClient, key: &str) -> kube::Result<()> {
    let node = api.get_node().await?;
    let (ours, others): (Vec<_>, Vec<_>) =
        node.spec.taints.into_iter().partition(|taint| taint["key"] == key);
    if !ours.is_empty() {
        // The version makes the patch fail if someone has changed the list since.
        let metadata = json!({"resourceVersion": node.metadata.resource_version});
        api.patch_node(json!({"metadata": metadata, "spec": {"taints": others}})).await?;
        info!(key, "removed the start-up taint");
    }
    Ok(())
}
