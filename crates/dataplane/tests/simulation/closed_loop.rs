//! TCP into an ingress limit.

use proptest::prelude::*;

use crate::{
    MILLI, Nanos, SECOND,
    tcp::{Outcome, Sender, Shaper, run},
};

const WARM_UP: Nanos = 4 * SECOND;
const END: Nanos = 7 * SECOND;

/// Goodput is over the limit, so 0.956 is all of it.
#[derive(Debug)]
struct Steady {
    goodputs: Vec<f64>,
    lost_segments: u32,
    median_wait: Nanos,
}

impl Steady {
    fn of(shaper: Shaper, rate: u64, senders: &[Sender]) -> Self {
        let outcomes = run(shaper, rate, senders, (WARM_UP, END));
        let bits = (rate * (END - WARM_UP) / SECOND) as f64;
        let mut waits: Vec<_> = outcomes.iter().flat_map(|it| it.waits.clone()).collect();
        waits.sort_unstable();
        Self {
            goodputs: outcomes.iter().map(|it| f64::from(it.steady_bytes) * 8.0 / bits).collect(),
            lost_segments: outcomes.iter().map(|it| it.lost_segments).sum(),
            median_wait: waits[waits.len() / 2],
        }
    }

    fn goodput(&self) -> f64 {
        self.goodputs.iter().sum()
    }

    fn jain(&self) -> f64 {
        let squares: f64 = self.goodputs.iter().map(|it| it * it).sum();
        self.goodput().powi(2) / squares / self.goodputs.len() as f64
    }
}

fn sender() -> impl Strategy<Value = Sender> {
    let round_trips = prop_oneof![Just(MILLI / 10), MILLI..100 * MILLI];
    (0..SECOND, round_trips, 0u64..10, 1u32..12, 7u8..=10).prop_map(
        |(start, round_trip, percent, gso, scale)| Sender {
            start,
            round_trip,
            jitter: round_trip * percent / 100,
            gso,
            scale,
            ..Sender::default()
        },
    )
}

proptest! {
    #![proptest_config(crate::config(24))]

    /// Windows of a few segments, large GSO packets and a coarse scale all cost something, so
    /// these bounds are wider than those for the usual paths below.
    #[test]
    fn any_steered_flows_use_the_limit_with_a_short_queue_and_no_loss(
        rate in 10_000_000u64..120_000_000, senders in prop::collection::vec(sender(), 1..6),
    ) {
        let steady = Steady::of(Shaper::Weir, rate, &senders);
        let longest = senders.iter().map(|it| it.round_trip).max().unwrap();
        let least_queue = crate::time_to_send(3 * crate::FRAME * senders.len() as u32, rate);
        prop_assert!(steady.lost_segments == 0 && steady.goodput() >= 0.9, "{:?}", steady);
        prop_assert!(steady.jain() >= 0.6, "{:?}", steady);
        prop_assert!(steady.median_wait <= least_queue + 10 * MILLI + longest / 5, "{:?}", steady);
    }

    #[test]
    fn a_reply_to_an_idle_pod_takes_no_longer_than_through_a_token_bucket(
        rate in 500_000u64..200_000_000, sender in sender(), bytes in 1000u32..1_000_000,
    ) {
        let reply = |shaper| run(shaper, rate, &[Sender { bytes, ..sender }], (0, 60 * SECOND)).remove(0);
        let (weir, bucket) = (reply(Shaper::Weir), reply(Shaper::TokenBucket));
        // The model does not send again what the bucket drops.
        let resent = crate::time_to_send(bucket.lost_segments * crate::FRAME, rate);
        let (time, bound) = (weir.finished.unwrap(), bucket.finished.unwrap() + resent);
        prop_assert_eq!(weir.lost_segments, 0);
        prop_assert!(time <= bound + (bound / 10).max(2 * MILLI), "{} against {}", time, bound);
    }

    #[test]
    fn a_path_that_gets_longer_keeps_its_rate(
        rate in 5_000_000u64..100_000_000, sender in sender(), detour in 5 * MILLI..150 * MILLI,
    ) {
        let sender = Sender { start: 0, detour: (SECOND, detour), ..sender };
        let steady = Steady::of(Shaper::Weir, rate, &[sender]);
        prop_assert!(steady.lost_segments == 0 && steady.goodput() >= 0.85, "{:?}", steady);
    }

    #[test]
    fn a_flow_that_is_not_steered_gets_what_a_token_bucket_gives_it(
        rate in 1_000_000u64..100_000_000, sender in sender(),
    ) {
        let senders = [Sender { is_steered: false, start: 0, ..sender }];
        let [weir, bucket] = [Shaper::Weir, Shaper::TokenBucket].map(|it| Steady::of(it, rate, &senders));
        prop_assert!(weir.goodput() >= 0.95 * bucket.goodput(), "{:?} against {:?}", weir, bucket);
    }

    #[test]
    fn neither_a_steered_flow_nor_another_starves_beside_the_other(
        rate in 10_000_000u64..100_000_000, round_trip in MILLI / 10..30 * MILLI,
    ) {
        let senders = [true, false].map(|is_steered| Sender { is_steered, round_trip, ..Sender::default() });
        let steady = Steady::of(Shaper::Weir, rate, &senders);
        prop_assert!(steady.goodputs.iter().all(|it| *it >= 0.25), "{:?}", steady);
    }
}

#[test]
fn steered_flows_fill_the_limit_evenly_over_the_usual_paths() {
    let paths: [&[Nanos]; 7] = [&[0], &[20], &[80], &[0; 4], &[20; 4], &[80; 4], &[0, 20, 40, 80]];
    for rate in [10_000_000, 100_000_000] {
        for paths in paths {
            let sender = |ms| Sender { round_trip: ms * MILLI + MILLI / 10, ..Sender::default() };
            let senders: Vec<_> = paths.iter().map(sender).collect();
            let steady = Steady::of(Shaper::Weir, rate, &senders);
            let most_wait =
                7 * MILLI + paths.iter().sum::<Nanos>() * MILLI / 5 / paths.len() as u64;
            assert!(
                steady.lost_segments == 0
                    && steady.goodput() >= 0.94
                    && steady.jain() >= 0.95
                    && (rate < 100_000_000 || steady.median_wait <= most_wait),
                "at {rate} over {paths:?}: {steady:?}"
            );
        }
    }
}

#[test]
fn a_crowd_that_starts_at_once_loses_nothing() {
    for rate in [10_000_000, 100_000_000] {
        let steady =
            Steady::of(Shaper::Weir, rate, &[Sender { scale: 10, ..Sender::default() }; 128]);
        assert!(steady.lost_segments == 0 && steady.goodput() >= 0.93, "at {rate}: {steady:?}");
        assert!(steady.jain() >= 0.9, "at {rate}: {steady:?}");
    }
}

#[test]
fn more_connections_than_the_table_holds_all_finish() {
    let sender = |nth| Sender { start: nth * MILLI / 2, bytes: 3000, ..Sender::default() };
    let senders: Vec<_> = (0..2000).map(sender).collect();
    let outcomes = run(Shaper::Weir, 100_000_000, &senders, (0, 10 * SECOND));
    let is_quick = |it: &Outcome| it.finished.is_some_and(|time| time < 5 * MILLI);
    assert!(outcomes.iter().all(|it| it.lost_segments == 0 && is_quick(it)));
}
