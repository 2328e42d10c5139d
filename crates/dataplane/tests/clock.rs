//! The clock's arithmetic.

use proptest::{prelude::*, test_runner::RngSeed};
use weir_dataplane::{
    shaper::Clock,
    time::{Instant, Ticks},
};

const TICKS_PER_SECOND: u128 = 256_000_000_000;
const STALE: Ticks = Ticks::from_millis(1_000_000_000);

/// From 1k to 1P, even over the powers of ten.
fn rates() -> impl Strategy<Value = u64> {
    (3u32..15, 1000u64..=10_000).prop_map(|(power, digits)| 10u64.pow(power - 3) * digits)
}

/// Any instant, and often one just before time wraps or changes sign.
fn instants() -> impl Strategy<Value = Instant> {
    let before = |edge: u64| (1u64..1 << 40).prop_map(move |gap| edge.wrapping_sub(gap));
    prop_oneof![any::<u64>(), before(0), before(1 << 63)].prop_map(Instant)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_cost_is_exact_to_a_tick_and_never_less(rate in rates(), bytes in 1..=Ticks::MAX_BYTES) {
        let exact = (u128::from(bytes) * 8 * TICKS_PER_SECOND).div_ceil(rate.into());
        prop_assert_eq!(Ticks::to_send(bytes, rate).0 as u128, exact);
    }

    #[test]
    fn a_busy_clock_spaces_packets_by_their_costs(
        rate in rates(), now in instants(), sizes in prop::collection::vec(1u32..65_536, 1..100),
    ) {
        let (clock, mut total) = (Clock::default(), Ticks::ZERO);
        for bytes in sizes {
            let cost = Ticks::to_send(bytes, rate);
            prop_assert_eq!(clock.charge(now, cost, Ticks::ZERO, STALE), total);
            total = total + cost;
        }
        prop_assert_eq!(clock.backlog(now, STALE), total);
    }

    #[test]
    fn no_stretch_of_time_carries_more_than_its_length_and_the_burst(
        rate in rates(), start in instants(), credit_ms in 0i64..100,
        arrivals in prop::collection::vec((0i64..4000, 60u32..9000), 1..60),
    ) {
        let (clock, burst) = (Clock::default(), Ticks::from_millis(credit_ms));
        let (mut now, mut sent) = (start, Vec::new());
        for (gap, bytes) in arrivals {
            now = now + Ticks::to_send(1, rate).times(gap * (gap % 5));
            let cost = Ticks::to_send(bytes, rate);
            sent.push((now + clock.charge(now, cost, burst, STALE), cost));
        }
        for (index, (first, _)) in sent.iter().enumerate() {
            let mut used = Ticks::ZERO;
            for (departure, cost) in &sent[index..] {
                prop_assert!(used <= *departure - *first + burst);
                used = used + *cost;
            }
        }
    }

    #[test]
    fn a_clock_that_slept_until_time_wrapped_is_idle(start in instants(), days in 13i64..820) {
        let clock = Clock::default();
        clock.charge(start, Ticks::from_millis(1), Ticks::ZERO, STALE);
        let later = start + Ticks::from_millis(86_400_000).times(days);
        prop_assert_eq!(clock.backlog(later, STALE), Ticks::ZERO);
        prop_assert_eq!(clock.charge(later, Ticks(7), Ticks::ZERO, STALE), Ticks::ZERO);
        prop_assert_eq!(clock.backlog(later, STALE), Ticks(7));
    }

    #[test]
    fn a_refusal_costs_nothing(now in instants(), tolerance in 0i64..1000) {
        let clock = Clock::default();
        let admitted = (0..2000).filter(|_| clock.admit(now, Ticks(1), Ticks::ZERO, Ticks(tolerance), STALE)).count();
        prop_assert_eq!(admitted as i64, tolerance + 1);
        prop_assert_eq!(clock.backlog(now, STALE), Ticks(tolerance + 1));
    }
}

#[test]
fn small_packets_do_not_drift_at_100g() {
    let packets_in_a_second = 100_000_000_000 / (64 * 8);
    let charged = Ticks::to_send(64, 100_000_000_000).times(packets_in_a_second).nanos();
    assert!((1_000_000_000..1_000_300_000).contains(&charged), "{charged} ns");
}

#[test]
fn no_charge_is_lost_between_threads() {
    let (clock, now) = (Clock::default(), Instant::from_nanos(1));
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                (0..50_000).map(|_| clock.charge(now, Ticks(3), Ticks::ZERO, STALE)).max()
            });
        }
    });
    assert_eq!(clock.backlog(now, STALE), Ticks(4 * 50_000 * 3));
}
