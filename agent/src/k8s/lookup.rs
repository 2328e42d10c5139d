//! Getting a new pod, its namespace and the Node into the cache before its ADD
//! goes on. The kubelet saw the pod earlier, so they are nearly always there.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use backon::{ConstantBuilder, Retryable};
use futures_util::future::join_all;
use tokio::time::{Instant, timeout, timeout_at};
use tracing::warn;
use weir_api::{names::PodName, text::Printable};

use super::{
    cache::{SharedCache, WatchCache},
    client::{ApiClient, describe, is_valid_name},
    object::Kind,
};

/// How long the watch gets before the API server is asked.
const WATCH_TIMEOUT: Duration = Duration::from_millis(100);
/// The most that all the requests of one ADD wait together.
const ADD_TIMEOUT: Duration = Duration::from_secs(3);
/// A request this soon after a lookup for its pod is part of the same ADD.
const SAME_ADD: Duration = Duration::from_secs(10);
/// Another attempt may reach another API server.
const RETRIES: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(100)).with_jitter().with_max_times(2);

/// By a pod's name and UID: when its lookup must end, or did.
type Deadlines = BTreeMap<(PodName, Option<String>), Instant>;

pub struct Lookup {
    api: ApiClient,
    cache: Arc<SharedCache>,
    deadlines: Mutex<Deadlines>,
}

impl Lookup {
    pub fn new(api: ApiClient, cache: Arc<SharedCache>) -> Self {
        Self { api, cache, deadlines: Mutex::default() }
    }

    /// Returns once the controller has been sent what the API server has for this
    /// pod, or the server has failed to say. What comes later is applied then.
    pub async fn catch_up(&self, pod: &PodName, uid: Option<&str>) {
        let is_covered =
            |cache: &WatchCache| Kind::ALL.iter().all(|&kind| cache.covers(kind, pod, uid));
        if is_covered(&self.cache.borrow()) {
            return;
        }
        // The names come from the runtime, and no object can have any other.
        if !is_valid_name(&pod.namespace) || !is_valid_name(&pod.name) {
            return;
        }
        let key = (pod.clone(), uid.map(str::to_owned));
        let deadline = *self.deadlines().entry(key.clone()).or_insert(Instant::now() + ADD_TIMEOUT);
        if deadline <= Instant::now() {
            return;
        }

        let lookup = async {
            if timeout(WATCH_TIMEOUT, self.wait_for(is_covered)).await.is_ok() {
                return;
            }
            tokio::select! {
                () = self.wait_for(is_covered) => {}
                () = self.fetch_missing(pod, uid) => {}
            }
        };
        if timeout_at(deadline, lookup).await.is_err() {
            warn!(%pod, "the API server has not answered in {ADD_TIMEOUT:?}; ADD goes on without");
        }
        self.deadlines().insert(key, Instant::now());
    }

    async fn fetch_missing(&self, pod: &PodName, uid: Option<&str>) {
        let mut missing = Kind::ALL.to_vec();
        missing.retain(|&kind| !self.cache.borrow().covers(kind, pod, uid));
        let fetched = join_all(missing.into_iter().map(|kind| self.fetch(kind, pod))).await;
        if self.cache.borrow().has_synced() {
            return;
        }
        // The controller hears nothing before the first lists.
        if fetched.contains(&false) {
            self.wait_for(|cache| cache.has_synced() || cache.error().is_some()).await;
        } else {
            self.cache.retry_now.notify_waiters();
            self.wait_for(WatchCache::has_synced).await;
        }
    }

    /// Says whether a list of this kind can be expected to work.
    async fn fetch(&self, kind: Kind, pod: &PodName) -> bool {
        match (|| self.api.find(kind, pod)).retry(RETRIES).await {
            Ok(Some(object)) => {
                self.cache.update(|cache| cache.apply_fetched(kind, object));
                true
            }
            Ok(None) => kind != Kind::Node,
            Err(error) => {
                let cause = describe(&error);
                warn!(%pod, "cannot list {kind}: {}; ADD goes on without", Printable(&cause));
                false
            }
        }
    }

    async fn wait_for(&self, condition: impl FnMut(&WatchCache) -> bool) {
        // It fails only without a sender, and `self` holds that.
        let _ = self.cache.subscribe().wait_for(condition).await;
    }

    fn deadlines(&self) -> MutexGuard<'_, Deadlines> {
        let mut deadlines = crate::sync::lock(&self.deadlines);
        deadlines.retain(|_, deadline| deadline.elapsed() < SAME_ADD);
        deadlines
    }
}
