//! Events on pods, so that their owners see in `kubectl describe` what only the
//! node's operator could otherwise.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::{api::core::v1::Event, jiff::Timestamp};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, Patch, PatchParams, PostParams},
};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::{
    sync::{broadcast::error::TryRecvError, watch::Receiver},
    time::sleep,
};
use tracing::warn;
use weir_api::text::Printable;

use super::{
    backoff::full_jitter,
    cache::WatchCache,
    client::{ApiClient, describe},
    event_limiter::{Due, EventLimiter},
};
use crate::status::store::StatusStore;

const TICK: Duration = Duration::from_secs(1);
/// The node's share of the API server. An uplink's switch concerns every pod.
const EVENTS_PER_TICK: usize = 10;
const RETRY_WINDOW: Duration = Duration::from_secs(20);
/// The API server's limit for an Event's note.
const MAX_MESSAGE_BYTES: usize = 1024;
const COMPONENT: &str = "weir-agent";

pub async fn report(api: ApiClient, status: Arc<StatusStore>, cache: Receiver<WatchCache>) {
    let (mut limiter, mut pod_events) = (EventLimiter::default(), status.pod_events());
    loop {
        sleep(TICK).await;
        let now = Instant::now();
        {
            let cache = cache.borrow();
            let pods = &cache.cluster.pods;
            loop {
                match pod_events.try_recv() {
                    Ok(event) => {
                        if let Some(pod) = pods.get(&event.pod) {
                            limiter.record(&pod.uid, event, now);
                        }
                    }
                    Err(TryRecvError::Lagged(_)) => {}
                    Err(TryRecvError::Empty | TryRecvError::Closed) => break,
                }
            }
            let active = status.pod_warnings().into_iter().filter_map(|(uid, event)| {
                let pod = pods.get(&event.pod).filter(|pod| pod.is(uid.as_deref()))?;
                (!pod.is_terminating).then(|| (pod.uid.clone(), event))
            });
            limiter.set_active(&active.collect(), now);
            let uids: BTreeSet<_> = pods.values().map(|pod| pod.uid.as_str()).collect();
            limiter.retain_pods(|uid| uids.contains(uid));
            if !cache.is_reachable() {
                continue;
            }
        }
        send_due(&api, &mut limiter, now).await;
    }
}

async fn send_due(api: &ApiClient, limiter: &mut EventLimiter, now: Instant) {
    for _ in 0..EVENTS_PER_TICK {
        let Some(due) = limiter.next(now) else { return };
        if let Err(error) = send(api, &due).await {
            warn!(pod = %due.event.pod, "cannot send an Event: {}", Printable(&describe(&error)));
            // One that is refused would be refused again, and hold up the rest.
            if !matches!(&error, kube::Error::Api(status) if status.code < 429) {
                return sleep(full_jitter(RETRY_WINDOW)).await;
            }
        }
        limiter.sent(&due, now);
    }
}

async fn send(api: &ApiClient, due: &Due) -> kube::Result<()> {
    let Due { uid, event, count } = due;
    let (pod, reason) = (&event.pod, event.reason.as_str());
    let name = event_name(&pod.name, uid, reason, &event.message);
    let now = Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string();

    let resource = ApiResource::erase::<Event>(&());
    let event = DynamicObject::new(&name, &resource).within(&pod.namespace).data(json!({
        "involvedObject": {
            "apiVersion": "v1", "kind": "Pod",
            "namespace": pod.namespace, "name": pod.name, "uid": uid,
        },
        "type": "Warning",
        "reason": reason,
        "message": event.message[..event.message.floor_char_boundary(MAX_MESSAGE_BYTES)],
        "source": {"component": COMPONENT, "host": api.node_name},
        "reportingComponent": COMPONENT,
        "reportingInstance": api.node_name,
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": count,
    }));
    let events =
        Api::<DynamicObject>::namespaced_with(api.client.clone(), &pod.namespace, &resource);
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

/// The name follows from the content, so a repeat finds the earlier Event and
/// updates it, even after a restart or an upgrade.
fn event_name(pod: &str, uid: &str, reason: &str, message: &str) -> String {
    let digest = Sha256::digest([uid, reason, message].join("\0"));
    let stem = pod[..pod.floor_char_boundary(200)].trim_end_matches(['.', '-']);
    format!("{stem}.{digest:.16x}")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The digest is that of `printf 'uid\0Reason\0text' | sha256sum`.
    #[test]
    fn a_name_is_the_same_in_every_build() {
        assert_eq!(event_name("web", "uid", "Reason", "text"), "web.e2f4b30dcbd71cf9");
    }
}
