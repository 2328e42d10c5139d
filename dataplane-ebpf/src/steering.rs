//! What the shaping programs do with TCP headers. Each function is out of line, so that its
//! branches do not multiply the verifier's paths through the caller.

use core::hint::black_box;

use weir_dataplane::{
    Direction,
    maps::{Attachment, Slot},
    shaper::Kind,
    steering::Queue,
    tcp::{Flags, Segment, SynOptions},
    time::{Instant, Ticks},
};

use crate::{
    maps,
    skb::{self, Skb},
};

/// Lowers the receive window in what the pod sends. `is_lifted` says that the ingress limit
/// does not apply to this peer.
#[inline(never)]
pub fn steer(skb: Skb, slot: Slot, attachment: &Attachment, is_lifted: bool) {
    let Some(segment) = skb.tcp() else { return };
    let Some(windows) = maps::windows(slot) else { return };
    if is_lifted {
        return windows.forget(&segment);
    }
    let Some(state) = maps::state(slot, Direction::Ingress) else { return };
    let now = Instant::from_nanos(skb::monotonic_nanos());
    let queue = Queue { config: &attachment.shapers[Direction::Ingress as usize], state, now };
    let window = if segment.flags.contains(Flags::SYN) {
        let Some(options) = syn_options(skb, &segment) else { return windows.forget(&segment) };
        windows.offer(&segment, options, &queue)
    } else {
        windows.steer(&segment, &queue, || is_egress_queued(slot, attachment, now))
    };
    if window == segment.window {
        return;
    }
    if skb.set_window(&segment, window) {
        maps::count(slot, Direction::Ingress, |counters| counters.steered += 1);
    } else {
        windows.forget(&segment);
    }
}

#[inline(never)]
fn is_egress_queued(slot: Slot, attachment: &Attachment, now: Instant) -> bool {
    let config = &attachment.shapers[Direction::Egress as usize];
    let state = maps::state(slot, Direction::Egress);
    black_box(state.is_some_and(|state| state.backlog(config, now) > Ticks::ZERO))
}

/// What a packet's headers say: its [`Kind`], and its TCP connection's hash or 0. BPF functions
/// return one register.
#[derive(Clone, Copy)]
pub struct Reading(u64);

impl Reading {
    pub const PLAIN: Self = Self::new(Kind::Plain, 0);

    #[inline(always)]
    const fn new(kind: Kind, connection: u32) -> Self {
        Self((connection as u64) << 32 | kind as u64)
    }

    #[inline(always)]
    pub fn kind(self) -> Kind {
        const ACK: u8 = Kind::Ack as u8;
        const STEERED: u8 = Kind::Steered as u8;
        const DUPLICATE: u8 = Kind::Duplicate as u8;
        match self.0 as u8 {
            ACK => Kind::Ack,
            STEERED => Kind::Steered,
            DUPLICATE => Kind::Duplicate,
            _ => Kind::Plain,
        }
    }

    /// A sender changes its packets' own hash at each timeout. What it repeats would then pass
    /// for a new flow and overtake the first copy, and it would never learn its round trip.
    #[inline(always)]
    pub fn flow_hash(self, own: u32) -> u32 {
        match (self.0 >> 32) as u32 {
            0 => own,
            connection => connection,
        }
    }
}

/// Shows steering a packet for the pod.
#[inline(never)]
pub fn receive(skb: Skb, slot: Slot, queue: &Queue<'_>) -> Reading {
    let Some(segment) = skb.tcp() else { return Reading::PLAIN };
    let Some(windows) = maps::windows(slot) else { return Reading::PLAIN };
    let kind = windows.receive(&segment, queue, || syn_options(skb, &segment));
    Reading::new(kind, segment.connection)
}

/// The same for a packet that steering need not see.
#[inline(never)]
pub fn read(skb: Skb) -> Reading {
    let Some(segment) = skb.tcp() else { return Reading::PLAIN };
    Reading::new(if segment.is_pure_ack() { Kind::Ack } else { Kind::Plain }, segment.connection)
}

#[inline(always)]
fn syn_options(skb: Skb, segment: &Segment) -> Option<SynOptions> {
    let packed = packed_syn_options(skb, segment);
    let options = SynOptions {
        mss: packed as u16,
        scale: (packed >> 16) as u8,
        has_scale: packed >> 24 != 0,
    };
    (packed != 0).then_some(options)
}

/// BPF functions return one register.
#[inline(never)]
fn packed_syn_options(skb: Skb, segment: &Segment) -> u32 {
    let Some(SynOptions { mss, scale, has_scale }) = SynOptions::parse(segment, &skb) else {
        return 0;
    };
    black_box(u32::from(mss) | u32::from(scale) << 16 | u32::from(has_scale) << 24)
}
