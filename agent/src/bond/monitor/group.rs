//! One running bond: reading its members, and putting the selector's choice in
//! force.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use rtnetlink::packet_route::link::LinkFlags;
use weir_api::names::Mac;
use weir_dataplane::{
    bond::{Address, Bond, Choice, Reason, Seat, Seats},
    maps::Slot,
};
use weir_net::link::IfIndex;

use super::speech::{Prober, Repeats};
use crate::{
    bond::{
        chores::Chores,
        selector::{Carrier, Sample, Samples, Selector},
        sockets::News,
        spec::{Seated, Spec},
        tenant::Tenant,
    },
    kernel::monotonic_nanos,
};

pub struct Group {
    pub(super) bond: &'static Bond,
    /// With each member's facts kept fresh by the news.
    pub(super) spec: Spec,
    pub(super) selector: Selector,
    pub(super) tenants: BTreeMap<Slot, Arc<Tenant>>,
    pub(super) prober: Prober,
    pub(super) repeats: Repeats,
    chores: Chores,
    samples: Samples,
    /// Kept from the last evaluation, since every wake-up asks.
    deadline: Option<Instant>,
    is_polled: bool,
    had_link: bool,
}

impl Seated {
    fn sample(&self) -> Sample {
        let Self { facts, files, speed, .. } = self;
        let changes = files.as_ref().map_or(Some(facts.carrier_changes), |it| it.carrier_changes());
        // Each change since the last news has turned the carrier over.
        let has_carrier =
            changes.map(|now| facts.carrier ^ ((now ^ facts.carrier_changes) & 1 == 1));
        let carrier = match has_carrier.filter(|_| facts.is(LinkFlags::Up)) {
            None => Carrier::Off,
            Some(false) => Carrier::Lost,
            Some(true) if facts.is(LinkFlags::Running) => Carrier::On,
            Some(true) => Carrier::Starting,
        };
        Sample { carrier, changes: changes.unwrap_or_default(), speed: *speed }
    }

    /// Whether both are one link, which has not been away in between.
    fn is_same(&self, other: &Self) -> bool {
        let files = |member: &Self| member.files.as_ref().map(Arc::as_ptr);
        self.facts.index == other.facts.index && files(self) == files(other)
    }
}

impl Group {
    /// It has no members until it is configured.
    pub fn new(bond: &'static Bond, spec: &Spec, chores: Chores) -> Self {
        Self {
            spec: Spec { seats: Default::default(), ..spec.clone() },
            selector: Selector::default(),
            tenants: BTreeMap::new(),
            prober: Prober::default(),
            repeats: Repeats::default(),
            samples: Samples::default(),
            deadline: None,
            is_polled: false,
            had_link: false,
            bond,
            chores,
        }
    }

    pub fn configure(&mut self, spec: Spec) -> Vec<IfIndex> {
        let old = std::mem::replace(&mut self.spec, spec).seats;
        let mut newcomers = Vec::new();
        for ((seat, old), new) in Seat::all().zip(old).zip(&mut self.spec.seats) {
            match (old, new) {
                (Some(old), Some(new)) if old.is_same(new) => new.facts = old.facts,
                (_, Some(new)) => {
                    self.selector.vacate(seat);
                    newcomers.push(new.facts.index);
                }
                (_, None) => {}
            }
        }
        self.selector.rules = self.spec.rules();
        self.is_polled = self.spec.needs_poll();
        self.bond.primary.set(Seats::from_iter(self.spec.primary).0.into());
        let targets = self.spec.options.arp_ip_target.iter().map(|target| target.to_bits().into());
        for (word, target) in self.bond.targets.iter().zip(targets.chain(std::iter::repeat(0))) {
            word.set(target);
        }
        self.bond.traits.set(self.spec.traits());
        let is_active_replaced = self.bond.choice().active().is_some_and(|seat| {
            let stored = self.bond.member(seat).ifindex.get();
            self.link(seat).is_some_and(|index| u64::from(index.0) != stored)
        });
        self.start();
        self.refresh();
        if is_active_replaced {
            self.announce(None);
        }
        newcomers
    }

    /// A new bond starts on its first link, and waits out no `updelay`.
    fn start(&mut self) {
        if self.bond.choice() != Choice::default() {
            return;
        }
        let has_carrier = |member: &Seated| member.sample().carrier >= Carrier::Starting;
        let up: Seats = self.spec.seated().filter(|it| has_carrier(it.1)).map(|it| it.0).collect();
        self.store_members();
        let first = up.pick(self.spec.primary.into_iter().collect());
        let choice = Choice::default().with_health(up, up);
        self.commit(Choice::default(), choice.switched(first, Reason::Carrier));
    }

    /// A seat is filled before it can be chosen, and emptied after it has been left.
    fn refresh(&mut self) {
        self.store_members();
        self.evaluate();
        for seat in Seat::all().filter(|seat| self.link(*seat).is_none()) {
            let member = self.bond.member(seat);
            [&member.ifindex, &member.address, &member.probe_address]
                .iter()
                .for_each(|it| it.set(0));
        }
    }

    fn store_members(&self) {
        let number = |mac: Option<Mac>| mac.map_or(0, |mac| Address::new(mac.0).0);
        for (seat, Seated { facts, probe_mac, .. }) in self.spec.seated() {
            let member = self.bond.member(seat);
            member.address.set(number(facts.mac));
            member.probe_address.set(number(probe_mac.or(facts.mac)));
            member.ifindex.set(facts.index.0.into());
        }
    }

    pub(super) fn link(&self, seat: Seat) -> Option<IfIndex> {
        self.spec.seats[seat.index()].as_ref().map(|member| member.facts.index)
    }

    pub fn hear(&mut self, news: &[News]) {
        let mut is_relevant = false;
        for news in news {
            for place in &mut self.spec.seats {
                match (news, place.as_mut()) {
                    (News::Link(facts), Some(member)) if facts.index == member.facts.index => {
                        member.facts = (**facts).clone();
                    }
                    (News::LinkGone(index), Some(member)) if *index == member.facts.index => {
                        *place = None;
                    }
                    _ => continue,
                }
                is_relevant = true;
            }
        }
        if is_relevant {
            self.refresh();
        }
    }

    pub fn hear_tracer(&mut self, seat: Seat) {
        // With nothing to read, the tracer knows better than the last news.
        if let Some(member) = self.spec.seats[seat.index()].as_mut().filter(|it| it.files.is_none())
        {
            member.facts.carrier = self.bond.choice().carrier().has(seat);
        }
        self.evaluate();
    }

    pub const fn is_polled(&self) -> bool {
        self.is_polled
    }

    /// Standbys can wait: every evaluation reads them all.
    pub fn poll(&mut self) {
        let active = self.bond.choice().active();
        let has_changed = (self.spec.seated())
            .filter(|(seat, _)| active.is_none_or(|active| active == *seat))
            .any(|(seat, member)| member.sample() != self.samples[seat.index()]);
        if has_changed {
            self.evaluate();
        }
    }

    /// Does what is due, and says when more will be.
    pub fn keep_time(&mut self, now: Instant) -> Option<Instant> {
        let has_verdict = self.probe(now);
        if has_verdict || self.deadline.is_some_and(|deadline| deadline <= now) {
            self.evaluate();
        }
        self.repeat(now);
        [self.deadline, self.prober.due, self.repeats.due].into_iter().flatten().min()
    }

    fn commit(&self, old: Choice, new: Choice) -> bool {
        old == new || self.bond.commit(old, new, monotonic_nanos().unwrap_or_default())
    }

    /// The choice is read before the links, so a commit fails if the tracer has
    /// seen anything newer.
    fn evaluate(&mut self) -> Choice {
        let choice = loop {
            let old = self.bond.choice();
            self.samples = (self.spec.seats.each_ref())
                .map(|member| member.as_ref().map(Seated::sample).unwrap_or_default());
            let new = self.selector.decide(Instant::now(), old, &self.samples);
            if self.commit(old, new) {
                break new;
            }
        };
        self.deadline = self.selector.deadline();
        if self.bond.followed.get() != choice.switches() {
            self.follow(choice);
        }
        self.had_link = choice.active().is_some();
        choice
    }

    /// The same for the agent's own switch, the tracer's, and one that happened
    /// while no agent ran.
    fn follow(&mut self, choice: Choice) {
        self.announce(None);
        // An uplink's pods have nothing to change unless their carrier does.
        let was_down = !self.had_link || choice.switches() != self.bond.followed.get() + 1;
        if !self.spec.id.is_uplink() || was_down || choice.active().is_none() {
            self.tenants.values().for_each(|tenant| self.chores.tend(tenant));
        }
        self.chores.report(self.spec.id, choice);
        self.bond.followed.set(choice.switches());
    }

    pub fn switch(&mut self, to: Option<Seat>) -> bool {
        loop {
            let old = self.evaluate();
            let Some(new) = self.selector.switch(old, to) else { return false };
            if self.commit(old, new) {
                self.evaluate();
                return true;
            }
        }
    }
}
