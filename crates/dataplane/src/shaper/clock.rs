//! The earliest-departure-time clock.

use crate::{
    cell::AtomicWord,
    time::{Instant, Ticks},
};

/// The time at which everything charged so far will have left.
///
/// A clock that is `max_lead` or more ahead cannot have got there by charges: it
/// has been idle until time wrapped, and counts as idle.
#[cfg_attr(not(target_arch = "bpf"), derive(Debug, Default))]
#[repr(transparent)]
pub struct Clock(pub(super) AtomicWord);

impl Clock {
    /// How long a packet charged now would wait.
    #[inline(always)]
    pub fn backlog(&self, now: Instant, max_lead: Ticks) -> Ticks {
        let clock = Instant(self.0.get());
        if clock != Instant::NEVER && (clock - now).is_within(max_lead) {
            clock - now
        } else {
            Ticks::ZERO
        }
    }

    /// Whether the whole burst is unspent.
    #[inline(always)]
    pub fn is_idle(&self, now: Instant, burst: Ticks, max_lead: Ticks) -> bool {
        Self::is_behind(Instant(self.0.get()), now - burst, burst + max_lead)
    }

    #[inline(always)]
    fn is_behind(clock: Instant, floor: Instant, reach: Ticks) -> bool {
        clock == Instant::NEVER || !(clock - floor).is_within(reach)
    }

    /// Moves the clock on by `cost`, and returns how long the packet waits. An
    /// idle clock falls at most `burst` behind, which is the burst.
    ///
    /// No charge is lost between CPUs, and none loops: of those that find the
    /// clock idle, one brings it forward and the others add to that.
    #[inline(always)]
    pub fn charge(&self, now: Instant, cost: Ticks, burst: Ticks, max_lead: Ticks) -> Ticks {
        let (clock, floor) = (Instant(self.0.get()), now - burst);
        if Self::is_behind(clock, floor, burst + max_lead)
            && self.0.replace(clock.0, (floor + cost).0)
        {
            return Ticks::ZERO;
        }
        (Instant(self.0.add(cost.0 as u64)) - now).max(Ticks::ZERO)
    }

    /// Charges unless the backlog is over `tolerance`. A refusal costs nothing.
    #[inline(always)]
    pub fn admit(
        &self,
        now: Instant,
        cost: Ticks,
        burst: Ticks,
        tolerance: Ticks,
        max_lead: Ticks,
    ) -> bool {
        let fits = self.backlog(now, max_lead) <= tolerance;
        if fits {
            self.charge(now, cost, burst, max_lead);
        }
        fits
    }
}
