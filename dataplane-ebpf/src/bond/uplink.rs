//! A shared uplink: a small switch that tells pods apart by VLAN and address,
//! and leaves the host every frame that it would have had.

use aya_ebpf::{helpers::generated::bpf_loop, macros::classifier, programs::TcContext};
use weir_dataplane::{
    bond::{
        Bond, BondDropReason, BondFlags, Ethernet, FdbKey, FloodList, MAX_SEGMENT_PORTS, MemberId,
        Port,
    },
    maps::Slot,
};

use super::{deliver, discard, maps, packet::CONSUMED};
use crate::skb::{self, NEXT, Skb};

/// With the member's ID: the pods have had their copies of this frame. It is
/// written only while a displaced hook is being moved, and so runs twice.
const FLOODED: u32 = 0x5745_0000;
const NOBODY: Slot = Slot(u32::MAX);

#[inline(always)]
pub fn send(skb: Skb, slot: Slot, port: &Port, bond: &Bond) -> i32 {
    let Some(header) = Ethernet::of(skb) else { return discard(port, BondDropReason::Error) };
    if let Some(reason) = port.check_egress(&header, skb.tag().is_present) {
        return discard(port, reason);
    }
    let segment = port.segment();
    if !header.destination.is_group() {
        if let Some(neighbour) = maps::fdb_lookup(FdbKey::new(segment, header.destination)) {
            return deliver(neighbour);
        }
    } else if let Some(segment) = maps::flood_list(segment) {
        flood(skb, segment, slot);
    }
    let Some(member_index) = bond.state().active() else {
        return discard(port, BondDropReason::NoLink);
    };
    if segment.vlan() != 0 && !skb.push_tag(segment.vlan()) {
        return discard(port, BondDropReason::Error);
    }
    skb::redirect(bond.member(member_index).ifindex.get() as u32)
}

/// What arrives on one of an uplink's links.
#[classifier]
pub fn weir_uplink_in(ctx: TcContext) -> i32 {
    let skb = Skb::new(&ctx);
    receive(skb, MemberId(skb.take_slot().0)).unwrap_or(NEXT)
}

/// `None` if the frame is for the host, alone or as well.
#[inline(always)]
fn receive(skb: Skb, member: MemberId) -> Option<i32> {
    let (bond, member_index, header) =
        (maps::bond(member.bond())?, member.member_index(), Ethernet::of(skb)?);
    if bond.take_reply(member_index, &header, skb) {
        return Some(CONSUMED);
    }
    let tag = skb.tag();
    if tag.is_foreign {
        return None;
    }
    let id = member.bond().segment(tag.tci);
    if !header.destination.is_group() {
        let port = maps::fdb_lookup(FdbKey::new(id, header.destination))?;
        return Some(if !bond.takes_unicast(member_index, skb::monotonic_nanos) {
            discard(port, BondDropReason::Standby)
        } else if tag.is_present && !skb.pop_tag() {
            discard(port, BondDropReason::Error)
        } else {
            deliver(port)
        });
    }

    let segment = maps::flood_list(id)?;
    let is_for_pods = bond.state().active() == Some(member_index)
        && !header.destination.is_link_local()
        // What left by another member, and came back.
        && !bond.is_own(header.source)
        && maps::fdb_lookup(FdbKey::new(id, header.source)).is_none()
        && !(bond.has(BondFlags::MOVING_HOOK) && skb.swap_scratch(FLOODED | member.0));
    if !is_for_pods || (tag.is_present && !skb.pop_tag()) {
        return None;
    }
    flood(skb, segment, NOBODY);
    // Without its tag, the host would take the frame for another network's.
    (tag.is_present && !skb.push_tag(tag.tci)).then_some(CONSUMED)
}

struct Flood<'a> {
    skb: Skb,
    segment: &'a FloodList,
    sender: Slot,
}

/// The verifier walks a `bpf_loop` once, and a plain loop once for each turn.
#[inline(always)]
fn flood(skb: Skb, segment: &FloodList, sender: Slot) {
    let mut flood = Flood { skb, segment, sender };
    let step: extern "C" fn(u64, &Flood<'_>) -> i64 = copy_to;
    // SAFETY: the kernel calls `step` with a count and with `flood`, before it returns.
    unsafe { bpf_loop(segment.len, step as *mut _, (&raw mut flood).cast(), 0) };
}

extern "C" fn copy_to(turn: u64, flood: &Flood<'_>) -> i64 {
    // The kernel sets only the lower half.
    let index = core::hint::black_box(turn as u32 as usize);
    if index >= MAX_SEGMENT_PORTS {
        return 1;
    }
    let slot = Slot(flood.segment.slots[index].into());
    if slot != flood.sender
        && let Some(port) = maps::port(slot)
        && !flood.skb.send_copy(port.ifindex.get() as u32)
    {
        port.count(BondDropReason::Error);
    }
    0
}
