//! Measuring a connection once in each round trip, and the window that follows from that.
//!
//! A round begins with an ACK that moves the right edge, and ends when the pod has acknowledged
//! data past the old edge. A sender that waits for the window sends that data at once, so its
//! arrival ahead of the queue times the path.

use super::{Queue, share::Share};
use crate::{
    cell::Racy,
    tcp::Seq,
    time::{Instant, Micros, Ticks},
};

/// The delay that the allowances add up to, beside an eighth of the path's round trip for jitter.
const TARGET: Ticks = Ticks::from_millis(4);
/// The same while egress is queued. Larger windows bring fewer ACKs, and ride out their wait.
const TWO_WAY_TARGET: Ticks = Ticks::from_millis(25);
/// The least allowance. With two segments, the scale's rounding would add a third, tiny one.
const MIN_SEGMENTS: u64 = 3;
/// How many times a window may grow in a round, which keeps it ahead of slow start.
const MAX_GROWTH: u64 = 4;
/// TCP's own bound.
const MAX_WINDOW: u64 = 1 << 30;

#[cfg_attr(not(target_arch = "bpf"), derive(Default))]
#[repr(C)]
pub(super) struct Round {
    /// The time, the ACK, the edge until then, and the shaper's sum of charges, as it began.
    began: Racy<Micros>,
    ack: Racy<Seq>,
    edge: Racy<Seq>,
    charged: Racy<Micros>,
    /// How long data past `edge` took to come, or 0 until it has.
    sample: Racy<Micros>,
    /// The round trip without Weir's queue, and the least that it has been.
    path: Racy<Micros>,
    least_path: Racy<Micros>,
    reserved: Racy<u32>,
}

crate::abi::assert_layout!(Round, 32, {
    began: 0, ack: 4, edge: 8, charged: 12, sample: 16, path: 20, least_path: 24, reserved: 28,
});

/// What a round has shown.
#[derive(Clone, Copy)]
pub(super) struct Measured {
    bytes: u32,
    /// How long the limit was in use meanwhile, by any flow. With `bytes`, that gives the rate
    /// that the connection has of a full limit.
    used: Ticks,
    path: Ticks,
    /// Whether the limit had nothing to spare.
    is_full: bool,
}

impl Round {
    #[inline(always)]
    pub(super) fn elapsed(&self, now: Instant) -> Ticks {
        self.began.get().until(Micros::at(now))
    }

    #[inline(always)]
    pub(super) fn start_handshake(&self, now: Instant) {
        self.began.set(Micros::at(now));
    }

    #[inline(always)]
    pub(super) fn end_handshake(&self, ack: Seq, edge: Seq, queue: &Queue<'_>) {
        let path = Micros::of(self.elapsed(queue.now));
        self.path.set(path);
        self.least_path.set(path);
        self.begin(ack, edge, queue);
    }

    #[inline(always)]
    fn begin(&self, ack: Seq, edge: Seq, queue: &Queue<'_>) {
        self.began.set(Micros::at(queue.now));
        self.ack.set(ack);
        self.edge.set(edge);
        self.charged.set(Micros::of(queue.state.charged()));
        self.sample.set(Micros(0));
    }

    #[inline(always)]
    pub(super) fn take_data(&self, end: Seq, now: Instant) {
        if self.sample.get() == Micros(0) && end - self.edge.get() > 0 {
            self.sample.set(Micros(Micros::of(self.elapsed(now)).0 | 1));
        }
    }

    /// Ends the round and begins the next, if it is time. `edge` is that of the last ACK.
    #[inline(always)]
    pub(super) fn take_ack(&self, ack: Seq, edge: Seq, queue: &Queue<'_>) -> Option<Measured> {
        let Queue { config, state, now } = *queue;
        let (elapsed, mut path) = (self.elapsed(now), self.path.get().ticks());
        let delay = state.delay(config, now);
        let is_standing = delay > Ticks::ZERO && !state.was_empty_within(path + TARGET, now);
        if ack - self.edge.get() > 0 {
            let sample = self.sample.get().ticks();
            let sample = if sample == Ticks::ZERO { elapsed } else { sample };
            self.least_path.set(self.least_path.get().min(Micros::of(sample)));
            // A sender with little to send looks like a longer path. While the limit has room
            // that does no harm, and a path that is really longer must not lose its rate.
            path = sample.min(if is_standing { path } else { path.times(2) + TARGET });
        } else if !is_standing || elapsed < path.times(2) + delay + TARGET {
            // A window that is not used up needs a look only while there is a queue.
            return None;
        }
        if is_standing && delay > config.lossless_delay() + path.shifted_right(2) {
            path = self.least_path.get().ticks();
        }
        self.path.set(Micros::of(path));

        let bytes = (ack - self.ack.get()).max(0) as u32;
        let charged = self.charged.get().until(Micros::of(state.charged()));
        // A round that went by the sparse lane says nothing of the connection's share.
        let used = if is_standing { elapsed.max(delay) } else { charged.min(elapsed) };
        self.begin(ack, edge, queue);
        let is_full = used >= elapsed - elapsed.shifted_right(5) && delay > Ticks::ZERO;
        Some(Measured { bytes, used: used.max(config.long_cost(bytes)), path, is_full })
    }
}

impl Measured {
    /// What the connection sends in this time, at the rate that it has of a full limit.
    #[inline(always)]
    fn bytes_in(&self, time: Ticks) -> u64 {
        let micros = |time| u64::from(Micros::of(time).0);
        (u64::from(self.bytes) * micros(time) / (micros(self.used) | 1)).min(MAX_WINDOW)
    }

    /// The next window, in whole segments. It adds the round to `share`, where the allowance is
    /// the mean of what the connections send in the target delay.
    #[inline(always)]
    pub(super) fn window(
        &self,
        last: u32,
        mss: u32,
        queue: &Queue<'_>,
        share: &Share,
        is_egress_queued: bool,
    ) -> u32 {
        let target = if is_egress_queued { TWO_WAY_TARGET } else { TARGET };
        let own = self.bytes_in(target + self.path.shifted_right(3));
        share.add(own, self.bytes_in(Ticks::from_millis(1)), queue.config.long_cost(self.bytes));

        // By its allowance alone, a distant sender would take seconds to catch up with the others.
        let in_path = self.bytes_in(self.path);
        let in_path = in_path + share.bytes_in(self.path).saturating_sub(in_path) / 4;
        // Flows that are not steered keep a longer queue, and would take nearly all the rate.
        let queued = share.allowance() + u64::from(queue.state.unsteered_queued());
        let (last, mss) = (u64::from(last), u64::from(mss).max(1));
        let wanted = in_path + queued.max(MIN_SEGMENTS * mss);
        let window = wanted.min(last.max(mss) * MAX_GROWTH).min(MAX_WINDOW);
        // While the limit has room, there is no reason to slow anything.
        let window = if self.is_full { window } else { window.max(last) };
        ((window + mss / 2) / mss * mss) as u32
    }
}
