//! Listing one kind of object once, and then watching it for ever.
//!
//! `kube::runtime::watcher` does not do here: it gives no sign that a resumed
//! watch works, cannot list from a given version, and reconnects with no pause
//! when a server closes its connections.

use std::{ops::RangeInclusive, pin::pin, sync::Arc, time::Duration};

use backon::BackoffBuilder;
use futures_util::StreamExt;
use kube::{api::WatchEvent, core::Status};
use tokio::time::{Instant, sleep, timeout};

use super::{
    backoff::{MAX_WINDOW, WINDOWS, full_jitter},
    cache::SharedCache,
    client::{ApiClient, Freshness, describe},
    object::Kind,
};

/// How long one request watches. It bounds how long a dead connection goes unseen.
pub const WATCH_SECONDS: RangeInclusive<u32> = 45..=75;
/// The server ends each watch this close to its time.
pub const WATCH_MARGIN: Duration = Duration::from_secs(3);
/// A server accepts a watch before it checks the version. One that has had no
/// error for this long works.
const ACCEPTED_AFTER: Duration = Duration::from_millis(500);
/// A restarted API server has no history, so it sends all its nodes to list.
const RELIST_WINDOW: Duration = Duration::from_secs(15);

/// The time between two looks for policies, in a cluster that has shown none.
const ABSENT_SECONDS: RangeInclusive<u64> = 30..=90;

/// Why a reflector has to pause.
enum Interruption {
    /// A watch that worked was closed early, as by a proxy or a server's shutdown.
    Closed,
    /// The server no longer has the changes since our version.
    Expired(String),
    /// The server has not reached our version.
    VersionTooLarge(String),
    /// The server has no such kind, or the agent may not read it.
    Unavailable(String),
    Failed(String),
}

impl From<&Status> for Interruption {
    fn from(status: &Status) -> Self {
        let mut causes = status.details.iter().flat_map(|details| &details.causes);
        let message = status.message.clone();
        if status.code == 410 {
            Self::Expired(message)
        } else if causes.any(|cause| cause.reason == "ResourceVersionTooLarge") {
            Self::VersionTooLarge(message)
        } else if matches!(status.code, 403 | 404) {
            Self::Unavailable(message)
        } else {
            Self::Failed(message)
        }
    }
}

impl From<kube::Error> for Interruption {
    fn from(error: kube::Error) -> Self {
        match &error {
            kube::Error::Api(status) => status.as_ref().into(),
            _ => Self::Failed(describe(&error)),
        }
    }
}

/// Keeps one kind's part of the cache up to date.
pub struct Reflector {
    api: ApiClient,
    kind: Kind,
    cache: Arc<SharedCache>,
    /// The list that has to come before the next watch, if any.
    next_list: Option<Freshness>,
}

impl Reflector {
    pub fn new(api: ApiClient, kind: Kind, cache: Arc<SharedCache>) -> Self {
        Self { api, kind, cache, next_list: Some(Freshness::Any) }
    }

    pub async fn run(mut self) {
        let mut windows = WINDOWS.build();
        loop {
            let started = Instant::now();
            let outcome = self.list_and_watch().await;
            // A request that hung is no sign of health, however long it took.
            if started.elapsed() > MAX_WINDOW && self.cache.borrow().is_current(self.kind) {
                windows = WINDOWS.build();
            }
            let Err(interruption) = outcome else { continue };

            if self.kind == Kind::Policy && self.is_without_policies(&interruption) {
                self.cache.set_interrupted(self.kind, None);
                sleep(Duration::from_secs(fastrand::u64(ABSENT_SECONDS))).await;
                continue;
            }
            let mut window = windows.next().unwrap_or(MAX_WINDOW);
            let cause = match interruption {
                Interruption::Closed => None,
                Interruption::Failed(cause) | Interruption::Unavailable(cause) => Some(cause),
                Interruption::Expired(cause) => {
                    self.next_list = Some(match self.next_list {
                        None => Freshness::NotOlderThan(self.version()),
                        Some(_) => Freshness::MostRecent,
                    });
                    window = window.max(RELIST_WINDOW);
                    Some(cause)
                }
                Interruption::VersionTooLarge(cause) => {
                    self.next_list = Some(Freshness::MostRecent);
                    window = window.max(RELIST_WINDOW);
                    Some(cause)
                }
            };
            self.cache.set_interrupted(self.kind, cause.as_deref());
            tokio::select! {
                () = sleep(full_jitter(window)) => {}
                () = self.cache.retry_now.notified() => {}
            }
        }
    }

    /// Policies must not keep the other limits from holding. Says whether the cluster simply has
    /// none, which is nothing to report.
    fn is_without_policies(&mut self, interruption: &Interruption) -> bool {
        let is_unavailable = matches!(interruption, Interruption::Unavailable(_));
        if is_unavailable {
            // A definition that comes back has a history of its own.
            self.next_list = Some(Freshness::Any);
        }
        self.cache.update(|cache| {
            (is_unavailable || cache.lacks_only_policies()) && cache.go_without_policies()
        });
        is_unavailable && self.cache.borrow().cluster.policies.is_empty()
    }

    fn version(&self) -> String {
        self.cache.borrow().version(self.kind).to_owned()
    }

    /// Succeeds if the watch has run for its whole time.
    async fn list_and_watch(&mut self) -> Result<(), Interruption> {
        if let Some(freshness) = &self.next_list {
            self.list(freshness).await?;
            self.next_list = None;
        }
        let seconds = fastrand::u32(WATCH_SECONDS);
        let duration = Duration::from_secs(seconds.into());
        let started = Instant::now();
        match timeout(duration + WATCH_MARGIN, self.watch(seconds)).await {
            Err(_) => Err(Interruption::Failed("the API server has gone silent".to_owned())),
            Ok(Ok(())) if started.elapsed() + WATCH_MARGIN < duration => Err(Interruption::Closed),
            Ok(outcome) => outcome,
        }
    }

    async fn list(&self, freshness: &Freshness) -> Result<(), Interruption> {
        let kind = self.kind;
        let mut list = self.api.list(kind, freshness).await?;
        // The server's cache may be older than the view that the last agent saved,
        // and would then bring back a limit that has been lowered since.
        if *freshness == Freshness::Any && self.cache.borrow().contradicts(kind, &list.items) {
            list = self.api.list(kind, &Freshness::MostRecent).await?;
        }
        if kind == Kind::Node && list.items.is_empty() {
            let name = &self.api.node_name;
            return Err(Interruption::Failed(format!(
                "there is no Node {name}; check --node-name"
            )));
        }
        let version = list.metadata.resource_version.unwrap_or_default();
        self.cache.update(|cache| cache.replace(kind, list.items, version));
        Ok(())
    }

    /// Returns when the stream ends. The client hides whether it was cut.
    async fn watch(&self, seconds: u32) -> Result<(), Interruption> {
        let (kind, version) = (self.kind, self.version());
        let mut events = pin!(self.api.watch(kind, &version, seconds).await?);
        let mut is_accepted = false;
        loop {
            let event = tokio::select! {
                event = events.next() => event,
                () = sleep(ACCEPTED_AFTER), if !is_accepted => {
                    is_accepted = true;
                    self.cache.set_current(kind);
                    continue;
                }
            };
            match event.transpose()? {
                Some(WatchEvent::Added(object) | WatchEvent::Modified(object)) => {
                    self.cache.update(|cache| cache.apply(kind, object));
                }
                Some(WatchEvent::Deleted(object)) => {
                    self.cache.update(|cache| cache.delete(kind, &object));
                }
                Some(WatchEvent::Bookmark(bookmark)) => self.cache.update(|cache| {
                    cache.advance(kind, bookmark.metadata.resource_version);
                    false
                }),
                Some(WatchEvent::Error(status)) => return Err(status.as_ref().into()),
                None if is_accepted => return Ok(()),
                None => return Err(Interruption::Failed("the watch ended at once".to_owned())),
            }
            if !is_accepted {
                is_accepted = true;
                self.cache.set_current(kind);
            }
        }
    }
}
