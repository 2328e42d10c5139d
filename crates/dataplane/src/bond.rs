//! Bonds: their maps, and what becomes of each frame.
//!
//! A *bond* is a set of member links, of which one is active, or in `balance-xor` several. A *port* is the
//! far end of a pod's veth. A bond over a pod's own links has one port, and a
//! shared uplink has one for each of its pods.
//!
//! These layouts fall under [`crate::maps::LAYOUT_VERSION`].

mod announcements;
mod balance;
pub mod flood;
mod frame;
mod listener;
mod port;
mod state;
mod table;
pub mod topic;

use bytemuck::{Pod, Zeroable};

pub use self::{
    announcements::{Announcements, MAX_STORED_FRAMES, STORED_FRAME_BYTES},
    balance::{MemberOrder, flow_hash},
    frame::{Ethernet, Frame, IngressVerdict, MacAddr, PROBE_PREFIX},
    listener::{Filtering, Interest, Listener, MAX_LISTEN_KEYS},
    port::{BondDropReason, Port},
    state::{ActiveState, FailoverReason, MemberIndex, MemberMask},
    table::{Bond, BondFlags, Member},
};
use crate::maps::{MAX_ATTACHMENTS, Slot};

/// The most members of one bond.
pub const MAX_MEMBERS: usize = 8;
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
/// Hash: a [`FdbKey`] to its [`Slot`].
pub const STATIONS: &str = "STATIONS";
/// Hash: a [`SegmentId`] to its [`FloodList`].
pub const SEGMENTS: &str = "SEGMENTS";
/// Array that the agent maps into its memory: a [`Slot`] on an uplink to its [`Listener`].
pub const LISTENERS: &str = "LISTENERS";
/// Ring buffers, by [`flood::Audience`]: each item is a [`flood::Deferred`] and then a frame, of
/// which the agent makes the copies. They are not pinned.
pub const DEFERRED: [&str; 2] = ["FOR_INTERESTED", "FOR_OTHERS"];
/// Hash: a [`Slot`] to its [`Announcements`].
pub const ANNOUNCEMENTS: &str = "ANNOUNCEMENTS";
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

    pub const fn member(self, member_index: MemberIndex) -> MemberId {
        MemberId(self.0 << 3 | member_index.get() as u32)
    }

    /// VLAN 0 is untagged.
    #[inline(always)]
    pub const fn segment(self, vlan: u16) -> SegmentId {
        SegmentId(self.0 << 12 | (vlan & 0xfff) as u32)
    }
}

/// One member of one bond. A member's stub passes it in the place of a slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct MemberId(pub u32);

impl MemberId {
    #[inline(always)]
    pub const fn bond(self) -> BondId {
        BondId(self.0 >> 3)
    }

    #[inline(always)]
    pub const fn member_index(self) -> MemberIndex {
        MemberIndex::wrapping(self.0 as u8)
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
pub struct FloodList {
    pub len: u32,
    pub slots: [u16; MAX_SEGMENT_PORTS],
}

/// A pod, as the frames on an uplink name it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub struct FdbKey {
    pub segment: SegmentId,
    reserved: u32,
    pub address: MacAddr,
}

crate::abi::assert_layout!(FdbKey, 16, { segment: 0, reserved: 4, address: 8 });

impl FdbKey {
    #[inline(always)]
    pub const fn new(segment: SegmentId, address: MacAddr) -> Self {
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
