//! Ethernet frames, for TC and XDP alike.

use bytemuck::{Pod, Zeroable};

use super::BondDropReason;
use crate::wire::ETHERNET;

const VLAN_TYPES: [u16; 3] = [0x8100, 0x88a8, 0x9100];
const TAG_LEN: u32 = 4;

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
    fn read<T: Pod>(self, offset: u32) -> Option<T>;

    #[inline(always)]
    fn bytes<const N: usize>(self, offset: u32) -> Option<[u8; N]> {
        self.read(offset)
    }

    /// In the byte order of the wire.
    #[inline(always)]
    fn words<const N: usize>(self, offset: u32) -> Option<[u32; N]> {
        self.read(offset)
    }
}

#[cfg(not(target_arch = "bpf"))]
impl Frame for &[u8] {
    fn read<T: Pod>(self, offset: u32) -> Option<T> {
        self.get(offset as usize..)?.get(..size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }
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
        let [a, b, c, d, e, f, kind] = frame.read::<[u16; 7]>(0)?;
        let part = |bits: u16, shift: u32| u64::from(u16::from_le(bits)) << shift;
        Some(Self {
            destination: MacAddr(part(a, 0) | part(b, 16) | part(c, 32)),
            source: MacAddr(part(d, 0) | part(e, 16) | part(f, 32)),
            kind: u16::from_be(kind),
        })
    }

    /// The type and the offset of what the frame carries, behind one tag if it has any. TC never
    /// sees the outer tag, and XDP does unless the NIC strips it.
    #[inline(always)]
    pub(super) fn payload(&self, frame: impl Frame) -> Option<(u16, u32)> {
        Some(if self.is_tagged() {
            (u16::from_be_bytes(frame.bytes(ETHERNET + 2)?), ETHERNET + TAG_LEN)
        } else {
            (self.kind, ETHERNET)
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
