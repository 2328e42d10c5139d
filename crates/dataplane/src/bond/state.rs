//! Which member is active, and why, in one word that changes atomically.

use super::{BondFlags, MAX_MEMBERS};

/// A member's place in its bond.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct MemberIndex(u8);

impl MemberIndex {
    #[inline(always)]
    pub const fn wrapping(index: u8) -> Self {
        Self(index % MAX_MEMBERS as u8)
    }

    pub fn all() -> impl Iterator<Item = Self> + Clone {
        (0..MAX_MEMBERS as u8).map(Self)
    }

    #[inline(always)]
    pub const fn get(self) -> usize {
        self.0 as usize % MAX_MEMBERS
    }
}

/// A set of members.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct MemberMask(pub u8);

impl MemberMask {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u8::MAX);

    #[inline(always)]
    pub const fn only(member_index: MemberIndex) -> Self {
        Self(1 << member_index.get())
    }

    #[inline(always)]
    pub const fn has(self, member_index: MemberIndex) -> bool {
        self.0 & Self::only(member_index).0 != 0
    }

    #[inline(always)]
    pub const fn with(self, member_index: MemberIndex) -> Self {
        Self(self.0 | Self::only(member_index).0)
    }

    #[inline(always)]
    pub const fn without(self, others: Self) -> Self {
        Self(self.0 & !others.0)
    }

    /// `others`, if this set is empty.
    #[inline(always)]
    pub const fn or(self, others: Self) -> Self {
        if self.0 == 0 { others } else { self }
    }

    /// Without `others`, unless it has nothing else.
    #[inline(always)]
    pub const fn avoiding(self, others: Self) -> Self {
        self.without(others).or(self)
    }

    /// One of `preferred` if the set has any, and otherwise its first.
    #[inline(always)]
    pub const fn pick(self, preferred: Self) -> Option<MemberIndex> {
        let set = Self(self.0 & preferred.0).or(self).0;
        // BPF has no instruction that counts zeros.
        let lowest = set & set.wrapping_neg();
        let index = (lowest & 0xaa != 0) as u8
            | ((lowest & 0xcc != 0) as u8) << 1
            | ((lowest & 0xf0 != 0) as u8) << 2;
        if set == 0 { None } else { Some(MemberIndex(index)) }
    }
}

impl FromIterator<MemberIndex> for MemberMask {
    fn from_iter<I: IntoIterator<Item = MemberIndex>>(members: I) -> Self {
        members.into_iter().fold(Self::NONE, Self::with)
    }
}

/// Why the active member last changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FailoverReason {
    Carrier = 0,
    Probe = 1,
    /// The primary came back.
    Primary = 2,
    Manual = 3,
    /// A link was drained, or is no longer. Release 0.1.0 reads two bits, and so takes it for `Manual`.
    Drain = 7,
}

impl FailoverReason {
    /// Whether the old member still works.
    #[inline(always)]
    pub const fn is_planned(self) -> bool {
        matches!(self, Self::Primary | Self::Manual | Self::Drain)
    }
}

/// All zeros is a bond that has never had an active member.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ActiveState(u64);

/// Where each byte-sized field starts. A member is stored as its index plus one.
const ACTIVE: u32 = 0;
const PREVIOUS: u32 = 8;
const REASON: u32 = 16;
const CARRIER: u32 = 24;
const READY: u32 = 32;
/// The rest of the word.
const SWITCHES: u32 = 40;

impl ActiveState {
    #[inline(always)]
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    #[inline(always)]
    pub const fn bits(self) -> u64 {
        self.0
    }

    #[inline(always)]
    const fn byte(self, field: u32) -> u8 {
        (self.0 >> field) as u8
    }

    #[inline(always)]
    const fn with_byte(self, field: u32, value: u8) -> Self {
        Self(self.0 & !(0xff << field) | (value as u64) << field)
    }

    #[inline(always)]
    const fn member_index(self, field: u32) -> Option<MemberIndex> {
        match self.byte(field) {
            0 => None,
            number => Some(MemberIndex::wrapping(number - 1)),
        }
    }

    #[inline(always)]
    pub const fn active(self) -> Option<MemberIndex> {
        self.member_index(ACTIVE)
    }

    /// The member that was active before this one, or before none was.
    #[inline(always)]
    pub const fn previous(self) -> Option<MemberIndex> {
        self.member_index(PREVIOUS)
    }

    #[inline(always)]
    pub const fn reason(self) -> FailoverReason {
        match self.byte(REASON) {
            0 => FailoverReason::Carrier,
            1 => FailoverReason::Probe,
            2 => FailoverReason::Primary,
            3 => FailoverReason::Manual,
            _ => FailoverReason::Drain,
        }
    }

    /// The members that are up and have carrier.
    #[inline(always)]
    pub const fn carrier(self) -> MemberMask {
        MemberMask(self.byte(CARRIER))
    }

    /// Those of them that answer probes, and have been up for `updelay`.
    #[inline(always)]
    pub const fn ready(self) -> MemberMask {
        MemberMask(self.byte(READY))
    }

    /// The members that `balance-xor` sends on. Its active member is only the one that announces.
    #[inline(always)]
    pub const fn in_use(self, drained: MemberMask) -> MemberMask {
        match self.active() {
            Some(active) => self.ready().avoiding(drained).or(MemberMask::only(active)),
            None => MemberMask::NONE,
        }
    }

    /// How often the active member has changed, or `balance-xor` has left one. It wraps.
    #[inline(always)]
    pub const fn switches(self) -> u64 {
        self.0 >> SWITCHES
    }

    /// Whether the last switch took traffic from one member to another.
    #[inline(always)]
    pub const fn is_failover(self) -> bool {
        let (active, previous) = (self.byte(ACTIVE), self.byte(PREVIOUS));
        active != 0 && previous != 0 && active != previous
    }

    #[inline(always)]
    pub const fn with_health(self, carrier: MemberMask, ready: MemberMask) -> Self {
        self.with_byte(CARRIER, carrier.0).with_byte(READY, ready.0)
    }

    #[inline(always)]
    pub const fn switched(self, to: Option<MemberIndex>, reason: FailoverReason) -> Self {
        let number = match to {
            Some(member_index) => member_index.0 + 1,
            None => 0,
        };
        let previous = match self.byte(ACTIVE) {
            active if active == number => return self,
            0 => self.byte(PREVIOUS),
            active => active,
        };
        Self(self.0.wrapping_add(1 << SWITCHES))
            .with_byte(ACTIVE, number)
            .with_byte(PREVIOUS, previous)
            .with_byte(REASON, reason as u8)
    }

    /// For `balance-xor`, which has moved the flows of a member that was not the active one.
    #[inline(always)]
    pub const fn left(self, member_index: MemberIndex, reason: FailoverReason) -> Self {
        Self(self.0.wrapping_add(1 << SWITCHES))
            .with_byte(PREVIOUS, member_index.0 + 1)
            .with_byte(REASON, reason as u8)
    }

    #[inline(always)]
    pub fn after_loss(
        self,
        member_index: MemberIndex,
        primary: MemberMask,
        drained: MemberMask,
        flags: BondFlags,
    ) -> Self {
        let (lost, is_balanced) =
            (MemberMask::only(member_index), flags.contains(BondFlags::BALANCE));
        let (carrier, ready) = (self.carrier().without(lost), self.ready().without(lost));
        if flags.contains(BondFlags::HAS_DOWNDELAY) {
            return self.with_health(carrier, if is_balanced { self.ready() } else { ready });
        }
        let new = self.with_health(carrier, ready);
        if self.active() == Some(member_index) {
            new.switched(ready.or(carrier).avoiding(drained).pick(primary), FailoverReason::Carrier)
        } else if is_balanced && self.in_use(drained).has(member_index) {
            new.left(member_index, FailoverReason::Carrier)
        } else {
            new
        }
    }

    /// Only the agent calls a member ready, but any link is better than none.
    #[inline(always)]
    pub fn after_gain(self, member_index: MemberIndex) -> Self {
        let new = self.with_health(self.carrier().with(member_index), self.ready());
        if self.active().is_some() {
            new
        } else {
            new.switched(Some(member_index), FailoverReason::Carrier)
        }
    }
}
