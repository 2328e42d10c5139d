//! Which Events to send, and when. Pure: it takes the time as an argument.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use crate::view::Notice;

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
pub struct Ledger(BTreeMap<String, Account>);

struct Account {
    lines: BTreeMap<Notice, Line>,
    /// When the pod's whole burst is free again.
    rested: Instant,
}

struct Line {
    count: u32,
    /// When to send it next, if at all.
    due: Option<Instant>,
    is_standing: bool,
    touched: Instant,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Due {
    pub uid: String,
    pub notice: Notice,
    /// How often it has happened.
    pub count: u32,
}

impl Ledger {
    /// Notes something that has happened once.
    pub fn happened(&mut self, uid: &str, notice: Notice, now: Instant) {
        let line = self.line(uid, notice, now);
        line.count += 1;
        line.due.get_or_insert(now);
    }

    /// Notes all the problems that stand now.
    pub fn stand(&mut self, problems: &BTreeSet<(String, Notice)>, now: Instant) {
        for (uid, account) in &mut self.0 {
            for (notice, line) in account.lines.iter_mut().filter(|(_, line)| line.is_standing) {
                if !problems.contains(&(uid.clone(), notice.clone())) {
                    (line.is_standing, line.due) = (false, None);
                }
            }
        }
        for (uid, notice) in problems {
            let line = self.line(uid, notice.clone(), now);
            if !line.is_standing {
                (line.is_standing, line.due) = (true, Some(now + SETTLING));
            }
        }
    }

    /// The Event that has waited longest, of those that may go now.
    pub fn next(&self, now: Instant) -> Option<Due> {
        let open =
            self.0.iter().filter(|(_, account)| account.rested <= now + SPACING * (BURST - 1));
        let lines =
            open.flat_map(|(uid, account)| account.lines.iter().map(move |line| (uid, line)));
        let (uid, (notice, line)) = lines
            .filter(|(_, (_, line))| line.due.is_some_and(|due| due <= now))
            .min_by_key(|(_, (_, line))| line.due)?;
        let count = line.count + u32::from(line.is_standing);
        Some(Due { uid: uid.clone(), notice: notice.clone(), count })
    }

    pub fn sent(&mut self, due: &Due, now: Instant) {
        let Some(account) = self.0.get_mut(&due.uid) else { return };
        account.rested = account.rested.max(now) + SPACING;
        if let Some(line) = account.lines.get_mut(&due.notice) {
            (line.count, line.due) = (due.count, line.is_standing.then_some(now + REFRESH));
        }
    }

    pub fn retain_pods(&mut self, exists: impl Fn(&str) -> bool) {
        self.0.retain(|uid, _| exists(uid));
    }

    fn line(&mut self, uid: &str, notice: Notice, now: Instant) -> &mut Line {
        let new = || Account { lines: BTreeMap::new(), rested: now };
        let lines = &mut self.0.entry(uid.to_owned()).or_insert_with(new).lines;
        if lines.len() >= MAX_PER_POD && !lines.contains_key(&notice) {
            let stalest = lines.iter().min_by_key(|(_, line)| line.touched);
            stalest.map(|(notice, _)| notice.clone()).and_then(|notice| lines.remove(&notice));
        }
        let new = Line { count: 0, due: None, is_standing: false, touched: now };
        let line = lines.entry(notice).or_insert(new);
        line.touched = now;
        line
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::view::Reason;

    fn notice(message: &str) -> Notice {
        let pod = "shop/web".parse().unwrap();
        Notice { pod, reason: Reason::InvalidLimit, message: message.to_owned() }
    }

    /// Runs for an hour in steps of a second. Gives each Event's second and count.
    fn simulate(mut step: impl FnMut(&mut Ledger, u64, Instant)) -> Vec<(u64, u32)> {
        let (mut ledger, start, mut sent) = (Ledger::default(), Instant::now(), Vec::new());
        for second in 0..3600 {
            let now = start + Duration::from_secs(second);
            step(&mut ledger, second, now);
            while let Some(due) = ledger.next(now) {
                ledger.sent(&due, now);
                sent.push((second, due.count));
            }
            assert!(ledger.0.values().all(|account| account.lines.len() <= MAX_PER_POD));
        }
        sent
    }

    #[test]
    fn a_lasting_problem_is_told_twice_an_hour_and_a_blip_never() {
        let sent = simulate(|ledger, second, now| {
            let messages = if second == 7 { &["lasting", "blip"][..] } else { &["lasting"] };
            ledger.stand(&messages.iter().map(|text| ("uid".into(), notice(text))).collect(), now);
        });
        assert_eq!(sent, [(1, 1), (1801, 2)]);
    }

    #[test]
    fn a_flapping_link_is_counted_in_few_events() {
        let sent = simulate(|ledger, second, now| {
            if second < 600 {
                ledger.happened("uid", notice("switched"), now);
            }
        });
        assert_eq!(sent.len(), (BURST + 600 / 30) as usize);
        assert_eq!((sent[0], sent[sent.len() - 1]), ((0, 1), (600, 600)));
    }

    #[test]
    fn a_noisy_pod_is_limited_and_delays_no_other() {
        let sent = simulate(|ledger, second, now| {
            ledger.happened("noisy", notice(&second.to_string()), now);
            if second == 1001 {
                ledger.happened("quiet", notice("once"), now);
            }
        });
        assert!(sent.len() <= (BURST + 3600 / 30 + 1) as usize && sent.contains(&(1001, 1)));
    }
}
