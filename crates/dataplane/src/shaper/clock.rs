//! The earliest-departure-time clock.

use crate::{
    cell::Word,
    time::{Instant, Span},
};

/// The time at which everything charged so far will have left.
///
/// A clock that is `stale` or more ahead cannot have got there by charges: it
/// has been idle until time wrapped, and counts as idle.
#[cfg_attr(not(target_arch = "bpf"), derive(Debug, Default))]
#[repr(transparent)]
pub struct Clock(pub(super) Word);

impl Clock {
    /// How long a packet charged now would wait.
    #[inline(always)]
    pub fn backlog(&self, now: Instant, stale: Span) -> Span {
        let clock = Instant(self.0.get());
        if clock != Instant::NEVER && (clock - now).is_within(stale) {
            clock - now
        } else {
            Span::ZERO
        }
    }

    /// Whether the whole burst is unspent.
    #[inline(always)]
    pub fn is_idle(&self, now: Instant, credit: Span, stale: Span) -> bool {
        Self::is_behind(Instant(self.0.get()), now - credit, credit + stale)
    }

    #[inline(always)]
    fn is_behind(clock: Instant, floor: Instant, reach: Span) -> bool {
        clock == Instant::NEVER || !(clock - floor).is_within(reach)
    }

    /// Moves the clock on by `cost`, and returns how long the packet waits. An
    /// idle clock falls at most `credit` behind, which is the burst.
    ///
    /// No charge is lost between CPUs, and none loops: of those that find the
    /// clock idle, one brings it forward and the others add to that.
    #[inline(always)]
    pub fn charge(&self, now: Instant, cost: Span, credit: Span, stale: Span) -> Span {
        let (clock, floor) = (Instant(self.0.get()), now - credit);
        if Self::is_behind(clock, floor, credit + stale)
            && self.0.replace(clock.0, (floor + cost).0)
        {
            return Span::ZERO;
        }
        (Instant(self.0.add(cost.0 as u64)) - now).max(Span::ZERO)
    }

    /// Charges unless the backlog is over `tolerance`. A refusal costs nothing.
    #[inline(always)]
    pub fn admit(
        &self,
        now: Instant,
        cost: Span,
        credit: Span,
        tolerance: Span,
        stale: Span,
    ) -> bool {
        let fits = self.backlog(now, stale) <= tolerance;
        if fits {
            self.charge(now, cost, credit, stale);
        }
        fits
    }
}
