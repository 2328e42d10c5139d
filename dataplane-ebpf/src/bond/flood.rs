//! Copying a broadcast or multicast frame to the pods of its VLAN, within the bounds of
//! `weir_dataplane::bond::flood`.

use aya_ebpf::{
    bindings::{__sk_buff, BPF_RB_AVAIL_DATA},
    helpers::generated::{bpf_loop, bpf_skb_load_bytes},
};
use weir_dataplane::{
    Direction,
    bond::{
        BondDropReason, Ethernet, FloodList, Interest, MAX_SEGMENT_PORTS, SegmentId,
        flood::{
            Admission, Audience, Broadcast, Deferred, MAX_DEFERRED_BYTES, POD_BURST_NANOS,
            WIRE_BURST_NANOS,
        },
        topic::Topic,
    },
    maps::{Flags, Slot},
};

use super::maps;
use crate::skb::{Skb, monotonic_nanos};

/// The frame has no VLAN tag. `sender` is a pod, or [`Deferred::WIRE`].
#[inline(always)]
pub fn flood(skb: Skb, segment: SegmentId, sender: Slot) {
    let topic = weir_topic(skb.raw());
    let census = weir_audience(segment.0, sender.0, topic);
    weir_flood_interested(skb.raw(), segment.0, sender.0, topic, census);
    weir_flood_others(skb.raw(), segment.0, sender.0, topic, census);
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_topic(ctx: *mut __sk_buff) -> u64 {
    let skb = Skb::from_raw(ctx);
    Ethernet::of(skb).map_or(Topic::GENERAL, |header| Topic::of(&header, skb)).0
}

/// An [`Interest`].
#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_interest(slot: u32, topic: u64) -> u32 {
    maps::listener(Slot(slot)).map_or(Interest::None, |it| it.interest(Topic(topic))) as u32
}

/// How many pods have each [`Interest`] in a frame, in 16 bits each.
#[derive(Clone, Copy)]
struct Census(u64);

impl Census {
    #[inline(always)]
    const fn of(self, interest: Interest) -> u32 {
        (self.0 >> (16 * interest as u32)) as u16 as u32
    }
}

/// One pass over a VLAN's pods.
struct Walk<'a> {
    list: &'a FloodList,
    sender: Slot,
    topic: u64,
}

impl Walk<'_> {
    /// `None` for the sender.
    #[inline(always)]
    fn slot(&self, turn: u64) -> Option<Slot> {
        // The kernel sets only the lower half.
        let index = core::hint::black_box(turn as u32 as usize);
        if index >= MAX_SEGMENT_PORTS {
            return None;
        }
        Some(Slot(self.list.slots[index].into())).filter(|slot| *slot != self.sender)
    }

    /// The verifier walks a `bpf_loop` once, and a plain loop once for each turn.
    #[inline(always)]
    fn run<T>(self, with: T, step: extern "C" fn(u64, &mut (Self, T)) -> i64) -> T {
        let (len, mut context) = (self.list.len, (self, with));
        // SAFETY: the kernel calls `step` with a count and with `context`, before it returns.
        unsafe { bpf_loop(len, step as *mut _, (&raw mut context).cast(), 0) };
        context.1
    }
}

/// A [`Census`].
#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_audience(segment: u32, sender: u32, topic: u64) -> u64 {
    extern "C" fn count(turn: u64, (walk, census): &mut (Walk<'_>, u64)) -> i64 {
        if let Some(slot) = walk.slot(turn) {
            *census += 1 << (16 * (weir_interest(slot.0, walk.topic) & 3));
        }
        0
    }
    let Some(list) = maps::flood_list(SegmentId(segment)) else { return 0 };
    if Topic(topic) == Topic::GENERAL {
        return list.len.saturating_sub(u32::from(Slot(sender) != Deferred::WIRE)).into();
    }
    // A start that the verifier knew would have it walk the loop again for each sum.
    let unknown = u64::from(list.len) << 48;
    Walk { list, sender: Slot(sender), topic }.run(unknown, count)
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_flood_interested(
    ctx: *mut __sk_buff,
    segment: u32,
    sender: u32,
    topic: u64,
    census: u64,
) -> u32 {
    let about = Deferred { topic: Topic(topic), segment: SegmentId(segment), sender: Slot(sender) };
    serve(Skb::from_raw(ctx), about, Census(census), Audience::Interested).is_some().into()
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_flood_others(
    ctx: *mut __sk_buff,
    segment: u32,
    sender: u32,
    topic: u64,
    census: u64,
) -> u32 {
    let about = Deferred { topic: Topic(topic), segment: SegmentId(segment), sender: Slot(sender) };
    serve(Skb::from_raw(ctx), about, Census(census), Audience::Others).is_some().into()
}

/// Makes one audience's copies, or leaves them to the agent, or counts that they are refused.
#[inline(always)]
fn serve(skb: Skb, about: Deferred, census: Census, audience: Audience) -> Option<()> {
    let (bond, list) = (maps::bond(about.segment.bond())?, maps::flood_list(about.segment)?);
    let (now, is_from_pod) = (monotonic_nanos(), about.sender != Deferred::WIRE);
    let has_agent = bond.has_agent(now);
    let broadcast = Broadcast {
        topic: about.topic,
        interested: census.of(Interest::Wants) + census.of(Interest::Holds),
        others: census.of(Interest::None),
        is_answered: has_agent && census.of(Interest::Holds) != 0,
        limit_nanos: time_at_limit(skb, about.sender).unwrap_or(0),
        burst_nanos: if is_from_pod { POD_BURST_NANOS } else { WIRE_BURST_NANOS },
    };
    let listener =
        maps::listener(if is_from_pod { about.sender } else { Slot(list.slots[0].into()) })?;
    let clock = if is_from_pod { &listener.clock } else { &listener.wire_clock };
    let is_served = match broadcast.admit(audience, clock, now) {
        Admission::Unneeded => return None,
        Admission::Refused => false,
        Admission::Granted => {
            let (flooder, copies) = (maps::flooder()?, broadcast.copies(audience));
            // SAFETY: the value is this CPU's, and no program that a copy meets floods.
            let backlog = unsafe { &mut (*flooder).backlog };
            // A frame must not overtake one that the agent still has.
            let is_behind =
                has_agent && maps::deferred(audience).query(BPF_RB_AVAIL_DATA.into()) != 0;
            let has_room = backlog.has_room(audience, copies, now);
            let should_wait = !broadcast.is_cheap(audience) && (is_behind || !has_room);
            // All uplinks share the ring, and a full one must not cost a pod a frame that it needs.
            let may_overtake = has_room && audience == Audience::Interested;
            if should_wait && has_agent && defer(skb, about, audience).is_some() {
                true
            } else if !should_wait || may_overtake {
                Walk { list, sender: about.sender, topic: about.topic.0 }
                    .run((skb, audience), copy);
                backlog.add(copies, now, monotonic_nanos());
                true
            } else {
                false
            }
        }
    };
    let copies = broadcast.copies(audience).into();
    match (is_served, is_from_pod) {
        (true, true) => _ = listener.copies.add(copies),
        (true, false) => _ = bond.wire_copies.add(copies),
        (false, true) => maps::port(about.sender)?.count(BondDropReason::Flood),
        (false, false) => _ = bond.wire_refusals.add(1),
    }
    Some(())
}

/// `None` for the wire, and for a pod with no egress limit.
#[inline(always)]
fn time_at_limit(skb: Skb, sender: Slot) -> Option<u64> {
    let attachment = crate::maps::attachment(sender)?;
    let config = &attachment.shapers[Direction::Egress as usize];
    // With only pools, the rate there is their capacity.
    let is_limit = !attachment.flags.intersects(Flags::pools_only(Direction::Egress));
    (is_limit && config.is_limited() && !crate::maps::bypassed())
        .then(|| config.cost(skb.len()).nanos())
}

extern "C" fn copy(turn: u64, (walk, (skb, audience)): &mut (Walk<'_>, (Skb, Audience))) -> i64 {
    if let Some(slot) = walk.slot(turn)
        && (weir_interest(slot.0, walk.topic) == Interest::None as u32)
            == (*audience == Audience::Others)
        && let Some(port) = maps::port(slot)
        && !skb.send_copy(port.ifindex.get() as u32)
    {
        port.count(BondDropReason::Error);
    }
    0
}

#[inline(always)]
fn defer(skb: Skb, about: Deferred, audience: Audience) -> Option<()> {
    // In this form the verifier sees that the length is neither 0 nor too great.
    let (flooder, last) =
        (maps::flooder()?, core::hint::black_box(skb.len().wrapping_sub(1) as usize));
    if last >= MAX_DEFERRED_BYTES || skb.gso_size() != 0 {
        return None;
    }
    let len = last + 1;
    // SAFETY: as in `serve`. The frame's buffer follows the header, and has room for `len` bytes.
    let item = unsafe {
        (*flooder).header = about;
        if bpf_skb_load_bytes(skb.raw().cast(), 0, (&raw mut (*flooder).frame).cast(), len as u32)
            != 0
        {
            return None;
        }
        core::slice::from_raw_parts(
            (&raw const (*flooder).header).cast::<u8>(),
            size_of::<Deferred>() + len,
        )
    };
    maps::deferred(audience).output::<[u8]>(item, 0).ok()
}
