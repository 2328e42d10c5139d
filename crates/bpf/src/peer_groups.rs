//! The peer groups in the pinned maps. A group keeps its number, and so its counts, for as long as
//! it keeps its name.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use aya::maps::{Array, LpmTrie, MapData, PerCpuHashMap, lpm_trie::Key};
use weir_api::{paths::BpfDir, peer_groups::PeerGroups};
use weir_dataplane::maps::{self, OptionalCounters, PeerGroupName, Slot, Subnet};

use crate::{
    map::{PodValue, open},
    maps::subnet_key,
};

/// `BPF_EXIST`, so that an attachment that has ended does not come back.
const ONLY_IF_PRESENT: u64 = 2;

pub struct PeerGroupMaps {
    names: Array<MapData, PeerGroupName>,
    subnets: LpmTrie<MapData, PodValue<Subnet>, u8>,
    counters: PerCpuHashMap<MapData, u32, PodValue<[OptionalCounters; 2]>>,
}

impl PeerGroupMaps {
    pub fn open(dir: &BpfDir) -> Result<Self> {
        Ok(Self {
            names: open(dir, maps::PEER_GROUP_NAMES)?,
            subnets: open(dir, maps::PEER_GROUPS)?,
            counters: open(dir, maps::OPTIONAL_COUNTERS)?,
        })
    }

    /// By number. The name of 0, and of a number that is free, is empty.
    pub fn names(&self) -> Result<Vec<String>> {
        let text =
            |name: PeerGroupName| String::from_utf8_lossy(&name).trim_end_matches('\0').to_owned();
        self.names.iter().map(|name| Ok(text(name?))).collect()
    }

    pub fn set(&mut self, groups: &PeerGroups) -> Result<()> {
        let old = self.names()?;
        let mut names = old.clone();
        names.iter_mut().filter(|name| !groups.0.contains_key(*name)).for_each(String::clear);
        let mut wanted = BTreeMap::new();
        for (name, subnets) in &groups.0 {
            let place = |name: &str| (1..names.len()).find(|number| names[*number] == name);
            let number = place(name).or(place("")).context("there are too many peer groups")?;
            names[number].clone_from(name);
            wanted.extend(subnets.iter().map(|subnet| (subnet_key(Slot(0), subnet), number as u8)));
        }

        for (&(len, subnet), number) in &wanted {
            self.subnets.insert(&Key::new(len, PodValue(subnet)), number, 0)?;
        }
        for key in self.subnets.keys().collect::<Result<Vec<_>, _>>()? {
            if !wanted.contains_key(&(key.prefix_len(), key.data().0)) {
                self.subnets.remove(&key)?;
            }
        }
        for number in (1..names.len()).filter(|number| names[*number] != old[*number]) {
            self.forget_counts(number)?;
            let mut padded = [0; size_of::<PeerGroupName>()];
            padded[..names[number].len()].copy_from_slice(names[number].as_bytes());
            self.names.set(number as u32, padded, 0)?;
        }
        Ok(())
    }

    /// What the programs count between the read and the write is lost.
    fn forget_counts(&mut self, number: usize) -> Result<()> {
        for (slot, per_cpu) in self.counters.iter().collect::<Result<Vec<_>, _>>()? {
            let mut per_cpu = per_cpu.to_vec();
            let mut had_any = false;
            for counters in per_cpu.iter_mut().flat_map(|both| &mut both.0) {
                had_any |= std::mem::take(&mut counters.peer_bytes[number]) != 0;
            }
            if had_any {
                self.counters.insert(slot, per_cpu.try_into()?, ONLY_IF_PRESENT)?;
            }
        }
        Ok(())
    }
}
