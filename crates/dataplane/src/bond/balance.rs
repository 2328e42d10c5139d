//! `balance-xor`: which member a flow takes.

use super::{
    BondFlags, MAX_MEMBERS,
    frame::{Ethernet, Frame},
    state::{MemberIndex, MemberMask},
};
use crate::wire::{IPV4, IPV6, SCTP, TCP, UDP};

/// Their headers start with the two ports.
const WITH_PORTS: [u8; 3] = [TCP, UDP, SCTP];
/// IPv4's "more fragments" and the fragment's offset.
const FRAGMENT: u32 = 0x3fff;

/// The members that a bond is configured with, in order: their count in the low byte, and then
/// four bits for each.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct MemberOrder(pub u64);

impl MemberOrder {
    /// A flow's own member is its hash modulo the count, as in the kernel's bond. While that one
    /// is not `in_use`, the flow takes the next in an order that depends on its hash alone. So a
    /// member that leaves or returns moves no flow but its own.
    #[inline(always)]
    pub fn choose(self, hash: u32, in_use: MemberMask) -> Option<MemberIndex> {
        let place = hash.checked_rem(u32::from(self.0 as u8)).unwrap_or(0) % MAX_MEMBERS as u32;
        let own = MemberIndex::wrapping((self.0 >> (8 + 4 * place)) as u8);
        if in_use.has(own) {
            return Some(own);
        }
        let [start, step, ..] = mix(hash).to_be_bytes();
        // An odd step reaches every member.
        let turn =
            |count: u8| MemberIndex::wrapping(start.wrapping_add(count.wrapping_mul(step | 1)));
        (0..MAX_MEMBERS as u8).map(turn).find(|member| in_use.has(*member))
    }
}

impl FromIterator<MemberIndex> for MemberOrder {
    fn from_iter<I: IntoIterator<Item = MemberIndex>>(members: I) -> Self {
        let mut word = 0;
        for (place, member) in members.into_iter().take(MAX_MEMBERS).enumerate() {
            word += 1 + ((member.get() as u64) << (8 + 4 * place));
        }
        Self(word)
    }
}

/// The hash of `layer2`, or with `flags` that of `layer2+3` or `layer3+4`. It reads only the
/// headers: a socket's own hash changes when TCP times out, which would reorder the flow.
#[inline(always)]
pub fn flow_hash(flags: BondFlags, header: &Ethernet, frame: impl Frame) -> u32 {
    let last_bytes = (header.destination.0 ^ header.source.0) >> 40;
    let of_link = last_bytes as u32 ^ u32::from(header.kind.swap_bytes());
    if !flags.intersects(BondFlags::HASH_ADDRESSES | BondFlags::HASH_PORTS) {
        return of_link;
    }
    let Some((addresses, ports)) = addresses_and_ports(header, frame) else { return of_link };
    if flags.contains(BondFlags::HASH_PORTS) {
        return mix(mix(addresses) ^ ports);
    }
    let hash = of_link ^ addresses;
    let hash = hash ^ hash >> 16;
    hash ^ hash >> 8
}

/// Each folded into one word. The ports are 0 for every fragment, so that a datagram stays together.
#[inline(always)]
fn addresses_and_ports(header: &Ethernet, frame: impl Frame) -> Option<(u32, u32)> {
    let (kind, start) = header.payload(frame)?;
    let (addresses, protocol, length) = match kind {
        IPV4 => {
            let [first, second, third, source, destination] = frame.words(start)?;
            let is_whole = u32::from_be(second) & FRAGMENT == 0;
            let protocol = if is_whole { third.to_ne_bytes()[1] } else { 0 };
            (source ^ destination, protocol, u32::from(first.to_ne_bytes()[0] & 0xf) * 4)
        }
        IPV6 => {
            let [_, second, addresses @ ..] = frame.words::<10>(start)?;
            (addresses.iter().fold(0, |all, word| all ^ word), second.to_ne_bytes()[2], 40)
        }
        _ => return None,
    };
    let [tcp, udp, sctp] = WITH_PORTS;
    let has_ports = protocol == tcp || protocol == udp || protocol == sctp;
    let [ports] = if has_ports { frame.words(start + length)? } else { [0] };
    Some((addresses, ports))
}

/// Lets every bit of `value` change about half of the result's.
#[inline(always)]
pub(super) const fn mix(value: u32) -> u32 {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    let product = (value as u64).wrapping_mul(GOLDEN_RATIO);
    ((product ^ product >> 32).wrapping_mul(GOLDEN_RATIO) >> 32) as u32
}
