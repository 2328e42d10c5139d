//! Packet headers: no panic, no packet cheaper than its length, and no frame
//! let out of an uplink's port under another address.

#![no_main]

use weir_dataplane::{
    bond::{Bond, Ethernet, Frame, MemberIndex, Port},
    wire::{ETHERNET, Network, Size},
};

#[derive(Clone, Copy)]
struct Bytes<'a>(&'a [u8]);

impl Frame for Bytes<'_> {
    fn bytes<const N: usize>(self, offset: u32) -> Option<[u8; N]> {
        self.0.get(offset as usize..)?.first_chunk().copied()
    }
}

libfuzzer_sys::fuzz_target!(|input: (u32, u32, &[u8])| {
    let (len, gso_size, frame) = (input.0, input.1, Bytes(input.2));
    let Some(header) = Ethernet::of(frame) else { return };
    let byte = |offset| frame.bytes(ETHERNET + offset).map(|[byte]| byte);
    let size = Size::of(len, gso_size, Network::of(header.kind), byte);
    assert!(size.bytes >= len && size.segments >= 1);

    if Port::default().check_egress(&header, false).is_none() {
        assert!(input.2[6..12] == [0; 6] && header.kind != 0x8100);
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
