//! The pinned maps: their names, keys and values.
//!
//! They outlive the agent and are reopened by other releases, older and newer. So
//! their layouts are frozen, and new state goes in newly named maps.

use core::ops::Add;

use bytemuck::{Pod, Zeroable};

use crate::{Direction, shaper::ShaperConfig, sharing::PoolKind};

pub const LAYOUT_VERSION: u32 = 1;
/// The most attachments on one node.
pub const MAX_ATTACHMENTS: u32 = 4096;
/// The most exempt subnets, summed over a node's attachments.
pub const MAX_SUBNETS: u32 = 1 << 18;
/// The most peer groups, beside that of all other peers.
pub const MAX_PEER_GROUPS: usize = 16;
/// The most subnets in all peer groups together.
pub const MAX_PEER_SUBNETS: u32 = 1 << 14;
pub type PeerGroupName = [u8; 64];

/// Array of one `u32`: the [`LAYOUT_VERSION`] of the maps beside it.
pub const LAYOUT: &str = "LAYOUT";
/// Array of one `u32`: not 0 while every limit is lifted.
pub const BYPASS: &str = "BYPASS";
/// Program array: a [`Hook`] to its program.
pub const HOOKS: &str = "HOOKS";
/// Hash: a [`Slot`] to its [`Owner`].
pub const OWNERS: &str = "OWNERS";
/// Array: a [`Slot`] to its [`Attachment`].
pub const ATTACHMENTS: &str = "ATTACHMENTS";
/// Per-CPU array: a [`Slot`] to its [`Volume`], by [`Direction`]. Every packet finds
/// it, which is quicker in an array; the larger [`COUNTERS`] would waste memory
/// in one.
pub const VOLUMES: &str = "VOLUMES";
/// Per-CPU hash: a [`Slot`] to its [`Counters`], by [`Direction`].
pub const COUNTERS: &str = "COUNTERS";
/// Array: [`Slot::shaper`] to its [`crate::shaper::State`].
pub const SHAPERS: &str = "SHAPERS";
/// Hash: [`Slot::shaper`] to its [`crate::shaper::Flows`], while it has a limit.
pub const FLOWS: &str = "FLOWS";
/// Hash: a [`Slot`] to its [`crate::steering::Windows`], while it is steered. Release 0.1.0
/// leaves entries behind, so one counts only while the attachment has a flag that says so.
pub const WINDOWS: &str = "WINDOWS";
/// Longest-prefix trie: a [`Subnet`] to its [`Peers`], as a byte.
pub const UNSHAPED: &str = "UNSHAPED";
/// Hash: [`Slot::shaper`] to its [`crate::controls::Controls`], while it has any.
pub const CONTROLS: &str = "CONTROLS";
/// Per-CPU hash: a [`Slot`] to its [`OptionalCounters`], by [`Direction`], once it has needed them.
pub const OPTIONAL_COUNTERS: &str = "OPTIONAL_COUNTERS";
/// Longest-prefix trie: a [`Subnet`] of slot 0 to the number of its peer group, from 1.
pub const PEER_GROUPS: &str = "PEER_GROUPS";
/// Array: a peer group's number to its name, padded with zeros. Only the agent reads it.
pub const PEER_GROUP_NAMES: &str = "PEER_GROUP_NAMES";
/// Ring buffer of [`Slot`]s whose ingress needs a queue in the pod.
pub const WAKEUPS: &str = "WAKEUPS";
/// Ring buffer of [`Dropped`], while [`LOG_DROPS`] is set. It is not pinned.
pub const DROPS: &str = "DROPS";
/// Per-CPU array of one `u32`, in which [`Hook::PodIn`] tells [`Hook::PodQueue`]
/// that the packet in hand is for [`Attachment::ifb`]: the slot plus one, or else 0.
pub const FOR_IFB: &str = "FOR_IFB";

/// Not a map, but a `u32` constant that is set at load. If it is not 0,
/// [`Hook::PodQueue`] only says whether a packet is for the ifb, and the filter's
/// `mirred` action sends it: on 6.1 an ifb drops what BPF redirects to it.
pub const IFB_BY_ACTION: &str = "IFB_BY_ACTION";
/// Another such constant. While it is 0, the verifier removes the code that fills [`DROPS`].
pub const LOG_DROPS: &str = "LOG_DROPS";
/// The target of those messages in the agent's log.
pub const LOG_TARGET: &str = "weir_ebpf";

/// An attachment's number in the maps. Ifindexes would repeat across pods.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct Slot(pub u32);

impl Slot {
    /// The word of `__sk_buff.cb` in which an attachment's stub hands its slot
    /// to the program that it calls.
    pub const CB_INDEX: usize = 4;

    #[inline(always)]
    pub const fn shaper(self, direction: Direction) -> u32 {
        self.0.wrapping_mul(2) | direction as u32
    }
}

/// Where a TC program runs. The number is its index in [`HOOKS`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Hook {
    /// Egress of the pod's interface: shapes egress.
    PodOut = 0,
    /// Ingress of the host end: counts egress, and is its backstop. It shapes egress
    /// that the pod's interface has no room for.
    HostIn = 1,
    /// Egress of the host end: shapes ingress.
    HostOut = 2,
    /// Ingress of the pod's interface: counts ingress, and shapes what missed
    /// the host end.
    PodIn = 3,
    /// The same place, but last: sends what `PodIn` shaped to [`Attachment::ifb`]. Only
    /// release 0.1.0 attaches it, and it runs until an upgrade has reached the pod.
    PodQueue = 4,
    /// Ingress of a bond's port, behind `HostIn`: sends on the active member.
    PortIn = 5,
    /// Ingress of a pod's own member: hands frames to the port.
    MemberIn = 6,
    /// Ingress of an uplink's link: hands the pods' frames to their ports.
    UplinkIn = 7,
    /// Ingress of a bond whose address follows its active member's.
    BondIn = 8,
    /// Egress of the pod's ifb: does `PodIn`'s work, where that would need a `clsact`.
    IfbOut = 9,
    /// Ingress of a link that a pool shares: measures its load. The stub has the ifindex in
    /// the place of a slot.
    LinkIn = 10,
    /// The same for its egress.
    LinkOut = 11,
    /// Egress of a bond's port: takes the ticks of its neighbour timer, and announces a switch
    /// that no agent has followed up.
    PortOut = 12,
}

impl Hook {
    /// The size of [`HOOKS`], with room for later releases.
    pub const CAPACITY: u32 = 16;
    pub const ALL: &[Self] = &[
        Self::PodOut,
        Self::HostIn,
        Self::HostOut,
        Self::PodIn,
        Self::PodQueue,
        Self::PortIn,
        Self::MemberIn,
        Self::UplinkIn,
        Self::BondIn,
        Self::IfbOut,
        Self::LinkIn,
        Self::LinkOut,
        Self::PortOut,
    ];

    /// The program's name in the object.
    pub const fn program(self) -> &'static str {
        match self {
            Self::PodOut => "weir_pod_out",
            Self::HostIn => "weir_host_in",
            Self::HostOut => "weir_host_out",
            Self::PodIn => "weir_pod_in",
            Self::PodQueue => "weir_pod_queue",
            Self::PortIn => "weir_port_in",
            Self::MemberIn => "weir_member_in",
            Self::UplinkIn => "weir_uplink_in",
            Self::BondIn => "weir_bond_in",
            Self::IfbOut => "weir_ifb_out",
            Self::LinkIn => "weir_link_in",
            Self::LinkOut => "weir_link_out",
            Self::PortOut => "weir_port_out",
        }
    }
}

/// Whose a slot is. Only the agent reads it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Owner {
    pub attachment: [u8; 16],
    /// Which of the attachment's records `ifindex` was found for.
    pub created_micros: u64,
    /// The pod's interface. A pod can rename it, but not renumber it.
    pub ifindex: u32,
    pub reserved: u32,
}

/// What the programs need to know of one attachment. Only the agent writes it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Attachment {
    /// By [`Direction`].
    pub shapers: [ShaperConfig; 2],
    /// The ifb in which release 0.1.0 queues ingress in the pod, or 0.
    pub ifb: u32,
    pub flags: Flags,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Flags(u32);

bitflags::bitflags! {
    impl Flags: u32 {
        /// [`Hook::HostIn`] runs, so it counts egress and reports what the queue
        /// has released.
        const HOST_IN = 1;
        /// [`Hook::HostOut`] shapes ingress, and its tag can be believed. Without this
        /// flag, that hook is only a backstop.
        const HOST_OUT = 2;
        /// [`UNSHAPED`] has entries for this attachment.
        const UNSHAPED = 4;
        /// Ingress that the host end has not charged is queued in the pod, and not policed.
        const POD_QUEUE = 8;
        /// That queue is on the tap to which the pod's interface is mirrored, and not on an ifb.
        const QUEUE_ON_TAP = 0x10;
        /// [`Hook::IfbOut`] runs in place of [`Hook::PodIn`].
        const IFB_OUT = 0x20;
        /// No hook in the pod sees ingress, so [`Hook::HostOut`] counts it.
        const NO_POD_IN = 0x40;
        /// The link's own counters count ingress, since most of it passes no hook.
        const LINK_COUNTS_INGRESS = 0x80;
        /// [`Hook::HostIn`] shapes egress in place of [`Hook::PodOut`].
        const EGRESS_AT_HOST = 0x100;
        /// [`Hook::PodOut`] is a filter of the pacer itself.
        const POD_OUT_ON_PACER = 0x200;
        /// [`Hook::HostIn`] steers ingress by the pod's receive windows.
        const STEER_AT_HOST = 0x400;
        /// [`Hook::PodOut`] does.
        const STEER_IN_POD = 0x800;
        /// [`Hook::PodIn`] is being moved, and may run twice on a packet. So it leaves the
        /// host end's tag for its second run.
        const MOVING_POD_IN = 0x1000;
        /// The direction is in the pool of a link, or of its namespace's budget.
        const INGRESS_LINK = 0x2000;
        const EGRESS_LINK = 0x4000;
        const INGRESS_BUDGET = 0x8000;
        const EGRESS_BUDGET = 0x1_0000;
        /// It is shaped for its pools alone. Its entry has a pool's capacity, which is no limit.
        const INGRESS_POOLS_ONLY = 0x2_0000;
        const EGRESS_POOLS_ONLY = 0x4_0000;
        /// The link is an uplink, on which other pods are known by their MACs.
        const ON_UPLINK = 0x8_0000;
        /// The hook that counts egress also applies its [`CONTROLS`].
        const EGRESS_CONTROLS = 0x10_0000;
        /// The hook that counts ingress in the pod applies those of ingress.
        const INGRESS_CONTROLS_IN_POD = 0x20_0000;
        /// [`Hook::HostOut`] does.
        const INGRESS_CONTROLS_AT_HOST = 0x40_0000;
        /// Bytes are also counted by [`PEER_GROUPS`].
        const PEER_GROUPS = 0x80_0000;
    }
}

impl Flags {
    pub const STEER: Self = Self::STEER_AT_HOST.union(Self::STEER_IN_POD);

    /// Those that need [`OptionalCounters`].
    pub const OPTIONAL: Self = Self::EGRESS_CONTROLS
        .union(Self::INGRESS_CONTROLS_IN_POD)
        .union(Self::INGRESS_CONTROLS_AT_HOST)
        .union(Self::PEER_GROUPS)
        .union(Self::UNSHAPED);

    pub const LINK: Self = Self::INGRESS_LINK.union(Self::EGRESS_LINK);

    #[inline(always)]
    pub const fn pool(direction: Direction, kind: PoolKind) -> Self {
        Self(Self::INGRESS_LINK.0 << (2 * kind as u32 + direction as u32))
    }

    /// Those of both kinds.
    #[inline(always)]
    pub const fn pools(direction: Direction) -> Self {
        Self::pool(direction, PoolKind::Link).union(Self::pool(direction, PoolKind::Budget))
    }

    #[inline(always)]
    pub const fn pools_only(direction: Direction) -> Self {
        Self(Self::INGRESS_POOLS_ONLY.0 << direction as u32)
    }

    /// Those that say where one direction is shaped and counted.
    pub const fn of(direction: Direction) -> Self {
        let egress = Self::HOST_IN.union(Self::EGRESS_AT_HOST).union(Self::POD_OUT_ON_PACER);
        let places = Self(Self::INGRESS_LINK.0 - 1).difference(Self::UNSHAPED);
        match direction {
            Direction::Egress => egress,
            Direction::Ingress => places.difference(egress),
        }
    }
}

/// Why a packet was dropped. The number is its index in [`Counters::drops`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DropReason {
    Congestion = 0,
    FlowLimit = 1,
    Horizon = 2,
    Policed = 3,
    Backstop = 4,
    Duplicate = 5,
}

/// A dropped packet, for the debug log.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Dropped {
    pub slot: Slot,
    /// A [`Direction`] and a [`DropReason`], by their numbers.
    pub direction: u16,
    pub reason: u16,
    pub bytes: u32,
}

/// What has passed in one direction on one CPU. A GSO packet counts as its
/// segments, here and in [`Counters`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Volume {
    pub bytes: u64,
    pub packets: u64,
}

impl Add for Volume {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_add(other.bytes),
            packets: self.packets.saturating_add(other.packets),
        }
    }
}

impl Volume {
    /// What a counter has gained since it stood at `earlier`. Zero if it was reset.
    pub const fn since(self, earlier: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_sub(earlier.bytes),
            packets: self.packets.saturating_sub(earlier.packets),
        }
    }
}

/// What a limit has done to one direction's packets on one CPU.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Counters {
    pub throttled: u64,
    pub ecn_marked: u64,
    /// By [`DropReason`], with room for more.
    pub drops: [u64; 7],
    /// The other direction's packets whose receive window was lowered.
    pub steered: u64,
}

/// What only some attachments count, in one direction on one CPU.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct OptionalCounters {
    pub over_packet_rate: u64,
    pub over_connection_rate: u64,
    pub exempt_bytes: u64,
    /// By the number of the group, with 0 for the peers in none.
    pub peer_bytes: [u64; MAX_PEER_GROUPS + 1],
}

crate::abi::assert_layout!(OptionalCounters, 160, {
    over_packet_rate: 0, over_connection_rate: 8, exempt_bytes: 16, peer_bytes: 24,
});

/// What the peers in a subnet are. Release 0.1.0 stores only exempt subnets.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
pub enum Peers {
    Exempt = 0,
    /// Although a wider subnet is exempt.
    Limited = 1,
}

/// The data of an [`UNSHAPED`] key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub struct Subnet {
    pub slot: Slot,
    /// 4 or 6, so that `::/0` does not cover IPv4.
    pub ip_version: u32,
    /// IPv4 uses the first four bytes.
    pub address: [u8; 16],
}

impl Subnet {
    /// What a key's prefix length has on top of the subnet's.
    pub const FIXED_BITS: u32 = 64;
}

/// The handles of Weir's root qdiscs, and the minor numbers of the `htb` pacer's classes.
/// A packet picks its class by its priority.
pub mod class {
    /// On the pod's interface and on its host end.
    pub const QDISC: u32 = 0x5745_0000;
    /// On an ifb or a tap. A packet keeps its priority behind these, and one that named
    /// [`QDISC`] would skip the filter of the next pod's pacer.
    pub const SIDE_QDISC: u32 = 0x5747_0000;

    /// Skips the queue.
    pub const DIRECT: u32 = 0;
    pub const LIMIT: u32 = 1;
    pub const SPARSE: u32 = 2;
    pub const BULK: u32 = 3;
    /// Bulk packets in pools, whose classes have the rate of a share: the link's, the budget's,
    /// and the lower of the two.
    pub const LINK: u32 = 4;
    pub const BUDGET: u32 = 5;
    pub const LINK_AND_BUDGET: u32 = 6;
    /// The link's share again, for exempt traffic. It is not under the limit's class.
    pub const EXEMPT: u32 = 7;
}
