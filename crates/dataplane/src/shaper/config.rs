//! A limit, worked out into thresholds, and what it makes of each packet.

use bytemuck::{Pod, Zeroable};

use super::{
    Clock, Flows, Packet, Release, State, Verdict,
    congestion::{self, Arrival},
};
use crate::{
    direction::Direction,
    maps::DropReason,
    time::{Instant, Ticks},
    wire,
};

/// The standing delay that queue management allows.
pub(super) const TARGET: Ticks = Ticks::from_millis(5);

const DEFAULT_BURST: Ticks = Ticks::from_millis(10);
/// Less than this cannot make up for a late timer, and rate would be lost.
const MIN_BURST: Ticks = Ticks::from_millis(1);
/// `htb` keeps no more than a minute of credit.
const MAX_BURST: Ticks = Ticks::from_millis(60_000);
/// A drop leaves a flow enough packets for fast retransmit.
const MIN_PACKETS_TO_DROP: u32 = 6;

/// The sparse lane carries at most the limit over this.
const LANE_SHARE: i64 = 4;
/// With the default burst on top, no second passes 1.02 of the limit.
const LANE_LOAN: Ticks = Ticks::from_millis(6);
/// One flow may use the lane for at most the limit over this.
const FLOW_SHARE: i64 = 8;
/// Larger packets get only half of the lane's budget. With very many bulk
/// flows each looks sparse, and they would crowd out requests and ACKs.
const SMALL_PACKET: u32 = 512;

/// The most that large windows may queue past the horizon.
const OVERSHOOT: Ticks = Ticks::from_millis(25);

/// How long TCP stays silent once it has lost a whole window: Linux's least timeout.
const TCP_TIMEOUT: Ticks = Ticks::from_millis(200);

/// The longest packet that may skip the pacer. `htb` is not charged for it, and
/// stays that far ahead of the clock for as long as the link is then busy.
const FREE_COST: Ticks = Ticks::from_millis(1).shifted_right(4);

/// The qdisc behind a hook.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Pacer(pub(crate) u32);

impl Pacer {
    /// No qdisc of Weir's: what is over the limit is dropped at once.
    pub const NONE: Self = Self(0);
    pub const FQ: Self = Self(1);
    pub const HTB: Self = Self(2);
}

/// One direction's limit. All zeros is no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct ShaperConfig {
    pub bits_per_second: u64,
    /// The burst: how far an idle clock falls behind.
    pub burst: Ticks,
    /// The longest backlog that any flow may add to. Some get up to twice as much.
    pub horizon: Ticks,
    /// The backlog allowed where there is no queue. On egress it absorbs a GSO
    /// packet that is cut up behind the pacer, and a timer that fires late.
    pub(super) tolerance: Ticks,
    /// The sparse lane's budget, and one flow's.
    pub(super) sparse_burst: Ticks,
    pub(super) max_lead: Ticks,
    /// The longest frame that is not GSO.
    pub(super) frame_bytes: u32,
    /// The most that one flow may have queued.
    pub(super) flow_bytes: u32,
    /// The same for a flow that does not slow down.
    pub(super) unresponsive_bytes: u32,
    pub pacer: Pacer,
}

crate::abi::assert_layout!(ShaperConfig, 64, {
    bits_per_second: 0, burst: 8, horizon: 16, tolerance: 24, sparse_burst: 32, max_lead: 40,
    frame_bytes: 48, flow_bytes: 52, unresponsive_bytes: 56, pacer: 60,
});

impl ShaperConfig {
    /// `bits_per_second` must be at least 1,000.
    pub fn new(
        direction: Direction,
        bits_per_second: u64,
        burst_bits: Option<u64>,
        mtu: u32,
        pacer: Pacer,
    ) -> Self {
        let frame_bytes = mtu + wire::ETHERNET;
        let time = |bytes: u32| Ticks::of_bits(u64::from(bytes) * 8, bits_per_second);
        let millis = Ticks::from_millis;
        // A sender in the pod waits for its queue, so that may hold a few initial
        // windows. A remote one would time out, and send them all again.
        let least_packets = if direction == Direction::Egress { 48 } else { 6 };
        // 50 ms, unless that is thousands of packets or too few.
        let horizon = time(4096 * frame_bytes)
            .clamp(millis(20), millis(50))
            .max(time(least_packets * frame_bytes).min(millis(2000)));
        let sparse_burst = time(2 * frame_bytes).max(millis(1)).times(FLOW_SHARE);
        // A remote sender's packets come whole, and can each be half the horizon.
        let quarters = if direction == Direction::Egress { 2 } else { 3 };
        let flow_bytes = horizon.shifted_right(2).times(quarters).bytes_at(bits_per_second);
        Self {
            bits_per_second,
            burst: burst_bits
                .map_or(DEFAULT_BURST, |bits| Ticks::of_bits(bits, bits_per_second))
                .clamp(MIN_BURST, MAX_BURST),
            horizon,
            tolerance: match direction {
                Direction::Ingress => horizon.shifted_right(1),
                Direction::Egress if pacer == Pacer::NONE => time(3 * frame_bytes).max(millis(25)),
                Direction::Egress => time(64 << 10) + millis(20),
            },
            sparse_burst,
            // Every CPU can add one largest packet past the horizon.
            max_lead: horizon.times(4) + sparse_burst + time(16 << 20),
            frame_bytes,
            flow_bytes,
            // TCP in the pod queues only a few packets, and its share of the rate is
            // its share of the queue.
            unresponsive_bytes: match direction {
                Direction::Egress => {
                    TARGET.shifted_right(1).bytes_at(bits_per_second).max(4 * frame_bytes)
                }
                Direction::Ingress => {
                    TARGET.bytes_at(bits_per_second).max(MIN_PACKETS_TO_DROP * frame_bytes)
                }
            }
            .min(flow_bytes),
            pacer,
        }
    }

    /// No limit, in front of a pacer that still has packets to release.
    pub fn draining(pacer: Pacer) -> Self {
        Self { pacer, ..Self::default() }
    }

    #[inline(always)]
    pub const fn is_limited(&self) -> bool {
        self.bits_per_second != 0
    }

    #[inline(always)]
    pub fn cost(&self, bytes: u32) -> Ticks {
        Ticks::to_send(bytes, self.bits_per_second)
    }

    /// How many segments a sender may put in one packet: 0.5 ms of the rate.
    /// Neither pacer splits a packet, and a whole 64 KiB lasts half a second at
    /// 1M.
    pub fn gso_segments(&self) -> u32 {
        (Ticks::from_millis(1).shifted_right(1).bytes_at(self.bits_per_second)
            / self.frame_bytes.max(1))
        .max(2)
    }

    #[inline(always)]
    pub(super) const fn bytes_to_drop(&self) -> u32 {
        self.frame_bytes.wrapping_mul(MIN_PACKETS_TO_DROP)
    }

    /// Charges a packet and lets it skip the pacer, if it is short and the limit
    /// is far from reached. That is most packets, so it reads no flow.
    #[inline(always)]
    pub fn admit_idle(&self, state: &State, bytes: u32, release: Release, now: Instant) -> bool {
        let cost = self.cost(bytes);
        let is_free = cost <= FREE_COST
            && state.clock.is_idle(now, self.burst, self.max_lead)
            && self.has_left(state.last_departure.get(), state, release, now);
        if is_free {
            state.clock.charge(now, cost, self.burst, self.max_lead);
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
        let backlog = state.clock.backlog(now, self.max_lead);
        let lag = if release == Release::Reported { state.lag() } else { Ticks::ZERO };
        let served = now - lag;
        let flow = flows.find(packet.flow_hash, served);
        let queued = flow.drain(served, self.horizon);
        let usage = flow.use_for(cost.times(FLOW_SHARE), self.sparse_burst.times(2));

        if backlog + lag > Ticks::ZERO
            && usage <= self.sparse_burst
            && self.has_left(flow.last_departure(), state, release, now)
            && self.take_lane(state, packet.bytes, self.lane_cost(cost, backlog, release), now)
        {
            state.clock.charge(now, cost, self.burst, self.max_lead);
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
        let wait = state.clock.charge(now, cost, self.burst, self.max_lead);
        flow.enqueue(packet.bytes, now + wait);
        state.last_departure.set(now + wait);
        Verdict::Bulk(wait)
    }

    /// Admits a packet on a path with no queue, against the same clock.
    #[inline(always)]
    pub fn police(&self, state: &State, bytes: u32, now: Instant) -> bool {
        self.police_by(&state.clock, state, self.cost(bytes), self.tolerance, now)
    }

    /// Admits ingress at the host end, ahead of a queue in the pod. It has a clock of its
    /// own, and room for all that the queue holds.
    #[inline(always)]
    pub fn police_ahead_of_queue(&self, state: &State, bytes: u32, now: Instant) -> bool {
        self.police_by(&state.backstop, state, self.cost(bytes), self.horizon + OVERSHOOT, now)
    }

    /// A nearby TCP sender answers a policer by timing out, and would get a fifth of its
    /// limit. So the time that goes unused just after a drop can be made up for. The mean
    /// since the sender began is still within the limit.
    #[inline(always)]
    fn police_by(
        &self,
        clock: &Clock,
        state: &State,
        cost: Ticks,
        room: Ticks,
        now: Instant,
    ) -> bool {
        let follows_a_drop = (now - state.last_policed.get()).is_within(TCP_TIMEOUT.times(3));
        let burst = if follows_a_drop { self.burst.max(TCP_TIMEOUT) } else { self.burst };
        let fits = clock.admit(now, cost, burst, room, self.max_lead);
        if !fits {
            state.last_policed.set(now);
        }
        fits
    }

    /// Admits egress at the host end, against a clock of its own that runs
    /// 1/64 fast, so that what the pacer or the policer released always fits.
    #[inline(always)]
    pub fn backstop(&self, state: &State, bytes: u32, now: Instant) -> bool {
        let cost = self.cost(bytes);
        let burst = if self.pacer == Pacer::NONE { self.burst + TCP_TIMEOUT } else { self.burst };
        state.backstop.admit(
            now,
            cost - cost.shifted_right(6),
            burst,
            self.tolerance,
            self.max_lead,
        )
    }

    /// How far past the horizon a flow with `queued` bytes may add to the queue.
    #[inline(always)]
    fn extra_room(&self, state: &State, queued: u32) -> Ticks {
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
        self.cost((window as u32).wrapping_mul(2)).min(self.horizon.shifted_right(1)).min(OVERSHOOT)
    }

    /// Whether the bulk packet that was due at `departure` is out of the queue,
    /// so that nothing can overtake it.
    #[inline(always)]
    fn has_left(&self, departure: Instant, state: &State, release: Release, now: Instant) -> bool {
        let is_past_by = |margin: Ticks| !(departure + margin - now).is_within(self.max_lead);
        match release {
            Release::OnTime => is_past_by(Ticks::ZERO),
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
    fn lane_cost(&self, cost: Ticks, backlog: Ticks, release: Release) -> Ticks {
        // At low rates the loan is six full packets, or requests would starve.
        let loan = (self.sparse_burst.shifted_right(3).times(3)).max(LANE_LOAN);
        // The low bit spares the kernel build a panic path.
        let share =
            if release == Release::OnTime { backlog.nanos() / (loan.nanos() | 1) + 1 } else { 0 };
        cost.times(LANE_SHARE.max(share as i64))
    }

    #[inline(always)]
    fn take_lane(&self, state: &State, bytes: u32, cost: Ticks, now: Instant) -> bool {
        let budget = self.sparse_burst.shifted_right((bytes > SMALL_PACKET).into());
        state.lane.admit(now, cost, Ticks::ZERO, budget - cost, self.max_lead)
    }
}
