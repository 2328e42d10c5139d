//! Active-backup bonds: their maps, and what becomes of each frame.
//!
//! A *bond* is a set of member links, of which one is active. A *port* is the
//! far end of a pod's veth. A bond over a pod's own links has one port, and a
//! shared uplink has one for each of its pods.
//!
//! These layouts fall under [`crate::maps::LAYOUT_VERSION`].

mod choice;
mod frame;

use bytemuck::{Pod, Zeroable};

pub use self::{
    choice::{Choice, Reason, Seat, Seats},
    frame::{Address, Arrival, Ethernet, Frame, PROBE_PREFIX},
};
use crate::{
    cell::Word,
    maps::{MAX_ATTACHMENTS, Slot},
};

/// The most members of one bond.
pub const MAX_SEATS: usize = 8;
/// The most uplinks on one node.
pub const MAX_UPLINKS: u32 = 64;
pub const MAX_BONDS: u32 = MAX_ATTACHMENTS + MAX_UPLINKS;
/// The most pods on one VLAN of an uplink. A broadcast is copied to each, and
/// by default a CPU queues 1,000 packets.
pub const MAX_SEGMENT_PORTS: usize = 1000;
pub const MAX_TARGETS: usize = 16;
/// For how long after a planned switch the old member still takes unicast.
pub const GRACE_NANOS: u64 = 250_000_000;

/// Array that the agent maps into its memory: a [`BondId`] to its [`Bond`].
pub const BONDS: &str = "BONDS";
/// The same: a [`Slot`] to its [`Port`].
pub const PORTS: &str = "PORTS";
/// Hash: a [`Station`] to its [`Slot`].
pub const STATIONS: &str = "STATIONS";
/// Hash: a [`SegmentId`] to its [`Segment`].
pub const SEGMENTS: &str = "SEGMENTS";
/// Hash: a [`Device`] to its [`MemberId`].
pub const DEVICES: &str = "DEVICES";
/// Ring buffer of [`MemberId`]s whose carrier has changed.
pub const CARRIERS: &str = "CARRIERS";
/// Program array of one: [`XDP_PROGRAM`].
pub const XDP_HOOK: &str = "XDP_HOOK";
/// Per-CPU array of one, in which a member's XDP stub leaves its [`MemberId`].
pub const XDP_MEMBER: &str = "XDP_MEMBER";
/// Array of one [`Offsets`]. It belongs to the tracing programs, and is not pinned.
pub const OFFSETS: &str = "OFFSETS";

pub const XDP_PROGRAM: &str = "weir_member_xdp";
/// The tracing programs, and the kernel function that each follows.
pub const TRACERS: [(&str, &str); 2] =
    [("weir_link_lost", "netif_carrier_off"), ("weir_link_found", "netif_carrier_on")];

/// A bond's number: its attachment's slot, or one above all slots for an uplink.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BondId(pub u32);

impl BondId {
    #[inline(always)]
    pub const fn own(slot: Slot) -> Self {
        Self(slot.0)
    }

    pub fn uplinks() -> impl Iterator<Item = Self> {
        (MAX_ATTACHMENTS..MAX_BONDS).map(Self)
    }

    #[inline(always)]
    pub const fn is_uplink(self) -> bool {
        self.0 >= MAX_ATTACHMENTS
    }

    pub const fn member(self, seat: Seat) -> MemberId {
        MemberId(self.0 << 3 | seat.index() as u32)
    }

    /// VLAN 0 is untagged.
    #[inline(always)]
    pub const fn segment(self, vlan: u16) -> SegmentId {
        SegmentId(self.0 << 12 | (vlan & 0xfff) as u32)
    }
}

/// One seat of one bond. A member's stub passes it in the place of a slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct MemberId(pub u32);

impl MemberId {
    #[inline(always)]
    pub const fn bond(self) -> BondId {
        BondId(self.0 >> 3)
    }

    #[inline(always)]
    pub const fn seat(self) -> Seat {
        Seat::wrapping(self.0 as u8)
    }
}

/// One VLAN of one bond.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(transparent)]
pub struct SegmentId(pub u32);

impl SegmentId {
    #[inline(always)]
    pub const fn bond(self) -> BondId {
        BondId(self.0 >> 12)
    }

    #[inline(always)]
    pub const fn vlan(self) -> u16 {
        self.0 as u16 & 0xfff
    }
}

/// The slots of the pods that hear a segment's broadcasts.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Segment {
    pub len: u32,
    pub slots: [u16; MAX_SEGMENT_PORTS],
}

/// A pod, as the frames on an uplink name it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub struct Station {
    pub segment: SegmentId,
    reserved: u32,
    pub address: Address,
}

impl Station {
    #[inline(always)]
    pub const fn new(segment: SegmentId, address: Address) -> Self {
        Self { segment, reserved: 0, address }
    }
}

/// A link, anywhere on the node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub struct Device {
    pub netns_cookie: u64,
    pub ifindex: u64,
}

/// Where the running kernel keeps what makes a [`Device`], in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Offsets {
    pub device_ifindex: u16,
    pub device_net: u16,
    pub net_cookie: u16,
}

/// One bit of [`Bond::traits`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trait {
    /// The agent sends probes, and the programs look for the replies.
    Probes = 1,
    /// A standby's frames reach the pod too.
    AllActive = 2,
    /// Each member sends under its own address: `failOverMac` 1.
    OwnAddresses = 4,
    /// A `downdelay` is set, so only the agent may give up the active member.
    Patient = 8,
    /// `numGratArp` is not 0.
    Announces = 16,
    /// The agent is moving a member's hook, so a frame may pass it twice.
    MovingHook = 32,
}

#[cfg_attr(not(target_arch = "bpf"), derive(Default))]
#[repr(C)]
pub struct Member {
    /// 0 for an empty seat.
    pub ifindex: Word,
    pub address: Word,
    /// Where the replies to its probes are sent.
    pub probe_address: Word,
    /// Replies to its probes.
    pub replies: Word,
    /// How often it has lost carrier.
    pub failures: Word,
}

/// The agent and the programs share this memory, a word at a time.
#[cfg_attr(not(target_arch = "bpf"), derive(Default))]
#[repr(C)]
pub struct Bond {
    /// A [`Choice`]. Changing this one word moves every pod of the bond.
    choice: Word,
    pub traits: Word,
    /// The [`Seats`] that hold the primary, if there is one.
    pub primary: Word,
    grace_ends: Word,
    pub members: [Member; MAX_SEATS],
    /// The IPv4 addresses that are probed, as numbers, and then zeros.
    pub targets: [Word; MAX_TARGETS],
    /// By [`Reason`], with room for more.
    pub failovers: [Word; 8],
    /// On the monotonic clock.
    pub switched_nanos: Word,
    /// The [`Choice::switches`] that the agent last followed up.
    pub followed: Word,
    /// For an uplink: the ID under which its links are pinned. Zeros if free.
    pub key: [Word; 2],
    /// For an uplink: the [`Seats`] that the agent made promiscuous.
    pub promiscuous: Word,
    reserved: [Word; 7],
}

impl Bond {
    #[inline(always)]
    pub fn choice(&self) -> Choice {
        Choice::from_bits(self.choice.get())
    }

    #[inline(always)]
    pub fn has(&self, wanted: Trait) -> bool {
        self.traits.get() & wanted as u64 != 0
    }

    #[inline(always)]
    pub fn member(&self, seat: Seat) -> &Member {
        &self.members[seat.index()]
    }

    /// Puts `new` in force and counts what it changes, unless someone else has
    /// replaced `old` first.
    #[inline(always)]
    pub fn commit(&self, old: Choice, new: Choice, now_nanos: u64) -> bool {
        let is_switch = new.switches() != old.switches();
        if is_switch && new.reason().is_planned() {
            // Beforehand, or the old member would be deaf for a moment.
            self.grace_ends.set(now_nanos + GRACE_NANOS);
        }
        if !self.choice.replace(old.bits(), new.bits()) {
            return false;
        }
        if is_switch {
            self.switched_nanos.set(now_nanos);
            self.failovers[new.reason() as usize].add(new.is_failover().into());
        }
        let lost = old.carrier().without(new.carrier());
        for (index, member) in self.members.iter().enumerate() {
            member.failures.add(u64::from(lost.0 >> index & 1));
        }
        true
    }

    /// What the tracing programs do, with or without an agent.
    #[inline(always)]
    pub fn on_carrier(&self, seat: Seat, has_carrier: bool) -> (Choice, Choice) {
        let old = self.choice();
        let primary = Seats(self.primary.get() as u8);
        let new = if has_carrier {
            old.after_gain(seat)
        } else {
            old.after_loss(seat, primary, self.has(Trait::Patient))
        };
        (old, new)
    }
}

/// Why a bond dropped a frame. The number is its index in [`Port::drops`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Discard {
    /// The pod sent it while every member was down.
    NoLink = 0,
    /// It came in on a member that is not active.
    Standby = 1,
    /// The network sent one member's broadcast back to another.
    Echo = 2,
    /// A pod on an uplink sent it under another source address.
    Spoofed = 3,
    /// A pod on an uplink sent it with a VLAN tag.
    Tagged = 4,
    /// A pod on an uplink sent it to the switch itself, as STP and LACP do.
    Control = 5,
    /// The kernel could not copy or change it.
    Error = 6,
}

#[cfg_attr(not(target_arch = "bpf"), derive(Default))]
#[repr(C)]
pub struct Port {
    /// 0 if the attachment is not bonded. Written last.
    pub ifindex: Word,
    /// A [`SegmentId`].
    pub segment: Word,
    /// On an uplink, the one source address that the pod may use.
    pub address: Word,
    /// Which of the attachment's records this is for.
    pub created_micros: Word,
    reserved: [Word; 4],
    /// By [`Discard`], and a cache line away from what every frame reads.
    pub drops: [Word; 8],
}

impl Port {
    #[inline(always)]
    pub fn segment(&self) -> SegmentId {
        SegmentId(self.segment.get() as u32)
    }

    #[inline(always)]
    pub fn count(&self, reason: Discard) {
        // The remainder shows the compiler that this cannot panic.
        self.drops[reason as usize % self.drops.len()].add(1);
    }
}
