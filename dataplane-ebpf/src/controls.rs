//! Holding an attachment to its packet and connection rates, and setting its DSCP.

use aya_ebpf::bindings::__sk_buff;
use weir_dataplane::{
    Direction,
    controls::{Kind, Verdict},
    maps::Slot,
    time::Instant,
    wire::Network,
};

use crate::{
    maps,
    skb::{self, Skb},
};

/// False means drop it.
#[inline(always)]
pub fn apply(skb: Skb, slot: Slot, direction: Direction, segments: u32) -> bool {
    weir_control(skb.raw(), slot.0, direction as u32, segments) != 0
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_control(ctx: *mut __sk_buff, slot: u32, direction: u32, segments: u32) -> u32 {
    let (skb, slot, direction) = (Skb::from_raw(ctx), Slot(slot), Direction::from_index(direction));
    let Some(controls) = maps::controls(slot, direction).filter(|_| !maps::bypassed()) else {
        return 1;
    };
    let kind = match weir_control_kind(ctx) {
        // Only a pod that forges packets hides their flags. A NIC may leave them in a page.
        Kind::Hidden if direction == Direction::Egress => Kind::Opening,
        kind => kind,
    };
    let (now, count) = (Instant::from_nanos(skb::monotonic_nanos()), u64::from(segments));
    match controls.decide(kind, segments, now) {
        Verdict::OverPacketRate => {
            maps::count_optional(slot, direction, |it| it.over_packet_rate += count)
        }
        Verdict::OverConnectionRate => {
            maps::count_optional(slot, direction, |it| it.over_connection_rate += count);
        }
        Verdict::Pass => {
            let network = skb.network();
            if controls.config.has_dscp() && kind != Kind::Neighbour && network != Network::Other {
                skb.rewrite_ip_start(|first| controls.config.marked(network, first));
            }
            return 1;
        }
    }
    0
}

/// On its own, so that the header walk does not multiply the verifier's paths through the caller.
#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_control_kind(ctx: *mut __sk_buff) -> Kind {
    let skb = Skb::from_raw(ctx);
    Kind::of(u16::from_be(skb.protocol() as u16), &skb)
}
