//! Knowing which of a pod's flows stay on the node.
//!
//! A pod's packet is paced before the node routes it, and its address may be a Service's or the
//! node's own, behind which anything can be. But where a packet for the pod came in is known. So
//! a flow counts as local while the last packet of its other direction was.

use core::hint::black_box;

use crate::{
    Direction,
    cell::Racy,
    tcp::Headers,
    wire::{ICMP, ICMPV6, Network, SCTP, TCP, UDP},
};

/// With [`WAYS`], the most that keeps a table in one 4 KiB allocation.
const SETS: usize = 120;
const WAYS: usize = 4;
/// An entry has a flow's hash in its upper bits, and in these when it was last confirmed.
const TIME_MASK: u64 = (1 << 24) - 1;
/// In units of 2^30 ns. Connection tracking keeps a flow on its way for at least 30 s.
const LIFETIME: u64 = 20;

/// The other end of a flow, the same in both directions.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Peer {
    /// In network byte order. IPv4 is mapped into IPv6.
    pub address: [u32; 4],
    /// The protocol and both ports, if it has any.
    transport: u64,
}

impl Peer {
    /// `None` unless the packet is IP.
    #[inline(always)]
    pub fn parse(
        network: Network,
        direction: Direction,
        packet: &(impl Headers + ?Sized),
    ) -> Option<Self> {
        let is_sent = direction == Direction::Egress;
        let (address, protocol, offset) = match network {
            Network::Ipv4 => {
                let [first, fragment, protocol, source, destination] = packet.words(0)?;
                let address = if is_sent { destination } else { source };
                let is_fragment = u32::from_be(fragment) & 0x3fff != 0;
                let protocol = if is_fragment { 0 } else { (u32::from_be(protocol) >> 16) as u8 };
                let offset = (u32::from_be(first) >> 24 & 0xf) * 4;
                ([0, 0, 0xffff_u32.to_be(), address], protocol, offset)
            }
            Network::Ipv6 => (packet.words(8 + 16 * u32::from(is_sent))?, packet.byte(6)?, 40),
            Network::Other => return None,
        };
        let mut ports = 0;
        if matches!(protocol, TCP | UDP | SCTP) {
            [ports] = packet.words(offset)?;
        }
        let ports = ports.rotate_left(16 * u32::from(is_sent));
        Some(Self { address, transport: u64::from(protocol) << 32 | u64::from(ports) })
    }

    /// A Service picks a backend by the ports. So where a fragment has come from, or anything else
    /// that hides them, says nothing of where the next will go.
    #[inline(always)]
    const fn is_one_flow(&self) -> bool {
        matches!((self.transport >> 32) as u8, TCP | UDP | SCTP | ICMP | ICMPV6)
    }
}

/// One attachment's flows with a peer on the node.
#[repr(C)]
pub struct LocalFlows {
    /// The agent draws it, so that a pod cannot make a remote flow pass for a local one.
    seed: u64,
    sets: [[Racy<u64>; WAYS]; SETS],
}

crate::abi::assert_layout!(LocalFlows, 3848, { seed: 0, sets: 8 });

#[inline(always)]
const fn time_of(nanos: u64) -> u64 {
    nanos >> 30 & TIME_MASK
}

#[inline(always)]
const fn age(entry: u64, nanos: u64) -> u64 {
    time_of(nanos).wrapping_sub(entry) & TIME_MASK
}

impl LocalFlows {
    #[cfg(not(target_arch = "bpf"))]
    pub fn new(seed: u64) -> Self {
        Self { seed, sets: core::array::from_fn(|_| Default::default()) }
    }

    /// The peer's set, and its entry without a time.
    #[inline(always)]
    fn place(&self, peer: &Peer) -> (&[Racy<u64>; WAYS], u64) {
        let [a, b, c, d] = peer.address.map(u64::from);
        let mut hash = self.seed;
        for word in [a << 32 | b, c << 32 | d, peer.transport, self.seed] {
            hash = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            hash ^= hash >> 29;
        }
        // The verifier must see the bound, which the compiler knows without it.
        let index = black_box(((hash & 0xffff) * SETS as u64) >> 16) as usize;
        (&self.sets[index.min(SETS - 1)], hash & !TIME_MASK | 1 << 63)
    }

    /// `nanos` reads the clock, which a remote flow does not need.
    #[inline(always)]
    pub fn contains(&self, peer: &Peer, nanos: impl FnOnce() -> u64) -> bool {
        let (set, key) = self.place(peer);
        let found = set.iter().map(Racy::get).find(|entry| entry & !TIME_MASK == key);
        found.is_some_and(|entry| age(entry, nanos()) <= LIFETIME)
    }

    /// Notes where a packet from `peer` has come from. A new flow takes the oldest entry.
    #[inline(always)]
    pub fn learn(&self, peer: &Peer, is_local: bool, nanos: u64) {
        let (set, key) = self.place(peer);
        let wanted = if is_local { key | time_of(nanos) } else { 0 };
        // The age and the way in one number, so that `max` picks both.
        let mut oldest = 0;
        for (way, entry) in set.iter().enumerate() {
            let found = entry.get();
            if found & !TIME_MASK == key {
                // Most packets leave the cache line as it is.
                if found != wanted {
                    entry.set(wanted);
                }
                return;
            }
            let age = age(found, nanos) | (!found >> 63) << 24;
            oldest = oldest.max(age * WAYS as u64 + way as u64);
        }
        if is_local && peer.is_one_flow() {
            set[black_box(oldest) as usize % WAYS].set(wanted);
        }
    }
}
