//! The programs that forward for bonds; `weir_dataplane::bond` has the terms.

mod announce;
mod flood;
mod maps;
mod packet;
mod trace;
mod uplink;

use aya_ebpf::{
    bindings::{
        __sk_buff,
        xdp_action::{XDP_DROP, XDP_PASS},
    },
    macros::{classifier, xdp},
    programs::{TcContext, XdpContext},
};
use weir_dataplane::{
    Direction,
    bond::{
        Bond, BondDropReason, BondFlags, BondId, Ethernet, FdbKey, IngressVerdict, MAX_MEMBERS,
        MacAddr, MemberId, MemberIndex, MemberMask, MemberOrder, Port, flow_hash, topic,
    },
    maps::Slot,
};

pub use self::announce::is_tick;
use self::packet::Xdp;
use crate::skb::{self, DROP, NEXT, Skb};

/// What a pod sends, on its way from the port to a member.
#[classifier]
pub fn weir_port_in(ctx: TcContext) -> i32 {
    let skb = Skb::new(&ctx);
    let slot = skb.take_slot();
    let Some(port) = maps::port(slot) else { return DROP };
    let id = port.segment().bond();
    let Some(bond) = maps::bond(id) else { return discard(port, BondDropReason::Error) };
    if id.is_uplink() {
        return uplink::send(skb, slot, port, bond);
    }
    let Some(member_index) = choose_member(skb, bond) else {
        return discard(port, BondDropReason::NoLink);
    };
    let member = bond.member(member_index);
    // The pod's interface takes a new member's address only after the switch,
    // and the network may refuse the old one there.
    if bond.has(BondFlags::OWN_ADDRESSES)
        && let Some(header) = Ethernet::of(skb)
        && header.source.0 != member.address.get()
        && bond.is_own(header.source)
        && !replace_source(skb, &header, MacAddr(member.address.get()))
    {
        return discard(port, BondDropReason::Error);
    }
    skb::redirect(member.ifindex.get() as u32)
}

/// A neighbour that was told the old address by ARP or neighbour discovery would send there.
#[inline(always)]
fn replace_source(skb: Skb, header: &Ethernet, address: MacAddr) -> bool {
    const SOURCE: u32 = 6;
    if let Some(offset) = topic::repeated_source(header, skb) {
        if skb.is_arp() {
            skb.set_mac(offset, address);
        } else {
            skb.replace_summed_mac(offset, topic::ND_CHECKSUM, header.source, address);
        }
    }
    skb.set_mac(SOURCE, address)
}

#[inline(always)]
fn choose_member(skb: Skb, bond: &Bond) -> Option<MemberIndex> {
    if !bond.has(BondFlags::BALANCE) {
        return bond.state().active();
    }
    let hash = weir_flow_hash(skb.raw(), bond.flags.get());
    let chosen = weir_balance(hash, bond.order.get(), bond.state().in_use(bond.drained()).0.into());
    (chosen < MAX_MEMBERS as u32).then_some(MemberIndex::wrapping(chosen as u8))
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_flow_hash(ctx: *mut __sk_buff, flags: u64) -> u32 {
    let skb = Skb::from_raw(ctx);
    Ethernet::of(skb)
        .map_or(0, |header| flow_hash(BondFlags::from_bits_retain(flags), &header, skb))
}

/// A member's index, or [`MAX_MEMBERS`] for none.
#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_balance(hash: u32, order: u64, in_use: u32) -> u32 {
    MemberOrder(order).choose(hash, MemberMask(in_use as u8)).map_or(MAX_MEMBERS, MemberIndex::get)
        as u32
}

/// What arrives on a pod's own member.
#[classifier]
pub fn weir_member_in(ctx: TcContext) -> i32 {
    let skb = Skb::new(&ctx);
    let member = MemberId(skb.take_slot().0);
    let Some((bond, port)) = own_bond(member) else { return NEXT };
    let Some(header) = Ethernet::of(skb) else { return discard(port, BondDropReason::Error) };
    if bond.take_reply(member.member_index(), &header, skb) {
        return packet::CONSUMED;
    }
    match bond.check_ingress(member.member_index(), &header, skb::monotonic_nanos) {
        IngressVerdict::Deliver => deliver(port),
        IngressVerdict::Leave => NEXT,
        IngressVerdict::Drop(reason) => discard(port, reason),
    }
}

/// Under `failOverMac` 1, has the pod take what is sent to any member: peers
/// learn of a new address some time before or after its interface has it.
#[classifier]
pub fn weir_bond_in(ctx: TcContext) -> i32 {
    let skb = Skb::new(&ctx);
    let slot = skb.take_slot();
    if skb.is_for_another_host()
        && let Some(bond) = maps::bond(BondId::own(slot))
        && Ethernet::of(skb).is_some_and(|header| bond.is_own(header.destination))
    {
        skb.claim_for_host();
    }
    NEXT
}

/// Drops early what [`weir_member_in`] would drop. On an uplink it only takes
/// the probes' replies, since the rest may be the host's.
#[xdp(frags)]
pub fn weir_member_xdp(ctx: XdpContext) -> u32 {
    let frame = Xdp::new(&ctx);
    let Some(member) = maps::xdp_member() else { return XDP_PASS };
    let (Some(bond), Some(header)) = (maps::bond(member.bond()), Ethernet::of(frame)) else {
        return XDP_PASS;
    };
    if bond.take_reply(member.member_index(), &header, frame) {
        return XDP_DROP;
    }
    if let Some((_, port)) = own_bond(member)
        && let IngressVerdict::Drop(reason) =
            bond.check_ingress(member.member_index(), &header, skb::monotonic_nanos)
    {
        port.count(reason);
        return XDP_DROP;
    }
    XDP_PASS
}

/// Whether a frame of a pod on an uplink is to or from another pod on that uplink.
#[inline(always)]
pub fn has_local_peer(skb: Skb, slot: Slot, direction: Direction) -> bool {
    let (Some(port), Some(header)) = (maps::port(slot), Ethernet::of(skb)) else { return false };
    let peer = if direction == Direction::Egress { header.destination } else { header.source };
    maps::fdb_lookup(FdbKey::new(port.segment(), peer)).is_some()
}

/// `None` for an uplink, whose number is no slot.
#[inline(always)]
fn own_bond(member: MemberId) -> Option<(&'static Bond, &'static Port)> {
    Some((maps::bond(member.bond())?, maps::port(Slot(member.bond().0))?))
}

/// Through the port's egress, where the shaper is.
#[inline(always)]
fn deliver(port: &Port) -> i32 {
    skb::redirect(port.ifindex.get() as u32)
}

#[inline(always)]
fn discard(port: &Port, reason: BondDropReason) -> i32 {
    port.count(reason);
    DROP
}
