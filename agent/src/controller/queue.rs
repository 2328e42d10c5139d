//! The work queue: which attachment to reconcile next. It is told the time.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use weir_api::names::AttachmentId;

/// The wait after a first failure. It doubles with each further one.
const FIRST_RETRY: Duration = Duration::from_millis(100);

/// Why an attachment is in the queue, the most urgent first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// The plugin is waiting, and with it a pod.
    Add,
    /// Its record or its limits have changed, or earlier work is unfinished.
    Change,
    Delete,
    /// Something else has touched its links.
    Drift,
    /// The last attempt failed.
    Retry,
    /// It has not been looked at for a while.
    Resync,
}

/// Holds each attachment once.
#[derive(Default)]
pub struct WorkQueue {
    items: BTreeMap<AttachmentId, (Cause, Instant)>,
    /// In a row.
    failures: BTreeMap<AttachmentId, u32>,
}

impl WorkQueue {
    /// An attachment that is queued already keeps the more urgent cause, and the
    /// earlier time.
    pub fn push(&mut self, id: AttachmentId, cause: Cause, due: Instant) {
        let item = self.items.entry(id).or_insert((cause, due));
        *item = (item.0.min(cause), item.1.min(due));
    }

    /// Queues another attempt, at most `longest` from now.
    pub fn retry(&mut self, id: AttachmentId, now: Instant, longest: Duration) {
        let failures = self.failures.entry(id).or_default();
        let wait = FIRST_RETRY.saturating_mul(2u32.saturating_pow(*failures)).min(longest);
        *failures += 1;
        self.push(id, Cause::Retry, now + wait);
    }

    pub fn reset_backoff(&mut self, id: AttachmentId) {
        self.failures.remove(&id);
    }

    pub fn remove(&mut self, id: AttachmentId) {
        self.items.remove(&id);
    }

    /// Of what is due, the most urgent, and of that what has waited longest.
    pub fn peek(&self, now: Instant) -> Option<(AttachmentId, Cause)> {
        let due = self.items.iter().filter(|(_, (_, due))| *due <= now);
        due.min_by_key(|(_, item)| **item).map(|(id, (cause, _))| (*id, *cause))
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.items.values().map(|(_, due)| *due).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: AttachmentId = AttachmentId([1; 16]);

    #[test]
    fn an_attachment_is_queued_once_for_its_most_urgent_cause() {
        let (now, mut queue) = (Instant::now(), WorkQueue::default());
        queue.push(ID, Cause::Resync, now + Duration::from_secs(9));
        assert_eq!(queue.peek(now), None);
        queue.push(ID, Cause::Change, now);
        queue.push(ID, Cause::Drift, now);
        assert_eq!(queue.peek(now), Some((ID, Cause::Change)));
        queue.remove(ID);
        assert_eq!(queue.next_due(), None);
    }

    #[test]
    fn retries_slow_down_to_a_bound_until_one_works() {
        let (now, mut queue) = (Instant::now(), WorkQueue::default());
        let retry = |queue: &mut WorkQueue| {
            queue.remove(ID);
            queue.retry(ID, now, Duration::from_secs(1));
            (queue.next_due().unwrap() - now).as_millis()
        };
        let waits: Vec<_> = (0..70).map(|_| retry(&mut queue)).collect();
        assert_eq!((&waits[..5], waits[69]), (&[100, 200, 400, 800, 1000][..], 1000));
        queue.reset_backoff(ID);
        assert_eq!(retry(&mut queue), 100);
    }
}
