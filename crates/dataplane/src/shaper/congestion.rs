//! Queue management: which bulk packets are marked or dropped.
//!
//! Nothing is, while a token bucket would still have room. Past that, bulk packets share
//! one FIFO, where a flow's share of the rate is its share of the queue. So the flows with
//! more than the mean queued are the ones to slow.

use super::{Kind, ShaperConfig, State, flows::Flow};
use crate::{
    maps::DropReason,
    time::{Instant, Ticks},
};

/// The round trip of a distant sender. A flow's own is not known, and one that got a second signal
/// within it would slow down twice.
const LONG_PATH: Ticks = Ticks::from_millis(200);
/// A drop leaves a flow enough packets for fast retransmit.
const MIN_PACKETS_TO_DROP: u32 = 6;

/// A bulk packet, and the queue as it finds it.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    pub kind: Kind,
    /// What its flow has queued already.
    pub queued: u32,
    /// Whether its flow alone has long offered more than the limit.
    pub is_flood: bool,
    /// The wait by the clock. The packet's own length does not count against it, or a low
    /// rate would never pass a large one.
    pub backlog: Ticks,
    /// The same, with the time by which the pacer is late.
    pub delay: Ticks,
    pub now: Instant,
}

/// Returns why the packet is dropped, if it is.
#[inline(always)]
pub(super) fn judge(
    config: &ShaperConfig,
    state: &State,
    flow: &Flow,
    arrival: Arrival,
    mark: impl FnOnce() -> bool,
) -> Option<DropReason> {
    let Arrival { kind, queued, is_flood, backlog, delay, now } = arrival;
    let is_lossless = delay <= config.lossless_delay();
    if is_lossless {
        state.above_since.set(Instant::NEVER);
    } else if state.above_since.get() == Instant::NEVER {
        state.above_since.set(now);
    }
    // Or it would hold nearly all of the queue, and so of the rate.
    if is_flood && !kind.is_steered() && queued > config.flood_bytes {
        return Some(DropReason::FlowLimit);
    }
    if is_lossless {
        return None;
    }
    if backlog > config.longest_delay() {
        return Some(DropReason::Horizon);
    }
    match kind {
        // These two lose nothing: the queue has the data already, or an earlier ACK.
        Kind::Duplicate if queued != 0 => return Some(DropReason::Duplicate),
        Kind::Ack if queued != 0 => return Some(DropReason::Congestion),
        Kind::Steered | Kind::Duplicate => return None,
        Kind::Plain | Kind::Ack => {}
    }

    let mean = state.mean_queued.get();
    let is_heavy = queued != 0 && u64::from(queued) >= mean - (mean >> 4);
    let room = if is_heavy { config.horizon } else { config.room_for_light_flows() };
    if state.unsteered_part(backlog) > room {
        return Some(DropReason::Horizon);
    }
    // A flow gets a round trip, which includes the queue, to answer each signal.
    if !is_heavy
        || queued < config.frame_bytes.wrapping_mul(MIN_PACKETS_TO_DROP)
        || flow.since_signal(now) < LONG_PATH + delay
    {
        return None;
    }
    if mark() {
        flow.signal(now);
        return None;
    }
    // As in CoDel, a queue stands only if its least delay has been too long for a round trip.
    if (now - state.above_since.get()).is_within(LONG_PATH) {
        return None;
    }
    flow.signal(now);
    Some(DropReason::Congestion)
}
