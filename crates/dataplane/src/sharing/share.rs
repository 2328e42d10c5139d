//! One member's clock in one pool, and the rate at which it runs.

use core::ops::RangeInclusive;

use super::{
    Claim, Demand, Membership, Pool, PoolConfig, PoolId, PoolKind, Recount, ShareId,
    pool::{INTERVAL, MAX_INTERVAL, add_to_mean},
};
use crate::{
    Direction,
    cell::{AtomicWord, Racy},
    shaper::{ShaperConfig, State},
    time::{Instant, Ticks},
};

/// A member's load is a mean over about this many microseconds.
const LOAD_MEMORY: u64 = 4000;
/// A backlogged member's rate falls over this many. A departure time cannot be taken back,
/// so a neighbour's short burst would otherwise cost it a long wait.
const FALL_MEMORY: u64 = 8000;
/// One that has been backlogged for less than this takes its rate at once.
const SETTLING: Ticks = Ticks::from_millis(8);
/// A member that has been quiet for this long is left out of the counts.
const IDLE: Ticks = Ticks::from_millis(100);

/// A member that was counted without a queue joins those with one once it has sent twice its load,
/// and a quarter of the capacity, for one interval. This turns such a rate into bytes.
const BITS_PER_INTERVAL_BYTE: u64 = 8 * 1000;
/// What leaves at once from an idle member lands in the link's own queue.
const LINK_BURST: Ticks = Ticks::from_millis(2);
/// Where guarantees take the whole pool, any other member still gets the capacity over this,
/// within these bounds. Or one packet would shut it out for seconds.
const LEAST_DIVISOR: u64 = 256;
const LEAST_RATE: RangeInclusive<u64> = 1000..=64_000;
/// How many bytes may be seen at the host end and not charged, as when a pod joins a pool.
const UNCHARGED_BYTES: u64 = 64 << 10;

/// All zeros until its first packet.
#[cfg_attr(not(target_arch = "bpf"), derive(Default))]
#[repr(C)]
pub struct Share {
    /// With no rate while the member's pool is not there.
    pub config: Racy<ShaperConfig>,
    pub state: State,
    /// Bytes that the clock was charged for, and bytes that a meter should have seen. Ingress
    /// passes the meter even if it is dropped, and egress only once it has left the queue.
    charged: AtomicWord,
    seen: AtomicWord,
    /// The rate holds until then, or until `charged` has passed `join_at`.
    valid_until: Racy<Instant>,
    join_at: Racy<u64>,
    /// How late `htb` last released a packet. It is negative if that was early.
    lateness: Racy<Ticks>,
    refreshed: Racy<Instant>,
    pool: Racy<PoolId>,
    claim: Racy<Claim>,
    /// How much of `charged` had left the queue at the last count, and `seen` at that time.
    served: Racy<u64>,
    seen_before: Racy<u64>,
    load: Racy<u64>,
    /// Never, if the last count found no queue.
    backlogged_since: Racy<Instant>,
}

crate::abi::assert_layout!(Share, 296, {
    config: 0, state: 64, charged: 192, seen: 200, valid_until: 208, join_at: 216, lateness: 224,
    refreshed: 232, pool: 240, claim: 248, served: 264, seen_before: 272, load: 280,
    backlogged_since: 288,
});

impl Share {
    /// Whether [`Self::refresh`] must come before the next packet.
    #[inline(always)]
    pub fn is_stale(&self, now: Instant) -> bool {
        !(self.valid_until.get() - now).is_within(MAX_INTERVAL) || self.has_joined()
    }

    #[inline(always)]
    fn has_joined(&self) -> bool {
        self.charged.get() > self.join_at.get()
    }

    /// Takes the member's rate from the pool's last count. `limit` is the attachment's own
    /// shaper, for its frame size and pacer.
    #[inline(always)]
    pub fn refresh(
        &self,
        id: ShareId,
        membership: &Membership,
        (pool, config): (&Pool, &PoolConfig),
        limit: &ShaperConfig,
        now: Instant,
    ) {
        let Membership { pool: pool_id, claim } = *membership;
        let claim = Claim { guarantee: config.scaled(claim.guarantee), ..claim };
        self.pool.set(pool_id);
        self.claim.set(claim);
        pool.set_active(id.slot(), true);

        let (capacity, demand) = (config.bits_per_second, self.demand());
        // Alone, a member must be able to make up for a late timer.
        let most = capacity + capacity / 32;
        let allocated = pool.allocation().map(|it| it.rate(claim, demand, pool.joined()));
        let least = (capacity / LEAST_DIVISOR).clamp(*LEAST_RATE.start(), *LEAST_RATE.end());
        let mut rate = allocated.unwrap_or(most).min(most).max(least);
        let is_same_interval = self.valid_until.get() == pool.due();
        let mut join_at = u64::MAX;
        if demand.is_backlogged {
            if !(now - self.backlogged_since.get()).is_within(SETTLING) {
                let micros = (now - self.refreshed.get()).nanos() / 1000;
                let old = self.config.get().bits_per_second.min(most);
                rate = rate.max(old * FALL_MEMORY / ((FALL_MEMORY + micros) | 1));
            }
        } else if is_same_interval && self.has_joined() {
            pool.join(claim.weight);
        } else {
            join_at =
                self.charged.get() + (2 * demand.load + capacity / 4) / BITS_PER_INTERVAL_BYTE;
        }
        let is_sent_on_link = id.kind() == PoolKind::Link && id.direction() == Direction::Egress;
        let most_burst = if is_sent_on_link { LINK_BURST } else { Ticks(i64::MAX) };
        self.config.set(limit.for_share(id.direction(), rate, most_burst));
        self.join_at.set(join_at);
        self.valid_until.set(pool.due());
        self.refreshed.set(now);
    }

    #[inline(always)]
    fn demand(&self) -> Demand {
        let is_backlogged = self.backlogged_since.get() != Instant::NEVER;
        Demand { is_backlogged, load: self.load.get() }
    }

    /// Adds the member to a count, and says whether the next one should look at it too.
    #[inline(always)]
    pub fn tally(&self, recount: &mut Recount) -> bool {
        if self.pool.get() != recount.pool {
            return false;
        }
        let (now, micros, was) = (recount.now, recount.micros, self.demand());
        let backlog = self.state.share_backlog(now);

        // What is charged is taken to leave evenly until the queue's end.
        let (charged, seen) = (self.charged.get(), self.seen.get());
        let waiting = charged.wrapping_sub(self.served.get()).min(u32::MAX.into());
        let queue_micros = self.state.share_queue(now).nanos() / 1000;
        let served = waiting - waiting * queue_micros / ((micros + queue_micros) | 1);
        self.served.set(charged.wrapping_sub(waiting - served));
        // Under a policer TCP has no queue: it sends in bursts, and times out in between.
        let is_policed = self.state.was_policed(now);
        let allowed = self.config.get().bits_per_second / 8000 * micros / 1000;
        recount.served += if is_policed { allowed } else { served };
        recount.seen += seen.saturating_sub(self.seen_before.get());
        self.seen_before.set(seen.max(self.seen_before.get()));

        let load = add_to_mean(&self.load, served, micros, LOAD_MEMORY);
        // At high rates TCP queues less than an interval, but never lets the queue run empty.
        let is_backlogged = is_policed
            || backlog >= INTERVAL
            || (backlog > Ticks::ZERO && !self.state.was_empty_within(INTERVAL, now));
        if is_backlogged != was.is_backlogged {
            self.backlogged_since.set(if is_backlogged { now } else { Instant::NEVER });
        }
        let is_quiet = !(now - self.refreshed.get() + IDLE).is_within(IDLE.times(2));
        if is_quiet && queue_micros == 0 && !is_policed {
            self.load.set(0);
            return false;
        }
        recount.census.add(self.claim.get(), Demand { is_backlogged, load });
        true
    }

    #[inline(always)]
    pub fn note_charged(&self, bytes: u32) {
        self.charged.add(bytes.into());
    }

    #[inline(always)]
    pub fn note_seen(&self, bytes: u32) {
        self.seen.add(bytes.into());
    }

    /// For a packet that was noted as seen, and then did not reach the link.
    #[inline(always)]
    pub fn take_back_seen(&self, bytes: u32) {
        self.seen.add(u64::from(bytes).wrapping_neg());
    }

    /// Whether the pod has paid for a packet that has reached its host end. One that has not
    /// got round the hook in the pod, as a packet socket can.
    #[inline(always)]
    pub fn has_paid_for(&self, bytes: u32) -> bool {
        self.seen.get() + u64::from(bytes) <= self.charged.get() + UNCHARGED_BYTES
    }

    /// As [`State::report_release`].
    #[inline(always)]
    pub fn report_release(&self, departure: Instant, now: Instant) {
        self.state.report_release(departure, now);
        self.lateness.set(now - departure);
    }
}

/// A copy of the kernel's [`Share`].
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct ShareReading([u64; size_of::<Share>() / 8]);

#[cfg(not(target_arch = "bpf"))]
impl ShareReading {
    /// `htb` catches up with the clock, or waits for it, over about this long.
    const CATCH_UP: Ticks = Ticks::from_millis(32);

    fn field<T: bytemuck::Pod>(&self, offset: usize) -> T {
        bytemuck::pod_read_unaligned(&bytemuck::bytes_of(self)[offset..][..size_of::<T>()])
    }

    fn config(&self) -> ShaperConfig {
        self.field(core::mem::offset_of!(Share, config))
    }

    /// The rate at the member's last packet, or 0 before its first.
    pub fn bits_per_second(&self) -> u64 {
        self.config().bits_per_second
    }

    /// The rate for an `htb` class that is to release packets when the clock says.
    pub fn pacer_bits_per_second(&self) -> u64 {
        let lateness: Ticks = self.field(core::mem::offset_of!(Share, lateness));
        let correction = (lateness.0 as f64 / Self::CATCH_UP.0 as f64).clamp(-0.25, 0.25);
        (self.bits_per_second() as f64 * (1.0 + correction)) as u64
    }

    /// What the member's clock has been charged for.
    pub fn bytes(&self) -> u64 {
        self.field(core::mem::offset_of!(Share, charged))
    }

    pub fn burst(&self) -> Ticks {
        self.config().burst
    }

    /// How long a bulk packet that arrives now would wait.
    pub fn delay(&self, now: Instant) -> Ticks {
        let state = State::from_words(self.field(core::mem::offset_of!(Share, state)));
        state.delay(&self.config(), now)
    }

    /// What the last count has found.
    pub fn demand(&self) -> Demand {
        let since: Instant = self.field(core::mem::offset_of!(Share, backlogged_since));
        let load = self.field(core::mem::offset_of!(Share, load));
        Demand { is_backlogged: since != Instant::NEVER, load }
    }
}
