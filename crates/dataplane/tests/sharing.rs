//! The allocation of a pool: never over its capacity, every guarantee met, and nothing wasted.

use proptest::{prelude::*, test_runner::RngSeed};
use weir_dataplane::{
    Direction,
    maps::Slot,
    shaper::{Pacer, ShaperConfig},
    sharing::{
        Census, Claim, Demand, Membership, Pool, PoolConfig, PoolId, PoolKind, Share, ShareId,
    },
    time::{Instant, Ticks},
};

#[derive(Debug, Clone, Copy)]
struct Member {
    claim: Claim,
    /// What it would send with nothing in its way.
    wants: u64,
}

fn weights() -> impl Strategy<Value = u64> {
    prop::sample::select(&[1, 8, 64])
}

/// A capacity from 10M to 1P, and members whose guarantees may add up to more.
fn pools(most_members: usize) -> impl Strategy<Value = (u64, Vec<Member>)> {
    (7u32..15, 1000u64..=10_000).prop_flat_map(move |(power, digits)| {
        let capacity = 10u64.pow(power - 3) * digits;
        let guarantee = prop_oneof![3 => Just(0), 1 => 0..capacity / 2];
        let wants = prop_oneof![Just(u64::MAX), 0..capacity, 0..capacity / 20];
        let member = (guarantee, weights(), wants).prop_map(|(guarantee, weight, wants)| Member {
            claim: Claim { guarantee, weight },
            wants,
        });
        (Just(capacity), prop::collection::vec(member, 1..most_members))
    })
}

fn config(capacity: u64, members: &[Member]) -> PoolConfig {
    let guaranteed = members.iter().map(|member| member.claim.guarantee).sum();
    PoolConfig { bits_per_second: capacity, guaranteed, ..PoolConfig::default() }
}

fn scaled(capacity: u64, members: &[Member]) -> Vec<Member> {
    let config = config(capacity, members);
    let scale = |it: &Member| Claim { guarantee: config.scaled(it.claim.guarantee), ..it.claim };
    members.iter().map(|member| Member { claim: scale(member), ..*member }).collect()
}

/// What each member sends once the counts have settled, beside `host`.
fn settle(capacity: u64, host: u64, members: &[Member]) -> Vec<u64> {
    let mut demands = vec![Demand::default(); members.len()];
    let left = capacity.saturating_sub(host);
    for _ in 0..members.len() + 4 {
        let mut census = Census::default();
        members.iter().zip(&demands).for_each(|(member, demand)| census.add(member.claim, *demand));
        let allocation = census.allocate(capacity, left, left);
        for (member, demand) in members.iter().zip(&mut demands) {
            let rate = allocation.rate(member.claim, *demand, 0);
            *demand = Demand { is_backlogged: member.wants > rate, load: member.wants.min(rate) };
        }
    }
    demands.iter().map(|demand| demand.load).collect()
}

/// Weighted max-min fairness above the guarantees, by searching for the level.
fn ideal(room: f64, members: &[Member]) -> Vec<f64> {
    let at = |level: f64| {
        let rate = move |it: &Member| it.claim.guarantee as f64 + level * it.claim.weight as f64;
        members.iter().map(move |member| rate(member).min(member.wants as f64))
    };
    let (mut low, mut high) = (0.0, room);
    for _ in 0..100 {
        let middle = (low + high) / 2.0;
        if at(middle).sum::<f64>() > room { high = middle } else { low = middle }
    }
    at(low).collect()
}

/// Runs the programs' own code for 1.5 s, and returns each member's rate in the last second. Each
/// sends full frames at the rate that it wants, and keeps at most three of them queued.
fn simulate(capacity: u64, members: &[Member]) -> Vec<f64> {
    const FRAME: u32 = 1514;
    const STEP_NANOS: u64 = 50_000;
    let (pool, config, id) = (Pool::default(), config(capacity, members), PoolId(7));
    let entry = ShaperConfig::new(Direction::Egress, capacity, None, 1500, Pacer::FQ);
    let shares: Vec<_> = members.iter().map(|_| Share::default()).collect();
    let (mut owed, mut sent) = (vec![0.0; members.len()], vec![0.0; members.len()]);
    for step in 0..30_000 {
        let now = Instant::from_nanos((1 << 40) + step * STEP_NANOS);
        for (index, (member, share)) in members.iter().zip(&shares).enumerate() {
            let bytes = member.wants.min(2 * capacity) as f64 / 8e9 * STEP_NANOS as f64;
            owed[index] = f64::min(owed[index] + bytes, 64.0 * f64::from(FRAME));
            while owed[index] >= f64::from(FRAME) {
                let shaper = share.config.get();
                if shaper.is_limited() && share.state.backlog(&shaper, now) > shaper.cost(3 * FRAME)
                {
                    break;
                }
                share.note_seen(FRAME);
                if share.is_stale(now) {
                    if pool.take_turn(now) {
                        let mut recount = pool.begin(id, now);
                        for (slot, share) in (0..).zip(&shares) {
                            if pool.active(0) >> slot & 1 != 0 && !share.tally(&mut recount) {
                                pool.set_active(Slot(slot), false);
                            }
                        }
                        pool.finish(&recount, &config);
                    }
                    let own = ShareId::new(Slot(index as u32), Direction::Egress, PoolKind::Link);
                    let membership = Membership { pool: id, claim: member.claim };
                    share.refresh(own, &membership, (&pool, &config), &entry, now);
                }
                share.config.get().follow(&share.state, FRAME, Ticks::ZERO, now);
                share.note_charged(FRAME);
                owed[index] -= f64::from(FRAME);
                sent[index] += f64::from(u32::from(step >= 10_000) * FRAME * 8);
            }
        }
    }
    sent
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn it_is_never_over_capacity_meets_every_guarantee_and_wastes_nothing((capacity, members) in pools(40)) {
        let members = scaled(capacity, &members);
        let (rates, rounding) = (settle(capacity, 0, &members), members.len() as u64);
        let wanted = members.iter().map(|member| member.wants).fold(0, u64::saturating_add);
        let total: u64 = rates.iter().sum();
        prop_assert!(total <= capacity, "{total}");
        prop_assert!(total + rounding >= wanted.min(capacity), "{total}");
        for ((member, rate), ideal) in members.iter().zip(&rates).zip(ideal(capacity as f64, &members)) {
            prop_assert!(*rate >= member.wants.min(member.claim.guarantee));
            prop_assert!((*rate as f64 - ideal).abs() <= 2.0 + ideal * 1e-9, "{rate} is not {ideal}");
        }
    }

    #[test]
    fn beside_any_host_the_pods_keep_their_guarantees_and_a_tenth_of_the_rest(
        (capacity, mut members) in pools(20),
        host in 0.0..3.0,
    ) {
        members[0].wants = u64::MAX;
        let (members, host) = (scaled(capacity, &members), (host * capacity as f64) as u64);
        let used: u64 = members.iter().map(|it| it.wants.min(it.claim.guarantee)).sum();
        let due = capacity.saturating_sub(host).max(used + (capacity - used) / 10);
        let total: u64 = settle(capacity, host, &members).iter().sum();
        prop_assert!(total.abs_diff(due) <= due / 1000, "{total} is not {due}");
    }

    #[test]
    fn a_lower_class_never_gains((capacity, mut members) in pools(20)) {
        members[0].claim.weight = 8;
        let mut members = scaled(capacity, &members);
        let normal = settle(capacity, 0, &members)[0];
        members[0].claim.weight = 1;
        prop_assert!(settle(capacity, 0, &members)[0] <= normal + 1);
    }

    #[test]
    fn guarantees_that_do_not_fit_are_scaled_down_alike((capacity, members) in pools(40)) {
        let asked = config(capacity, &members).guaranteed;
        let factor = (capacity as f64 / asked as f64).min(1.0);
        for (member, scaled) in members.iter().zip(scaled(capacity, &members)) {
            let (exact, got) = (member.claim.guarantee as f64 * factor, scaled.claim.guarantee as f64);
            prop_assert!(got <= exact + 0.5 && got >= exact * 0.995 - 1.0, "{got} is not {exact}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 48, ..Default::default() })]

    #[test]
    fn packets_get_the_same((capacity, members) in pools(12)) {
        const CAPACITY: u64 = 200_000_000;
        let fit = |rate: u64| (rate as f64 / capacity as f64 * CAPACITY as f64) as u64;
        let fit = |it: &Member| Member {
            claim: Claim { guarantee: fit(it.claim.guarantee), ..it.claim },
            wants: fit(it.wants),
        };
        let members: Vec<_> = members.iter().map(fit).collect();
        let (rates, ideals) = (simulate(CAPACITY, &members), ideal(CAPACITY as f64, &scaled(CAPACITY, &members)));
        let [total, due] = [&rates, &ideals].map(|all| all.iter().sum::<f64>());
        prop_assert!(total <= 1.01 * CAPACITY as f64 && total >= 0.99 * due - 2e5, "{total} of {due}");
        for (rate, ideal) in rates.iter().zip(&ideals) {
            // Where guarantees take nearly all, the little that is left pays for the least rates and
            // for the start's excess. So each may be off by a 400th of the capacity too.
            prop_assert!((rate - ideal).abs() <= 0.03 * ideal + 5e5, "{rates:?} is not {ideals:?}");
        }
    }
}
