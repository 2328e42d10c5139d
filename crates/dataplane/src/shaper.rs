//! The shaper: one clock for a direction, a sparse lane that goes round the
//! queue, and queue management aimed at the flows that fill it.

mod clock;
mod congestion;
mod flows;
mod shape;
mod state;

pub use clock::Clock;
pub use flows::Flows;
pub use shape::{Pacer, Shape};
pub use state::State;

use self::{congestion::Arrival, flows::Flow};
use crate::{
    maps::DropReason,
    time::{Instant, Span},
};

/// The sparse lane carries at most the limit over this.
const LANE_SHARE: i64 = 4;
/// One flow may use the lane for at most the limit over this.
const FLOW_SHARE: i64 = 8;
/// Larger packets get only half of the lane's budget. With very many bulk
/// flows each looks sparse, and they would crowd out requests and ACKs.
const SMALL_PACKET: u32 = 512;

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
    /// Leave now, and skip the pacer: the limit is far from reached.
    Free,
    /// Leave now, ahead of the queue.
    Sparse,
    /// Leave in turn, after this long.
    Bulk(Span),
    Drop(DropReason),
}

impl Shape {
    /// Decides on a packet that is about to meet the pacer. `mark` tries to set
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

        if cost <= FREE_COST
            && state.clock.is_idle(now, self.credit, self.stale)
            && self.has_left(flow, state, release, now)
        {
            state.clock.charge(now, cost, self.credit, self.stale);
            return Verdict::Free;
        }
        if backlog + lag > Span::ZERO
            && usage <= self.sparse_credit
            && self.has_left(flow, state, release, now)
            && self.take_lane(state, packet.bytes, cost, now)
        {
            state.clock.charge(now, cost, self.credit, self.stale);
            return Verdict::Sparse;
        }

        // The packet's own length does not count against it, or a low rate
        // would never pass a large one. A flow with nothing queued gets more
        // room, so that a full queue does not shut it out.
        if backlog > if queued == 0 { self.horizon.times(2) } else { self.horizon } {
            return Verdict::Drop(DropReason::Horizon);
        }
        let arrival = Arrival { bytes: packet.bytes, queued, delay: backlog + lag, now };
        if let Some(reason) = congestion::judge(self, state, flow, arrival, mark) {
            return Verdict::Drop(reason);
        }
        let wait = state.clock.charge(now, cost, self.credit, self.stale);
        flow.enqueue(packet.bytes, now + wait);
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

    /// Whether the flow's last bulk packet is out of the queue, so that its
    /// next one cannot overtake it.
    #[inline(always)]
    fn has_left(&self, flow: &Flow, state: &State, release: Release, now: Instant) -> bool {
        let departure = flow.last_departure();
        let is_past_by = |margin: Span| !(departure + margin - now).is_within(self.stale);
        match release {
            Release::OnTime => is_past_by(Span::ZERO),
            // A packet that was lost on the way is never reported.
            Release::Reported => state.has_released(departure) || is_past_by(self.horizon),
            Release::Estimated => is_past_by(self.tolerance),
        }
    }

    #[inline(always)]
    fn take_lane(&self, state: &State, bytes: u32, cost: Span, now: Instant) -> bool {
        let cost = cost.times(LANE_SHARE);
        let budget = self.sparse_credit.halved((bytes > SMALL_PACKET).into());
        state.lane.admit(now, cost, Span::ZERO, budget - cost, self.stale)
    }
}
