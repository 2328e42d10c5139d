//! From who wants what to each member's rate. All rates are in bits per second.
//!
//! The result is weighted max-min fairness above the guarantees. It takes no search: a member
//! that gets all it wants is counted by what it uses, and the others divide the rest. One that
//! was taken for content and uses more than its part is given less, builds a queue, and is among
//! the others at the next count.

use bytemuck::{Pod, Zeroable};

/// However much the host sends, the pods keep what is not guaranteed over this.
const LEAST_PART: u64 = 10;

/// What a member is entitled to.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Claim {
    pub guarantee: u64,
    pub weight: u64,
}

/// What a member wants.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Demand {
    /// Whether it has a queue, and so will use whatever it is given.
    pub is_backlogged: bool,
    /// What it has lately used while it had none.
    pub load: u64,
}

/// The sums over a pool's active members.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Census {
    /// The guarantees that are in use, and the loads above them.
    guaranteed: u64,
    load: u64,
    backlogged_weight: u64,
    total_weight: u64,
    members: u64,
}

impl Census {
    #[inline(always)]
    pub fn add(&mut self, claim: Claim, demand: Demand) {
        if demand.is_backlogged {
            self.guaranteed += claim.guarantee;
            self.backlogged_weight += claim.weight;
        } else {
            self.guaranteed += demand.load.min(claim.guarantee);
            self.load += demand.load.saturating_sub(claim.guarantee);
        }
        self.total_weight += claim.weight;
        self.members += 1;
    }

    #[inline(always)]
    pub(super) const fn members(&self) -> u64 {
        self.members
    }

    /// The pool's `capacity` has `left` for the members beside the host, and `room` once an excess
    /// is made up for. That takes at most half of what is not guaranteed: a packet that is charged
    /// at a far lower rate holds its member back long after the excess is gone.
    #[inline(always)]
    pub fn allocate(&self, capacity: u64, left: u64, room: u64) -> Allocation {
        let above = |rate: u64| rate.saturating_sub(self.guaranteed);
        Allocation {
            spare: above(room).max(above(left) / 2).max(above(capacity) / LEAST_PART),
            guaranteed: self.guaranteed,
            load: self.load,
            backlogged_weight: self.backlogged_weight,
            total_weight: self.total_weight,
        }
    }
}

/// All that a member needs to work out its own rate.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Allocation {
    /// What there is above the guarantees that are in use.
    spare: u64,
    guaranteed: u64,
    load: u64,
    backlogged_weight: u64,
    total_weight: u64,
}

impl Allocation {
    /// The rate of a member that was counted with `demand`. One that had no queue gets what it
    /// would with one. `joined` is the weight of those that have begun to send since.
    #[inline(always)]
    pub fn rate(&self, claim: Claim, demand: Demand, joined: u64) -> u64 {
        let (own_load, own_guarantee, own_weight) = match demand.is_backlogged {
            true => (0, 0, 0),
            false => (demand.load, claim.guarantee, claim.weight),
        };
        let weight = (self.backlogged_weight + joined + own_weight).max(1);
        let rest = (self.spare + own_load).saturating_sub(self.load + own_guarantee);
        // Loads that are about to be cut must not push anyone below the part that it would
        // have if everyone wanted more.
        let unused = own_guarantee.saturating_sub(own_load);
        let least =
            self.spare.saturating_sub(unused) * claim.weight / self.total_weight.max(weight);
        claim.guarantee + (rest * claim.weight / weight).max(least)
    }
}
