//! Offering the link's capacity on the Node, as the extended resources by which pods ask for
//! guarantees.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use backon::BackoffBuilder;
use kube::{
    Client,
    api::{ListParams, ObjectList, Patch, PatchParams},
    core::Request,
};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::{sync::watch::Receiver, time::sleep};
use tracing::{info, warn};
use weir_api::{
    condition::{Condition, Reason},
    quantity,
    rate::{Direction, PerDirection, Rate},
    sharing::GUARANTEE_RESOURCES,
    store,
    text::Printable,
};
use weir_policy::sharing::PoolName;

use super::{
    backoff::{MAX_WINDOW, WINDOWS, full_jitter},
    cache::WatchCache,
    client::{ApiClient, describe},
    object::Kind,
};
use crate::status::store::StatusStore;

const POLL: Duration = Duration::from_millis(250);

/// An empty file in the state dir, while the Node may have the resources. An agent that has never
/// offered any has no reason to look.
const MARKER: &str = "advertised";

/// What the agent knows, for one direction.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct Offer {
    /// `None` if the resource is not to be offered.
    capacity: Option<Rate>,
    /// What the node's pods have requested.
    granted: u64,
}

impl Offer {
    /// A kubelet that restarts would fail the pods that no longer fit. It ignores a resource that
    /// is absent.
    fn amount(self, offered: Option<u64>) -> Option<u64> {
        let capacity = self.capacity?.bits_per_second();
        Some(capacity.max(self.granted.min(offered.filter(|it| *it != 0).unwrap_or(u64::MAX))))
    }
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Node {
    metadata: Metadata,
    status: Status,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Metadata {
    name: String,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Status {
    capacity: BTreeMap<String, String>,
    allocatable: BTreeMap<String, String>,
}

impl Status {
    /// The resources that are not as offered, with `null` for one that must go.
    fn changes(&self, offers: PerDirection<Offer>) -> Map<String, Value> {
        let mut changes = Map::new();
        for direction in Direction::BOTH {
            let key = GUARANTEE_RESOURCES[direction];
            let found = [&self.capacity, &self.allocatable]
                .map(|list| list.get(key).map(|text| quantity::parse(text).unwrap_or(0)));
            let wanted = offers[direction].amount(found[0]);
            if found != [wanted; 2] {
                changes.insert(key.to_owned(), json!(wanted.map(|amount| amount.to_string())));
            }
        }
        changes
    }
}

/// Makes the Nodes' resources as offered: this one's, or else those of all.
async fn sync(
    client: &Client,
    node: Option<&str>,
    offers: PerDirection<Offer>,
) -> kube::Result<()> {
    let request = Request::new(Kind::Node.path());
    let mut params = ListParams::default().limit(100);
    params.field_selector = node.map(|name| format!("metadata.name={name}"));
    loop {
        let list = request.list(&params).map_err(kube::Error::BuildRequest)?;
        let page: ObjectList<Node> = client.request(list).await?;
        for Node { metadata: Metadata { name }, status } in page.items {
            let changes = status.changes(offers);
            if changes.is_empty() {
                continue;
            }
            // The scheduler reads `allocatable`, which the kubelet would fill in only later.
            let patch =
                Patch::Merge(json!({"status": {"capacity": changes, "allocatable": changes}}));
            let patch = request.patch_subresource("status", &name, &PatchParams::default(), &patch);
            client.request::<Node>(patch.map_err(kube::Error::BuildRequest)?).await?;
            let resources = Value::Object(changes);
            info!(node = name, %resources, "changed the Node's resources");
        }
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(());
        }
    }
}

/// Takes the resources off one Node, or off all.
pub async fn withdraw(client: &Client, node: Option<&str>) -> Result<()> {
    let withdrawn = sync(client, node, PerDirection::default()).await;
    withdrawn
        .map_err(|error| anyhow::anyhow!(describe(&error)))
        .context("cannot remove Weir's resources from a Node")
}

pub fn marker(state_dir: &Path) -> PathBuf {
    state_dir.join(MARKER)
}

/// Looks again whenever the Node or the offer has changed: a kubelet that registers again sets
/// every extended resource to 0.
pub async fn advertise(
    api: ApiClient,
    status: Arc<StatusStore>,
    cache: Receiver<WatchCache>,
    marker: PathBuf,
) {
    let (mut done, mut windows, mut is_marked) = (None, WINDOWS.build(), marker.exists());
    loop {
        sleep(POLL).await;
        let Some(state) = offers(&status, &cache.borrow()) else { continue };
        let is_offering = Direction::BOTH.iter().any(|it| state.0[*it].capacity.is_some());
        if done.as_ref() == Some(&state) || !(is_offering || is_marked) {
            continue;
        }
        if !is_marked {
            let written = marker.parent().map_or(Ok(()), store::create_private_dir);
            let written = written.and_then(|()| fs::write(&marker, ""));
            written.unwrap_or_else(|error| warn!("cannot write {}: {error}", marker.display()));
            is_marked = true;
        }
        if let Err(error) = sync(&api.client, Some(&api.node_name), state.0).await {
            let message = format!("cannot set the Node's resources: {}", describe(&error));
            warn!("{}", Printable(&message));
            status.set_advertising(Some(Condition::new(Reason::AdvertiseFailed, message)));
            sleep(full_jitter(windows.next().unwrap_or(MAX_WINDOW))).await;
            continue;
        }
        status.set_advertising(None);
        if !is_offering {
            store::remove(&marker).unwrap_or_else(|error| warn!("{error}"));
            is_marked = false;
        }
        (done, windows) = (Some(state), WINDOWS.build());
    }
}

/// With the version of the Node that they are for. `None` until all that they go by is known.
fn offers(status: &StatusStore, cache: &WatchCache) -> Option<(PerDirection<Offer>, String)> {
    if !status.has_started() || !cache.is_reachable() {
        return None;
    }
    let mut offers = PerDirection::<Offer>::default();
    if status.settings().config.link.as_ref().is_some_and(|link| link.advertise) {
        let link = status.links().0.into_iter().find(|link| link.pool == PoolName::Node);
        offers = PerDirection::from_fn(|direction| {
            let pods = cache.cluster.pods.values();
            let granted = pods.map(|pod| pod.guarantees[direction].bits_per_second()).sum();
            Offer { capacity: link.as_ref().and_then(|link| link.capacities[direction]), granted }
        });
    }
    Some((offers, cache.version(Kind::Node).to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offer_never_falls_below_what_is_granted() {
        let offer = |capacity, granted| Offer { capacity: Rate::new(capacity), granted };
        assert_eq!(offer(5000, 8000).amount(Some(9000)), Some(8000));
        assert_eq!(offer(5000, 4000).amount(Some(9000)), Some(5000));
        assert_eq!(offer(5000, 8000).amount(Some(0)), Some(8000), "the kubelet has zeroed it");
        assert_eq!(offer(5000, 1 << 40).amount(Some(5000)), Some(5000), "a pod set its own node");
        assert_eq!(offer(0, 8000).amount(Some(9000)), None);
    }

    #[test]
    fn a_quantity_is_compared_by_its_value() {
        let list = || [(GUARANTEE_RESOURCES.egress.to_owned(), "1G".to_owned())].into();
        let status = Status { capacity: list(), allocatable: list() };
        let egress = Offer { capacity: Rate::new(1_000_000_000), granted: 0 };
        assert!(status.changes(PerDirection { egress, ..Default::default() }).is_empty());
        let removal = Value::Object(status.changes(PerDirection::default()));
        assert_eq!(removal, json!({"weir/egress-guarantee": null}));
    }
}
