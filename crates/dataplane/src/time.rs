//! The shaper's time, in ticks of 1/256 ns. Whole nanoseconds would overcharge
//! a small packet by a tenth at 100 Gbit/s.

use core::ops::{Add, Sub};

use bytemuck::{Pod, Zeroable};

const FRACTION_BITS: u32 = 8;
const TICKS_PER_SECOND: u64 = 1_000_000_000 << FRACTION_BITS;

/// A point on the monotonic clock. It wraps every 834 days, so instants have
/// no order of their own: subtract them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Instant(pub u64);

impl Instant {
    /// What zeroed memory holds.
    pub const NEVER: Self = Self(0);

    #[inline(always)]
    pub const fn from_nanos(nanos: u64) -> Self {
        Self(nanos << FRACTION_BITS)
    }
}

/// A signed length of time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(transparent)]
pub struct Ticks(pub i64);

impl Ticks {
    pub const ZERO: Self = Self(0);
    /// The longest packet that [`Self::to_send`] is exact for. BIG TCP stops at
    /// half of it.
    pub const MAX_BYTES: u32 = 1 << 20;

    pub const fn from_millis(millis: i64) -> Self {
        Self((millis * 1_000_000) << FRACTION_BITS)
    }

    #[inline(always)]
    pub const fn from_nanos(nanos: u64) -> Self {
        Self((nanos << FRACTION_BITS) as i64)
    }

    /// How long `bytes` take at a rate, rounded up to a tick.
    #[inline(always)]
    pub fn to_send(bytes: u32, bits_per_second: u64) -> Self {
        let bits = u64::from(bytes.min(Self::MAX_BYTES)) * 8;
        // `max` spares the kernel build a panic path.
        Self((bits * TICKS_PER_SECOND).div_ceil(bits_per_second.max(1)) as i64)
    }

    /// How long `bits` take at a rate, for numbers of any size. Not for the
    /// kernel, which has no 128-bit division.
    pub fn of_bits(bits: u64, bits_per_second: u64) -> Self {
        let ticks = u128::from(bits) * u128::from(TICKS_PER_SECOND) / u128::from(bits_per_second);
        Self(ticks.try_into().unwrap_or(i64::MAX))
    }

    /// How many bytes fit in this span at a rate. Not for the kernel.
    pub fn bytes_at(self, bits_per_second: u64) -> u32 {
        let bits =
            self.0.max(0) as u128 * u128::from(bits_per_second) / u128::from(TICKS_PER_SECOND);
        (bits / 8).try_into().unwrap_or(u32::MAX)
    }

    /// Whole nanoseconds, or 0 if negative.
    #[inline(always)]
    pub fn nanos(self) -> u64 {
        self.0.max(0) as u64 >> FRACTION_BITS
    }

    #[inline(always)]
    pub const fn times(self, factor: i64) -> Self {
        Self(self.0.wrapping_mul(factor))
    }

    /// Divides by 2 to the `power`. BPF has no signed division.
    #[inline(always)]
    pub const fn shifted_right(self, power: u32) -> Self {
        Self(self.0 >> power)
    }

    /// Whether this is from zero up to, but not including, `limit`. An instant
    /// that has wrapped fails it, unlike a plain comparison.
    #[inline(always)]
    pub const fn is_within(self, limit: Self) -> bool {
        (self.0 as u64) < limit.0 as u64
    }
}

macro_rules! wrapping {
    ($trait:ident, $method:ident, $wrapping:ident: $($left:ident, $right:ident => $out:ident;)+) => {$(
        impl $trait<$right> for $left {
            type Output = $out;

            #[inline(always)]
            fn $method(self, other: $right) -> $out {
                $out((self.0 as u64).$wrapping(other.0 as u64) as _)
            }
        }
    )+};
}

wrapping!(Add, add, wrapping_add: Instant, Ticks => Instant; Ticks, Ticks => Ticks;);
wrapping!(Sub, sub, wrapping_sub: Instant, Ticks => Instant; Instant, Instant => Ticks; Ticks, Ticks => Ticks;);

/// A length of time, or a point in it, in 32 bits of 1.024 µs. As a point it wraps every
/// 73 minutes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Micros(pub u32);

impl Micros {
    const SHIFT: u32 = FRACTION_BITS + 10;

    #[inline(always)]
    pub const fn of(time: Ticks) -> Self {
        Self((time.0 >> Self::SHIFT) as u32)
    }

    #[inline(always)]
    pub const fn at(instant: Instant) -> Self {
        Self((instant.0 >> Self::SHIFT) as u32)
    }

    #[inline(always)]
    pub const fn ticks(self) -> Ticks {
        Ticks((self.0 as i64) << Self::SHIFT)
    }

    /// The time from this point to a later one.
    #[inline(always)]
    pub const fn until(self, later: Self) -> Ticks {
        Self(later.0.wrapping_sub(self.0)).ticks()
    }
}
