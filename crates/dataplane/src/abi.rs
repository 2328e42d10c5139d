//! The layouts and numbers that release 0.1.0 pinned. Its programs and this
//! release's share these maps during an upgrade, and after a rollback.
//!
//! Never change a number here. A structure whose fields are private has the same
//! check beside its definition.

use crate::{
    Direction,
    bond::{self, BondDropReason, BondFlags, Device, FailoverReason, FloodList, Member, Offsets},
    maps::{self, Attachment, Counters, DropReason, Flags, Hook, Owner, Slot, Subnet, Volume},
    shaper::Pacer,
};

/// Fails the build unless a structure has this size, and these fields at these offsets.
macro_rules! assert_layout {
    ($name:ty, $size:literal, { $($field:tt: $offset:literal),+ $(,)? }) => {
        const _: () = {
            assert!(size_of::<$name>() == $size);
            $(assert!(core::mem::offset_of!($name, $field) == $offset);)+
        };
    };
}
pub(crate) use assert_layout;

macro_rules! assert_numbers {
    ($($value:expr => $number:literal),+ $(,)?) => {
        const _: () = { $(assert!($value as u64 == $number);)+ };
    };
}

assert_layout!(Owner, 32, { attachment: 0, created_micros: 16, ifindex: 24, reserved: 28 });
assert_layout!(Attachment, 136, { shapers: 0, ifb: 128, flags: 132 });
assert_layout!(Volume, 16, { bytes: 0, packets: 8 });
assert_layout!(Counters, 80, { throttled: 0, ecn_marked: 8, drops: 16, steered: 72 });
assert_layout!(Subnet, 24, { slot: 0, ip_version: 4, address: 8 });
assert_layout!(FloodList, 2004, { len: 0, slots: 4 });
assert_layout!(Device, 16, { netns_cookie: 0, ifindex: 8 });
assert_layout!(Offsets, 6, { device_ifindex: 0, device_net: 2, net_cookie: 4 });
assert_layout!(Member, 40, { ifindex: 0, address: 8, probe_address: 16, replies: 24, failures: 32 });

assert_numbers! {
    maps::LAYOUT_VERSION => 1, maps::MAX_ATTACHMENTS => 4096, bond::MAX_BONDS => 4160,
    Slot::CB_INDEX => 4, Slot(3).shaper(Direction::Ingress) => 6, Slot(3).shaper(Direction::Egress) => 7,
    Hook::PodOut => 0, Hook::HostIn => 1, Hook::HostOut => 2, Hook::PodIn => 3, Hook::PodQueue => 4,
    Hook::PortIn => 5, Hook::MemberIn => 6, Hook::UplinkIn => 7, Hook::BondIn => 8,
    Flags::HOST_IN.bits() => 1, Flags::HOST_OUT.bits() => 2, Flags::UNSHAPED.bits() => 4,
    Pacer::NONE.0 => 0, Pacer::FQ.0 => 1, Pacer::HTB.0 => 2,
    DropReason::Congestion => 0, DropReason::FlowLimit => 1, DropReason::Horizon => 2,
    DropReason::Policed => 3, DropReason::Backstop => 4,
    BondFlags::PROBES.bits() => 1, BondFlags::ALL_ACTIVE.bits() => 2,
    BondFlags::OWN_ADDRESSES.bits() => 4, BondFlags::HAS_DOWNDELAY.bits() => 8,
    BondFlags::ANNOUNCES.bits() => 16,
    FailoverReason::Carrier => 0, FailoverReason::Probe => 1, FailoverReason::Primary => 2,
    FailoverReason::Manual => 3,
    BondDropReason::NoLink => 0, BondDropReason::Standby => 1, BondDropReason::Echo => 2,
    BondDropReason::Spoofed => 3, BondDropReason::Tagged => 4, BondDropReason::Control => 5,
    BondDropReason::Error => 6,
}
