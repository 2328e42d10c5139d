//! The pools and their members' shares, as the maps have them at the moment of reading.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use weir_api::{
    condition::{Condition, Reason},
    paths::BpfDir,
    pool_status::{PoolListing, PoolMember, PoolStatus, PoolType, ShareStatus},
    rate::{Direction, PerDirection, Rate},
    sharing::Guarantee,
};
use weir_bpf::{PoolMaps, monotonic_nanos, now};
use weir_dataplane::sharing::{Claim, Demand, PoolKind, ShareId};
use weir_net::link::IfIndex;
use weir_policy::sharing::PoolName;

use super::{attachments::AttachmentSnapshot, store::StatusStore};

/// A link that is shared.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LinkSnapshot {
    pub pool: PoolName,
    /// Of the device or the uplink.
    pub name: String,
    pub speed: Option<Rate>,
    pub capacities: PerDirection<Option<Rate>>,
}

/// What one direction of an attachment has of one pool, or of both.
#[derive(Debug, Clone, Copy)]
pub struct Share {
    pub status: ShareStatus,
    pub delay: Duration,
    bytes: u64,
}

pub struct PoolReader(PoolMaps);

impl PoolReader {
    pub fn open(dir: &BpfDir) -> Result<Self> {
        PoolMaps::open(dir).map(Self)
    }

    /// The smaller share, and the longer delay. `None` if the direction is in no pool.
    pub fn share(&self, of: &AttachmentSnapshot, direction: Direction) -> Option<Share> {
        let shares =
            PoolKind::BOTH.into_iter().filter_map(|kind| self.share_in(of, direction, kind));
        shares.reduce(|a, b| {
            let mut both = std::cmp::min_by_key(a, b, |it| it.status.share_bits_per_second);
            let guarantees = [a, b].map(|it| it.status.guarantee_bits_per_second);
            both.status.guarantee_bits_per_second = guarantees[0].min(guarantees[1]);
            both.status.backlogged = a.status.backlogged || b.status.backlogged;
            Share { delay: a.delay.max(b.delay), ..both }
        })
    }

    fn share_in(
        &self,
        of: &AttachmentSnapshot,
        direction: Direction,
        kind: PoolKind,
    ) -> Option<Share> {
        of.pooling.capacities[direction][kind as usize]?;
        let (id, now) = (ShareId::new(of.slot?, direction, kind), now());
        let (membership, reading) = (self.0.membership(id)?, self.0.share(id)?);
        let (config, state) = (self.0.pool(membership.pool)?, self.0.pool_state(membership.pool)?);
        let guarantee = config.scaled(membership.claim.guarantee);
        let allocation = state.allocation(now);
        let is_active = allocation.is_some() && state.active().any(|slot| slot == id.slot());
        let demand = if is_active { reading.demand() } else { Demand::default() };
        let claim = Claim { guarantee, ..membership.claim };
        let allocated = allocation.map(|it| it.rate(claim, demand, 0));
        let limit = of.status.direction(direction).limit_bits_per_second.map(Rate::bits_per_second);
        let share = [allocated, limit].into_iter().flatten().fold(config.bits_per_second, u64::min);
        let status = ShareStatus {
            class: of.class,
            guarantee_bits_per_second: guarantee,
            share_bits_per_second: share,
            backlogged: demand.is_backlogged,
        };
        Some(Share {
            status,
            delay: Duration::from_nanos(reading.delay(now).nanos()),
            bytes: reading.bytes(),
        })
    }

    /// The pools without their members, the links first.
    fn pools(
        &self,
        links: &[LinkSnapshot],
        attachments: &[Arc<AttachmentSnapshot>],
    ) -> BTreeMap<(PoolName, Direction), PoolStatus> {
        let mut named: BTreeMap<_, _> =
            links.iter().map(|link| (link.pool.clone(), (link.name.clone(), link.speed))).collect();
        for snapshot in attachments {
            if Direction::BOTH.iter().any(|it| snapshot.pooling.has(*it, PoolKind::Budget)) {
                let namespace = snapshot.status.namespace.clone();
                named.insert(PoolName::Namespace(namespace.clone()), (namespace, None));
            }
        }
        let mut pools = BTreeMap::new();
        for (pool, (name, speed)) in named {
            for direction in Direction::BOTH {
                let Some(config) = self.0.pool(pool.id(direction)) else { continue };
                let metered = config.metered().map(|link| self.0.meter(IfIndex(link))[direction]);
                let missed = self.0.pool_state(pool.id(direction)).map(|it| it.unmetered_bytes());
                let status = PoolStatus {
                    r#type: pool.r#type(),
                    name: name.clone(),
                    direction,
                    capacity_bits_per_second: Rate::clamped(config.bits_per_second),
                    speed_bits_per_second: speed,
                    guaranteed_bits_per_second: config.guaranteed,
                    bytes: metered.chain(missed).sum(),
                    members: Vec::new(),
                };
                pools.insert((pool.clone(), direction), status);
            }
        }
        pools
    }

    pub fn listing(&self, store: &StatusStore) -> Result<PoolListing> {
        let (sampled_nanos, attachments) = (monotonic_nanos()?, store.attachments());
        let mut pools = self.pools(&store.links().0, &attachments);
        for snapshot in &attachments {
            for kind in PoolKind::BOTH {
                let name = snapshot.pooling.name(kind, &snapshot.status.namespace);
                for direction in Direction::BOTH {
                    if let Some(share) = self.share_in(snapshot, direction, kind)
                        && let Some(pool) =
                            name.clone().and_then(|it| pools.get_mut(&(it, direction)))
                    {
                        add_member(pool, snapshot, share);
                    }
                }
            }
        }
        Ok(PoolListing { sampled_nanos, pools: pools.into_values().collect() })
    }

    /// What is wrong with the links, and the pools whose guarantees do not fit.
    pub fn conditions(
        &self,
        store: &StatusStore,
        attachments: &[Arc<AttachmentSnapshot>],
    ) -> Vec<Condition> {
        let (links, mut conditions) = store.links();
        for pool in self.pools(&links, attachments).into_values() {
            let PoolStatus { name, direction, capacity_bits_per_second: capacity, .. } = pool;
            if pool.guaranteed_bits_per_second > capacity.bits_per_second() {
                let (kind, sum) = (pool.r#type, Guarantee::from(pool.guaranteed_bits_per_second));
                let message = format!(
                    "the {direction} guarantees of the {kind} {name} add up to {sum}, which is more \
                     than its {capacity}, so all are scaled down"
                );
                conditions.push(Condition::new(Reason::GuaranteesDoNotFit, message));
            }
        }
        conditions
    }
}

fn add_member(pool: &mut PoolStatus, snapshot: &AttachmentSnapshot, share: Share) {
    if pool.r#type == PoolType::Namespace {
        pool.bytes += share.bytes;
    }
    pool.members.push(PoolMember {
        id: snapshot.status.id,
        namespace: snapshot.status.namespace.clone(),
        pod: snapshot.status.pod.clone(),
        interface: snapshot.status.interface.clone(),
        share: share.status,
        bytes: share.bytes,
    });
}
