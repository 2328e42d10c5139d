//! What a broadcast or multicast frame is about, which decides who on an uplink needs it.

use super::frame::{Ethernet, Frame, MacAddr};
use crate::wire::{ARP, ETHERNET, ICMPV6, IPV4, IPV6};

const RARP: u16 = 0x8035;
/// ARP's first four bytes, for IPv4 over Ethernet.
const ARP_FOR_IPV4: [u8; 4] = [0, 1, 8, 0];
const ARP_REQUEST: [u8; 4] = [6, 4, 0, 1];
const ARP_SENDER_MAC: u32 = ETHERNET + 8;
const ARP_SENDER: u32 = ETHERNET + 14;
const ARP_TARGET: u32 = ETHERNET + 24;

/// ff02::16. After a failover every pod reports there at once.
const MLD_ROUTERS: MacAddr = MacAddr::new([0x33, 0x33, 0, 0, 0, 0x16]);
const IGMP: u8 = 2;
const HOP_BY_HOP: u8 = 0;
const NEIGHBOUR_SOLICITATION: u8 = 135;
const NEIGHBOUR_ADVERTISEMENT: u8 = 136;
const IPV4_PROTOCOL: u32 = ETHERNET + 9;
const IPV6_NEXT_HEADER: u32 = ETHERNET + 6;
const IPV6_DESTINATION: u32 = ETHERNET + 24;
const ICMPV6_TYPE: u32 = ETHERNET + 40;
/// In a neighbour solicitation or advertisement.
pub const ND_CHECKSUM: u32 = ICMPV6_TYPE + 2;
const ND_TARGET: u32 = ICMPV6_TYPE + 8;
const ND_FIRST_OPTION: u32 = ICMPV6_TYPE + 24;

/// What the port's neighbour timer asks for: the address that RFC 7600 sets aside as a dummy.
pub const TIMER_ADDRESS: [u8; 4] = [192, 0, 0, 8];

/// Something that a pod can listen for: a multicast MAC, or an IPv4 address. An IPv6 address
/// is known by its solicited-node MAC, to which its solicitations are sent. Never 0 or 1.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ListenKey(pub(super) u64);

impl ListenKey {
    #[inline(always)]
    pub const fn ipv4(address: [u8; 4]) -> Self {
        Self(1 << 48 | u32::from_ne_bytes(address) as u64)
    }

    /// From the address's last three bytes.
    #[inline(always)]
    pub const fn ipv6([a, b, c]: [u8; 3]) -> Self {
        Self(MacAddr::new([0x33, 0x33, 0xff, a, b, c]).0)
    }

    /// `None` for a MAC that is not filtered: one that is no IP group's, that of all IPv6 nodes,
    /// or one of 224.0.0.0/24, whose members need not report.
    #[inline(always)]
    pub const fn group(address: MacAddr) -> Option<Self> {
        match address.octets() {
            [1, 0, 0x5e, 0, 0, _] | [0x33, 0x33, 0, 0, 0, 1] => None,
            [1, 0, 0x5e, ..] | [0x33, 0x33, ..] => Some(Self(address.0)),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TopicKind {
    /// Nothing says who needs it.
    General = 0,
    /// It asks who has an address.
    Solicitation = 1,
    /// It says where an address is, unasked.
    Announcement = 2,
    /// It is for the members of a multicast group.
    Group = 3,
    /// It is for switches and routers, as reverse ARP and MLD reports are.
    Switches = 4,
}

/// A [`TopicKind`] and a [`ListenKey`] in one word, which BPF functions can pass.
#[derive(Debug, Clone, Copy, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Topic(pub u64);

impl Topic {
    pub const GENERAL: Self = Self(0);
    const KIND: u32 = 56;

    #[inline(always)]
    pub const fn new(kind: TopicKind, key: ListenKey) -> Self {
        Self((kind as u64) << Self::KIND | key.0)
    }

    /// For a frame to a group address, whose VLAN tag has been taken off.
    #[inline(always)]
    pub fn of(header: &Ethernet, frame: impl Frame) -> Self {
        Self::read(header, frame).unwrap_or(Self::GENERAL)
    }

    #[inline(always)]
    fn read(header: &Ethernet, frame: impl Frame) -> Option<Self> {
        match header.kind {
            RARP => Some(Self::new(TopicKind::Switches, ListenKey(0))),
            ARP if frame.bytes(ETHERNET)? == ARP_FOR_IPV4 => {
                let (sender, target) = (frame.bytes(ARP_SENDER)?, frame.bytes(ARP_TARGET)?);
                let (sender, target) = (ListenKey::ipv4(sender), ListenKey::ipv4(target));
                Some(if sender != target && frame.bytes(ETHERNET + 4)? == ARP_REQUEST {
                    Self::new(TopicKind::Solicitation, target)
                } else {
                    Self::new(TopicKind::Announcement, sender)
                })
            }
            IPV6 => match icmpv6_type(frame) {
                Some(NEIGHBOUR_SOLICITATION) => {
                    Some(Self::new(TopicKind::Solicitation, ipv6_at(frame, ND_TARGET)?))
                }
                Some(NEIGHBOUR_ADVERTISEMENT) => {
                    Some(Self::new(TopicKind::Announcement, ipv6_at(frame, ND_TARGET)?))
                }
                _ if header.destination == MLD_ROUTERS => {
                    Some(Self::new(TopicKind::Switches, ListenKey(MLD_ROUTERS.0)))
                }
                _ => Some(Self::new(TopicKind::Group, ListenKey::group(header.destination)?)),
            },
            IPV4 => Some(Self::new(TopicKind::Group, ListenKey::group(header.destination)?)),
            _ => None,
        }
    }

    #[inline(always)]
    pub const fn kind(self) -> TopicKind {
        match self.0 >> Self::KIND {
            1 => TopicKind::Solicitation,
            2 => TopicKind::Announcement,
            3 => TopicKind::Group,
            4 => TopicKind::Switches,
            _ => TopicKind::General,
        }
    }

    #[inline(always)]
    pub const fn key(self) -> ListenKey {
        ListenKey(self.0 & ((1 << Self::KIND) - 1))
    }
}

/// The neighbour that a pod will have in its cache, since it sends it this question or answer.
#[inline(always)]
pub fn neighbour_of(header: &Ethernet, frame: impl Frame) -> Option<ListenKey> {
    match header.kind {
        ARP => frame.bytes(ARP_TARGET).map(ListenKey::ipv4),
        IPV6 => match icmpv6_type(frame)? {
            NEIGHBOUR_SOLICITATION => ipv6_at(frame, ND_TARGET),
            NEIGHBOUR_ADVERTISEMENT => ipv6_at(frame, IPV6_DESTINATION),
            _ => None,
        },
        _ => None,
    }
}

/// Whether the frame is IGMP, or may be MLD.
#[inline(always)]
pub fn is_group_report(header: &Ethernet, frame: impl Frame) -> bool {
    header.destination.is_group()
        && match header.kind {
            IPV4 => frame.bytes(IPV4_PROTOCOL) == Some([IGMP]),
            IPV6 => frame.bytes(IPV6_NEXT_HEADER) == Some([HOP_BY_HOP]),
            _ => false,
        }
}

/// Where ARP or neighbour discovery repeats the frame's source address.
#[inline(always)]
pub fn repeated_source(header: &Ethernet, frame: impl Frame) -> Option<u32> {
    let offset = match header.kind {
        ARP => ARP_SENDER_MAC,
        IPV6 if matches!(icmpv6_type(frame)?, NEIGHBOUR_SOLICITATION | NEIGHBOUR_ADVERTISEMENT) => {
            ND_FIRST_OPTION + 2
        }
        _ => return None,
    };
    (MacAddr::new(frame.bytes(offset)?) == header.source).then_some(offset)
}

/// For an ARP frame.
#[inline(always)]
pub fn asks_for_timer_address(frame: impl Frame) -> bool {
    frame.bytes(ARP_TARGET).map(ListenKey::ipv4) == Some(ListenKey::ipv4(TIMER_ADDRESS))
}

#[inline(always)]
fn icmpv6_type(frame: impl Frame) -> Option<u8> {
    if frame.bytes(IPV6_NEXT_HEADER)? != [ICMPV6] {
        return None;
    }
    frame.bytes(ICMPV6_TYPE).map(|[kind]| kind)
}

#[inline(always)]
fn ipv6_at(frame: impl Frame, offset: u32) -> Option<ListenKey> {
    frame.bytes(offset + 13).map(ListenKey::ipv6)
}
