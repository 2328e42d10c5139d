//! The far end of a bonded pod's veth.

use super::{SegmentId, frame::Ethernet, state::ActiveState};
use crate::cell::AtomicWord;

/// How often the programs announce one switch, in case the new link is slow to forward.
const ANNOUNCEMENT_ROUNDS: u64 = 3;

/// Why a bond dropped a frame. The number is its index in [`Port::drops`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BondDropReason {
    /// The pod sent it while every member was down.
    NoLink = 0,
    /// It came in on a member that is not active.
    Standby = 1,
    /// The network sent one member's broadcast back to another.
    Echo = 2,
    /// A pod on an uplink sent it under another source address.
    Spoofed = 3,
    /// A pod on an uplink sent it with a VLAN tag.
    Tagged = 4,
    /// A pod on an uplink sent it to the switch itself, as STP and LACP do.
    Control = 5,
    /// The kernel could not copy or change it.
    Error = 6,
    /// A pod on an uplink had caused too many copies, so not all other pods got this broadcast.
    Flood = 7,
}

#[cfg_attr(not(target_arch = "bpf"), derive(Default))]
#[repr(C)]
pub struct Port {
    /// 0 if the attachment is not bonded. Written last.
    pub ifindex: AtomicWord,
    /// A [`SegmentId`].
    pub segment: AtomicWord,
    /// On an uplink, the one source address that the pod may use.
    pub address: AtomicWord,
    /// Which of the attachment's records this is for.
    pub created_micros: AtomicWord,
    /// The last switch that the programs have announced, and in the low byte how often.
    announced: AtomicWord,
    reserved: [AtomicWord; 3],
    /// By [`BondDropReason`], and a cache line away from what every frame reads.
    pub drops: [AtomicWord; 8],
}

crate::abi::assert_layout!(Port, 128, {
    ifindex: 0, segment: 8, address: 16, created_micros: 24, announced: 32, reserved: 40, drops: 64,
});

impl Port {
    #[inline(always)]
    pub fn segment(&self) -> SegmentId {
        SegmentId(self.segment.get() as u32)
    }

    #[inline(always)]
    pub fn count(&self, reason: BondDropReason) {
        // The remainder shows the compiler that this cannot panic.
        self.drops[reason as usize % self.drops.len()].add(1);
    }

    /// Counts one round of announcements for the last switch, and says whether it was still due.
    #[inline(always)]
    pub fn take_round(&self, state: ActiveState) -> bool {
        let (first, last) = (state.switches() << 8, self.announced.get());
        let done = if last & !0xff == first { last & 0xff } else { 0 };
        if done < ANNOUNCEMENT_ROUNDS {
            self.announced.set(first + done + 1);
        }
        done < ANNOUNCEMENT_ROUNDS
    }

    /// Why a pod on an uplink may not send this frame. `has_tag` is for a tag
    /// that the kernel has already taken out of the bytes.
    #[inline(always)]
    pub fn check_egress(&self, header: &Ethernet, has_tag: bool) -> Option<BondDropReason> {
        if has_tag || header.is_tagged() {
            Some(BondDropReason::Tagged)
        } else if header.source.0 != self.address.get() {
            Some(BondDropReason::Spoofed)
        } else if header.destination.is_link_local() {
            Some(BondDropReason::Control)
        } else {
            None
        }
    }
}
