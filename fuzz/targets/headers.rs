//! Packet headers: no panic, no packet cheaper than its length, and no frame
//! let out of an uplink's port under another address.

#![no_main]

use weir_dataplane::{
    bond::{
        Bond, BondFlags, Ethernet, Frame, Listener, MemberIndex, MemberMask, MemberOrder, Port,
        flow_hash,
        topic::{self, Topic},
    },
    wire::{ETHERNET, Network, Size},
};

libfuzzer_sys::fuzz_target!(|input: (u32, u32, &[u8])| {
    let (len, gso_size, frame) = (input.0, input.1, input.2);
    let Some(header) = Ethernet::of(frame) else { return };
    let byte = |offset| Frame::bytes(frame, ETHERNET + offset).map(|[byte]| byte);
    let size = Size::of(len, gso_size, Network::of(header.kind), byte);
    assert!(size.bytes >= len && size.segments >= 1);

    if Port::default().check_egress(&header, false).is_none() {
        assert!(input.2[6..12] == [0; 6] && header.kind != 0x8100);
    }
    let order: MemberOrder = MemberIndex::all().collect();
    assert!(order.choose(flow_hash(BondFlags::all(), &header, frame), MemberMask(4)).is_some());
    let listener = Listener::default();
    if let Some(neighbour) = topic::neighbour_of(&header, frame) {
        listener.note_neighbour(neighbour);
    }
    listener.interest(Topic::of(&header, frame));
    if let Some(offset) = topic::repeated_source(&header, frame) {
        assert_eq!(frame[offset as usize..][..6], frame[6..12]);
    }
    let bond = Bond::default();
    // Every trait is on, probes among them.
    bond.flags.set(u64::MAX);
    bond.targets[0].set(1);
    let member_index = MemberIndex::wrapping(0);
    bond.member(member_index).probe_address.set(header.destination.0);
    bond.check_ingress(member_index, &header, || 0);
    if bond.take_reply(member_index, &header, frame) {
        assert!(input.2.len() >= 42);
    }
});
