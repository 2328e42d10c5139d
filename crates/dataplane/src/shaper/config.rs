//! A limit, worked out into thresholds, and what it makes of each packet.

use bytemuck::{Pod, Zeroable};

use super::{
    Clock, Flows, Kind, Packet, Release, State, Verdict,
    congestion::{self, Arrival},
};
use crate::{
    direction::Direction,
    time::{Instant, Ticks},
    wire,
};

/// The queue of the token bucket that Weir never does worse than, beside its burst.
const BUCKET_QUEUE: Ticks = Ticks::from_millis(25);
/// How much more than that a burst may queue.
const BURST_QUEUE: Ticks = Ticks::from_millis(65);
/// Room for three segments of each of 128 steered flows at 10M.
const STEERED_QUEUE: Ticks = Ticks::from_millis(600);
/// `fq` drops a packet that is due in more than 10 s.
const MAX_QUEUE: Ticks = Ticks::from_millis(8000);

/// What a flood may keep queued.
const FLOOD_QUEUE: Ticks = Ticks::from_millis(5);
/// A share's clock may have been charged at a far lower rate than it has now.
pub(super) const SHARE_MAX_LEAD: Ticks = Ticks::from_millis(3_600_000);

/// The default burst is two frames, within these bounds.
const DEFAULT_BURST: Ticks = Ticks::from_millis(10);
const MAX_DEFAULT_BURST: Ticks = Ticks::from_millis(2500);
/// Less than this cannot make up for a late timer, and rate would be lost.
const MIN_BURST: Ticks = Ticks::from_millis(1);
/// `htb` keeps no more than a minute of credit.
const MAX_BURST: Ticks = Ticks::from_millis(60_000);

/// The sparse lane carries at most the limit over this.
const LANE_SHARE: i64 = 4;
/// With the default burst on top, no second passes 1.02 of the limit.
const LANE_LOAN: Ticks = Ticks::from_millis(6);
/// One flow may use the lane for at most the limit over this.
const FLOW_SHARE: i64 = 8;
/// Larger packets get only half of the lane's budget. With very many bulk
/// flows each looks sparse, and they would crowd out requests and ACKs.
const SMALL_PACKET: u32 = 512;

/// How long TCP stays silent once it has lost a whole window: Linux's least timeout.
pub(super) const TCP_TIMEOUT: Ticks = Ticks::from_millis(200);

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
    /// The most that flows which are not steered may queue. Light ones get half as much again.
    pub horizon: Ticks,
    /// The backlog allowed where there is no queue. On egress it absorbs a GSO
    /// packet that is cut up behind the pacer, and a timer that fires late.
    pub(super) tolerance: Ticks,
    /// The sparse lane's budget, and one flow's.
    pub(super) sparse_burst: Ticks,
    pub(super) max_lead: Ticks,
    /// The longest frame that is not GSO.
    pub(super) frame_bytes: u32,
    /// Only release 0.1.0 reads this, as the most that one flow may have queued.
    flow_bytes: u32,
    /// The most that a flood may have queued.
    pub(super) flood_bytes: u32,
    pub pacer: Pacer,
}

crate::abi::assert_layout!(ShaperConfig, 64, {
    bits_per_second: 0, burst: 8, horizon: 16, tolerance: 24, sparse_burst: 32, max_lead: 40,
    frame_bytes: 48, flow_bytes: 52, flood_bytes: 56, pacer: 60,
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
        let mut config = Self { bits_per_second, frame_bytes, pacer, ..Self::default() };
        config.burst = burst_bits
            .map_or(config.default_burst(), |bits| Ticks::of_bits(bits, bits_per_second))
            .clamp(MIN_BURST, MAX_BURST);
        let time = |bytes: u32| Ticks::of_bits(u64::from(bytes) * 8, bits_per_second);
        config.set_thresholds(direction, time, FLOOD_QUEUE.bytes_at(bits_per_second));
        config.flow_bytes = config.horizon.shifted_right(1).bytes_at(bits_per_second);
        config
    }

    /// The shaper of the same interface's share of a pool, while that has this rate.
    #[inline(always)]
    pub(crate) fn for_share(
        &self,
        direction: Direction,
        bits_per_second: u64,
        most_burst: Ticks,
    ) -> Self {
        let mut config = Self { bits_per_second, ..*self };
        config.burst = config.default_burst().min(most_burst);
        let block = config.cost(1 << 12);
        let time = |bytes: u32| block.times(i64::from(bytes >> 4)).shifted_right(8);
        config.set_thresholds(direction, time, config.bytes_in(FLOOD_QUEUE));
        config.max_lead = SHARE_MAX_LEAD;
        config
    }

    /// `time` says how long some bytes take at the rate.
    #[inline(always)]
    fn set_thresholds(
        &mut self,
        direction: Direction,
        time: impl Fn(u32) -> Ticks,
        flood_bytes: u32,
    ) {
        let (frame_bytes, millis) = (self.frame_bytes, Ticks::from_millis);
        // Thousands of packets are enough at any rate.
        self.horizon = self.lossless_delay() + time(4096 * frame_bytes).min(BURST_QUEUE);
        self.tolerance = self.lossless_delay();
        self.flood_bytes = flood_bytes.max(6 * frame_bytes);
        if direction == Direction::Egress {
            // A sender in the pod waits for its queue, so that may hold a few initial
            // windows. A remote one would time out, and send them all again.
            self.horizon = self.horizon.max(time(48 * frame_bytes).min(millis(2000)));
            // TCP in the pod queues only a few packets, and its share of the rate is
            // its share of the queue.
            self.flood_bytes = (flood_bytes / 2).max(4 * frame_bytes);
            if self.pacer != Pacer::NONE {
                self.tolerance = time(64 << 10) + millis(20);
            }
        }
        self.sparse_burst = time(2 * frame_bytes).max(millis(1)).times(FLOW_SHARE);
        // Every CPU can add one largest packet past the longest delay.
        self.max_lead = self.longest_delay().times(2) + self.sparse_burst + time(16 << 20);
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

    /// [`Self::cost`] for any number of bytes, and less exact.
    #[inline(always)]
    pub(crate) fn long_cost(&self, bytes: u32) -> Ticks {
        self.cost(1 << 12).times(i64::from(bytes >> 6)).shifted_right(6)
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
    fn default_burst(&self) -> Ticks {
        self.cost(self.frame_bytes).times(2).max(DEFAULT_BURST).min(MAX_DEFAULT_BURST)
    }

    /// The delay up to which no packet is lost: what the stock plugin's queue holds if it is
    /// given the default burst.
    #[inline(always)]
    pub fn lossless_delay(&self) -> Ticks {
        BUCKET_QUEUE + self.default_burst()
    }

    /// A full queue must not shut out a flow that has little in it.
    #[inline(always)]
    pub(super) fn room_for_light_flows(&self) -> Ticks {
        self.horizon + self.horizon.shifted_right(1)
    }

    /// By how much a flow must have overrun the limit to be a flood. A distant sender's slow
    /// start gets several queues ahead before it hears of a loss, and so can two large packets.
    #[inline(always)]
    fn flood_excess(&self, cost: Ticks) -> Ticks {
        self.burst + (self.lossless_delay() + BURST_QUEUE).times(5) + cost.min(MAX_QUEUE).times(2)
    }

    /// The longest that any packet waits. Only many steered flows make such a queue, since
    /// each keeps a few segments in it.
    #[inline(always)]
    pub fn longest_delay(&self) -> Ticks {
        let frame = self.cost(self.frame_bytes).min(MAX_QUEUE);
        let steered = STEERED_QUEUE.min(frame.times(16_384)).max(frame.times(32));
        steered.min(MAX_QUEUE).max(self.room_for_light_flows())
    }

    /// How many bytes take this long, in whole frames.
    #[inline(always)]
    pub(crate) fn bytes_in(&self, time: Ticks) -> u32 {
        // The low bit spares the kernel build a panic path.
        let frames = time.0.max(0) as u64 / (self.cost(self.frame_bytes).0 as u64 | 1);
        (frames.min(1 << 14) as u32).wrapping_mul(self.frame_bytes)
    }

    /// How far ahead of the time charges can bring a clock.
    #[inline(always)]
    pub(crate) const fn max_lead(&self) -> Ticks {
        self.max_lead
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
        let backlog = state.clock.backlog(now, self.max_lead).max(packet.held);
        let lag = if release == Release::Reported { state.lag() } else { Ticks::ZERO };
        let served = now - lag;
        let flow = flows.find(packet.flow_hash, served);
        let queued = flow.drain(served, self.max_lead);
        let usage = flow.use_for(cost.times(FLOW_SHARE), self.sparse_burst.times(2));
        let is_flood = flow.offer(cost, self.flood_excess(cost));
        let delay = backlog + lag;

        if delay > Ticks::ZERO {
            let is_sparse = usage <= self.sparse_burst
                && self.has_left(flow.last_departure(), state, release, now);
            let budget = self.lane_budget(packet, is_sparse);
            let lane_cost = self.lane_cost(cost, backlog, release);
            if state.lane.admit(now, lane_cost, Ticks::ZERO, budget - lane_cost, self.max_lead) {
                self.charge(state, cost, now);
                return Verdict::Sparse;
            }
        }

        let arrival = Arrival { kind: packet.kind, queued, is_flood, backlog, delay, now };
        if let Some(reason) = congestion::judge(self, state, flow, arrival, mark) {
            return Verdict::Drop(reason);
        }
        let wait = self.charge(state, cost, now).max(packet.held);
        state.note_queued(packet.kind.is_steered(), queued, cost, wait);
        flow.enqueue(packet.bytes, now + wait);
        state.last_departure.set(now + wait);
        Verdict::Bulk(wait)
    }

    /// Charges a packet that another of the pod's shapers has let through, to leave after `wait`.
    #[inline(always)]
    pub fn follow(&self, state: &State, bytes: u32, wait: Ticks, now: Instant) {
        self.charge(state, self.cost(bytes), now);
        if wait > Ticks::ZERO {
            state.last_departure.set(now + wait);
        }
    }

    /// Returns how long the packet waits.
    #[inline(always)]
    fn charge(&self, state: &State, cost: Ticks, now: Instant) -> Ticks {
        let wait = state.clock.charge(now, cost, self.burst, self.max_lead);
        state.note_charge(cost, wait, now);
        wait
    }

    /// Admits a packet on a path with no queue, against the same clock. `held` is as in [`Packet`].
    #[inline(always)]
    pub fn police(&self, state: &State, bytes: u32, held: Ticks, now: Instant) -> bool {
        if held > self.tolerance {
            state.last_policed.set(now);
            return false;
        }
        self.police_by(&state.clock, state, self.cost(bytes), self.tolerance, now)
    }

    /// Admits ingress at the host end, ahead of a queue in the pod. It has a clock of its
    /// own, and room for all that the queue holds.
    #[inline(always)]
    pub fn police_ahead_of_queue(&self, state: &State, bytes: u32, now: Instant) -> bool {
        self.police_by(&state.backstop, state, self.cost(bytes), self.room_for_light_flows(), now)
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
        let burst = if state.was_policed(now) { self.burst.max(TCP_TIMEOUT) } else { self.burst };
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

    /// How much of the lane's budget a packet may use. ACKs need not be sparse, and may
    /// overtake their own flow, so they get the least: many of them must leave room for requests.
    #[inline(always)]
    fn lane_budget(&self, packet: Packet, is_sparse: bool) -> Ticks {
        if is_sparse {
            self.sparse_burst.shifted_right((packet.bytes > SMALL_PACKET).into())
        } else if packet.kind == Kind::Ack {
            self.sparse_burst.shifted_right(2)
        } else {
            Ticks::ZERO
        }
    }
}
