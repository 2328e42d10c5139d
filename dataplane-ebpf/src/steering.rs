//! What the shaping programs do with TCP headers.

use core::{hint::black_box, ptr};

use aya_ebpf::bindings::__sk_buff;
use weir_dataplane::{
    Direction,
    maps::{self as abi, Slot},
    shaper::{Kind, ShaperConfig, State},
    steering::Queue,
    tcp::{Flags, Segment, SynOptions},
    time::{Instant, Ticks},
};

use crate::{
    maps,
    queueing::Shaper,
    skb::{self, Skb},
};

/// Lowers the receive window in what the pod sends. `shaper` holds the ingress from this peer.
#[inline(always)]
pub fn steer(skb: Skb, slot: Slot, shaper: Shaper) {
    weir_steer(skb.raw(), slot.0, shaper.config, shaper.state);
}

/// The same where nothing holds it.
#[inline(always)]
pub fn leave_alone(skb: Skb, slot: Slot) {
    weir_steer(skb.raw(), slot.0, ptr::null(), ptr::null());
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_steer(
    ctx: *mut __sk_buff,
    slot: u32,
    config: *const ShaperConfig,
    state: *const State,
) -> u32 {
    // SAFETY: the verifier lets only null be passed, or memory of the type's size.
    let (config, state) = unsafe { (config.as_ref(), state.as_ref()) };
    lower_window(Skb::from_raw(ctx), Slot(slot), config, state);
    // The verifier wants a result, which the compiler would leave out if it knew it.
    black_box(0)
}

#[inline(always)]
fn lower_window(skb: Skb, slot: Slot, config: Option<&ShaperConfig>, state: Option<&State>) {
    let Some(segment) = skb.tcp() else { return };
    let Some(windows) = maps::windows(slot) else { return };
    let (Some(config), Some(state)) = (config, state) else { return windows.forget(&segment) };
    let now = Instant::from_nanos(skb::monotonic_nanos());
    let queue = Queue { config, state, now };
    let window = if segment.flags.contains(Flags::SYN) {
        let Some(options) = syn_options(skb, &segment) else { return windows.forget(&segment) };
        windows.offer(&segment, options, &queue)
    } else {
        windows.steer(&segment, &queue, || is_egress_queued(slot, now))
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
fn is_egress_queued(slot: Slot, now: Instant) -> bool {
    let is_queued = |limit: Shaper| limit.state.backlog(limit.config, now) > Ticks::ZERO;
    black_box(Shaper::limit(slot, Direction::Egress).is_some_and(is_queued))
}

/// What a packet's headers say: its [`Kind`], and its TCP connection's hash or 0. BPF functions
/// return one register.
#[derive(Clone, Copy)]
pub struct Reading(pub u64);

impl Reading {
    const PLAIN: Self = Self::new(Kind::Plain, 0);

    #[inline(always)]
    const fn new(kind: Kind, connection: u32) -> Self {
        Self((connection as u64) << 32 | kind as u64)
    }

    #[inline(always)]
    pub fn kind(self) -> Kind {
        const ACK: u8 = Kind::Ack as u8;
        const STEERED: u8 = Kind::Steered as u8;
        const DUPLICATE: u8 = Kind::Duplicate as u8;
        match self.0 as u8 & 3 {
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

/// Reads a packet for the pod, and shows it to steering if that is on.
#[inline(always)]
pub fn receive(skb: Skb, slot: Slot, shaper: Shaper, nanos: u64) -> Reading {
    Reading(weir_receive(skb.raw(), slot.0, shaper.config, shaper.state, nanos))
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_receive(
    ctx: *mut __sk_buff,
    slot: u32,
    config: *const ShaperConfig,
    state: *const State,
    nanos: u64,
) -> u64 {
    let skb = Skb::from_raw(ctx);
    // SAFETY: as in `weir_steer`.
    let (Some(config), Some(state)) = (unsafe { (config.as_ref(), state.as_ref()) }) else {
        return Reading::PLAIN.0;
    };
    let Some(segment) = skb.tcp() else { return Reading::PLAIN.0 };
    let queue = Queue { config, state, now: Instant::from_nanos(nanos) };
    let kind = follow(skb, &segment, Slot(slot), &queue);
    Reading::new(kind.unwrap_or_else(|| unsteered_kind(&segment)), segment.connection).0
}

#[inline(always)]
fn follow(skb: Skb, segment: &Segment, slot: Slot, queue: &Queue<'_>) -> Option<Kind> {
    maps::attachment(slot).filter(|it| it.flags.intersects(abi::Flags::STEER))?;
    Some(maps::windows(slot)?.receive(segment, queue, || syn_options(skb, segment)))
}

/// Reads a packet that the pod sends.
#[inline(always)]
pub fn read(skb: Skb) -> Reading {
    Reading(weir_read(skb.raw()))
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_read(ctx: *mut __sk_buff) -> u64 {
    let Some(segment) = Skb::from_raw(ctx).tcp() else { return Reading::PLAIN.0 };
    Reading::new(unsteered_kind(&segment), segment.connection).0
}

#[inline(always)]
fn unsteered_kind(segment: &Segment) -> Kind {
    if segment.is_pure_ack() { Kind::Ack } else { Kind::Plain }
}

#[inline(always)]
fn syn_options(skb: Skb, segment: &Segment) -> Option<SynOptions> {
    let packed = weir_syn_options(skb.raw(), segment.offset, segment.header_len);
    let (mss, scale, has_scale) = (packed as u16, (packed >> 16) as u8, packed >> 24 != 0);
    (packed != 0).then_some(SynOptions { mss, scale, has_scale })
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_syn_options(ctx: *mut __sk_buff, offset: u32, header_len: u32) -> u32 {
    let options = SynOptions::parse_at(offset, header_len, &Skb::from_raw(ctx));
    let Some(SynOptions { mss, scale, has_scale }) = options else { return 0 };
    u32::from(mss) | u32::from(scale) << 16 | u32::from(has_scale) << 24
}
