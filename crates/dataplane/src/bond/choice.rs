//! Which member is active, and why, in one word that changes atomically.

use super::MAX_SEATS;

/// A member's place in its bond.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seat(u8);

impl Seat {
    #[inline(always)]
    pub const fn wrapping(index: u8) -> Self {
        Self(index % MAX_SEATS as u8)
    }

    pub fn all() -> impl Iterator<Item = Self> + Clone {
        (0..MAX_SEATS as u8).map(Self)
    }

    #[inline(always)]
    pub const fn index(self) -> usize {
        self.0 as usize % MAX_SEATS
    }
}

/// A set of seats.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Seats(pub u8);

impl Seats {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u8::MAX);

    #[inline(always)]
    pub const fn only(seat: Seat) -> Self {
        Self(1 << seat.index())
    }

    #[inline(always)]
    pub const fn has(self, seat: Seat) -> bool {
        self.0 & Self::only(seat).0 != 0
    }

    #[inline(always)]
    pub const fn with(self, seat: Seat) -> Self {
        Self(self.0 | Self::only(seat).0)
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

    /// One of `preferred` if the set has any, and otherwise its first.
    #[inline(always)]
    pub const fn pick(self, preferred: Self) -> Option<Seat> {
        let set = Self(self.0 & preferred.0).or(self).0;
        // BPF has no instruction that counts zeros.
        let lowest = set & set.wrapping_neg();
        let index = (lowest & 0xaa != 0) as u8
            | ((lowest & 0xcc != 0) as u8) << 1
            | ((lowest & 0xf0 != 0) as u8) << 2;
        if set == 0 { None } else { Some(Seat(index)) }
    }
}

impl FromIterator<Seat> for Seats {
    fn from_iter<I: IntoIterator<Item = Seat>>(seats: I) -> Self {
        seats.into_iter().fold(Self::NONE, Self::with)
    }
}

/// Why the active member last changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    Carrier = 0,
    Probe = 1,
    /// The primary came back.
    Primary = 2,
    Manual = 3,
}

impl Reason {
    /// Whether the old member still works.
    #[inline(always)]
    pub const fn is_planned(self) -> bool {
        matches!(self, Self::Primary | Self::Manual)
    }
}

/// All zeros is a bond that has never had an active member.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Choice(u64);

/// Where each byte-sized field starts. A seat is stored as its index plus one.
const ACTIVE: u32 = 0;
const PREVIOUS: u32 = 8;
const REASON: u32 = 16;
const CARRIER: u32 = 24;
const READY: u32 = 32;
/// The rest of the word.
const SWITCHES: u32 = 40;

impl Choice {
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
    const fn seat(self, field: u32) -> Option<Seat> {
        match self.byte(field) {
            0 => None,
            number => Some(Seat::wrapping(number - 1)),
        }
    }

    #[inline(always)]
    pub const fn active(self) -> Option<Seat> {
        self.seat(ACTIVE)
    }

    /// The member that was active before this one, or before none was.
    #[inline(always)]
    pub const fn previous(self) -> Option<Seat> {
        self.seat(PREVIOUS)
    }

    #[inline(always)]
    pub const fn reason(self) -> Reason {
        match self.byte(REASON) & 3 {
            0 => Reason::Carrier,
            1 => Reason::Probe,
            2 => Reason::Primary,
            _ => Reason::Manual,
        }
    }

    /// The members that are up and have carrier.
    #[inline(always)]
    pub const fn carrier(self) -> Seats {
        Seats(self.byte(CARRIER))
    }

    /// Those of them that answer probes, and have been up for `updelay`.
    #[inline(always)]
    pub const fn ready(self) -> Seats {
        Seats(self.byte(READY))
    }

    /// How often the active member has changed. It wraps.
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
    pub const fn with_health(self, carrier: Seats, ready: Seats) -> Self {
        self.with_byte(CARRIER, carrier.0).with_byte(READY, ready.0)
    }

    #[inline(always)]
    pub const fn switched(self, to: Option<Seat>, reason: Reason) -> Self {
        let number = match to {
            Some(seat) => seat.0 + 1,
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

    #[inline(always)]
    pub fn after_loss(self, seat: Seat, primary: Seats, is_patient: bool) -> Self {
        let lost = Seats::only(seat);
        let (carrier, ready) = (self.carrier().without(lost), self.ready().without(lost));
        let new = self.with_health(carrier, ready);
        if is_patient || self.active() != Some(seat) {
            return new;
        }
        new.switched(ready.or(carrier).pick(primary), Reason::Carrier)
    }

    /// Only the agent calls a member ready, but any link is better than none.
    #[inline(always)]
    pub fn after_gain(self, seat: Seat) -> Self {
        let new = self.with_health(self.carrier().with(seat), self.ready());
        if self.active().is_some() { new } else { new.switched(Some(seat), Reason::Carrier) }
    }
}
