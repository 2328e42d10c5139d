//! The pools in the kernel, and who is in each.

use std::collections::BTreeMap;

use anyhow::Result;
use weir_bpf::PoolMaps;
use weir_dataplane::sharing::{Membership, PoolConfig, PoolId, PoolKind, ShareId};

/// A copy of the maps, so that only changes are written.
pub struct Memberships {
    pools: BTreeMap<PoolId, PoolConfig>,
    members: BTreeMap<ShareId, Membership>,
}

impl Memberships {
    pub fn load(maps: &PoolMaps) -> Result<Self> {
        Ok(Self { pools: maps.pools()?, members: maps.memberships()? })
    }

    pub fn pool(&self, id: PoolId) -> Option<&PoolConfig> {
        self.pools.get(&id)
    }

    pub fn shares(&self) -> impl Iterator<Item = ShareId> {
        self.members.keys().copied()
    }

    fn of(&self, pool: PoolId) -> impl Iterator<Item = (&ShareId, &Membership)> {
        self.members.iter().filter(move |(_, member)| member.pool == pool)
    }

    /// Makes or changes a pool. The sum of its guarantees is filled in here.
    pub fn set_pool(&mut self, maps: &mut PoolMaps, id: PoolId, config: PoolConfig) -> Result<()> {
        let known = self.pools.get(&id).map(|old| old.guaranteed);
        let config = PoolConfig { guaranteed: known.unwrap_or_else(|| self.sum(id)), ..config };
        self.write(maps, id, config)
    }

    fn sum(&self, pool: PoolId) -> u64 {
        self.of(pool).map(|(_, member)| member.claim.guarantee).sum()
    }

    fn write(&mut self, maps: &mut PoolMaps, id: PoolId, config: PoolConfig) -> Result<()> {
        if self.pools.get(&id) != Some(&config) {
            maps.set_pool(id, config)?;
            self.pools.insert(id, config);
        }
        Ok(())
    }

    /// Removes each pool that `is_wanted` rejects, except a budget that still has a member.
    pub fn retain_pools(
        &mut self,
        maps: &mut PoolMaps,
        is_wanted: impl Fn(PoolId) -> bool,
    ) -> Result<()> {
        let is_budget = |pool| self.of(pool).any(|(id, _)| id.kind() == PoolKind::Budget);
        let unwanted: Vec<_> =
            self.pools.keys().copied().filter(|id| !is_wanted(*id) && !is_budget(*id)).collect();
        for id in unwanted {
            maps.remove_pool(id)?;
            self.pools.remove(&id);
        }
        Ok(())
    }

    /// Without a `membership` the share leaves its pool. A budget goes with its last member.
    /// Says whether anything changed.
    pub fn set(
        &mut self,
        maps: &mut PoolMaps,
        id: ShareId,
        membership: Option<Membership>,
    ) -> Result<bool> {
        let old = self.members.get(&id).copied();
        if old == membership {
            return Ok(false);
        }
        if let Some(membership) = membership {
            maps.set_membership(id, membership)?;
            self.members.insert(id, membership);
        } else {
            maps.remove_membership(id)?;
            self.members.remove(&id);
        }
        for pool in old.iter().chain(&membership).map(|member| member.pool) {
            let Some(config) = self.pools.get(&pool) else { continue };
            if id.kind() == PoolKind::Budget && self.of(pool).next().is_none() {
                maps.remove_pool(pool)?;
                self.pools.remove(&pool);
            } else {
                self.write(maps, pool, PoolConfig { guaranteed: self.sum(pool), ..*config })?;
            }
        }
        Ok(true)
    }

    /// Writes everything again. An agent that died between two writes may have left a pool or a
    /// member without its state, or a sum that is wrong.
    pub fn mend(&mut self, maps: &mut PoolMaps) -> Result<()> {
        for (id, membership) in &self.members {
            maps.set_membership(*id, *membership)?;
        }
        for (id, config) in std::mem::take(&mut self.pools) {
            self.set_pool(maps, id, config)?;
        }
        Ok(())
    }
}
