//! Estimates of what each flow has queued and has used lately.

use core::hint::black_box;

use crate::{
    cell::{Racy, opaque},
    time::{Instant, Ticks},
};

/// With [`WAYS`], the most that keeps a table in one 16 KiB allocation.
const SETS: usize = 56;
const WAYS: usize = 8;

/// One direction's flows, set-associative so that a request flow does not
/// share its entry with one of a hundred bulk flows. All zeros is empty.
#[repr(C)]
pub struct Flows([Set; SETS]);

#[cfg(not(target_arch = "bpf"))]
impl Default for Flows {
    fn default() -> Self {
        Self(core::array::from_fn(|_| Set::default()))
    }
}

#[cfg_attr(not(target_arch = "bpf"), derive(Default))]
#[repr(C)]
struct Set {
    hashes: [Racy<u32>; WAYS],
    flows: [Flow; WAYS],
}

#[cfg_attr(not(target_arch = "bpf"), derive(Default))]
#[repr(C)]
pub(super) struct Flow {
    /// When `queued`, `usage` and `excess` were last brought up to date.
    seen: Racy<Instant>,
    last_departure: Racy<Instant>,
    queued: Racy<u32>,
    /// Recent use, as the time that it takes to be forgotten, in [`coarse`]
    /// units.
    usage: Racy<u32>,
    /// When the flow was last told to slow down, in [`coarse`] units.
    signalled: Racy<u32>,
    /// By how much it has lately offered more than the whole limit, dropped packets
    /// included, in [`coarse`] units.
    excess: Racy<u32>,
}

crate::abi::assert_layout!(Flows, 16128, { 0: 0 });
crate::abi::assert_layout!(Set, 288, { hashes: 0, flows: 32 });
crate::abi::assert_layout!(Flow, 32, {
    seen: 0, last_departure: 8, queued: 16, usage: 20, signalled: 24, excess: 28,
});

/// Time in units of 256 ns. Thirty-two bits of them last 18 minutes.
const COARSE_BITS: u32 = 16;

#[inline(always)]
const fn coarse(ticks: u64) -> u64 {
    ticks >> COARSE_BITS
}

impl Flows {
    /// The entry for a flow. A new flow takes the entry whose packets left
    /// longest ago, or shares one if all have packets queued.
    #[inline(always)]
    pub(super) fn find(&self, hash: u32, served: Instant) -> &Flow {
        // A NIC's hash may have picked the queue by its low bits.
        let mixed = black_box(u64::from(hash.wrapping_mul(0x9e37_79b1)) >> 16) & 0xffff;
        let set = &self.0[((mixed * SETS as u64) >> 16) as usize];
        &set.flows[opaque(set.way(hash, served), hash) as usize % WAYS]
    }
}

impl Set {
    /// Not inlined, so that the verifier walks the caller once and not once for
    /// each way.
    #[inline(never)]
    fn way(&self, hash: u32, served: Instant) -> u64 {
        for way in 0..WAYS {
            if self.hashes[way].get() == hash {
                return way as u64;
            }
        }
        // The idle time and the way in one number, so that `max` picks both.
        let mut idlest = 0;
        for (way, flow) in self.flows.iter().enumerate() {
            let departure = flow.last_departure.get();
            let idle = (served - departure).min(served - flow.seen.get());
            idlest = idlest.max(idle.0 & !(WAYS as i64 - 1) | way as i64);
        }
        if idlest < WAYS as i64 {
            return u64::from(hash) % WAYS as u64;
        }
        let way = black_box(idlest) as usize % WAYS;
        self.hashes[way].set(hash);
        self.flows[way].usage.set(0);
        self.flows[way].excess.set(0);
        way as u64
    }
}

impl Flow {
    /// Brings the estimates up to `served`, the departure time that the queue
    /// has reached, and returns the bytes still queued. A flow's packets are
    /// taken to be evenly spread up to its last.
    #[inline(always)]
    pub(super) fn drain(&self, served: Instant, max_lead: Ticks) -> u32 {
        let (seen, last) = (self.seen.get(), self.last_departure.get());
        let queued = if (last - served).is_within(max_lead) && last != served {
            let (left, whole) = (coarse((last - served).0 as u64), coarse((last - seen).0 as u64));
            let share = (u64::from(self.queued.get()) * (left + 1)).div_ceil(whole.max(left) + 1);
            share as u32
        } else {
            0
        };
        let elapsed = coarse((served - seen).0.max(0) as u64);
        self.usage.set(u64::from(self.usage.get()).saturating_sub(elapsed) as u32);
        // An eighth faster than the limit, so that TCP's own losses do not add up.
        let forgiven = elapsed + (elapsed >> 3);
        self.excess.set(u64::from(self.excess.get()).saturating_sub(forgiven) as u32);
        self.queued.set(queued);
        self.seen.set(served);
        queued
    }

    /// Adds to the flow's recent use, which stops at `most`, and returns it.
    #[inline(always)]
    pub(super) fn use_for(&self, time: Ticks, most: Ticks) -> Ticks {
        let usage = (u64::from(self.usage.get()) + coarse(time.0 as u64) + 1)
            .min(coarse(most.0 as u64))
            .min(u32::MAX.into());
        self.usage.set(usage as u32);
        Ticks((usage << COARSE_BITS) as i64)
    }

    /// Adds a packet to what the flow has offered, and says whether it was over the limit by
    /// `flood` already. The sum stops just past that, so a flood that ends is soon forgotten.
    #[inline(always)]
    pub(super) fn offer(&self, cost: Ticks, flood: Ticks) -> bool {
        let (excess, flood) = (u64::from(self.excess.get()), coarse(flood.0 as u64));
        self.excess.set((excess + coarse(cost.0 as u64)).min(flood + (flood >> 3)) as u32);
        excess > flood
    }

    #[inline(always)]
    pub(super) fn enqueue(&self, bytes: u32, departure: Instant) {
        self.queued.set(self.queued.get().wrapping_add(bytes));
        self.last_departure.set(departure);
    }

    #[inline(always)]
    pub(super) fn last_departure(&self) -> Instant {
        self.last_departure.get()
    }

    #[inline(always)]
    pub(super) fn since_signal(&self, now: Instant) -> Ticks {
        let elapsed = (coarse(now.0) as u32).wrapping_sub(self.signalled.get());
        Ticks(i64::from(elapsed) << COARSE_BITS)
    }

    #[inline(always)]
    pub(super) fn signal(&self, now: Instant) {
        self.signalled.set(coarse(now.0) as u32);
    }
}
