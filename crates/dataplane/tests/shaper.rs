//! The shaper's decisions, over simulated arrivals and an ideal pacer.

use proptest::{prelude::*, test_runner::RngSeed};
use weir_dataplane::{
    Direction,
    maps::DropReason,
    shaper::{Flows, Kind, Pacer, Packet, Release, ShaperConfig, State, Verdict},
    time::{Instant, Ticks},
};

const FRAME: u32 = 1514;

struct Shaper {
    config: ShaperConfig,
    state: State,
    flows: Box<Flows>,
    now: Instant,
    takes_marks: bool,
    marks: usize,
    /// How many packets have skipped the pacer.
    skips: usize,
    /// Each passed packet's flow, departure and size.
    sent: Vec<(u32, Instant, u32)>,
}

impl Shaper {
    fn new(direction: Direction, rate: u64) -> Self {
        Self {
            config: ShaperConfig::new(direction, rate, None, 1500, Pacer::FQ),
            state: State::default(),
            flows: Box::default(),
            now: Instant::from_nanos(1 << 40),
            takes_marks: false,
            marks: 0,
            skips: 0,
            sent: Vec::new(),
        }
    }

    /// Lets the time pass that `bytes` take.
    fn idle(&mut self, bytes: u32) {
        self.now = self.now + self.config.cost(bytes);
    }

    fn offer(&mut self, flow: u32, bytes: u32) -> Verdict {
        let packet = Packet {
            held: Ticks::ZERO,
            bytes,
            kind: Kind::Plain,
            flow_hash: flow.wrapping_add(1).wrapping_mul(2_654_435_761).rotate_left(9),
        };
        let mark = || {
            self.marks += usize::from(self.takes_marks);
            self.takes_marks
        };
        let verdict = if self.config.admit_idle(&self.state, bytes, Release::OnTime, self.now) {
            self.skips += 1;
            Verdict::Bulk(Ticks::ZERO)
        } else {
            self.config.decide(&self.state, &self.flows, packet, Release::OnTime, self.now, mark)
        };
        match verdict {
            Verdict::Sparse => self.sent.push((flow, self.now, bytes)),
            Verdict::Bulk(wait) => self.sent.push((flow, self.now + wait, bytes)),
            Verdict::Drop(_) => {}
        }
        verdict
    }

    /// What has been passed, over what the rate carries up to the last departure.
    fn load_since(&self, start: Instant) -> f64 {
        let end = self.sent.iter().map(|(_, departure, _)| *departure - start).max().unwrap();
        self.sent.iter().map(|(.., bytes)| self.config.cost(*bytes).0 as f64).sum::<f64>()
            / end.0 as f64
    }
}

fn rates() -> impl Strategy<Value = u64> {
    prop::sample::select(vec![1_000, 1_000_000, 10_000_000, 100_000_000, 1_000_000_000])
}

fn ways() -> impl Strategy<Value = Direction> {
    prop::sample::select(vec![Direction::Ingress, Direction::Egress])
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_flow_is_never_reordered(
        direction in ways(), rate in rates(),
        arrivals in prop::collection::vec((0u32..40, 60u32..9000, 0u32..6000), 2000),
    ) {
        let mut shaper = Shaper::new(direction, rate);
        for (flow, bytes, gap) in arrivals {
            shaper.idle(gap);
            shaper.offer(flow, if flow % 2 == 0 { bytes } else { 100 });
        }
        let mut last = [Instant::from_nanos(1 << 40); 40];
        for (flow, departure, _) in shaper.sent {
            prop_assert!(departure - last[flow as usize] >= Ticks::ZERO);
            last[flow as usize] = departure;
        }
    }

    #[test]
    fn any_number_of_flows_fills_the_limit_and_no_more(
        direction in ways(), flows in prop::sample::select(vec![1u32, 4, 128, 100_000]), bytes in 300u32..=FRAME,
        rate in prop::sample::select(vec![1_000u64, 1_000_000, 10_000_000]),
    ) {
        let mut shaper = Shaper::new(direction, rate);
        let start = shaper.now;
        for packet in 0..20_000 {
            shaper.idle(bytes / 4);
            shaper.offer(packet % flows, bytes);
        }
        let load = shaper.load_since(start);
        prop_assert!((0.99..1.02).contains(&load), "{}", load);
    }

    #[test]
    fn the_sparse_lane_takes_no_first_second_far_past_the_limit(
        direction in ways(), flows in 200u32..2000, bytes in 400u32..=FRAME, overload in 2u32..6,
        rate in prop::sample::select(vec![10_000_000u64, 30_000_000]),
    ) {
        let mut shaper = Shaper::new(direction, rate);
        let (end, mut flow) = (shaper.now + Ticks::from_millis(1000), 0);
        while end - shaper.now > Ticks::ZERO {
            flow = (flow + 1) % flows;
            shaper.offer(flow, bytes);
            shaper.idle(bytes / overload);
        }
        let in_time = shaper.sent.iter().filter(|(_, departure, _)| end - *departure > Ticks::ZERO);
        let load = in_time.count() as f64 * f64::from(bytes) * 8.0 / rate as f64;
        prop_assert!((1.0..=1.02).contains(&load), "{}", load);
    }

    #[test]
    fn a_request_goes_ahead_of_any_flood(direction in ways(), flows in 1u32..200) {
        let mut shaper = Shaper::new(direction, 10_000_000);
        for packet in 0..10_000 {
            shaper.idle(FRAME / 3);
            shaper.offer(packet % flows, FRAME);
            if packet % 50 == 49 {
                prop_assert_eq!(shaper.offer(1000, 106), Verdict::Sparse);
            }
        }
    }
}

#[test]
fn only_a_short_packet_on_an_idle_clock_skips_the_pacer() {
    let mut shaper = Shaper::new(Direction::Egress, 1_000_000_000);
    for (gap, bytes, skips) in
        [(0, FRAME, 1), (0, FRAME, 1), (3 * FRAME, 65_536, 1), (70_000, FRAME, 2)]
    {
        shaper.idle(gap);
        assert_eq!(shaper.offer(0, bytes), Verdict::Bulk(Ticks::ZERO));
        assert_eq!(shaper.skips, skips, "{bytes} bytes after {gap}");
    }
}

#[test]
fn behind_htb_nothing_skips_the_pacer_until_the_queue_is_reported_empty() {
    let Shaper { config, state, flows, now, .. } = Shaper::new(Direction::Ingress, 1_000_000_000);
    let packet = Packet { bytes: 65_536, flow_hash: 1, kind: Kind::Plain, held: Ticks::ZERO };
    config.decide(&state, &flows, packet, Release::Reported, now, || false);
    let late = now + Ticks::from_millis(15);
    assert!(!config.admit_idle(&state, 100, Release::Reported, late));
    state.report_release(now, late);
    assert!(config.admit_idle(&state, 100, Release::Reported, late));
}

#[test]
fn the_lowest_rate_passes_the_largest_packet() {
    let mut shaper = Shaper::new(Direction::Ingress, 1_000);
    assert_eq!(shaper.offer(0, 65_536), Verdict::Bulk(Ticks::ZERO));
    assert_eq!(shaper.offer(0, 65_536), Verdict::Drop(DropReason::Horizon));
    shaper.idle(65_536);
    assert_eq!(shaper.offer(0, 65_536), Verdict::Bulk(Ticks::ZERO));
}

#[test]
fn a_flood_is_cut_back_and_a_light_flow_beside_it_loses_nothing() {
    let mut shaper = Shaper::new(Direction::Ingress, 100_000_000);
    for packet in 0..20_000 {
        shaper.idle(FRAME / 2);
        shaper.offer(0, FRAME);
        if packet % 10 == 0 {
            assert!(!matches!(shaper.offer(1, FRAME), Verdict::Drop(_)), "packet {packet}");
        }
    }
    assert!(shaper.state.delay(&shaper.config, shaper.now) < Ticks::from_millis(10));
}

#[test]
fn a_full_queue_shuts_out_its_heavy_flows_before_a_light_one() {
    let mut shaper = Shaper::new(Direction::Ingress, 100_000_000);
    while shaper.offer(0, FRAME) != Verdict::Drop(DropReason::Horizon) {}
    let delay = shaper.state.delay(&shaper.config, shaper.now);
    assert!((Ticks::from_millis(100)..Ticks::from_millis(101)).contains(&delay), "{delay:?}");
    for flow in 1..40 {
        assert!((0..3).all(|_| !matches!(shaper.offer(flow, FRAME), Verdict::Drop(_))), "{flow}");
    }
}

/// The congestion drops and the marks of one flow that keeps `millis` queued for 1.2 s.
fn standing_queue(millis: i64, takes_marks: bool) -> (usize, usize) {
    let mut shaper = Shaper { takes_marks, ..Shaper::new(Direction::Ingress, 100_000_000) };
    let mut drops = 0;
    for _ in 0..10_000 {
        shaper.idle(FRAME);
        while shaper.state.delay(&shaper.config, shaper.now) < Ticks::from_millis(millis) {
            drops += usize::from(shaper.offer(0, FRAME) == Verdict::Drop(DropReason::Congestion));
        }
    }
    (drops, shaper.marks)
}

#[test]
fn a_queue_that_stands_past_the_buckets_brings_one_signal_in_each_round_trip() {
    let (drops, marks) = standing_queue(50, true);
    assert!(drops == 0 && (4..=5).contains(&marks), "{drops} drops, {marks} marks");
    let (drops, marks) = standing_queue(50, false);
    assert!((4..=5).contains(&drops) && marks == 0, "{drops} drops, {marks} marks");
    assert_eq!(standing_queue(30, false), (0, 0));
}

#[test]
fn behind_htb_a_flow_is_sparse_only_once_its_packets_are_reported_out() {
    let Shaper { config, state, flows, now, .. } = Shaper::new(Direction::Ingress, 100_000_000);
    let offer = |flow_hash, bytes, now| {
        config.decide(
            &state,
            &flows,
            Packet { bytes, flow_hash, kind: Kind::Plain, held: Ticks::ZERO },
            Release::Reported,
            now,
            || false,
        )
    };
    for _ in 0..3 {
        offer(1, 65_536, now);
    }
    let Verdict::Bulk(wait) = offer(2, 20_000, now) else {
        panic!("a large packet was not queued")
    };
    offer(1, 65_536, now);
    offer(3, 65_536, now);

    let late = now + wait + Ticks::from_millis(8);
    let Verdict::Bulk(wait) = offer(2, 100, late) else {
        panic!("it overtook a packet still queued")
    };
    offer(3, 65_536, late);
    let out = late + wait + Ticks::from_millis(1);
    state.report_release(late + wait, out);
    assert_eq!(offer(2, 100, out), Verdict::Sparse);
}

#[test]
fn the_backstop_passes_what_a_pacer_releases_and_little_more() {
    let Shaper { config, state, mut now, .. } = Shaper::new(Direction::Egress, 10_000_000);
    for _ in 0..100 {
        // One whole GSO packet, cut into segments behind the pacer.
        assert!((0..45).all(|_| config.backstop(&state, FRAME, now)));
        now = now + config.cost(45 * FRAME);
    }
    let passed = (0..100_000).filter(|step| {
        config.backstop(&state, FRAME, now + Ticks::from_millis(1).shifted_right(3).times(*step))
    });
    let load = passed.count() as f64 * f64::from(FRAME) * 8.0 / (10e6 * 12.5);
    assert!((1.0..1.03).contains(&load), "{load}");
}
