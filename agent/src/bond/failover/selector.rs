//! Which member should be active: a state machine that is told the time and the
//! links' state, and touches nothing.
//!
//! What must outlive the agent is in the [`ActiveState`], which the tracing programs
//! also change. So each decision starts from the state in force.

#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use weir_api::{
    bond::{BondMode, PrimaryReselect},
    bond_status::Speed,
};
use weir_dataplane::bond::{ActiveState, FailoverReason, MAX_MEMBERS, MemberIndex, MemberMask};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Rules {
    pub primary: Option<MemberIndex>,
    pub reselect: PrimaryReselect,
    pub updelay: Duration,
    pub downdelay: Duration,
    /// How many probes in a row a member may miss. `None` without probes.
    pub missed_max: Option<u8>,
    pub drained: MemberMask,
    pub mode: BondMode,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Carrier {
    /// Not there, or not up: no glitch, so no `downdelay` applies.
    #[default]
    Off,
    Lost,
    /// The kernel has yet to start the link's queue.
    Starting,
    On,
}

/// One member at one moment.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Sample {
    pub carrier: Carrier,
    /// The kernel's count, which shows a flap between two samples.
    pub changes: u32,
    pub speed: Option<Speed>,
}

pub type Samples = [Sample; MAX_MEMBERS];

#[derive(Debug, Clone, Copy, Default)]
struct Health {
    last: Option<Sample>,
    /// When it last came or went. `None` once that no longer matters.
    changed: Option<Instant>,
    /// Probes in a row that it missed and another member did not.
    missed: u8,
    /// No probe has been judged since it came up.
    is_untried: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Selector {
    pub rules: Rules,
    members: [Health; MAX_MEMBERS],
    /// What was drained at the last decision.
    drained: Option<MemberMask>,
}

impl Sample {
    fn has_carrier(self) -> bool {
        self.carrier >= Carrier::Starting
    }
}

impl Selector {
    /// Forgets a member's past, for another link.
    pub fn reset_member(&mut self, member_index: MemberIndex) {
        self.members[member_index.get()] = Health::default();
    }

    /// Takes in one round of probes. Members are judged against each other, so
    /// a round that nobody's probe survived says nothing against any.
    pub fn judge(&mut self, now: Instant, probed: MemberMask, answered: MemberMask) {
        let is_telling = probed.without(answered) != probed;
        for member_index in MemberIndex::all().filter(|member_index| probed.has(*member_index)) {
            let was_dead = self.is_dead(member_index);
            let member = &mut self.members[member_index.get()];
            if answered.has(member_index) {
                (member.missed, member.is_untried) = (0, false);
                member.changed = if was_dead { Some(now) } else { member.changed };
            } else if is_telling {
                member.missed = member.missed.saturating_add(1);
            } else if member.missed == 0 {
                member.is_untried = false;
            }
        }
    }

    /// The state that should replace `current`.
    pub fn decide(&mut self, now: Instant, current: ActiveState, samples: &Samples) -> ActiveState {
        self.observe(now, current, samples);
        let members = |test: &dyn Fn(MemberIndex) -> bool| {
            MemberIndex::all().filter(|member_index| test(*member_index)).collect()
        };
        let carrier: MemberMask =
            members(&|member_index| samples[member_index.get()].has_carrier());
        let usable =
            members(&|member_index| carrier.has(member_index) && !self.is_dead(member_index));
        let mut ready =
            members(&|member_index| usable.has(member_index) && self.is_settled(member_index));
        if self.rules.mode == BondMode::BalanceXor {
            // Each member keeps its flows for as long as an active one would.
            ready = members(&|it| {
                ready.has(it)
                    || (current.ready().has(it) && (usable.has(it) || self.is_glitching(it)))
            });
        }
        let were_drained = self.drained.replace(self.rules.drained).unwrap_or(self.rules.drained);
        let new =
            self.choose_active(current, current.with_health(carrier, ready), usable, were_drained);
        if self.rules.mode == BondMode::ActiveBackup || new.switches() != current.switches() {
            return new;
        }
        let left = current.in_use(were_drained).without(new.in_use(self.rules.drained));
        match left.pick(MemberMask::NONE) {
            None => new,
            Some(left) if ready.has(left) => new.left(left, FailoverReason::Drain),
            Some(left) if carrier.has(left) => new.left(left, FailoverReason::Probe),
            Some(left) => new.left(left, FailoverReason::Carrier),
        }
    }

    /// `new` is `current` with the members' health as it is now.
    fn choose_active(
        &self,
        current: ActiveState,
        new: ActiveState,
        usable: MemberMask,
        were_drained: MemberMask,
    ) -> ActiveState {
        let Rules { primary, drained, .. } = self.rules;
        let candidates = new.ready().or(usable).or(new.carrier()).avoiding(drained);
        let best = candidates.pick(primary.into_iter().collect());
        let Some(active) = current.active() else {
            return new.switched(best, FailoverReason::Carrier);
        };
        if !new.carrier().has(active) {
            let is_kept = self.is_glitching(active) && !drained.has(active);
            return if is_kept { new } else { new.switched(best, FailoverReason::Carrier) };
        }
        if !usable.has(active) && usable != MemberMask::NONE {
            return new.switched(best, FailoverReason::Probe);
        }
        let preferred = new.ready().without(drained);
        if drained.has(active) && preferred != MemberMask::NONE {
            return new.switched(best, FailoverReason::Drain);
        }
        match primary.filter(|primary| preferred.has(*primary)) {
            // An operator's choice stands until the primary has been away.
            Some(primary)
                if current.reason() == FailoverReason::Manual && current.ready().has(primary) =>
            {
                new
            }
            Some(primary) if self.outranks(primary, active) => {
                let is_undrained = were_drained.has(primary);
                let reason =
                    if is_undrained { FailoverReason::Drain } else { FailoverReason::Primary };
                new.switched(Some(primary), reason)
            }
            _ => new,
        }
    }

    /// Moves to `to`, or else to the best standby. `None` if that cannot carry
    /// traffic. `current` must be fresh from [`Self::decide`].
    pub fn switch(&self, current: ActiveState, to: Option<MemberIndex>) -> Option<ActiveState> {
        let standbys = current.ready().without(current.active().into_iter().collect());
        let standbys = standbys.without(self.rules.drained);
        let to = to.or_else(|| standbys.pick(self.rules.primary.into_iter().collect()))?;
        let sample = self.members[to.get()].last?;
        (sample.carrier == Carrier::On && !self.is_dead(to) && !self.rules.drained.has(to))
            .then(|| current.switched(Some(to), FailoverReason::Manual))
    }

    /// When a delay ends, and the state may change with no event.
    pub fn deadline(&self) -> Option<Instant> {
        self.members.iter().filter_map(|member| Some(member.changed? + self.delay(member))).min()
    }

    fn observe(&mut self, now: Instant, current: ActiveState, samples: &Samples) {
        for (member_index, sample) in MemberIndex::all().zip(samples) {
            let mut member = self.members[member_index.get()];
            let has_changed = match member.last.replace(*sample) {
                Some(last) => {
                    (last.has_carrier(), last.changes) != (sample.has_carrier(), sample.changes)
                }
                // An earlier agent's verdict stands.
                None if sample.has_carrier() => !current.ready().has(member_index),
                None => current.ready().has(member_index) && current.carrier().has(member_index),
            };
            if has_changed {
                member.changed = Some(now);
                (member.missed, member.is_untried) = (0, true);
            }
            member.changed = member.changed.filter(|since| now < *since + self.delay(&member));
            self.members[member_index.get()] = member;
        }
    }

    fn delay(&self, member: &Health) -> Duration {
        let has_carrier = member.last.is_some_and(Sample::has_carrier);
        if has_carrier { self.rules.updelay } else { self.rules.downdelay }
    }

    fn is_dead(&self, member_index: MemberIndex) -> bool {
        self.rules.missed_max.is_some_and(|most| self.members[member_index.get()].missed >= most)
    }

    fn is_settled(&self, member_index: MemberIndex) -> bool {
        let member = &self.members[member_index.get()];
        member.last.is_some_and(|sample| sample.carrier == Carrier::On)
            && member.changed.is_none()
            && !(member.is_untried && self.rules.missed_max.is_some())
    }

    /// Whether it has lost carrier, and `downdelay` has yet to pass.
    fn is_glitching(&self, member_index: MemberIndex) -> bool {
        let member = &self.members[member_index.get()];
        member.last.is_some_and(|sample| sample.carrier == Carrier::Lost)
            && member.changed.is_some()
    }

    fn outranks(&self, primary: MemberIndex, active: MemberIndex) -> bool {
        let speed = |member_index: MemberIndex| self.members[member_index.get()].last?.speed;
        match self.rules.reselect {
            PrimaryReselect::Always => true,
            PrimaryReselect::Better => speed(primary) > speed(active),
            PrimaryReselect::Failure => false,
        }
    }
}
