//! One bond's entry in [`super::BONDS`], and what it makes of a frame.

use super::{
    GRACE_NANOS, MAX_MEMBERS, MAX_TARGETS,
    frame::{Ethernet, Frame, IngressVerdict, MacAddr, PROBE_PREFIX},
    port::BondDropReason,
    state::{ActiveState, MemberIndex, MemberMask},
};
use crate::{
    cell::AtomicWord,
    wire::{ARP, IPV6},
};

/// An agent that has not written [`Bond::agent_seen_nanos`] for this long is taken to be gone.
const AGENT_TIMEOUT_NANOS: u64 = 2_000_000_000;

bitflags::bitflags! {
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub struct BondFlags: u64 {
        /// The agent sends probes, and the programs look for the replies.
        const PROBES = 1;
        /// A standby's frames reach the pod too.
        const ALL_ACTIVE = 2;
        /// Each member sends under its own address: `failOverMac` 1.
        const OWN_ADDRESSES = 4;
        /// Only the agent may give up the active member.
        const HAS_DOWNDELAY = 8;
        /// `numGratArp` is not 0.
        const ANNOUNCES = 16;
        /// The agent is moving a member's hook, so a frame may pass it twice.
        const MOVING_HOOK = 32;
        /// `balance-xor`, by `layer2` unless one of the next two is set.
        const BALANCE = 64;
        /// `layer2+3`.
        const HASH_ADDRESSES = 128;
        /// `layer3+4`.
        const HASH_PORTS = 256;
    }
}

#[cfg_attr(not(target_arch = "bpf"), derive(Default))]
#[repr(C)]
pub struct Member {
    /// 0 where there is no link.
    pub ifindex: AtomicWord,
    pub address: AtomicWord,
    /// Where the replies to its probes are sent.
    pub probe_address: AtomicWord,
    /// Replies to its probes.
    pub replies: AtomicWord,
    /// How often it has lost carrier.
    pub failures: AtomicWord,
}

/// The agent and the programs share this memory, a word at a time.
#[cfg_attr(not(target_arch = "bpf"), derive(Default))]
#[repr(C)]
pub struct Bond {
    /// A [`ActiveState`]. Changing this one word moves every pod of the bond.
    state: AtomicWord,
    /// The [`BondFlags`].
    pub flags: AtomicWord,
    /// The [`MemberMask`] that hold the primary, if there is one.
    pub primary: AtomicWord,
    grace_ends: AtomicWord,
    pub members: [Member; MAX_MEMBERS],
    /// The IPv4 addresses that are probed, as numbers, and then zeros.
    pub targets: [AtomicWord; MAX_TARGETS],
    /// By [`FailoverReason`], with room for more.
    pub failovers: [AtomicWord; 8],
    /// On the monotonic clock.
    pub switched_nanos: AtomicWord,
    /// The [`ActiveState::switches`] that the agent last followed up.
    pub followed: AtomicWord,
    /// For an uplink: the ID under which its links are pinned. Zeros if free.
    pub key: [AtomicWord; 2],
    /// For an uplink: the [`MemberMask`] that the agent made promiscuous.
    pub promiscuous: AtomicWord,
    /// The [`MemberMask`] that is used only if no other is ready.
    pub drained: AtomicWord,
    /// A [`super::MemberOrder`].
    pub order: AtomicWord,
    /// For an uplink: when the agent last said that it runs, on the monotonic clock.
    pub agent_seen_nanos: AtomicWord,
    /// For an uplink: the copies of frames from the wire, and the frames of which some were refused.
    pub wire_copies: AtomicWord,
    pub wire_refusals: AtomicWord,
    reserved: [AtomicWord; 2],
}

crate::abi::assert_layout!(Bond, 640, {
    state: 0, flags: 8, primary: 16, grace_ends: 24, members: 32, targets: 352, failovers: 480,
    switched_nanos: 544, followed: 552, key: 560, promiscuous: 576, drained: 584, order: 592,
    agent_seen_nanos: 600, wire_copies: 608, wire_refusals: 616, reserved: 624,
});

impl Bond {
    #[inline(always)]
    pub fn state(&self) -> ActiveState {
        ActiveState::from_bits(self.state.get())
    }

    #[inline(always)]
    pub fn has(&self, wanted: BondFlags) -> bool {
        self.flags.get() & wanted.bits() != 0
    }

    #[inline(always)]
    pub fn flags(&self) -> BondFlags {
        BondFlags::from_bits_retain(self.flags.get())
    }

    #[inline(always)]
    pub fn drained(&self) -> MemberMask {
        MemberMask(self.drained.get() as u8)
    }

    /// The members that traffic is sent on.
    #[inline(always)]
    pub fn in_use(&self) -> MemberMask {
        let state = self.state();
        match state.active() {
            Some(active) if !self.has(BondFlags::BALANCE) => MemberMask::only(active),
            _ => state.in_use(self.drained()),
        }
    }

    #[inline(always)]
    pub fn has_agent(&self, now_nanos: u64) -> bool {
        let seen = self.agent_seen_nanos.get();
        seen != 0 && now_nanos < seen + AGENT_TIMEOUT_NANOS
    }

    #[inline(always)]
    pub fn member(&self, member_index: MemberIndex) -> &Member {
        &self.members[member_index.get()]
    }

    /// Puts `new` in force and counts what it changes, unless someone else has
    /// replaced `old` first.
    #[inline(always)]
    pub fn commit(&self, old: ActiveState, new: ActiveState, now_nanos: u64) -> bool {
        let is_switch = new.switches() != old.switches();
        if is_switch && new.reason().is_planned() {
            // Beforehand, or the old member would be deaf for a moment.
            self.grace_ends.set(now_nanos + GRACE_NANOS);
        }
        if !self.state.replace(old.bits(), new.bits()) {
            return false;
        }
        if is_switch {
            self.switched_nanos.set(now_nanos);
            // In this form the verifier sees that it is within the array.
            let reason = core::hint::black_box(new.reason() as usize) % self.failovers.len();
            self.failovers[reason].add(new.is_failover().into());
        }
        let lost = old.carrier().without(new.carrier()).without(self.drained());
        for (index, member) in self.members.iter().enumerate() {
            member.failures.add(u64::from(lost.0 >> index & 1));
        }
        true
    }

    /// What the tracing programs do, with or without an agent.
    #[inline(always)]
    pub fn on_carrier(
        &self,
        member_index: MemberIndex,
        has_carrier: bool,
    ) -> (ActiveState, ActiveState) {
        let old = self.state();
        let primary = MemberMask(self.primary.get() as u8);
        let new = if has_carrier {
            old.after_gain(member_index)
        } else {
            old.after_loss(member_index, primary, self.drained(), self.flags())
        };
        (old, new)
    }

    /// Whether one of the members sends under `address`.
    #[inline(always)]
    pub fn is_own(&self, address: MacAddr) -> bool {
        // A member with no link holds 0.
        address.0 != 0
            && (self.members.iter()).any(|member| {
                member.address.get() == address.0 || member.probe_address.get() == address.0
            })
    }

    /// The clock is read only for a member that is not active.
    #[inline(always)]
    pub fn takes_unicast(
        &self,
        member_index: MemberIndex,
        now_nanos: impl FnOnce() -> u64,
    ) -> bool {
        let state = self.state();
        state.active() == Some(member_index)
            || self.has(BondFlags::ALL_ACTIVE)
            || (state.previous() == Some(member_index)
                && state.reason().is_planned()
                && now_nanos() < self.grace_ends.get())
    }

    #[inline(always)]
    pub fn takes_multicast(&self, member_index: MemberIndex) -> bool {
        self.state().active() == Some(member_index) || self.has(BondFlags::ALL_ACTIVE)
    }

    #[inline(always)]
    pub fn check_ingress(
        &self,
        member_index: MemberIndex,
        header: &Ethernet,
        now: impl FnOnce() -> u64,
    ) -> IngressVerdict {
        let is_taken = if !header.destination.is_group() {
            self.takes_unicast(member_index, now)
        } else if header.destination.is_link_local() {
            return IngressVerdict::Leave;
        } else if self.is_own(header.source) {
            return IngressVerdict::Drop(BondDropReason::Echo);
        } else {
            self.takes_multicast(member_index)
        };
        if is_taken {
            IngressVerdict::Deliver
        } else {
            IngressVerdict::Drop(BondDropReason::Standby)
        }
    }

    /// Counts a reply to the member's probes, and says whether it was one. In `balance-xor` the
    /// switch picks the link that a reply comes in on, so it may be one to another member's.
    #[inline(always)]
    pub fn take_reply(
        &self,
        member_index: MemberIndex,
        header: &Ethernet,
        frame: impl Frame,
    ) -> bool {
        if !self.has(BondFlags::PROBES) {
            return false;
        }
        let is_asker = |member: &&Member| header.destination.0 == member.probe_address.get();
        let mut asker = Some(self.member(member_index)).filter(is_asker);
        if asker.is_none() && self.has(BondFlags::BALANCE) {
            asker = self.members.iter().find(is_asker);
        }
        let Some(asker) = asker else { return false };
        let is_reply = self.is_reply(header, frame) == Some(true);
        if is_reply {
            asker.replies.add(1);
        }
        is_reply
    }

    #[inline(always)]
    fn is_reply(&self, header: &Ethernet, frame: impl Frame) -> Option<bool> {
        let (kind, start) = header.payload(frame)?;
        let number = |offset| frame.bytes(start + offset).map(u32::from_be_bytes);
        Some(match kind {
            // A reply to 0.0.0.0, from a target: the pod may ask about others.
            ARP => {
                let sender = u64::from(number(14)?);
                number(4)? == 0x0604_0002
                    && number(24)? == 0
                    && sender != 0
                    && self.targets.iter().any(|target| target.get() == sender)
            }
            // Nobody but a target knows this destination.
            IPV6 => {
                let [a, b, c, d, .., y, z] = PROBE_PREFIX;
                let [e, f, ..] = header.destination.octets();
                number(24)? == u32::from_be_bytes([a, b, c, d])
                    && number(32)? == u32::from_be_bytes([y, z, e, f])
            }
            _ => false,
        })
    }
}
