//! Telling traffic that stays on the node from traffic that crosses its link.

use core::hint::black_box;

use aya_ebpf::bindings::__sk_buff;
use weir_dataplane::{
    Direction,
    maps::{Flags, Slot},
    sharing::{LocalFlows, Peer},
};

use super::maps;
use crate::{
    bond,
    skb::{self, Skb},
};

/// Whether the other end of a packet that travels in `direction` is on this node.
#[inline(always)]
pub fn is_local(skb: Skb, slot: Slot, direction: Direction, flags: Flags) -> bool {
    let is_on_uplink = flags.intersects(Flags::ON_UPLINK);
    weir_is_local(skb.raw(), slot.0, direction as u32, is_on_uplink.into()) != 0
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_is_local(
    ctx: *mut __sk_buff,
    slot: u32,
    direction: u32,
    is_on_uplink: u32,
) -> u32 {
    let (skb, slot) = (Skb::from_raw(ctx), Slot(slot));
    let direction = Direction::from_index(direction);
    if is_on_uplink != 0 {
        return bond::has_local_peer(skb, slot, direction).into();
    }
    let Some(peer) = Peer::parse(skb.network(), direction, &skb) else { return 0 };
    let is_known = |flows: &LocalFlows| flows.contains(&peer, skb::monotonic_nanos);
    (maps::is_local_address(peer.address) || maps::local_flows(slot).is_some_and(is_known)).into()
}

/// For a packet that is about to enter the pod, while it is known where it has come from.
#[inline(always)]
pub fn learn(skb: Skb, slot: Slot) {
    weir_learn(skb.raw(), slot.0);
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_learn(ctx: *mut __sk_buff, slot: u32) -> u32 {
    let skb = Skb::from_raw(ctx);
    let Some(flows) = maps::local_flows(Slot(slot)) else { return 0 };
    let Some(peer) = Peer::parse(skb.network(), Direction::Ingress, &skb) else { return 0 };
    // What the node itself sends has come in by no link.
    let link = skb.ingress_ifindex();
    if link != 0 && !maps::is_local_link(link) {
        flows.learn(&peer, false, 0);
    } else if !maps::is_local_address(peer.address) {
        flows.learn(&peer, true, skb::monotonic_nanos());
    }
    black_box(0)
}
