//! Limits on packets and on new connections, and the DSCP.

use bytemuck::{Pod, Zeroable};

use crate::{
    shaper::Clock,
    tcp::{self, Headers},
    time::{Instant, Ticks},
    wire::{ARP, ICMPV6, Network, TCP},
};

/// What an idle clock lets through at once. It adds 4% to the first second.
const BURST: Ticks = Ticks::from_millis(40);
/// The burst at a low rate. A client often opens a few connections together.
const LEAST_BURST: i64 = 4;
/// ARP and neighbour discovery get at least this many packets a second.
const LEAST_NEIGHBOUR_RATE: u64 = 1000;
/// No charge puts a clock further ahead: it is over 65,536 segments at one a second.
const MAX_LEAD: Ticks = Ticks::from_millis(100_000_000);

/// IPv6 extension headers that are followed.
const MAX_EXTENSIONS: usize = 4;

/// So many events a second. The default is no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Quota {
    interval: Ticks,
    burst: Ticks,
}

impl Quota {
    pub fn new(per_second: Option<u64>) -> Self {
        let Some(per_second) = per_second else { return Self::default() };
        let interval = Ticks::of_bits(1, per_second);
        Self { interval, burst: BURST.max(interval.times(LEAST_BURST - 1)) }
    }

    /// A GSO packet passes whole, and the clock then makes up for its segments.
    #[inline(always)]
    fn admit(&self, clock: &Clock, count: u32, now: Instant) -> bool {
        self.interval == Ticks::ZERO
            || clock.admit(
                now,
                self.interval.times(count.into()),
                self.burst,
                Ticks::ZERO,
                MAX_LEAD,
            )
    }
}

/// One direction's settings. The default does nothing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct ControlConfig {
    packets: Quota,
    connections: Quota,
    neighbours: Quota,
    /// One more than the DSCP, or 0.
    dscp: u64,
}

impl ControlConfig {
    pub fn new(packets: Option<u64>, connections: Option<u64>, dscp: Option<u8>) -> Self {
        Self {
            packets: Quota::new(packets),
            connections: Quota::new(connections),
            neighbours: Quota::new(packets.map(|rate| rate.max(LEAST_NEIGHBOUR_RATE))),
            dscp: dscp.map_or(0, |dscp| u64::from(dscp) + 1),
        }
    }

    pub fn is_set(&self) -> bool {
        *self != Self::default()
    }

    #[inline(always)]
    pub const fn has_dscp(&self) -> bool {
        self.dscp != 0
    }

    /// The first 16 bits of an IP header, with the DSCP in them and the ECN bits as they were.
    #[inline(always)]
    pub const fn marked(&self, network: Network, first: u16) -> u16 {
        let shift = if matches!(network, Network::Ipv4) { 2 } else { 6 };
        first & !(0x3f << shift) | (self.dscp.wrapping_sub(1) as u16 & 0x3f) << shift
    }
}

/// One direction's settings and clocks. The agent replaces it whole, with idle clocks.
#[cfg_attr(not(target_arch = "bpf"), derive(Debug, Default))]
#[repr(C)]
pub struct Controls {
    pub config: ControlConfig,
    packets: Clock,
    connections: Clock,
    /// A clock of their own, so that no flood keeps a pod from its neighbours.
    neighbours: Clock,
}

crate::abi::assert_layout!(Controls, 80, { config: 0, packets: 56, connections: 64, neighbours: 72 });

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Verdict {
    Pass,
    OverPacketRate,
    OverConnectionRate,
}

impl Controls {
    #[inline(always)]
    pub fn decide(&self, kind: Kind, segments: u32, now: Instant) -> Verdict {
        let config = &self.config;
        let may_open = matches!(kind, Kind::Opening | Kind::Hidden);
        if may_open && !config.connections.admit(&self.connections, segments, now) {
            return Verdict::OverConnectionRate;
        }
        let fits = match kind {
            Kind::Neighbour => config.neighbours.admit(&self.neighbours, segments, now),
            _ => config.packets.admit(&self.packets, segments, now),
        };
        if fits { Verdict::Pass } else { Verdict::OverPacketRate }
    }
}

/// What the controls make of a packet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Kind {
    Other,
    /// A SYN with no ACK.
    Opening,
    /// ARP, or IPv6's neighbour discovery and the listener reports that it needs.
    Neighbour,
    /// It may be TCP, but its flags are out of sight. So it counts as a new connection.
    Hidden,
}

impl Kind {
    #[inline(always)]
    pub fn of(ether_type: u16, packet: &(impl Headers + ?Sized)) -> Self {
        match Network::of(ether_type) {
            Network::Ipv4 => Self::of_ipv4(packet).unwrap_or(Self::Hidden),
            Network::Ipv6 => Self::of_ipv6(packet).unwrap_or(Self::Hidden),
            Network::Other if ether_type == ARP => Self::Neighbour,
            Network::Other => Self::Other,
        }
    }

    #[inline(always)]
    fn of_ipv4(packet: &(impl Headers + ?Sized)) -> Option<Self> {
        let [first, fragment, protocol] = packet.words(0)?.map(u32::from_be);
        if (protocol >> 16) as u8 != TCP || fragment & 0x1fff != 0 {
            return Some(Self::Other);
        }
        Self::of_tcp(packet, (first >> 24 & 0xf) * 4)
    }

    #[inline(always)]
    fn of_ipv6(packet: &(impl Headers + ?Sized)) -> Option<Self> {
        let (mut offset, mut next) = (40, packet.byte(6)?);
        for _ in 0..=MAX_EXTENSIONS {
            if next == TCP {
                return Self::of_tcp(packet, offset);
            }
            if !matches!(next, ICMPV6 | 0 | 43 | 44 | 51 | 60) {
                return Some(Self::Other);
            }
            let [word] = packet.words(offset)?.map(u32::from_be);
            let (first, len) = ((word >> 24) as u8, word >> 16 & 0xff);
            offset += match next {
                ICMPV6 => return Self::of_icmpv6(packet, first),
                // Only the first fragment has the TCP header.
                44 if word & 0xfff8 != 0 => return Some(Self::Other),
                44 => 8,
                51 => (len + 2) * 4,
                _ => (len + 1) * 8,
            };
            next = first;
        }
        None
    }

    /// What has come through a router is no neighbour's, or any host could use up their allowance.
    #[inline(always)]
    fn of_icmpv6(packet: &(impl Headers + ?Sized), kind: u8) -> Option<Self> {
        const HOP_LIMIT: u32 = 7;
        const DESTINATION: u32 = 24;
        let is_neighbours = match kind {
            133..=137 => packet.byte(HOP_LIMIT)? == 255,
            130..=132 | 143 => packet.byte(HOP_LIMIT)? == 1 && packet.byte(DESTINATION)? == 0xff,
            _ => false,
        };
        Some(if is_neighbours { Self::Neighbour } else { Self::Other })
    }

    #[inline(always)]
    fn of_tcp(packet: &(impl Headers + ?Sized), offset: u32) -> Option<Self> {
        let flags = tcp::Flags::from_bits_truncate(packet.byte(offset + 13)?);
        let is_opening = flags & (tcp::Flags::SYN | tcp::Flags::ACK) == tcp::Flags::SYN;
        Some(if is_opening { Self::Opening } else { Self::Other })
    }
}
