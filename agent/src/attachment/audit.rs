//! Checking a limit against the links' own counters. Traffic that they count and Weir's
//! programs do not has passed no shaper, whatever path it took. Pure: time is an argument.

use std::time::{Duration, Instant};

use weir_dataplane::{maps::Volume, shaper::ShaperConfig};

/// The two kinds of counter are not read at the same moment, which matters less over this long.
const SHORTEST_WINDOW: Duration = Duration::from_millis(500);
/// A window lasts until the links have counted at least this much more than a queue holds.
const LEAST_BYTES: u64 = 16 << 10;
/// Less than this is a segment's background, such as what a bond's standby link receives,
/// unless it is a sixteenth of the limit.
const BACKGROUND_BITS_PER_SECOND: u64 = 1_000_000;

/// The counters of one direction at one time.
#[derive(Debug, Clone, Copy)]
pub struct Sample {
    pub at: Instant,
    pub link: Volume,
    /// What the programs have passed, and what they have dropped behind the links' counters.
    pub seen: Volume,
}

/// What the last window with enough traffic has shown. An idle link changes nothing.
#[derive(Debug, Clone, Copy, Default)]
pub struct Audit {
    start: Option<Sample>,
    pub has_unseen_traffic: bool,
    /// Whether the links themselves have carried clearly more than the limit in any window. A
    /// quieter one shows nothing, so only the caller clears this.
    pub is_link_over_limit: bool,
}

impl Audit {
    /// What former hooks have missed says nothing of new ones.
    pub const fn restart(&mut self, sample: Sample) {
        self.start = Some(sample);
        self.has_unseen_traffic = false;
    }

    pub fn add(&mut self, sample: Sample, limit: &ShaperConfig) {
        let start = *self.start.get_or_insert(sample);
        let (link, seen) = (sample.link.since(start.link), sample.seen.since(start.seen));
        let length = sample.at.saturating_duration_since(start.at);
        // A packet may be counted on one side of a queue in this window, and on the other in the next.
        let queued = u64::from(limit.longest_delay().bytes_at(limit.bits_per_second));
        let bytes_at = |rate: u64| (rate as f64 / 8.0 * length.as_secs_f64()) as u64;
        if length < SHORTEST_WINDOW {
            return;
        }
        if link.bytes < LEAST_BYTES + queued.min(seen.bytes + start.seen.bytes) {
            // Idle time must not thin out the traffic that comes next.
            if link.bytes < bytes_at(limit.bits_per_second.min(BACKGROUND_BITS_PER_SECOND) / 16) {
                self.start = Some(sample);
            }
            return;
        }
        let background = bytes_at((limit.bits_per_second / 16).min(BACKGROUND_BITS_PER_SECOND));
        // Links count more bytes than the programs where they add a header, as WireGuard
        // does, but never more packets.
        let is_over = |link: u64, seen: u64| link > seen + seen / 8;
        self.has_unseen_traffic = is_over(link.packets, seen.packets)
            && is_over(link.bytes, seen.bytes + queued.min(start.seen.bytes) + background);
        let grace = (limit.burst + limit.horizon.times(2)).bytes_at(limit.bits_per_second);
        self.is_link_over_limit |=
            link.bytes > bytes_at(limit.bits_per_second) * 5 / 4 + u64::from(grace);
        self.start = Some(sample);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use weir_api::rate::Direction;
    use weir_dataplane::shaper::Pacer;

    use super::*;

    fn limit(bits_per_second: u64) -> ShaperConfig {
        ShaperConfig::new(Direction::Egress, bits_per_second, None, 1500, Pacer::FQ)
    }

    fn packets(count: u64, size: u64) -> Volume {
        Volume { bytes: count * size, packets: count }
    }

    /// One sample a second, of what the link and the programs have counted in it.
    fn verdicts(limit: &ShaperConfig, seconds: &[(Volume, Volume)]) -> Vec<bool> {
        let mut sample =
            Sample { at: Instant::now(), link: Volume::default(), seen: Volume::default() };
        let mut audit = Audit::default();
        audit.add(sample, limit);
        let next = |(link, seen): &(Volume, Volume)| {
            let at = sample.at + Duration::from_secs(1);
            sample = Sample { at, link: sample.link + *link, seen: sample.seen + *seen };
            audit.add(sample, limit);
            audit.has_unseen_traffic
        };
        seconds.iter().map(next).collect()
    }

    #[test]
    fn a_verdict_stands_until_more_traffic_overturns_it() {
        let (busy, idle) = (packets(800, 1500), Volume::default());
        let seconds = [(busy, idle), (idle, idle), (busy, busy), (busy + busy, busy)];
        assert_eq!(verdicts(&limit(10_000_000), &seconds), [true, true, false, true]);
    }

    #[test]
    fn new_hooks_do_not_undo_what_the_link_has_carried() {
        let (limit, idle) = (limit(10_000_000), Volume::default());
        let first = Sample { at: Instant::now(), link: idle, seen: idle };
        let second =
            Sample { at: first.at + Duration::from_secs(1), link: packets(2500, 1500), seen: idle };
        let mut audit = Audit::default();
        audit.add(first, &limit);
        audit.add(second, &limit);
        assert!(audit.has_unseen_traffic);
        audit.restart(second);
        audit.add(Sample { at: second.at + Duration::from_secs(1), ..second }, &limit);
        assert!(audit.is_link_over_limit && !audit.has_unseen_traffic);
    }

    #[test]
    fn traffic_far_under_a_high_limit_is_noticed() {
        let seconds = [(packets(800, 1500), Volume::default())];
        assert_eq!(verdicts(&limit(10_000_000_000), &seconds), [true]);
    }

    #[test]
    fn a_tunnels_headers_and_background_frames_raise_no_alarm() {
        let acks = (packets(5000, 96), packets(5000, 52));
        let broadcasts = (packets(600, 60), packets(300, 60));
        assert_eq!(verdicts(&limit(10_000_000), &[acks, broadcasts]), [false; 2]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn packets_that_wait_between_the_counters_raise_no_alarm(
            rate in 100_000..10_000_000_000u64,
            seconds in prop::collection::vec((0.0..1.0, 0.0..1.0), 1..20),
        ) {
            let limit = limit(rate);
            let most_queued = u64::from(limit.longest_delay().bytes_at(rate)) / 1500;
            let mut queued = 0;
            let seconds = seconds.iter().map(|(load, fill): &(f64, f64)| {
                let seen = (load * rate as f64 / 12_000.0) as u64;
                let before = queued + seen;
                queued = ((fill * most_queued as f64) as u64).min(before);
                (packets(before - queued, 1500), packets(seen, 1500))
            });
            prop_assert!(!verdicts(&limit, &seconds.collect::<Vec<_>>()).contains(&true));
        }
    }
}
