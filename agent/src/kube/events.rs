//! Events on pods, so that their owners see in `kubectl describe` what only the
//! node's operator could otherwise.

use std::{
    collections::BTreeSet,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::{api::core::v1::Event, jiff::Timestamp};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, Patch, PatchParams, PostParams},
};
use serde_json::json;
use tokio::{
    sync::{broadcast::error::TryRecvError, watch::Receiver},
    time::sleep,
};
use tracing::warn;
use weir_api::text::Printable;

use super::{
    ledger::{Due, Ledger},
    watch::{Seen, describe},
};
use crate::view::View;

const TICK: Duration = Duration::from_secs(1);
/// The node's share of the API server. An uplink's switch concerns every pod.
const EVENTS_PER_TICK: usize = 10;
const RETRY: Duration = Duration::from_secs(10);
/// The API server's limit for an Event's note.
const MAX_MESSAGE_BYTES: usize = 1024;
const COMPONENT: &str = "weir-agent";

pub async fn report(client: Client, node_name: String, view: Arc<View>, seen: Receiver<Seen>) {
    let (mut ledger, mut notices) = (Ledger::default(), view.notices());
    loop {
        sleep(TICK).await;
        let now = Instant::now();
        {
            let seen = seen.borrow();
            let pods = &seen.cluster.pods;
            loop {
                match notices.try_recv() {
                    Ok(notice) => pods.get(&notice.pod).into_iter().for_each(|pod| {
                        ledger.happened(&pod.uid, notice.clone(), now);
                    }),
                    Err(TryRecvError::Lagged(_)) => {}
                    Err(TryRecvError::Empty | TryRecvError::Closed) => break,
                }
            }
            let standing = view.complaints().into_iter().filter_map(|(uid, notice)| {
                let pod = pods.get(&notice.pod).filter(|pod| pod.is(uid.as_deref()))?;
                (!pod.is_terminating).then(|| (pod.uid.clone(), notice))
            });
            ledger.stand(&standing.collect(), now);
            let uids: BTreeSet<_> = pods.values().map(|pod| pod.uid.as_str()).collect();
            ledger.retain_pods(|uid| uids.contains(uid));
            if !seen.is_connected() {
                continue;
            }
        }
        send_due(&client, &node_name, &mut ledger, now).await;
    }
}

async fn send_due(client: &Client, node_name: &str, ledger: &mut Ledger, now: Instant) {
    for _ in 0..EVENTS_PER_TICK {
        let Some(due) = ledger.next(now) else { return };
        if let Err(error) = send(client, node_name, &due).await {
            warn!(pod = %due.notice.pod, "cannot send an Event: {}", Printable(&describe(&error)));
            // One that is refused would be refused again, and hold up the rest.
            if !matches!(&error, kube::Error::Api(status) if status.code < 429) {
                return sleep(RETRY).await;
            }
        }
        ledger.sent(&due, now);
    }
}

/// The name follows from the content, so a repeat finds the earlier Event and
/// updates it, even after a restart.
async fn send(client: &Client, node_name: &str, due: &Due) -> kube::Result<()> {
    let Due { uid, notice, count } = due;
    let (pod, reason) = (&notice.pod, notice.reason.as_str());
    let digest =
        BuildHasherDefault::<DefaultHasher>::new().hash_one((uid, reason, &notice.message));
    let stem = pod.name[..pod.name.floor_char_boundary(200)].trim_end_matches(['.', '-']);
    let name = format!("{stem}.{digest:016x}");
    let now = Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string();

    let resource = ApiResource::erase::<Event>(&());
    let event = DynamicObject::new(&name, &resource).within(&pod.namespace).data(json!({
        "involvedObject": {
            "apiVersion": "v1", "kind": "Pod",
            "namespace": pod.namespace, "name": pod.name, "uid": uid,
        },
        "type": "Warning",
        "reason": reason,
        "message": notice.message[..notice.message.floor_char_boundary(MAX_MESSAGE_BYTES)],
        "source": {"component": COMPONENT, "host": node_name},
        "reportingComponent": COMPONENT,
        "reportingInstance": node_name,
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": count,
    }));
    let events = Api::<DynamicObject>::namespaced_with(client.clone(), &pod.namespace, &resource);
    match events.create(&PostParams::default(), &event).await {
        Err(kube::Error::Api(status)) if status.is_already_exists() => {
            // A restarted agent counts from 1 again, which must not lower the count.
            let patch = Patch::Merge(match count {
                1 => json!({"lastTimestamp": now}),
                _ => json!({"lastTimestamp": now, "count": count}),
            });
            events.patch(&name, &PatchParams::default(), &patch).await.map(drop)
        }
        other => other.map(drop),
    }
}
