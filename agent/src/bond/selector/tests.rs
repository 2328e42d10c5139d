use proptest::prelude::*;
use weir_dataplane::bond::Bond;

use super::*;

const LINKS: u8 = 3;
const A: Seat = Seat::wrapping(0);
const B: Seat = Seat::wrapping(1);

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
    changed: [Option<Instant>; MAX_SEATS],
}

impl World {
    fn new(rules: Rules) -> Self {
        let mut world = Self {
            selector: Selector { rules, ..Selector::default() },
            bond: Bond::default(),
            samples: Samples::default(),
            now: Instant::now(),
            changed: [None; MAX_SEATS],
        };
        world.samples[..LINKS.into()].iter_mut().for_each(|link| link.carrier = Carrier::On);
        world.bond.primary.set(Seats::from_iter(rules.primary).0.into());
        world.commit(Choice::default().with_health(Seats::NONE, Seats(0b111)));
        world.decide();
        world
    }

    fn commit(&self, new: Choice) {
        assert!(self.bond.commit(self.bond.choice(), new, 0));
    }

    fn decide(&mut self) -> Option<Seat> {
        let new = self.selector.decide(self.now, self.bond.choice(), &self.samples);
        self.commit(new);
        new.active()
    }

    fn flip(&mut self, seat: Seat) -> bool {
        let link = &mut self.samples[seat.index()];
        link.carrier = if link.has_carrier() { Carrier::Lost } else { Carrier::On };
        link.changes += 1;
        self.changed[seat.index()] = Some(self.now);
        link.has_carrier()
    }

    fn after(&mut self, time: Duration) -> Option<Seat> {
        self.now += time;
        self.decide()
    }

    fn probe(&mut self, answered: u8) -> Option<Seat> {
        self.selector.judge(self.now, self.bond.choice().carrier(), Seats(answered));
        self.decide()
    }

    fn restart(&mut self) {
        self.selector = Selector { rules: self.selector.rules, ..Selector::default() };
    }

    fn age(&self, seat: Seat) -> Duration {
        self.changed[seat.index()].map_or(Duration::MAX, |since| self.now - since)
    }

    fn failovers(&self) -> u64 {
        self.bond.failovers.iter().map(|count| count.get()).sum()
    }
}

#[derive(Debug, Clone, Copy)]
enum Event {
    Flip(Seat),
    Wait(Duration),
    Probe(u8),
    Manual,
    Restart,
}

fn seat() -> impl Strategy<Value = Seat> {
    (0..LINKS).prop_map(Seat::wrapping)
}

fn events() -> impl Strategy<Value = Vec<Event>> {
    let event = prop_oneof![
        4 => seat().prop_map(Event::Flip),
        3 => (0..80u64).prop_map(|count| Event::Wait(ms(count))),
        3 => (0..8u8).prop_map(Event::Probe),
        1 => Just(Event::Manual),
        1 => Just(Event::Restart),
    ];
    prop::collection::vec(event, 0..80)
}

fn rules() -> impl Strategy<Value = Rules> {
    use PrimaryReselect::{Always, Better, Failure};
    let delay = || prop_oneof![Just(ms(0)), Just(ms(50))];
    let reselect = prop::sample::select(vec![Always, Better, Failure]);
    (prop::option::of(seat()), reselect, delay(), delay(), prop::option::of(1..4u8)).prop_map(
        |(primary, reselect, updelay, downdelay, missed_max)| Rules {
            primary,
            reselect,
            updelay,
            downdelay,
            missed_max,
        },
    )
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn every_switch_has_a_cause_and_a_working_link_is_used(rules in rules(), events in events()) {
        let mut world = World::new(rules);
        for event in events {
            let (before, counted) = (world.bond.choice(), world.failovers());
            match event {
                Event::Flip(seat) => drop(world.flip(seat)),
                Event::Wait(time) => world.now += time,
                Event::Probe(answered) => world.selector.judge(world.now, before.carrier(), Seats(answered)),
                Event::Manual => world.commit(world.selector.switch(before, None).unwrap_or(before)),
                Event::Restart => world.restart(),
            }
            let active = world.decide();
            let after = world.bond.choice();
            prop_assert_eq!(world.decide(), active, "a second look changes nothing");
            prop_assert!(world.selector.deadline().is_none_or(|deadline| deadline > world.now));
            match active {
                Some(seat) => prop_assert!(after.carrier().has(seat) || world.age(seat) < rules.downdelay),
                None => prop_assert_eq!(after.carrier(), Seats::NONE),
            }
            let is_switch = before.active() != active;
            prop_assert_eq!(world.failovers() - counted, u64::from(is_switch && after.is_failover()));
            let (Some(from), Some(to), true) = (before.active(), active, is_switch) else { continue };
            match after.reason() {
                Reason::Carrier => prop_assert!(!after.carrier().has(from)),
                Reason::Probe => prop_assert!(rules.missed_max.is_some() && matches!(event, Event::Probe(_) | Event::Flip(_))),
                Reason::Primary => {
                    prop_assert_eq!((Some(to), rules.reselect), (rules.primary, PrimaryReselect::Always));
                    prop_assert!(world.age(to) >= rules.updelay);
                }
                Reason::Manual => prop_assert!(matches!(event, Event::Manual)),
            }
        }
    }

    #[test]
    fn the_kernel_alone_keeps_a_working_link_and_the_agent_agrees(
        primary in prop::option::of(seat()),
        flips in prop::collection::vec(seat(), 0..40),
    ) {
        let mut world = World::new(Rules { primary, reselect: PrimaryReselect::Failure, ..Rules::default() });
        for seat in flips {
            let has_carrier = world.flip(seat);
            world.commit(world.bond.on_carrier(seat, has_carrier).1);
            let working: Seats = Seat::all().filter(|seat| world.samples[seat.index()].has_carrier()).collect();
            prop_assert!(world.bond.choice().active().map_or(working == Seats::NONE, |seat| working.has(seat)));
        }
        let left = world.bond.choice();
        world.restart();
        world.decide();
        prop_assert_eq!(world.bond.choice().switches(), left.switches());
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
    world.commit(world.selector.switch(world.bond.choice(), None).unwrap());
    world.restart();
    assert_eq!(world.decide(), Some(B));
    world.flip(A);
    assert_eq!(world.decide(), Some(B));
    assert_eq!(world.selector.switch(world.bond.choice(), Some(A)), None);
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
