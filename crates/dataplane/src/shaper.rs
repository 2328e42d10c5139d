//! The shaper: one clock for a direction, a sparse lane that goes round the
//! queue, and queue management aimed at the flows that fill it.

mod clock;
mod congestion;
mod flows;
mod shape;
mod state;
pub mod tag;

pub use clock::Clock;
pub use flows::Flows;
pub use shape::{Pacer, Shape};
pub use state::State;

use self::congestion::Arrival;
use crate::{
    maps::DropReason,
    time::{Instant, Span},
};

/// The sparse lane carries at most the limit over this.
const LANE_SHARE: i64 = 4;
/// With the default burst on top, no second passes 1.02 of the limit.
const LANE_LOAN: Span = Span::from_millis(6);
/// One flow may use the lane for at most the limit over this.
const FLOW_SHARE: i64 = 8;
/// Larger packets get only half of the lane's budget. With very many bulk
/// flows each looks sparse, and they would crowd out requests and ACKs.
const SMALL_PACKET: u32 = 512;

/// The most that large windows may queue past the horizon.
const OVERSHOOT: Span = Span::from_millis(25);

/// The longest packet that may skip the pacer. `htb` is not charged for it, and
/// stays that far ahead of the clock for as long as the link is then busy.
const FREE_COST: Span = Span::from_millis(1).halved(4);

/// All that the shaper knows of a packet. Its timestamp, priority and mark are
/// the sender's to forge, and are left out on purpose.
#[derive(Debug, Clone, Copy)]
pub struct Packet {
    pub bytes: u32,
    pub flow_hash: u32,
}

/// How the shaper learns that a packet has left the queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Release {
    /// The pacer keeps to departure times.
    OnTime,
    /// The pacer keeps only to the rate, and a later hook calls
    /// [`State::report_release`].
    Reported,
    /// The pacer keeps only to the rate, and nothing reports back.
    Estimated,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// Leave now, ahead of the queue.
    Sparse,
    /// Leave in turn, after this long.
    Bulk(Span),
    Drop(DropReason),
}

impl Shape {
    /// Charges a packet and lets it skip the pacer, if it is short and the limit
    /// is far from reached. That is most packets, so it reads no flow.
    #[inline(always)]
    pub fn admit_idle(&self, state: &State, bytes: u32, release: Release, now: Instant) -> bool {
        let cost = self.cost(bytes);
        let is_free = cost <= FREE_COST
            && state.clock.is_idle(now, self.credit, self.stale)
            && self.has_left(state.last_departure.get(), state, release, now);
        if is_free {
            state.clock.charge(now, cost, self.credit, self.stale);
        }
        is_free
    }

    /// Decides on a packet that [`Self::admit_idle`] has not taken. `mark` tries to set
    /// ECN's congestion mark, and says whether it could.
    #[inline(always)]
    pub fn decide(
        &self,
        state: &State,
        flows: &Flows,
        packet: Packet,
        release: Release,
        now: Instant,
        mark: impl FnOnce() -> bool,
    ) -> Verdict {
        let cost = self.cost(packet.bytes);
        let backlog = state.clock.backlog(now, self.stale);
        let lag = if release == Release::Reported { state.lag() } else { Span::ZERO };
        let served = now - lag;
        let flow = flows.find(packet.flow_hash, served);
        let queued = flow.drain(served, self.horizon);
        let usage = flow.use_for(cost.times(FLOW_SHARE), self.sparse_credit.times(2));

        if backlog + lag > Span::ZERO
            && usage <= self.sparse_credit
            && self.has_left(flow.last_departure(), state, release, now)
            && self.take_lane(state, packet.bytes, self.lane_cost(cost, backlog, release), now)
        {
            state.clock.charge(now, cost, self.credit, self.stale);
            return Verdict::Sparse;
        }

        // The packet's own length does not count against it, or a low rate
        // would never pass a large one.
        if backlog > self.horizon + self.extra_room(state, queued) {
            return Verdict::Drop(DropReason::Horizon);
        }
        let arrival = Arrival { bytes: packet.bytes, queued, delay: backlog + lag, now };
        if let Some(reason) = congestion::judge(self, state, flow, arrival, mark) {
            return Verdict::Drop(reason);
        }
        let wait = state.clock.charge(now, cost, self.credit, self.stale);
        flow.enqueue(packet.bytes, now + wait);
        state.last_departure.set(now + wait);
        Verdict::Bulk(wait)
    }

    /// Admits a packet on a path with no queue, against the same clock.
    #[inline(always)]
    pub fn police(&self, state: &State, bytes: u32, now: Instant) -> bool {
        state.clock.admit(now, self.cost(bytes), self.credit, self.tolerance, self.stale)
    }

    /// Admits egress at the host end, against a clock of its own that runs
    /// 1/64 fast, so that what the pacer released always fits.
    #[inline(always)]
    pub fn backstop(&self, state: &State, bytes: u32, now: Instant) -> bool {
        let cost = self.cost(bytes);
        state.backstop.admit(now, cost - cost.halved(6), self.credit, self.tolerance, self.stale)
    }

    /// How far past the horizon a flow with `queued` bytes may add to the queue.
    #[inline(always)]
    fn extra_room(&self, state: &State, queued: u32) -> Span {
        // A full queue must not shut out a flow that has nothing in it.
        if queued == 0 {
            return self.horizon;
        }
        // A few large windows overshoot as they start, and would lose whole GSO
        // packets. Many small ones would fill any room for good. All flows get the
        // same room, or the largest would keep the others out.
        let fading = state.most_queued.get();
        let window = u64::from(queued).max(fading - (fading >> 5));
        state.most_queued.set(window);
        self.cost((window as u32).wrapping_mul(2)).min(self.horizon.halved(1)).min(OVERSHOOT)
    }

    /// Whether the bulk packet that was due at `departure` is out of the queue,
    /// so that nothing can overtake it.
    #[inline(always)]
    fn has_left(&self, departure: Instant, state: &State, release: Release, now: Instant) -> bool {
        let is_past_by = |margin: Span| !(departure + margin - now).is_within(self.stale);
        match release {
            Release::OnTime => is_past_by(Span::ZERO),
            // A packet that was lost on the way is never reported.
            Release::Reported => state.has_released(departure) || is_past_by(self.horizon),
            Release::Estimated => is_past_by(self.tolerance),
        }
    }

    /// What a packet takes of the lane's time. Where departure times are kept, a
    /// sparse packet slows nothing that is queued already, and is paid for only at
    /// the end of the queue. So the lane narrows as the queue grows, and that loan
    /// stays under [`LANE_LOAN`].
    #[inline(always)]
    fn lane_cost(&self, cost: Span, backlog: Span, release: Release) -> Span {
        // At low rates the loan is six full packets, or requests would starve.
        let loan = (self.sparse_credit.halved(3).times(3)).max(LANE_LOAN);
        // The low bit spares the kernel build a panic path.
        let share =
            if release == Release::OnTime { backlog.nanos() / (loan.nanos() | 1) + 1 } else { 0 };
        cost.times(LANE_SHARE.max(share as i64))
    }

    #[inline(always)]
    fn take_lane(&self, state: &State, bytes: u32, cost: Span, now: Instant) -> bool {
        let budget = self.sparse_credit.halved((bytes > SMALL_PACKET).into());
        state.lane.admit(now, cost, Span::ZERO, budget - cost, self.stale)
    }
}
