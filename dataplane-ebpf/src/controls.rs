//! Holding an attachment to its packet and connection rates, and setting its DSCP.

use aya_ebpf::bindings::__sk_buff;
use weir_dataplane::{
    Direction,
    controls::{Kind, Verdict},
    maps::{DropReason, Slot},
    time::Instant,
    wire::{Network, Size},
};

use crate::{
    maps,
    skb::{self, Skb},
};

/// Room for IPv6 with a long routing header, and TCP.
const HEADER_BYTES: u32 = 512;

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
    if direction == Direction::Egress && skb.has_priority_tag_over_another() {
        // The node would take off both and route what they hide, which no control has seen.
        maps::count_drop(
            slot,
            direction,
            DropReason::Backstop,
            Size { bytes: skb.len(), segments },
        );
        return 0;
    }
    let mut kind = weir_control_kind(ctx);
    // A packet socket or a NIC may leave the headers in a page.
    if kind == Kind::Hidden {
        skb.pull(HEADER_BYTES);
        kind = weir_control_kind(ctx);
    }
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
            if controls.config.has_dscp()
                && network != Network::Other
                && !(kind == Kind::Neighbour && stays_on_link(skb))
            {
                skb.rewrite_ip_start(|first| controls.config.marked(network, first));
            }
            return 1;
        }
    }
    0
}

/// Whether an IPv6 packet is for a link-local address or group.
#[inline(always)]
fn stays_on_link(skb: Skb) -> bool {
    matches!(skb.network_bytes(24), Some([0xfe, 0x80] | [0xff, 0x02]))
}

/// On its own, so that the header walk does not multiply the verifier's paths through the caller.
#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_control_kind(ctx: *mut __sk_buff) -> Kind {
    let skb = Skb::from_raw(ctx);
    Kind::of(u16::from_be(skb.protocol() as u16), &skb)
}
