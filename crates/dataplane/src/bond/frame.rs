//! Ethernet frames, for TC and XDP alike.

use bytemuck::{Pod, Zeroable};

use super::BondDropReason;

pub(super) const ARP: u16 = 0x0806;
pub(super) const IPV6: u16 = 0x86dd;
const VLAN_TYPES: [u16; 3] = [0x8100, 0x88a8, 0x9100];
pub(super) const HEADER_LEN: u32 = 14;
pub(super) const TAG_LEN: u32 = 4;

/// A neighbour solicitation that probes a member comes from this prefix and
/// the member's probe address.
pub const PROBE_PREFIX: [u8; 10] = [0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0x57, 0x45];

/// An Ethernet address as a number, with its first byte lowest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(transparent)]
pub struct MacAddr(pub u64);

impl MacAddr {
    #[inline(always)]
    pub const fn new([a, b, c, d, e, f]: [u8; 6]) -> Self {
        Self(u64::from_le_bytes([a, b, c, d, e, f, 0, 0]))
    }

    #[inline(always)]
    pub const fn octets(self) -> [u8; 6] {
        let [a, b, c, d, e, f, ..] = self.0.to_le_bytes();
        [a, b, c, d, e, f]
    }

    /// Multicast or broadcast.
    #[inline(always)]
    pub const fn is_group(self) -> bool {
        self.0 & 1 != 0
    }

    /// 01:80:c2:00:00:0x, which is for the other end of one cable.
    #[inline(always)]
    pub const fn is_link_local(self) -> bool {
        self.0 & 0xf0ff_ffff_ffff == 0xc2_8001
    }
}

/// A frame's bytes, from its Ethernet header on.
pub trait Frame: Copy {
    /// `None` past its end.
    fn bytes<const N: usize>(self, offset: u32) -> Option<[u8; N]>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ethernet {
    pub destination: MacAddr,
    pub source: MacAddr,
    pub kind: u16,
}

impl Ethernet {
    #[inline(always)]
    pub fn of(frame: impl Frame) -> Option<Self> {
        let [a, b, c, d, e, f, g, h, i, j, k, l, high, low] = frame.bytes(0)?;
        Some(Self {
            destination: MacAddr::new([a, b, c, d, e, f]),
            source: MacAddr::new([g, h, i, j, k, l]),
            kind: u16::from_be_bytes([high, low]),
        })
    }

    #[inline(always)]
    pub(super) fn is_tagged(&self) -> bool {
        self.kind == VLAN_TYPES[0] || self.kind == VLAN_TYPES[1] || self.kind == VLAN_TYPES[2]
    }
}

/// What becomes of a frame that came in on a pod's own member.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum IngressVerdict {
    Deliver,
    /// It is about the link, as LLDP is, and stays on the member.
    Leave,
    Drop(BondDropReason),
}
