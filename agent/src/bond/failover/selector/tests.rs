use proptest::prelude::*;
use weir_dataplane::bond::{Bond, BondFlags};

use super::*;

const LINKS: u8 = 3;
const A: MemberIndex = MemberIndex::wrapping(0);
const B: MemberIndex = MemberIndex::wrapping(1);

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Three links, the bond in its map, and an agent.
struct World {
    selector: Selector,
    bond: Bond,
    samples: Samples,
    now: Instant,
    /// When each link's carrier last changed.
    changed: [Option<Instant>; MAX_MEMBERS],
}

impl World {
    fn new(rules: Rules) -> Self {
        let mut world = Self {
            selector: Selector { rules, ..Selector::default() },
            bond: Bond::default(),
            samples: Samples::default(),
            now: Instant::now(),
            changed: [None; MAX_MEMBERS],
        };
        world.samples[..LINKS.into()].iter_mut().for_each(|link| link.carrier = Carrier::On);
        world.bond.primary.set(MemberMask::from_iter(rules.primary).0.into());
        if rules.mode == BondMode::BalanceXor {
            world.bond.flags.set(BondFlags::BALANCE.bits());
        }
        world.drain(rules.drained);
        world.commit(ActiveState::default().with_health(MemberMask::NONE, MemberMask(0b111)));
        world.decide();
        world
    }

    fn commit(&self, new: ActiveState) {
        assert!(self.bond.commit(self.bond.state(), new, 0));
    }

    fn decide(&mut self) -> Option<MemberIndex> {
        let new = self.selector.decide(self.now, self.bond.state(), &self.samples);
        self.commit(new);
        new.active()
    }

    fn flip(&mut self, member_index: MemberIndex) -> bool {
        let link = &mut self.samples[member_index.get()];
        link.carrier = if link.has_carrier() { Carrier::Lost } else { Carrier::On };
        link.changes += 1;
        self.changed[member_index.get()] = Some(self.now);
        link.has_carrier()
    }

    fn after(&mut self, time: Duration) -> Option<MemberIndex> {
        self.now += time;
        self.decide()
    }

    fn probe(&mut self, answered: u8) -> Option<MemberIndex> {
        self.selector.judge(self.now, self.bond.state().carrier(), MemberMask(answered));
        self.decide()
    }

    fn drain(&mut self, drained: MemberMask) {
        self.selector.rules.drained = drained;
        self.bond.drained.set(drained.0.into());
    }

    fn restart(&mut self) {
        self.selector = Selector { rules: self.selector.rules, ..Selector::default() };
    }

    fn meet(&mut self, event: Event) {
        let before = self.bond.state();
        match event {
            Event::Flip(member_index) => drop(self.flip(member_index)),
            Event::Wait(time) => self.now += time,
            Event::Probe(answered) => {
                self.selector.judge(self.now, before.carrier(), MemberMask(answered))
            }
            Event::Manual => self.commit(self.selector.switch(before, None).unwrap_or(before)),
            Event::Restart => self.restart(),
            Event::Drain(members) => self.drain(MemberMask(members)),
        }
    }

    fn age(&self, member_index: MemberIndex) -> Duration {
        self.changed[member_index.get()].map_or(Duration::MAX, |since| self.now - since)
    }

    fn failovers(&self) -> u64 {
        self.bond.failovers.iter().map(|count| count.get()).sum()
    }
}

#[derive(Debug, Clone, Copy)]
enum Event {
    Flip(MemberIndex),
    Wait(Duration),
    Probe(u8),
    Manual,
    Restart,
    Drain(u8),
}

fn member_index() -> impl Strategy<Value = MemberIndex> {
    (0..LINKS).prop_map(MemberIndex::wrapping)
}

fn events() -> impl Strategy<Value = Vec<Event>> {
    let event = prop_oneof![
        4 => member_index().prop_map(Event::Flip),
        3 => (0..80u64).prop_map(|count| Event::Wait(ms(count))),
        3 => (0..8u8).prop_map(Event::Probe),
        1 => Just(Event::Manual),
        1 => Just(Event::Restart),
        1 => (0..8u8).prop_map(Event::Drain),
    ];
    prop::collection::vec(event, 0..80)
}

fn rules() -> impl Strategy<Value = Rules> {
    use PrimaryReselect::{Always, Better, Failure};
    let delay = || prop_oneof![Just(ms(0)), Just(ms(50))];
    let reselect = prop::sample::select(vec![Always, Better, Failure]);
    (prop::option::of(member_index()), reselect, delay(), delay(), prop::option::of(1..4u8))
        .prop_map(|(primary, reselect, updelay, downdelay, missed_max)| Rules {
            primary,
            reselect,
            updelay,
            downdelay,
            missed_max,
            ..Rules::default()
        })
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn every_switch_has_a_cause_and_a_working_link_is_used(rules in rules(), events in events()) {
        let mut world = World::new(rules);
        for event in events {
            let (before, counted) = (world.bond.state(), world.failovers());
            world.meet(event);
            let active = world.decide();
            let after = world.bond.state();
            prop_assert_eq!(world.decide(), active, "a second look changes nothing");
            prop_assert!(world.selector.deadline().is_none_or(|deadline| deadline > world.now));
            match active {
                Some(member_index) => prop_assert!(after.carrier().has(member_index) || world.age(member_index) < rules.downdelay),
                None => prop_assert_eq!(after.carrier(), MemberMask::NONE),
            }
            let is_switch = before.active() != active;
            prop_assert_eq!(world.failovers() - counted, u64::from(is_switch && after.is_failover()));
            let drained = world.selector.rules.drained;
            prop_assert!(active.is_none_or(|it| !drained.has(it)) || after.ready().without(drained) == MemberMask::NONE);
            let (Some(from), Some(to), true) = (before.active(), active, is_switch) else { continue };
            match after.reason() {
                FailoverReason::Carrier => prop_assert!(!after.carrier().has(from)),
                FailoverReason::Probe => prop_assert!(rules.missed_max.is_some() && matches!(event, Event::Probe(_) | Event::Flip(_))),
                FailoverReason::Primary => {
                    prop_assert_eq!((Some(to), rules.reselect), (rules.primary, PrimaryReselect::Always));
                    prop_assert!(world.age(to) >= rules.updelay);
                }
                FailoverReason::Manual => prop_assert!(matches!(event, Event::Manual)),
                FailoverReason::Drain => prop_assert!(drained.has(from) || matches!(event, Event::Drain(_))),
            }
        }
    }

    #[test]
    fn balance_xor_uses_every_fit_link_and_counts_each_that_fails(rules in rules(), events in events()) {
        let mut world = World::new(Rules { mode: BondMode::BalanceXor, primary: None, ..rules });
        for event in events.into_iter().filter(|it| !matches!(it, Event::Manual)) {
            let (before, switches) = (world.bond.in_use(), world.bond.state().switches());
            world.meet(event);
            world.decide();
            let (after, state, drained) = (world.bond.in_use(), world.bond.state(), world.selector.rules.drained);
            world.decide();
            prop_assert_eq!(world.bond.state(), state, "a second look changes nothing");
            prop_assert_eq!(state.ready().without(drained).without(after), MemberMask::NONE);
            prop_assert!(after != MemberMask::NONE || state.carrier() == MemberMask::NONE);
            for member in MemberIndex::all().filter(|it| after.has(*it)) {
                prop_assert!(state.carrier().has(member) || world.age(member) < rules.downdelay);
                prop_assert!(!drained.has(member) || state.ready().without(drained) == MemberMask::NONE);
            }
            // Each link that is left is a switch, and so is announced.
            prop_assert!(before.without(after) == MemberMask::NONE || state.switches() != switches);
        }
    }

    #[test]
    fn the_kernel_alone_keeps_a_working_link_and_the_agent_agrees(
        primary in prop::option::of(member_index()),
        flips in prop::collection::vec(member_index(), 0..40),
        mode in prop::sample::select(vec![BondMode::ActiveBackup, BondMode::BalanceXor]),
    ) {
        let mut world = World::new(Rules { primary, mode, reselect: PrimaryReselect::Failure, ..Rules::default() });
        for member_index in flips {
            let has_carrier = world.flip(member_index);
            world.commit(world.bond.on_carrier(member_index, has_carrier).1);
            let working: MemberMask = MemberIndex::all().filter(|member_index| world.samples[member_index.get()].has_carrier()).collect();
            prop_assert!(world.bond.state().active().map_or(working == MemberMask::NONE, |member_index| working.has(member_index)));
            prop_assert_eq!(world.bond.in_use().without(working), MemberMask::NONE);
        }
        let left = world.bond.state();
        world.restart();
        world.decide();
        prop_assert_eq!(world.bond.state().switches(), left.switches());
    }

    #[test]
    fn probes_that_all_fail_or_all_succeed_move_nothing(rounds: Vec<bool>) {
        let mut world = World::new(Rules { missed_max: Some(1), ..Rules::default() });
        for is_answered in rounds {
            prop_assert_eq!(world.probe(if is_answered { 0b111 } else { 0 }), Some(A));
        }
    }
}

#[test]
fn a_flapping_primary_returns_only_after_a_quiet_updelay() {
    let mut world = World::new(Rules { primary: Some(A), updelay: ms(100), ..Rules::default() });
    world.flip(A);
    assert_eq!(world.decide(), Some(B));
    world.flip(A);
    assert_eq!(world.decide(), Some(B));
    // Down and up again between two looks.
    world.flip(A);
    world.flip(A);
    assert_eq!([ms(99), ms(99), ms(1)].map(|time| world.after(time)), [Some(B), Some(B), Some(A)]);
}

#[test]
fn downdelay_rides_out_a_glitch() {
    let mut world = World::new(Rules { downdelay: ms(100), ..Rules::default() });
    world.flip(A);
    assert_eq!([world.decide(), world.after(ms(99))], [Some(A); 2]);
    world.flip(A);
    assert_eq!(world.after(ms(500)), Some(A));
    world.flip(A);
    assert_eq!([world.decide(), world.after(ms(100))], [Some(A), Some(B)]);
}

#[test]
fn a_silent_path_is_left_and_must_answer_before_it_is_used_again() {
    let mut world = World::new(Rules { primary: Some(A), missed_max: Some(2), ..Rules::default() });
    assert_eq!(
        [0b110, 0b110, 0].map(|answered| world.probe(answered)),
        [Some(A), Some(B), Some(B)]
    );
    world.restart();
    assert_eq!([world.decide(), world.probe(0b110), world.probe(1)], [Some(B), Some(B), Some(A)]);
}

#[test]
fn an_operators_choice_outlasts_a_restart_but_not_the_primarys_return() {
    let mut world = World::new(Rules { primary: Some(A), ..Rules::default() });
    world.commit(world.selector.switch(world.bond.state(), None).unwrap());
    world.restart();
    assert_eq!(world.decide(), Some(B));
    world.flip(A);
    assert_eq!(world.decide(), Some(B));
    assert_eq!(world.selector.switch(world.bond.state(), Some(A)), None);
    world.flip(A);
    assert_eq!(world.decide(), Some(A));
}

#[test]
fn better_returns_to_the_primary_only_if_it_is_faster() {
    let reselect = PrimaryReselect::Better;
    let mut world = World::new(Rules { primary: Some(A), reselect, ..Rules::default() });
    let speed = |megabits_per_second| Some(Speed { megabits_per_second, full_duplex: true });
    world.samples.iter_mut().for_each(|link| link.speed = speed(1000));
    world.flip(A);
    world.decide();
    world.flip(A);
    assert_eq!(world.decide(), Some(B));
    world.samples[0].speed = speed(10_000);
    assert_eq!(world.decide(), Some(A));
}
