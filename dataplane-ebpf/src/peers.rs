//! Looking up a packet's peer: among its attachment's exempt subnets, and in the peer groups.

use aya_ebpf::bindings::__sk_buff;
use weir_dataplane::{
    Direction,
    maps::{Flags, Slot, Subnet},
    wire::Network,
};

use crate::{maps, skb::Skb};

/// For a packet that travels in `direction`.
#[inline(always)]
pub fn is_unshaped(skb: Skb, slot: Slot, direction: Direction) -> bool {
    weir_is_unshaped(skb.raw(), slot.0, (direction == Direction::Egress).into()) != 0
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_is_unshaped(ctx: *mut __sk_buff, slot: u32, is_destination: u32) -> u32 {
    peer(Skb::from_raw(ctx), Slot(slot), is_destination).is_some_and(maps::is_unshaped).into()
}

/// Counts a packet that has passed as exempt if it is, and in its peer's group.
#[inline(always)]
pub fn count(skb: Skb, slot: Slot, direction: Direction, bytes: u32, flags: Flags) {
    weir_count_peer(skb.raw(), slot.0, direction as u32, bytes, flags.bits());
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_count_peer(
    ctx: *mut __sk_buff,
    slot: u32,
    direction: u32,
    bytes: u32,
    flags: u32,
) -> u32 {
    let (skb, slot, flags) = (Skb::from_raw(ctx), Slot(slot), Flags::from_bits_retain(flags));
    let (direction, bytes) = (Direction::from_index(direction), u64::from(bytes));
    if flags.contains(Flags::UNSHAPED) && is_unshaped(skb, slot, direction) {
        maps::count_optional(slot, direction, |counters| counters.exempt_bytes += bytes);
    }
    if flags.contains(Flags::PEER_GROUPS) {
        let is_destination = (direction == Direction::Egress).into();
        let group = peer(skb, Slot(0), is_destination).map_or(0, maps::peer_group);
        maps::count_optional(slot, direction, |counters| {
            if let Some(count) = counters.peer_bytes.get_mut(group) {
                *count += bytes;
            }
        });
    }
    core::hint::black_box(0)
}

#[inline(always)]
fn peer(skb: Skb, slot: Slot, is_destination: u32) -> Option<Subnet> {
    let (ip_version, address) = match skb.network() {
        Network::Ipv4 => {
            let [a, b, c, d] = skb.network_bytes(12 + 4 * is_destination)?;
            (4, [a, b, c, d, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0])
        }
        Network::Ipv6 => (6, skb.network_bytes(8 + 16 * is_destination)?),
        Network::Other => return None,
    };
    Some(Subnet { slot, ip_version, address })
}
