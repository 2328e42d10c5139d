//! Queue management. Bulk packets share one FIFO, where a flow's share of the
//! rate is its share of the queue. Slowing the flows with more than the mean
//! queued therefore both shortens the queue and makes it fair.

use super::{ShaperConfig, State, config::TARGET, flows::Flow};
use crate::{
    maps::DropReason,
    time::{Instant, Ticks},
};

/// How long the delay must stay above the target before it counts as standing.
/// Twice the target counts at once: slow start would fill the queue in this time.
const STANDING: Ticks = Ticks::from_millis(50);
/// For this long after a signal, any delay above the target counts at once.
const MEMORY: Ticks = Ticks::from_millis(200);
/// The least time that a flow gets to answer one signal before the next.
const MIN_HOLDOFF: Ticks = Ticks::from_millis(15);
/// A flow that stays over its share for this many holdoffs is not listening.
const UNRESPONSIVE_STRIKES: u32 = 5;
/// Drops take at most a flow's bytes over this, at delays up to [`LOSS_DELAY`].
const LOSS_SHARE: u64 = 70;
/// The same for a flow with a quarter more queued than the mean. It sends larger
/// packets, so on an equal budget it would get fewer drops, and grow further.
const HOG_LOSS_SHARE: u64 = 25;
/// Past this delay, the share that may be dropped grows with it.
const LOSS_DELAY: Ticks = Ticks::from_millis(10);
/// That is for many small windows, which take more loss to hold. A window of more
/// packets than this needs no such help, and may be one that ignores loss.
const SMALL_WINDOW: u32 = 16;

/// A bulk packet, and the queue as it finds it.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    pub bytes: u32,
    /// What its flow has queued already.
    pub queued: u32,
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
    let Arrival { queued, delay, now, .. } = arrival;
    // The queue is part of the round trip.
    let holdoff = delay.times(2).max(MIN_HOLDOFF);
    if is_over_share(config, flow, queued, holdoff, now) {
        return Some(DropReason::FlowLimit);
    }

    let mean = state.mean_queued.get();
    let is_heavy = u64::from(queued) >= mean - (mean >> 4);
    state.mean_queued.set(mean - (mean >> 5) + (u64::from(queued) >> 5));
    if delay <= TARGET {
        state.above_since.set(Instant::NEVER);
        return None;
    }
    if state.above_since.get() == Instant::NEVER {
        state.above_since.set(now);
    }
    if !is_heavy || queued < config.frame_bytes.wrapping_mul(2) || flow.since_signal(now) < holdoff
    {
        return None;
    }

    // A mark loses nothing, so it waits neither for the delay to stand nor for
    // the flow to be large enough to recover from a loss.
    if mark() {
        flow.signal(now);
        return None;
    }
    let is_standing = delay > TARGET.times(2)
        || !(now - state.above_since.get()).is_within(STANDING)
        || (now - state.last_signal.get()).is_within(MEMORY);
    if !is_standing || queued < config.bytes_to_drop() || !can_afford(config, flow, mean, arrival) {
        return None;
    }
    flow.signal(now);
    state.last_signal.set(now);
    Some(DropReason::Congestion)
}

/// Whether the flow has sent enough since its last drop to lose `bytes` more.
///
/// A GSO packet is lost whole, so this makes a drop wait for a small one. It
/// also spares BBR, which does not slow down for a loss however many it gets.
#[inline(always)]
fn can_afford(config: &ShaperConfig, flow: &Flow, mean: u64, arrival: Arrival) -> bool {
    let Arrival { bytes, queued, delay, now } = arrival;
    let share = if u64::from(queued) > mean + (mean >> 2) { HOG_LOSS_SHARE } else { LOSS_SHARE };
    let is_small = queued <= config.frame_bytes.wrapping_mul(SMALL_WINDOW);
    let period = if is_small { delay.min(LOSS_DELAY) } else { delay };
    // The flow sends what it has queued once in each `delay`.
    let sent = u64::from(queued).wrapping_mul(flow.since_signal(now).nanos() >> 10);
    sent >= u64::from(bytes) * share * (period.nanos() >> 10)
}

/// A burst may fill much of the queue. A flow that keeps it filled is cut back
/// to the target, so that it neither delays nor starves the flows that listen.
#[inline(always)]
fn is_over_share(
    config: &ShaperConfig,
    flow: &Flow,
    queued: u32,
    holdoff: Ticks,
    now: Instant,
) -> bool {
    let since_signal = flow.since_signal(now);
    let strikes = if since_signal > holdoff.times(4) { 0 } else { flow.strikes.get() };
    let share =
        if strikes >= UNRESPONSIVE_STRIKES { config.unresponsive_bytes } else { config.flow_bytes };
    let is_over = queued > share;
    let strike = is_over && since_signal >= holdoff.shifted_right(1);
    if strike {
        flow.signal(now);
    }
    flow.strikes.set((strikes + u32::from(strike)).min(UNRESPONSIVE_STRIKES));
    is_over
}
