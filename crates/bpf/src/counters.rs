//! Reading what the programs count. It needs nothing of the thread that writes the maps.

use std::time::Duration;

use anyhow::Result;
use aya::maps::{Array, MapData, MapError, PerCpuArray, PerCpuHashMap, PerCpuValues};
use nix::time::{ClockId, clock_gettime};
use weir_api::{paths::BpfDir, rate::Direction};
use weir_dataplane::{
    maps::{self, Attachment, Counters, OptionalCounters, Slot, Volume},
    shaper::State,
    time::Instant,
};

use crate::map::{PodValue, open};

/// The clock that the programs read.
pub fn monotonic_nanos() -> Result<u64> {
    Ok(Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC)?).as_nanos() as u64)
}

/// The same as the shaper counts it. That clock cannot fail to be read.
pub fn now() -> Instant {
    Instant::from_nanos(monotonic_nanos().unwrap_or_default())
}

pub struct CounterMaps {
    attachments: Array<MapData, PodValue<Attachment>>,
    volumes: PerCpuArray<MapData, PodValue<[Volume; 2]>>,
    counters: PerCpuHashMap<MapData, u32, PodValue<[Counters; 2]>>,
    optional: PerCpuHashMap<MapData, u32, PodValue<[OptionalCounters; 2]>>,
    shapers: Array<MapData, [u64; State::WORDS]>,
}

impl CounterMaps {
    pub fn open(dir: &BpfDir) -> Result<Self> {
        Ok(Self {
            attachments: open(dir, maps::ATTACHMENTS)?,
            volumes: open(dir, maps::VOLUMES)?,
            counters: open(dir, maps::COUNTERS)?,
            optional: open(dir, maps::OPTIONAL_COUNTERS)?,
            shapers: open(dir, maps::SHAPERS)?,
        })
    }

    /// By [`Direction`], summed over the CPUs. `None` once the slot is free.
    pub fn counters(&self, slot: Slot) -> Result<Option<[(Volume, Counters); 2]>> {
        let volumes = sum(&self.volumes.get(&slot.0, 0)?);
        let counters = match self.counters.get(&slot.0, 0) {
            Err(MapError::KeyNotFound) => return Ok(None),
            other => sum(&other?),
        };
        Ok(Some(std::array::from_fn(|direction| (volumes[direction], counters[direction]))))
    }

    /// In the same way. They are zero for an attachment that has never needed them.
    pub fn optional(&self, slot: Slot) -> Result<[OptionalCounters; 2]> {
        match self.optional.get(&slot.0, 0) {
            Err(MapError::KeyNotFound) => Ok(Default::default()),
            other => Ok(sum(&other?)),
        }
    }

    /// How long a bulk packet that arrives now would wait.
    pub fn queue_delay(&self, slot: Slot, direction: Direction) -> Result<Duration> {
        let config = self.attachments.get(&slot.0, 0)?.0.shapers[direction as usize];
        if !config.is_limited() {
            return Ok(Duration::ZERO);
        }
        let state = State::from_words(self.shapers.get(&slot.shaper(direction), 0)?);
        let delay = state.delay(&config, Instant::from_nanos(monotonic_nanos()?));
        Ok(Duration::from_nanos(delay.nanos()))
    }
}

/// Adds up values that are made of 64-bit counts.
fn sum<T: bytemuck::Pod>(per_cpu: &PerCpuValues<PodValue<[T; 2]>>) -> [T; 2] {
    let mut total = [T::zeroed(); 2];
    for PodValue(counts) in per_cpu.iter() {
        let words = bytemuck::cast_slice::<_, u64>(counts);
        for (sum, word) in bytemuck::cast_slice_mut::<_, u64>(&mut total).iter_mut().zip(words) {
            *sum = sum.wrapping_add(*word);
        }
    }
    total
}
