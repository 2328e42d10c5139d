//! How many copies of a broadcast an uplink makes, and when.
//!
//! Two things bound them. Each sender has a [`FloodClock`], so that it cannot spend the node's CPU
//! on pods that did not ask for its frames. And each copy waits in its CPU's backlog, where too
//! many at once would push out other traffic: [`Backlog`] says when to leave them to the agent.

use bytemuck::{Pod, Zeroable};

use super::{
    SegmentId,
    topic::{Topic, TopicKind},
};
use crate::{cell::AtomicWord, maps::Slot};

const SECOND: u64 = 1_000_000_000;
/// So few copies cost about what unicast does, and are not charged.
pub const FREE_COPIES: u32 = 4;
/// What each copy is charged, unless it is for a group's member: 25,000 a second.
pub const COPY_NANOS: u64 = 40_000;
/// How far a pod's clock may run ahead, and a VLAN's. The wire brings the announcements of all the
/// pods of another node at once.
pub const POD_BURST_NANOS: u64 = 2 * SECOND;
pub const WIRE_BURST_NANOS: u64 = 4 * SECOND;
/// Copies of a group's frames for pods outside it cost this many times more, and together at
/// most this long.
const SPARE_FACTOR: u64 = 8;
const MAX_SPARE_NANOS: u64 = SECOND / 10;
/// The longest frame that can be left to the agent.
pub const MAX_DEFERRED_BYTES: usize = 9216;

/// The two parts of a VLAN's pods, for one frame. The number is that of its ring buffer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    /// Those that are known to need it.
    Interested = 0,
    Others = 1,
}

impl Audience {
    /// Of a backlog's 1,000 places by default, the rest are left to other traffic.
    #[inline(always)]
    const fn most_waiting(self) -> u64 {
        match self {
            Self::Interested => 512,
            Self::Others => 256,
        }
    }
}

/// Whether an audience gets its copies.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Admission {
    /// It has no use for them.
    Unneeded,
    Granted,
    Refused,
}

/// One frame to a group address, and who is there to hear it.
#[derive(Debug, Clone, Copy)]
pub struct Broadcast {
    pub topic: Topic,
    pub interested: u32,
    pub others: u32,
    /// Whether a pod has the address that it asks for, and the agent is there to keep that true.
    pub is_answered: bool,
    /// The frame's time at its sender's egress limit, or 0.
    pub limit_nanos: u64,
    pub burst_nanos: u64,
}

impl Broadcast {
    #[inline(always)]
    pub const fn copies(&self, audience: Audience) -> u32 {
        match audience {
            Audience::Interested => self.interested,
            Audience::Others => self.others,
        }
    }

    /// Charges the sender, unless it refuses.
    #[inline(always)]
    pub fn admit(&self, audience: Audience, clock: &FloodClock, now_nanos: u64) -> Admission {
        let copies = self.copies(audience);
        if copies == 0 {
            return Admission::Unneeded;
        }
        let charged = u64::from(copies.saturating_sub(FREE_COPIES));
        let at_least = |each: u64| charged.wrapping_mul(self.limit_nanos.max(each));
        let (cost, burst) = match (audience, self.topic.kind()) {
            // They may run further ahead, so that copies for the others cannot crowd them out.
            (Audience::Interested, TopicKind::Group) => {
                (charged.wrapping_mul(self.limit_nanos), 2 * self.burst_nanos)
            }
            (Audience::Interested, _) => (at_least(COPY_NANOS), 2 * self.burst_nanos),
            (_, TopicKind::Switches) => return Admission::Unneeded,
            (_, TopicKind::Solicitation) if self.is_answered => return Admission::Unneeded,
            // A pod may answer for an address that is on none of its links. Most such questions
            // are for other hosts, so they leave half of the burst to the rest.
            (_, TopicKind::Solicitation) => (at_least(COPY_NANOS), self.burst_nanos / 2),
            // For a pod that has just joined, and whose report is still to come.
            (_, TopicKind::Group) => {
                let cost = at_least(SPARE_FACTOR * COPY_NANOS);
                let is_spare = cost <= MAX_SPARE_NANOS && clock.charge(cost, 0, now_nanos);
                return if is_spare { Admission::Granted } else { Admission::Unneeded };
            }
            _ => (at_least(COPY_NANOS), self.burst_nanos),
        };
        if clock.charge(cost, burst, now_nanos) { Admission::Granted } else { Admission::Refused }
    }

    /// Whether its copies are made at once, whatever else waits. An announcement's never are: a
    /// failover sends hundreds together, which would fill the backlog.
    #[inline(always)]
    pub fn is_cheap(&self, audience: Audience) -> bool {
        self.copies(audience) <= FREE_COPIES && self.topic.kind() != TopicKind::Announcement
    }
}

/// The time up to which a sender has been charged, on the monotonic clock.
#[cfg_attr(not(target_arch = "bpf"), derive(Default))]
#[repr(transparent)]
pub struct FloodClock(AtomicWord);

impl FloodClock {
    /// Says whether the clock was at most `burst` ahead. Two CPUs that both find it idle lose one
    /// of their charges.
    #[inline(always)]
    fn charge(&self, cost: u64, burst: u64, now_nanos: u64) -> bool {
        let until = self.0.get();
        if cost == 0 {
            return true;
        } else if until <= now_nanos {
            self.0.set(now_nanos.wrapping_add(cost));
        } else if until - now_nanos <= burst {
            self.0.add(cost);
        } else {
            return false;
        }
        true
    }
}

/// An estimate of the copies in one CPU's backlog, which no helper tells a program.
///
/// The backlog is emptied only while the CPU is not making copies, and at a speed that depends on
/// the machine. So the estimate goes by how long the last copies took to make.
#[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Backlog {
    copies: u64,
    since_nanos: u64,
    nanos_per_copy: u64,
}

impl Backlog {
    /// Receiving a copy is taken to last at most this many times as long as making it.
    const RECEIVE_FACTOR: u64 = 3;

    #[inline(always)]
    fn waiting(&self, now_nanos: u64) -> u64 {
        let each = self.nanos_per_copy.wrapping_mul(Self::RECEIVE_FACTOR).max(1);
        self.copies.saturating_sub(now_nanos.wrapping_sub(self.since_nanos) / each)
    }

    /// An empty backlog has room for any one frame's copies.
    #[inline(always)]
    pub fn has_room(&self, audience: Audience, copies: u32, now_nanos: u64) -> bool {
        let waiting = self.waiting(now_nanos);
        waiting == 0 || waiting + u64::from(copies) <= audience.most_waiting()
    }

    #[inline(always)]
    pub fn add(&mut self, copies: u32, start_nanos: u64, end_nanos: u64) {
        *self = Self {
            copies: self.waiting(start_nanos) + u64::from(copies),
            since_nanos: end_nanos,
            nanos_per_copy: end_nanos.wrapping_sub(start_nanos) / u64::from(copies.max(1)),
        };
    }
}

/// What precedes a frame that is left to the agent.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Deferred {
    pub topic: Topic,
    pub segment: SegmentId,
    /// [`Self::WIRE`], or the pod that needs no copy.
    pub sender: Slot,
}

impl Deferred {
    pub const WIRE: Slot = Slot(u32::MAX);
}

/// What one CPU keeps for floods.
#[repr(C)]
pub struct Flooder {
    pub backlog: Backlog,
    /// Where an item of a ring buffer is put together.
    pub header: Deferred,
    pub frame: [u8; MAX_DEFERRED_BYTES],
}

crate::abi::assert_layout!(Flooder, 9256, { backlog: 0, header: 24, frame: 40 });
