//! Asking the shaper about a packet that cannot skip the pacer.

use aya_ebpf::bindings::__sk_buff;
use weir_dataplane::{
    Direction,
    maps::Slot,
    shaper::{Packet, Release, Verdict},
    time::{Instant, Ticks},
    wire::Size,
};

use crate::{maps, skb::Skb, steering};

/// A [`Verdict`] in one register: the wait in nanoseconds, or one of the constants.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Outcome(u64);

impl Outcome {
    pub const SPARSE: Self = Self(u64::MAX);
    pub const DROPPED: Self = Self(u64::MAX - 1);

    #[inline(always)]
    pub fn wait_nanos(self) -> u64 {
        self.0
    }
}

/// Decides, and counts what was decided.
#[inline(always)]
pub fn decide(
    skb: Skb,
    slot: Slot,
    direction: Direction,
    size: Size,
    release: Release,
    nanos: u64,
) -> Outcome {
    let size = u64::from(size.segments) << 32 | u64::from(size.bytes);
    Outcome(match direction {
        Direction::Ingress => weir_decide_ingress(skb.raw(), slot.0, size, release, nanos),
        Direction::Egress => weir_decide_egress(skb.raw(), slot.0, size, release, nanos),
    })
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_decide_ingress(
    ctx: *mut __sk_buff,
    slot: u32,
    size: u64,
    release: Release,
    nanos: u64,
) -> u64 {
    ask(Skb::from_raw(ctx), Slot(slot), Direction::Ingress, size, release, nanos).0
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_decide_egress(
    ctx: *mut __sk_buff,
    slot: u32,
    size: u64,
    release: Release,
    nanos: u64,
) -> u64 {
    ask(Skb::from_raw(ctx), Slot(slot), Direction::Egress, size, release, nanos).0
}

#[inline(always)]
fn ask(
    skb: Skb,
    slot: Slot,
    direction: Direction,
    size: u64,
    release: Release,
    nanos: u64,
) -> Outcome {
    let Some(attachment) = maps::attachment(slot) else { return Outcome::SPARSE };
    let Some(state) = maps::state(slot, direction) else { return Outcome::SPARSE };
    let Some(flows) = maps::flows(slot, direction) else { return Outcome::SPARSE };
    let size = Size { bytes: size as u32, segments: (size >> 32) as u32 };
    let segments = u64::from(size.segments);
    let reading = match direction {
        Direction::Ingress => steering::receive(skb, slot, nanos),
        Direction::Egress => steering::read(skb),
    };
    let flow_hash = reading.flow_hash(skb.flow_hash());
    let packet = Packet { bytes: size.bytes, flow_hash, kind: reading.kind() };
    let mark = || {
        let marked = skb.mark_congestion();
        if marked {
            maps::count(slot, direction, |counters| counters.ecn_marked += segments);
        }
        marked
    };
    let config = &attachment.shapers[direction as usize];
    match config.decide(state, flows, packet, release, Instant::from_nanos(nanos), mark) {
        Verdict::Sparse => Outcome::SPARSE,
        Verdict::Bulk(wait) => {
            if wait > Ticks::ZERO {
                maps::count(slot, direction, |counters| counters.throttled += segments);
            }
            Outcome(wait.nanos())
        }
        Verdict::Drop(reason) => {
            maps::count_drop(slot, direction, reason, size);
            Outcome::DROPPED
        }
    }
}
