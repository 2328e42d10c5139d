//! What a bond does with one frame, for TC and XDP alike.

use bytemuck::{Pod, Zeroable};

use super::{Bond, Discard, Port, Seat, Trait};

const ARP: u16 = 0x0806;
const IPV6: u16 = 0x86dd;
const VLAN_TYPES: [u16; 3] = [0x8100, 0x88a8, 0x9100];
const HEADER_LEN: u32 = 14;
const TAG_LEN: u32 = 4;

/// A neighbour solicitation that probes a member comes from this prefix and
/// the member's probe address.
pub const PROBE_PREFIX: [u8; 10] = [0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0x57, 0x45];

/// An Ethernet address as a number, with its first byte lowest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(transparent)]
pub struct Address(pub u64);

impl Address {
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
    pub destination: Address,
    pub source: Address,
    pub kind: u16,
}

impl Ethernet {
    #[inline(always)]
    pub fn of(frame: impl Frame) -> Option<Self> {
        let [a, b, c, d, e, f, g, h, i, j, k, l, high, low] = frame.bytes(0)?;
        Some(Self {
            destination: Address::new([a, b, c, d, e, f]),
            source: Address::new([g, h, i, j, k, l]),
            kind: u16::from_be_bytes([high, low]),
        })
    }

    #[inline(always)]
    fn is_tagged(&self) -> bool {
        self.kind == VLAN_TYPES[0] || self.kind == VLAN_TYPES[1] || self.kind == VLAN_TYPES[2]
    }
}

/// What becomes of a frame that came in on a pod's own member.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Arrival {
    Deliver,
    /// It is about the link, as LLDP is, and stays on the member.
    Leave,
    Drop(Discard),
}

impl Bond {
    /// Whether one of the members sends under `address`.
    #[inline(always)]
    pub fn is_own(&self, address: Address) -> bool {
        // An empty seat holds 0.
        address.0 != 0
            && (self.members.iter()).any(|member| {
                member.address.get() == address.0 || member.probe_address.get() == address.0
            })
    }

    /// The clock is read only for a member that is not active.
    #[inline(always)]
    pub fn takes_unicast(&self, seat: Seat, now_nanos: impl FnOnce() -> u64) -> bool {
        let choice = self.choice();
        choice.active() == Some(seat)
            || (choice.previous() == Some(seat)
                && choice.reason().is_planned()
                && now_nanos() < self.grace_ends.get())
    }

    #[inline(always)]
    pub fn arrival(&self, seat: Seat, header: &Ethernet, now: impl FnOnce() -> u64) -> Arrival {
        let is_taken = if !header.destination.is_group() {
            self.takes_unicast(seat, now)
        } else if header.destination.is_link_local() {
            return Arrival::Leave;
        } else if self.is_own(header.source) {
            return Arrival::Drop(Discard::Echo);
        } else {
            self.choice().active() == Some(seat)
        };
        if is_taken || self.has(Trait::AllActive) {
            Arrival::Deliver
        } else {
            Arrival::Drop(Discard::Standby)
        }
    }

    /// Counts a reply to the member's probes, and says whether it was one.
    #[inline(always)]
    pub fn take_reply(&self, seat: Seat, header: &Ethernet, frame: impl Frame) -> bool {
        let member = self.member(seat);
        let is_reply = self.has(Trait::Probes)
            && header.destination.0 == member.probe_address.get()
            && self.is_reply(header, frame) == Some(true);
        if is_reply {
            member.replies.add(1);
        }
        is_reply
    }

    #[inline(always)]
    fn is_reply(&self, header: &Ethernet, frame: impl Frame) -> Option<bool> {
        // TC never sees the outer tag, and XDP does unless the NIC strips it.
        let (kind, start) = if header.is_tagged() {
            (u16::from_be_bytes(frame.bytes(HEADER_LEN + 2)?), HEADER_LEN + TAG_LEN)
        } else {
            (header.kind, HEADER_LEN)
        };
        let number = |offset| frame.bytes(start + offset).map(u32::from_be_bytes);
        Some(match kind {
            // A reply to 0.0.0.0, from a target: the pod may ask about others.
            ARP => {
                let sender = u64::from(number(14)?);
                number(4)? == 0x0604_0002
                    && number(24)? == 0
                    && sender != 0
                    && self.targets.iter().any(|target| target.get() == sender)
            }
            // Nobody but a target knows this destination.
            IPV6 => {
                let [a, b, c, d, .., y, z] = PROBE_PREFIX;
                let [e, f, ..] = header.destination.octets();
                number(24)? == u32::from_be_bytes([a, b, c, d])
                    && number(32)? == u32::from_be_bytes([y, z, e, f])
            }
            _ => false,
        })
    }
}

impl Port {
    /// Why a pod on an uplink may not send this frame. `has_tag` is for a tag
    /// that the kernel has already taken out of the bytes.
    #[inline(always)]
    pub fn objection(&self, header: &Ethernet, has_tag: bool) -> Option<Discard> {
        if has_tag || header.is_tagged() {
            Some(Discard::Tagged)
        } else if header.source.0 != self.address.get() {
            Some(Discard::Spoofed)
        } else if header.destination.is_link_local() {
            Some(Discard::Control)
        } else {
            None
        }
    }
}
