//! What a pool remembers between two counts of its members.

use super::{Allocation, Census, PoolConfig, PoolId};
use crate::{
    cell::{AtomicWord, Racy},
    maps::{MAX_ATTACHMENTS, Slot},
    time::{Instant, Ticks},
};

/// The time between two counts.
pub(super) const INTERVAL: Ticks = Ticks::from_millis(1);
/// With many active members it grows by this for each, so that counting's part of a CPU stays bounded.
const INTERVAL_PER_MEMBER: Ticks = INTERVAL.shifted_right(8);
pub(super) const MAX_INTERVAL: Ticks = INTERVAL_PER_MEMBER.times(MAX_ATTACHMENTS as i64 + 1);
/// After a longer pause, what was measured says nothing any more.
const STALE: Ticks = Ticks::from_millis(1000);

/// The host's traffic is a mean over about this many microseconds.
const HOST_MEMORY: u64 = 8000;
/// The excess is kept at this many milliseconds of the capacity, so that as much unused time can
/// be made up for. A difference is evened out over [`EXCESS_DRAIN`] ms.
const EXCESS_TARGET: u64 = 3;
const EXCESS_DRAIN: u64 = 32;
/// With this much, the members get half of the capacity.
const MAX_EXCESS: u64 = EXCESS_TARGET + EXCESS_DRAIN / 2;

const ACTIVE_WORDS: usize = MAX_ATTACHMENTS as usize / 64;

/// All zeros is a pool that nobody uses. No packet reads or writes it, but for a member's first
/// in each interval.
#[repr(C)]
pub struct Pool {
    /// When the next count is due. The CPU that moves this on does the counting.
    due: AtomicWord,
    counted: Racy<Instant>,
    allocation: Racy<Allocation>,
    /// The weight of the members that have begun to send since the last count.
    joined: AtomicWord,
    /// By how many bits the traffic is ahead of the capacity: the queue that a link of just that
    /// rate would have.
    excess: Racy<u64>,
    /// The meters' sum at the last count.
    metered: Racy<u64>,
    /// The bytes that the links have carried and their meters have missed.
    unmetered: Racy<u64>,
    /// The mean rate on the links, and the members' part of it. The rest is the host's.
    link_rate: Racy<u64>,
    member_rate: Racy<u64>,
    /// A bit for each slot that has sent lately, so that a count skips the others.
    active: [AtomicWord; ACTIVE_WORDS],
}

crate::abi::assert_layout!(Pool, 616, {
    due: 0, counted: 8, allocation: 16, joined: 56, excess: 64, metered: 72, unmetered: 80,
    link_rate: 88, member_rate: 96, active: 104,
});

#[cfg(not(target_arch = "bpf"))]
impl Default for Pool {
    fn default() -> Self {
        let (due, counted, allocation, joined) = Default::default();
        let [excess, metered, unmetered, link_rate, member_rate] = Default::default();
        let active = core::array::from_fn(|_| AtomicWord::default());
        Self {
            due,
            counted,
            allocation,
            joined,
            excess,
            metered,
            unmetered,
            link_rate,
            member_rate,
            active,
        }
    }
}

/// One count, while it is under way.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Recount {
    pub(super) pool: PoolId,
    pub(super) now: Instant,
    /// Since the last one.
    pub(super) micros: u64,
    pub(super) census: Census,
    /// The bytes that the members' clocks have let go since, and those that a meter should
    /// have seen of theirs.
    pub(super) served: u64,
    pub(super) seen: u64,
    /// The sum of the pool's meters, which the caller adds up.
    pub metered: u64,
}

/// Adds the `bytes` of the last `micros` to a mean rate over `memory` microseconds.
#[inline(always)]
pub(super) fn add_to_mean(mean: &Racy<u64>, bytes: u64, micros: u64, memory: u64) -> u64 {
    // The low bit spares the kernel build a panic path.
    let rate = (mean.get() * memory + bytes * 8_000_000) / ((memory + micros) | 1);
    mean.set(rate);
    rate
}

impl Pool {
    pub const ACTIVE_WORDS: u32 = ACTIVE_WORDS as u32;

    /// Whether a count is due, and no other CPU has taken it on.
    #[inline(always)]
    pub fn take_turn(&self, now: Instant) -> bool {
        let due = self.due();
        !(due - now).is_within(MAX_INTERVAL) && self.due.replace(due.0, (now + INTERVAL).0)
    }

    #[inline(always)]
    pub fn begin(&self, id: PoolId, now: Instant) -> Recount {
        let elapsed = now - self.counted.get();
        let elapsed = if elapsed.is_within(STALE) { elapsed } else { STALE };
        let (micros, census) = (elapsed.nanos() / 1000, Census::default());
        Recount { pool: id, now, micros, census, served: 0, seen: 0, metered: 0 }
    }

    /// Ends a count to which every active member has been added.
    #[inline(always)]
    pub fn finish(&self, recount: &Recount, config: &PoolConfig) {
        let (capacity, micros) = (config.bits_per_second, recount.micros);
        let bits_per_milli = capacity / 1000;
        let allowed = bits_per_milli * micros / 1000;

        let mut metered = recount.metered.wrapping_sub(self.metered.get());
        self.metered.set(recount.metered);
        // The sum jumps when a link joins or leaves the pool.
        let is_plausible = metered < recount.seen + allowed + (1 << 20);
        if config.meters_miss_members != 0 {
            self.unmetered.set(self.unmetered.get() + recount.seen);
        }
        if config.link_count == 0 || !is_plausible || micros >= STALE.nanos() / 1000 {
            metered = recount.seen;
        } else if config.meters_miss_members != 0 {
            metered += recount.seen;
        }
        // Members' traffic that never reaches the link makes the host's negative, and so takes
        // nothing from the others.
        let link_rate = add_to_mean(&self.link_rate, metered, micros, HOST_MEMORY);
        let member_rate = add_to_mean(&self.member_rate, recount.seen, micros, HOST_MEMORY);
        let excess = (self.excess.get() + (recount.served + metered) * 8)
            .saturating_sub(recount.seen * 8 + allowed)
            .min(bits_per_milli * MAX_EXCESS);
        self.excess.set(excess);

        let left = (capacity + member_rate).saturating_sub(link_rate);
        let room = (left + capacity * EXCESS_TARGET / EXCESS_DRAIN)
            .saturating_sub(excess / EXCESS_DRAIN * 1000);
        self.allocation.set(recount.census.allocate(capacity, left, room));
        self.joined.set(0);
        self.counted.set(recount.now);
        let interval = INTERVAL_PER_MEMBER.times(recount.census.members() as i64).max(INTERVAL);
        self.due.set((recount.now + interval).0);
    }

    #[inline(always)]
    pub(super) fn due(&self) -> Instant {
        Instant(self.due.get())
    }

    /// `None` while another CPU does the very first count.
    #[inline(always)]
    pub(super) fn allocation(&self) -> Option<Allocation> {
        (self.counted.get() != Instant::NEVER).then(|| self.allocation.get())
    }

    #[inline(always)]
    pub(super) fn joined(&self) -> u64 {
        self.joined.get()
    }

    #[inline(always)]
    pub(super) fn join(&self, weight: u64) {
        self.joined.add(weight);
    }

    /// The active ones among the slots from 64 times `index`, as bits.
    #[inline(always)]
    pub fn active(&self, index: u32) -> u64 {
        self.active[index as usize % ACTIVE_WORDS].get()
    }

    /// If another CPU gets in between, the slot's next interval tries again.
    #[inline(always)]
    pub fn set_active(&self, slot: Slot, is_active: bool) {
        let (word, bit) = (&self.active[slot.0 as usize / 64 % ACTIVE_WORDS], slot.0 % 64);
        let old = word.get();
        let new = old & !(1 << bit) | u64::from(is_active) << bit;
        if new != old {
            word.replace(old, new);
        }
    }
}

/// A copy of the kernel's [`Pool`].
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct PoolReading([u64; size_of::<Pool>() / 8]);

impl PoolReading {
    /// No count for this long means that no member has sent anything.
    const QUIET: Ticks = Ticks::from_millis(250);

    fn at(&self, offset: usize) -> &[u64] {
        &self.0[offset / 8..]
    }

    /// `None` if the pool is not in use.
    pub fn allocation(&self, now: Instant) -> Option<Allocation> {
        let counted = Instant(self.at(core::mem::offset_of!(Pool, counted))[0]);
        let words = self.at(core::mem::offset_of!(Pool, allocation)).first_chunk::<5>()?;
        // The kernel may have counted again since `now` was read.
        let is_fresh = (now - counted + Self::QUIET).is_within(Self::QUIET.times(2));
        is_fresh.then(|| bytemuck::cast(*words))
    }

    pub fn unmetered_bytes(&self) -> u64 {
        self.at(core::mem::offset_of!(Pool, unmetered))[0]
    }

    pub fn active(&self) -> impl Iterator<Item = Slot> {
        let words = self.at(core::mem::offset_of!(Pool, active)).iter().zip(0u32..);
        words.filter(|(word, _)| **word != 0).flat_map(|(word, index)| {
            (0..64).filter(move |bit| word >> bit & 1 != 0).map(move |bit| Slot(index * 64 + bit))
        })
    }
}
