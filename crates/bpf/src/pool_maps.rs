//! Typed access to the pools' pinned maps. Any thread may open them for itself.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::{Context, Result};
use aya::maps::{Array, HashMap, MapData, MapError, PerCpuHashMap, PerCpuValues};
use bytemuck::{Pod, Zeroable};
use weir_api::{
    paths::BpfDir,
    rate::{Direction, PerDirection},
};
use weir_dataplane::{
    maps::Slot,
    sharing::{
        self, LocalFlows, Membership, PoolConfig, PoolId, PoolReading, ShareId, ShareReading,
    },
};
use weir_net::link::IfIndex;

use crate::{
    counters::monotonic_nanos,
    map::{ONLY_IF_ABSENT, PodValue, open, tolerate},
};

/// A hash of plain values.
struct Table<K: Pod, V: Pod>(HashMap<MapData, PodValue<K>, PodValue<V>>);

impl<K: Pod + Ord, V: Pod> Table<K, V> {
    fn open(dir: &BpfDir, name: &str) -> Result<Self> {
        open(dir, name).map(Self)
    }

    fn get(&self, key: K) -> Option<V> {
        self.0.get(&PodValue(key), 0).ok().map(|value| value.0)
    }

    fn all(&self) -> Result<BTreeMap<K, V>> {
        self.0.iter().map(|entry| Ok(entry.map(|(key, value)| (key.0, value.0))?)).collect()
    }

    fn set(&mut self, key: K, value: V) -> Result<(), MapError> {
        self.0.insert(PodValue(key), PodValue(value), 0)
    }

    /// For an entry that the programs write in.
    fn add(&mut self, key: K, value: V) -> Result<(), MapError> {
        tolerate(libc::EEXIST, self.0.insert(PodValue(key), PodValue(value), ONLY_IF_ABSENT))
    }

    fn remove(&mut self, key: K) -> Result<(), MapError> {
        tolerate(libc::ENOENT, self.0.remove(&PodValue(key)))
    }
}

/// Something by which the programs know traffic that stays on the node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Local {
    Address(IpAddr),
    Link(IfIndex),
}

pub struct PoolMaps {
    pools: Table<PoolId, PoolConfig>,
    pool_states: Table<PoolId, PoolReading>,
    memberships: Table<ShareId, Membership>,
    shares: Table<ShareId, ShareReading>,
    meters: PerCpuHashMap<MapData, u32, [u64; 2]>,
    local_addresses: Table<[u8; 16], Slot>,
    local_links: Table<u32, Slot>,
    local_flows: Table<Slot, [u64; size_of::<LocalFlows>() / 8]>,
    rates_copied: Array<MapData, u64>,
    pub cpus: u16,
}

impl PoolMaps {
    pub fn open(dir: &BpfDir) -> Result<Self> {
        Ok(Self {
            pools: Table::open(dir, sharing::POOLS)?,
            pool_states: Table::open(dir, sharing::POOL_STATES)?,
            memberships: Table::open(dir, sharing::MEMBERSHIPS)?,
            shares: Table::open(dir, sharing::SHARES)?,
            meters: open(dir, sharing::METERS)?,
            local_addresses: Table::open(dir, sharing::LOCAL_ADDRESSES)?,
            local_links: Table::open(dir, sharing::LOCAL_LINKS)?,
            local_flows: Table::open(dir, sharing::LOCAL_FLOWS)?,
            rates_copied: open(dir, sharing::RATES_COPIED)?,
            cpus: aya::util::nr_cpus().map_err(|(_, error)| error)?.try_into()?,
        })
    }

    pub fn pools(&self) -> Result<BTreeMap<PoolId, PoolConfig>> {
        self.pools.all()
    }

    pub fn pool(&self, id: PoolId) -> Option<PoolConfig> {
        self.pools.get(id)
    }

    pub fn pool_state(&self, id: PoolId) -> Option<PoolReading> {
        self.pool_states.get(id)
    }

    /// The config comes first and goes last, so that an agent that dies here finds the rest again.
    pub fn set_pool(&mut self, id: PoolId, config: PoolConfig) -> Result<()> {
        (self.pools.set(id, config))
            .and_then(|()| self.pool_states.add(id, Zeroable::zeroed()))
            .context("cannot make the pool")
    }

    pub fn remove_pool(&mut self, id: PoolId) -> Result<()> {
        Ok(self.pool_states.remove(id).and_then(|()| self.pools.remove(id))?)
    }

    pub fn memberships(&self) -> Result<BTreeMap<ShareId, Membership>> {
        self.memberships.all()
    }

    pub fn membership(&self, id: ShareId) -> Option<Membership> {
        self.memberships.get(id)
    }

    pub fn share(&self, id: ShareId) -> Option<ShareReading> {
        self.shares.get(id)
    }

    pub fn set_membership(&mut self, id: ShareId, membership: Membership) -> Result<()> {
        (self.memberships.set(id, membership))
            .and_then(|()| self.shares.add(id, Zeroable::zeroed()))
            .context("cannot join the pool")
    }

    pub fn remove_membership(&mut self, id: ShareId) -> Result<()> {
        Ok(self.shares.remove(id).and_then(|()| self.memberships.remove(id))?)
    }

    pub fn metered_links(&self) -> Result<Vec<IfIndex>> {
        self.meters.keys().map(|key| Ok(IfIndex(key?))).collect()
    }

    /// What the link has carried since it got its meter.
    pub fn meter(&self, link: IfIndex) -> PerDirection<u64> {
        let per_cpu = self.meters.get(&link.0, 0);
        let sum = |direction: Direction| {
            per_cpu.iter().flat_map(|all| all.iter()).map(|bytes| bytes[direction as usize]).sum()
        };
        PerDirection::from_fn(sum)
    }

    pub fn add_meter(&mut self, link: IfIndex) -> Result<()> {
        let zeros = PerCpuValues::try_from(vec![[0; 2]; self.cpus.into()])?;
        tolerate(libc::EEXIST, self.meters.insert(link.0, zeros, ONLY_IF_ABSENT))
            .context("cannot make the link's meter")
    }

    pub fn remove_meter(&mut self, link: IfIndex) -> Result<()> {
        Ok(tolerate(libc::ENOENT, self.meters.remove(&link.0))?)
    }

    /// Each with the attachment that it is there for.
    pub fn locals(&self) -> Result<Vec<(Local, Slot)>> {
        let address = |(key, slot)| (Local::Address(IpAddr::from(key).to_canonical()), slot);
        let link = |(key, slot)| (Local::Link(IfIndex(key)), slot);
        let addresses = self.local_addresses.all()?.into_iter().map(address);
        Ok(addresses.chain(self.local_links.all()?.into_iter().map(link)).collect())
    }

    /// Without an `owner` it is removed.
    pub fn set_local(&mut self, local: Local, owner: Option<Slot>) -> Result<()> {
        let key = |address| match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        };
        Ok(match (local, owner) {
            (Local::Address(address), Some(slot)) => self.local_addresses.set(key(address), slot),
            (Local::Address(address), None) => self.local_addresses.remove(key(address)),
            (Local::Link(link), Some(slot)) => self.local_links.set(link.0, slot),
            (Local::Link(link), None) => self.local_links.remove(link.0),
        }?)
    }

    pub fn slots_with_local_flows(&self) -> Result<Vec<Slot>> {
        Ok(self.local_flows.all()?.into_keys().collect())
    }

    pub fn add_local_flows(&mut self, slot: Slot, seed: u64) -> Result<()> {
        let table = std::array::from_fn(|word| if word == 0 { seed } else { 0 });
        self.local_flows.add(slot, table).context("cannot make the table of local flows")
    }

    pub fn remove_local_flows(&mut self, slot: Slot) -> Result<()> {
        Ok(self.local_flows.remove(slot)?)
    }

    /// Tells the programs that `htb` has the shares' rates as of now.
    pub fn note_rates_copied(&mut self) -> Result<()> {
        Ok(self.rates_copied.set(0, monotonic_nanos()?, 0)?)
    }
}
