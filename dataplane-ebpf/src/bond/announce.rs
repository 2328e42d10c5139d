//! Announcing a switch while no agent runs.
//!
//! A tracing program can change the active member, but only a program that is given a packet can
//! send one. So the kernel's neighbour timer keeps asking for a dummy address on each port. Those
//! requests, the *ticks*, end here, where they are made into the frames that the agent has stored.

use aya_ebpf::{helpers::generated::bpf_loop, macros::classifier, programs::TcContext};
use weir_dataplane::{
    bond::{
        Announcements, BondFlags, MAX_STORED_FRAMES, MemberIndex, MemberMask, STORED_FRAME_BYTES,
        topic,
    },
    maps::Slot,
};

use super::maps;
use crate::skb::{DROP, NEXT, Skb};

/// What a bond forwards to a port has come in on some link, and a tick has not.
#[inline(always)]
pub fn is_tick(skb: Skb) -> bool {
    skb.is_arp() && skb.ingress_ifindex() == 0 && topic::asks_for_timer_address(skb)
}

#[classifier]
pub fn weir_port_out(ctx: TcContext) -> i32 {
    let skb = Skb::new(&ctx);
    let slot = skb.take_slot();
    if !is_tick(skb) {
        return NEXT;
    }
    announce(skb, slot);
    DROP
}

struct Round<'a> {
    skb: Skb,
    announcements: &'a Announcements,
    member_index: MemberIndex,
    ifindex: u32,
}

#[inline(always)]
fn announce(skb: Skb, slot: Slot) -> Option<()> {
    let port = maps::port(slot)?;
    let bond = maps::bond(port.segment().bond())?;
    let state = bond.state();
    let member_index = state.active()?;
    let is_due = bond.has(BondFlags::ANNOUNCES) && bond.followed.get() != state.switches();
    if !is_due || !port.take_round(state) || !skb.resize(STORED_FRAME_BYTES as u32) {
        return None;
    }
    let (announcements, ifindex) =
        (maps::announcements(slot)?, bond.member(member_index).ifindex.get());
    let mut round = Round { skb, announcements, member_index, ifindex: ifindex as u32 };
    let step: extern "C" fn(u64, &Round<'_>) -> i64 = send_stored;
    // SAFETY: the kernel calls `step` with a count and with `round`, before it returns.
    unsafe { bpf_loop(announcements.len, step as *mut _, (&raw mut round).cast(), 0) };
    Some(())
}

extern "C" fn send_stored(turn: u64, round: &Round<'_>) -> i64 {
    let frame = &round.announcements.frames[turn as usize % MAX_STORED_FRAMES];
    if MemberMask(frame.members).has(round.member_index) && round.skb.store(0, &frame.bytes) {
        round.skb.send_copy(round.ifindex);
    }
    0
}
