//! What a steered connection has on average, which is what each should have.

use crate::{
    cell::Racy,
    time::{Micros, Ticks},
};

/// The means are over about this much traffic.
const MEMORY: Ticks = Ticks::from_millis(16);
/// One round counts for no more than this, or a distant sender would set the means for itself.
const MAX_WEIGHT: Ticks = Ticks::from_millis(2);

/// All zeros until a round has been measured.
#[cfg_attr(not(target_arch = "bpf"), derive(Default))]
#[repr(C)]
pub(super) struct Share {
    allowance: Racy<u32>,
    bytes_per_milli: Racy<u32>,
}

crate::abi::assert_layout!(Share, 8, { allowance: 0, bytes_per_milli: 4 });

impl Share {
    /// Adds a round that used the limit for `time`.
    #[inline(always)]
    pub(super) fn add(&self, allowance: u64, bytes_per_milli: u64, time: Ticks) {
        let weight = u64::from(Micros::of(time.min(MAX_WEIGHT)).0);
        let memory = u64::from(Micros::of(MEMORY).0) * u64::from(self.allowance.get() != 0);
        let add = |mean: &Racy<u32>, value: u64| {
            let sum = u64::from(mean.get()) * memory + value * weight;
            mean.set((sum / (memory + weight).max(1)) as u32);
        };
        add(&self.allowance, allowance);
        add(&self.bytes_per_milli, bytes_per_milli);
    }

    /// The bytes that a connection may keep in the queue.
    #[inline(always)]
    pub(super) fn allowance(&self) -> u64 {
        self.allowance.get().into()
    }

    /// What a connection sends in this time.
    #[inline(always)]
    pub(super) fn bytes_in(&self, time: Ticks) -> u64 {
        let milli = u64::from(Micros::of(Ticks::from_millis(1)).0);
        u64::from(self.bytes_per_milli.get()) * u64::from(Micros::of(time).0) / milli
    }
}
