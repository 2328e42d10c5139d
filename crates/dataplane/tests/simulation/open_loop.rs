//! Senders that take no notice of the shaper.

use proptest::prelude::*;
use weir_dataplane::{Direction, shaper::Kind};

use crate::{
    FRAME, MILLI, Nanos, SECOND,
    bottleneck::{TokenBucket, Weir},
    time_to_send,
};

/// Bursts of equal packets at even intervals, as video, voice, ACKs and replies are.
#[derive(Debug, Clone)]
struct Sender {
    bytes: u32,
    kind: Kind,
    /// The packets in each burst, taken in turn.
    bursts: Vec<u32>,
    /// Its mean rate over the limit.
    load: f64,
}

fn senders() -> impl Strategy<Value = Vec<Sender>> {
    let packets = prop_oneof![
        3 => (100..=FRAME, Just(Kind::Plain)),
        1 => (FRAME..65_000, Just(Kind::Plain)),
        1 => (Just(66), Just(Kind::Ack)),
    ];
    let bursts = prop::collection::vec(prop_oneof![4 => 1u32..25, 1 => 25u32..400], 1..8);
    let sender = (packets, bursts, 0.01..1.2).prop_map(|((bytes, kind), bursts, load)| Sender {
        bytes,
        kind,
        bursts,
        load,
    });
    prop_oneof![prop::collection::vec(sender.clone(), 1..4), prop::collection::vec(sender, 4..40)]
}

/// Each packet's time and sender, in order.
fn arrivals(senders: &[Sender], rate: u64) -> Vec<(Nanos, usize)> {
    let mut arrivals = Vec::new();
    for (index, sender) in senders.iter().enumerate() {
        let mean = sender.bursts.iter().sum::<u32>() / sender.bursts.len() as u32;
        let interval = (time_to_send(sender.bytes * mean, rate) as f64 / sender.load) as Nanos;
        let bursts = sender.bursts.iter().cycle().zip(0..);
        let times = bursts.flat_map(|(&len, nth)| (0..len).map(move |_| nth * interval));
        arrivals.extend(times.take(8000 / senders.len()).map(|time| (time, index)));
    }
    arrivals.sort_unstable();
    arrivals
}

fn ways() -> impl Strategy<Value = Direction> {
    prop::sample::select(Direction::BOTH.to_vec())
}

/// From 10k to 10G, evenly over the powers of ten.
fn rates() -> impl Strategy<Value = u64> {
    (4.0..10.0).prop_map(|power| 10f64.powf(power) as u64)
}

proptest! {
    #![proptest_config(crate::config(128))]

    /// What a bucket lets through is traffic that it passes without loss, and is at the very
    /// edge of that wherever the senders offered more.
    #[test]
    fn what_a_token_bucket_passes_is_neither_lost_nor_done_later(
        direction in ways(), rate in rates(), senders in senders(),
    ) {
        let (weir, mut bucket) = (Weir::new(direction, rate), TokenBucket::new(rate));
        for (now, index) in arrivals(&senders, rate) {
            let Sender { bytes, kind, .. } = senders[index];
            let Some(due) = bucket.offer(bytes, now) else { continue };
            let departure = weir.offer(index as u32, bytes, kind, now);
            prop_assert!(departure.is_some(), "a packet of sender {} is lost at {} ns", index, now);
            prop_assert!(departure <= Some(due + 1), "{:?} is after {}", departure, due);
        }
    }

    #[test]
    fn a_burst_too_large_for_any_queue_harms_nothing_after_it(
        direction in ways(), rate in 1_000_000u64..100_000_000, load in 0.1..0.9, burst in 200u64..2000,
    ) {
        let weir = Weir::new(direction, rate);
        let packets_in = |time: Nanos| time / time_to_send(FRAME, rate);
        let lost = |packets, now| {
            (0..packets).filter(|_| weir.offer(0, FRAME, Kind::Plain, now).is_none()).count()
        };
        prop_assert!(lost(packets_in(burst * MILLI) + 100, 0) > 0);
        let frame = (packets_in(33 * MILLI) as f64 * load) as u64;
        let late: Vec<_> = (1..300).filter(|nth| lost(frame, nth * 33 * MILLI) > 0).collect();
        // Until the queue has run out.
        let most = if direction == Direction::Egress { 0.7 } else { 0.25 } / (1.0 - load);
        prop_assert!(late.iter().all(|nth| *nth as f64 * 0.033 < most), "{:?}", late);
    }
}

#[test]
fn a_key_frame_of_twice_what_the_bucket_takes_loses_nothing() {
    let (weir, mut bucket) =
        (Weir::new(Direction::Ingress, 10_000_000), TokenBucket::new(10_000_000));
    let mut lost_in_bucket = 0;
    for frame in 0..300 {
        for _ in 0..if frame % 60 == 0 { 90 } else { 10 } {
            let now = frame * SECOND / 30;
            assert!(weir.offer(0, 1242, Kind::Plain, now).is_some(), "frame {frame}");
            lost_in_bucket += usize::from(bucket.offer(1242, now).is_none());
        }
    }
    assert!(lost_in_bucket > 200, "{lost_in_bucket}");
}

#[test]
fn acks_go_round_a_full_queue_but_cannot_beat_the_limit() {
    const RATE: u64 = 1_000_000;
    // The ACKs' rate over the limit, and the least part of them that must not wait.
    for (load, unqueued) in [(0.2, 0.99), (5.0, 0.04)] {
        let weir = Weir::new(Direction::Egress, RATE);
        let spacing = (time_to_send(66, RATE) as f64 / load) as Nanos;
        let (mut upload_due, mut acks, mut at_once) = (0, 0, 0);
        let (mut bytes, mut upload_bytes) = (0, 0);
        for now in (0..10 * SECOND).step_by(spacing as usize) {
            // A sender in the pod is told of a refusal, and tries again later.
            while upload_due < now + 100 * MILLI
                && let Some(due) = weir.offer(0, FRAME, Kind::Plain, now)
            {
                upload_due = due;
                upload_bytes += FRAME;
            }
            let departure = weir.offer(1, 66, Kind::Ack, now);
            acks += 1;
            at_once += u32::from(departure == Some(now));
            bytes += departure.map_or(0, |_| 66);
        }
        let share = |bytes| time_to_send(bytes, RATE) as f64 / (10 * SECOND) as f64;
        assert!(f64::from(at_once) >= unqueued * f64::from(acks), "{at_once} of {acks} at {load}");
        assert!(share(upload_bytes) > 0.7, "the upload has {} at {load}", share(upload_bytes));
        assert!(share(bytes + upload_bytes) < 1.02, "{bytes} and {upload_bytes} at {load}");
    }
}
