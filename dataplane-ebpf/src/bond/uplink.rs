//! A shared uplink: a small switch that tells pods apart by VLAN and address,
//! and leaves the host every frame that it would have had.

use aya_ebpf::{macros::classifier, programs::TcContext};
use weir_dataplane::{
    bond::{
        Bond, BondDropReason, BondFlags, Ethernet, FdbKey, MemberId, Port, flood::Deferred, topic,
    },
    maps::Slot,
};

use super::{choose_member, deliver, discard, flood::flood, maps, packet::CONSUMED};
use crate::skb::{self, DROP, NEXT, Skb};

/// With the member's ID: the pods have had their copies of this frame. It is
/// written only while a displaced hook is being moved, and so runs twice.
const FLOODED: u32 = 0x5745_0000;

#[inline(always)]
pub fn send(skb: Skb, slot: Slot, port: &Port, bond: &Bond) -> i32 {
    let Some(header) = Ethernet::of(skb) else { return discard(port, BondDropReason::Error) };
    if let Some(reason) = port.check_egress(&header, skb.tag().is_present) {
        return discard(port, reason);
    }
    learn(skb, slot, &header);
    let segment = port.segment();
    if !header.destination.is_group() {
        if let Some(neighbour) = maps::fdb_lookup(FdbKey::new(segment, header.destination)) {
            return deliver(neighbour);
        }
    } else {
        flood(skb, segment, slot);
    }
    let Some(member_index) = choose_member(skb, bond) else {
        return discard(port, BondDropReason::NoLink);
    };
    if segment.vlan() != 0 && !skb.push_tag(segment.vlan()) {
        return discard(port, BondDropReason::Error);
    }
    skb::redirect(bond.member(member_index).ifindex.get() as u32)
}

/// Notes what a pod's own frame says of the broadcasts that it needs.
#[inline(always)]
fn learn(skb: Skb, slot: Slot, header: &Ethernet) -> Option<()> {
    if let Some(neighbour) = topic::neighbour_of(header, skb) {
        maps::listener(slot)?.note_neighbour(neighbour);
    } else if topic::is_group_report(header, skb) {
        maps::listener(slot)?.note_report();
    }
    Some(())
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

    maps::flood_list(id)?;
    let is_for_pods = bond.takes_multicast(member_index)
        && !header.destination.is_link_local()
        // What left by another member, and came back.
        && !bond.is_own(header.source)
        && maps::fdb_lookup(FdbKey::new(id, header.source)).is_none()
        && !(bond.has(BondFlags::MOVING_HOOK) && skb.swap_scratch(FLOODED | member.0));
    if !is_for_pods || (tag.is_present && !skb.pop_tag()) {
        return None;
    }
    flood(skb, id, Deferred::WIRE);
    // Without its tag, the host would take the frame for another network's.
    (tag.is_present && !skb.push_tag(tag.tci)).then_some(DROP)
}
