//! Pools: a capacity that its members share by guarantee and weight.
//!
//! Each member has a clock of its own in the pool, its [`Share`], which works as a limit's does.
//! Only the rate moves. About once a millisecond one packet has the [`Pool`] count who wants
//! more, and each member takes its rate from that [`Census`] with its next packet. Nothing is
//! carried from one count to the next, so nothing can drift or wind up.

mod census;
mod local;
mod pool;
mod share;

use bytemuck::{Pod, Zeroable};

pub use self::{
    census::{Allocation, Census, Claim, Demand},
    local::{LocalFlows, Peer},
    pool::{Pool, PoolReading, Recount},
    share::{Share, ShareReading},
};
use crate::{
    Direction,
    bond::MAX_MEMBERS,
    maps::{MAX_ATTACHMENTS, Slot},
};

/// Hash: a [`PoolId`] to its [`PoolConfig`].
pub const POOLS: &str = "POOLS";
/// Hash: a [`PoolId`] to its [`Pool`].
pub const POOL_STATES: &str = "POOL_STATES";
/// Hash: a [`ShareId`] to its [`Membership`]. Release 0.1.0 leaves entries behind, here and in
/// [`SHARES`], so one counts only while the attachment has a flag that says so.
pub const MEMBERSHIPS: &str = "MEMBERSHIPS";
/// Hash: a [`ShareId`] to its [`Share`].
pub const SHARES: &str = "SHARES";
/// Per-CPU hash: the ifindex of a link on the host to the bytes that it has carried, by
/// [`Direction`].
pub const METERS: &str = "METERS";
/// Hash: the address of a pod on this node, as [`Peer::address`], to the [`Slot`] that it is
/// there for.
pub const LOCAL_ADDRESSES: &str = "LOCAL_ADDRESSES";
/// The same for the ifindexes of the host's links by which only pods' traffic comes in.
pub const LOCAL_LINKS: &str = "LOCAL_LINKS";
/// Hash: a [`Slot`] to its [`LocalFlows`], while it is in a link's pool.
pub const LOCAL_FLOWS: &str = "LOCAL_FLOWS";
/// Array of one `u64`: when the agent last copied the shares' rates to `htb`, in nanoseconds.
pub const RATES_COPIED: &str = "RATES_COPIED";

/// Once `htb`'s rates are this old, the programs go round it and hold the shares by dropping.
/// A pod would otherwise be left with whatever it had when the agent stopped.
pub const MAX_RATE_AGE_NANOS: u64 = 2_000_000_000;

/// One for each direction and kind of pool.
pub const MAX_SHARES: u32 = 4 * MAX_ATTACHMENTS;
/// Every attachment may have a namespace of its own, and there are far fewer links.
pub const MAX_POOLS: u32 = MAX_SHARES;
/// The most links that one pool's traffic may cross.
pub const MAX_POOL_LINKS: usize = MAX_MEMBERS;
pub const MAX_METERS: u32 = 1024;
pub const MAX_LOCAL_ADDRESSES: u32 = 8 * MAX_ATTACHMENTS;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u32)]
pub enum PoolKind {
    /// The node's link, or an uplink. Traffic that stays on the node is not in it.
    Link = 0,
    /// A namespace's budget. Traffic with exempt subnets is not in it.
    Budget = 1,
}

impl PoolKind {
    pub const BOTH: [Self; 2] = [Self::Link, Self::Budget];
}

/// A digest of a pool's name and direction, and so the same after a restart.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(transparent)]
pub struct PoolId(pub u64);

/// One direction of one attachment, in one kind of pool.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(transparent)]
pub struct ShareId(pub u32);

impl ShareId {
    #[inline(always)]
    pub const fn new(slot: Slot, direction: Direction, kind: PoolKind) -> Self {
        Self(slot.shaper(direction).wrapping_mul(2) | kind as u32)
    }

    /// All that an attachment can have.
    pub fn all(slot: Slot) -> impl Iterator<Item = Self> {
        (0..4).map(move |low| Self(low).of(slot))
    }

    /// The same direction and kind of another attachment.
    #[inline(always)]
    pub const fn of(self, slot: Slot) -> Self {
        Self(slot.0 << 2 | self.0 & 3)
    }

    #[inline(always)]
    pub const fn slot(self) -> Slot {
        Slot(self.0 >> 2)
    }

    #[inline(always)]
    pub const fn direction(self) -> Direction {
        Direction::from_index(self.0 >> 1)
    }

    #[inline(always)]
    pub const fn kind(self) -> PoolKind {
        if self.0 & 1 == 0 { PoolKind::Link } else { PoolKind::Budget }
    }
}

/// What the programs need to know of a pool. Only the agent writes it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct PoolConfig {
    pub bits_per_second: u64,
    /// The sum of all members' guarantees.
    pub guaranteed: u64,
    /// The ifindexes of the links in [`METERS`] that carry the pool's traffic.
    pub links: [u32; MAX_POOL_LINKS],
    /// How many of those there are. With none, the members are taken to be alone.
    pub link_count: u32,
    /// How many counts each has.
    pub cpus: u16,
    /// Not 0 if the members' packets are taken off the links ahead of the meters, as an
    /// uplink's ingress is.
    pub meters_miss_members: u16,
}

impl PoolConfig {
    pub fn metered(&self) -> impl Iterator<Item = u32> {
        self.links.into_iter().take(self.link_count as usize)
    }

    pub fn set_metered(&mut self, links: impl Iterator<Item = u32>) {
        for (place, link) in self.links.iter_mut().zip(links) {
            *place = link;
            self.link_count += 1;
        }
    }

    /// What a guarantee is worth. All are scaled down alike if they do not fit.
    #[inline(always)]
    pub fn scaled(&self, guarantee: u64) -> u64 {
        if self.guaranteed <= self.bits_per_second {
            return guarantee;
        }
        // In 4,096ths, rounded down. The low bit spares the kernel build a panic path.
        guarantee.wrapping_mul((self.bits_per_second << 12) / (self.guaranteed | 1)) >> 12
    }
}

/// On what terms an attachment is in a pool. Only the agent writes it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Membership {
    pub pool: PoolId,
    pub claim: Claim,
}

crate::abi::assert_layout!(PoolConfig, 56, {
    bits_per_second: 0, guaranteed: 8, links: 16, link_count: 48, cpus: 52,
    meters_miss_members: 54,
});
crate::abi::assert_layout!(Membership, 24, { pool: 0, claim: 8 });
