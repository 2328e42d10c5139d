//! Which Events to send, and when. Pure: it takes the time as an argument.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use crate::status::events::PodEvent;

/// A problem that is over sooner, as while a pod is set up or torn down, is none.
const SETTLING: Duration = Duration::from_secs(1);
/// Events expire after an hour, so a problem that lasts is told again.
const REFRESH: Duration = Duration::from_secs(30 * 60);
/// A pod gets this many Events at once, and then one in each [`SPACING`].
const BURST: u32 = 8;
const SPACING: Duration = Duration::from_secs(30);
/// The most different Events that are remembered for one pod.
const MAX_PER_POD: usize = 64;

/// By pod UID.
#[derive(Default)]
pub struct EventLimiter(BTreeMap<String, PodBudget>);

struct PodBudget {
    entries: BTreeMap<PodEvent, Entry>,
    /// When the pod's whole burst is free again.
    refilled_at: Instant,
}

struct Entry {
    count: u32,
    /// When to send it next, if at all.
    due: Option<Instant>,
    is_active: bool,
    touched: Instant,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Due {
    pub uid: String,
    pub event: PodEvent,
    /// How often it has happened.
    pub count: u32,
}

impl EventLimiter {
    /// Notes something that has happened once.
    pub fn record(&mut self, uid: &str, event: PodEvent, now: Instant) {
        let entry = self.entry(uid, event, now);
        entry.count += 1;
        entry.due.get_or_insert(now);
    }

    /// Notes all the problems that are active now.
    pub fn set_active(&mut self, problems: &BTreeSet<(String, PodEvent)>, now: Instant) {
        for (uid, budget) in &mut self.0 {
            for (event, entry) in budget.entries.iter_mut().filter(|(_, entry)| entry.is_active) {
                if !problems.contains(&(uid.clone(), event.clone())) {
                    entry.is_active = false;
                    entry.due = None;
                }
            }
        }
        for (uid, event) in problems {
            let entry = self.entry(uid, event.clone(), now);
            if !entry.is_active {
                entry.is_active = true;
                entry.due = Some(now + SETTLING);
            }
        }
    }

    /// The Event that has waited longest, of those that may go now.
    pub fn next(&self, now: Instant) -> Option<Due> {
        let open =
            self.0.iter().filter(|(_, budget)| budget.refilled_at <= now + SPACING * (BURST - 1));
        let entries =
            open.flat_map(|(uid, budget)| budget.entries.iter().map(move |entry| (uid, entry)));
        let (uid, (event, entry)) = entries
            .filter(|(_, (_, entry))| entry.due.is_some_and(|due| due <= now))
            .min_by_key(|(_, (_, entry))| entry.due)?;
        let count = entry.count + u32::from(entry.is_active);
        Some(Due { uid: uid.clone(), event: event.clone(), count })
    }

    pub fn sent(&mut self, due: &Due, now: Instant) {
        let Some(budget) = self.0.get_mut(&due.uid) else { return };
        budget.refilled_at = budget.refilled_at.max(now) + SPACING;
        if let Some(entry) = budget.entries.get_mut(&due.event) {
            entry.count = due.count;
            entry.due = entry.is_active.then_some(now + REFRESH);
        }
    }

    pub fn retain_pods(&mut self, exists: impl Fn(&str) -> bool) {
        self.0.retain(|uid, _| exists(uid));
    }

    fn entry(&mut self, uid: &str, event: PodEvent, now: Instant) -> &mut Entry {
        let new = || PodBudget { entries: BTreeMap::new(), refilled_at: now };
        let entries = &mut self.0.entry(uid.to_owned()).or_insert_with(new).entries;
        if entries.len() >= MAX_PER_POD && !entries.contains_key(&event) {
            let stalest = entries.iter().min_by_key(|(_, entry)| entry.touched);
            if let Some(stalest) = stalest.map(|(event, _)| event.clone()) {
                entries.remove(&stalest);
            }
        }
        let new = Entry { count: 0, due: None, is_active: false, touched: now };
        let entry = entries.entry(event).or_insert(new);
        entry.touched = now;
        entry
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::events::EventReason;

    fn event(message: &str) -> PodEvent {
        let pod = "shop/web".parse().unwrap();
        PodEvent { pod, reason: EventReason::InvalidLimit, message: message.to_owned() }
    }

    /// Runs for an hour in steps of a second. Gives each Event's second and count.
    fn simulate(mut step: impl FnMut(&mut EventLimiter, u64, Instant)) -> Vec<(u64, u32)> {
        let (mut limiter, start, mut sent) = (EventLimiter::default(), Instant::now(), Vec::new());
        for second in 0..3600 {
            let now = start + Duration::from_secs(second);
            step(&mut limiter, second, now);
            while let Some(due) = limiter.next(now) {
                limiter.sent(&due, now);
                sent.push((second, due.count));
            }
            assert!(limiter.0.values().all(|budget| budget.entries.len() <= MAX_PER_POD));
        }
        sent
    }

    #[test]
    fn a_lasting_problem_is_told_twice_an_hour_and_a_blip_never() {
        let sent = simulate(|limiter, second, now| {
            let messages = if second == 7 { &["lasting", "blip"][..] } else { &["lasting"] };
            limiter.set_active(
                &messages.iter().map(|text| ("uid".into(), event(text))).collect(),
                now,
            );
        });
        assert_eq!(sent, [(1, 1), (1801, 2)]);
    }

    #[test]
    fn a_flapping_link_is_counted_in_few_events() {
        let sent = simulate(|limiter, second, now| {
            if second < 600 {
                limiter.record("uid", event("switched"), now);
            }
        });
        assert_eq!(sent.len(), (BURST + 600 / 30) as usize);
        assert_eq!((sent[0], sent[sent.len() - 1]), ((0, 1), (600, 600)));
    }

    #[test]
    fn a_noisy_pod_is_limited_and_delays_no_other() {
        let sent = simulate(|limiter, second, now| {
            limiter.record("noisy", event(&second.to_string()), now);
            if second == 1001 {
                limiter.record("quiet", event("once"), now);
            }
        });
        assert!(sent.len() <= (BURST + 3600 / 30 + 1) as usize && sent.contains(&(1001, 1)));
    }
}
