//! One running bond: reading its members, and putting the selector's
//! decision in force.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use weir_api::names::Mac;
use weir_bpf::monotonic_nanos;
use weir_dataplane::{
    bond::{ActiveState, Bond, FailoverReason, MacAddr, MemberIndex, MemberMask, MemberOrder},
    maps::Slot,
};
use weir_net::{link::IfIndex, watch::LinkEvent};

use super::{
    announce::{Announcer, BondContext},
    arp_monitor::{ArpMonitor, Round},
    selector::{Carrier, Samples, Selector},
};
use crate::bond::{
    port::BondPort,
    spec::{BondSpec, MemberLink},
    worker::Worker,
};

pub struct RunningBond {
    bond: &'static Bond,
    /// With each member's link kept fresh by its events.
    spec: BondSpec,
    selector: Selector,
    pub ports: BTreeMap<Slot, Arc<BondPort>>,
    arp_monitor: ArpMonitor,
    announcer: Announcer,
    worker: Worker,
    samples: Samples,
    /// Kept from the last evaluation, since every wake-up asks.
    deadline: Option<Instant>,
    is_polled: bool,
    had_link: bool,
}

impl RunningBond {
    /// It has no members until it is configured.
    pub fn new(bond: &'static Bond, spec: &BondSpec, worker: Worker) -> Self {
        Self {
            spec: BondSpec { members: Default::default(), ..spec.clone() },
            selector: Selector::default(),
            ports: BTreeMap::new(),
            arp_monitor: ArpMonitor::default(),
            announcer: Announcer::default(),
            samples: Samples::default(),
            deadline: None,
            is_polled: false,
            had_link: false,
            bond,
            worker,
        }
    }

    pub fn configure(&mut self, spec: BondSpec) -> Vec<IfIndex> {
        let old = std::mem::replace(&mut self.spec, spec).members;
        let mut added = Vec::new();
        for ((member_index, old), new) in MemberIndex::all().zip(old).zip(&mut self.spec.members) {
            match (old, new) {
                (Some(old), Some(new)) if old.is_same(new) => new.link = old.link,
                (_, Some(new)) => {
                    self.selector.reset_member(member_index);
                    added.push(new.link.index);
                }
                (_, None) => {}
            }
        }
        self.selector.rules = self.spec.rules();
        self.is_polled = self.spec.needs_poll();
        self.bond.primary.set(MemberMask::from_iter(self.selector.rules.primary).0.into());
        self.bond.drained.set(self.spec.drained.0.into());
        self.bond.order.set(self.spec.names.iter().map(|it| it.index).collect::<MemberOrder>().0);
        let targets = self.spec.options.arp_ip_target.iter().map(|target| target.to_bits().into());
        for (word, target) in self.bond.targets.iter().zip(targets.chain(std::iter::repeat(0))) {
            word.set(target);
        }
        self.bond.flags.set(self.spec.flags().bits());
        // A new uplink need not wait for the flooder to say so.
        self.bond.agent_seen_nanos.set(monotonic_nanos().unwrap_or_default());
        let is_active_replaced = self.bond.state().active().is_some_and(|member_index| {
            let stored = self.bond.member(member_index).ifindex.get();
            self.link(member_index).is_some_and(|index| u64::from(index.0) != stored)
        });
        self.start();
        self.refresh();
        if is_active_replaced {
            self.announce(None);
        }
        added
    }

    pub fn drain(&mut self, drained: MemberMask) {
        self.spec.drained = drained;
        self.selector.rules = self.spec.rules();
        self.bond.drained.set(drained.0.into());
        self.evaluate();
    }

    /// A new bond starts on its first link, and waits out no `updelay`.
    fn start(&mut self) {
        if self.bond.state() != ActiveState::default() {
            return;
        }
        let has_carrier = |member: &MemberLink| member.sample().carrier >= Carrier::Starting;
        let up: MemberMask =
            self.spec.present().filter(|it| has_carrier(it.1)).map(|it| it.0).collect();
        self.store_members();
        let first = up.avoiding(self.spec.drained).pick(self.spec.primary.into_iter().collect());
        let state = ActiveState::default().with_health(up, up);
        self.commit(ActiveState::default(), state.switched(first, FailoverReason::Carrier));
    }

    /// A member is stored before it can be chosen, and emptied after it has been left.
    fn refresh(&mut self) {
        self.store_members();
        self.evaluate();
        for member_index in
            MemberIndex::all().filter(|member_index| self.link(*member_index).is_none())
        {
            let member = self.bond.member(member_index);
            [&member.ifindex, &member.address, &member.probe_address]
                .iter()
                .for_each(|it| it.set(0));
        }
    }

    fn store_members(&self) {
        let number = |mac: Option<Mac>| mac.map_or(0, |mac| MacAddr::new(mac.0).0);
        for (member_index, MemberLink { link, probe_mac, .. }) in self.spec.present() {
            let member = self.bond.member(member_index);
            member.address.set(number(link.mac));
            member.probe_address.set(number(probe_mac.or(link.mac)));
            member.ifindex.set(link.index.0.into());
        }
    }

    fn link(&self, member_index: MemberIndex) -> Option<IfIndex> {
        self.spec.members[member_index.get()].as_ref().map(|member| member.link.index)
    }

    pub fn handle_events(&mut self, events: &[LinkEvent]) {
        let mut is_relevant = false;
        for event in events {
            for place in &mut self.spec.members {
                match (event, place.as_mut()) {
                    (LinkEvent::Changed(link), Some(member)) if link.index == member.link.index => {
                        member.link = (**link).clone();
                    }
                    (LinkEvent::Deleted(index), Some(member)) if *index == member.link.index => {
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

    pub fn handle_carrier(&mut self, member_index: MemberIndex) {
        // With nothing to read, the tracer knows better than the last event.
        if let Some(member) =
            self.spec.members[member_index.get()].as_mut().filter(|it| it.files.is_none())
        {
            member.link.carrier = self.bond.state().carrier().has(member_index);
        }
        self.evaluate();
    }

    pub const fn is_polled(&self) -> bool {
        self.is_polled
    }

    /// Standbys can wait: every evaluation reads them all.
    pub fn poll(&mut self) {
        let watched = self.bond.in_use().or(MemberMask::ALL);
        let has_changed = (self.spec.present())
            .filter(|(member_index, _)| watched.has(*member_index))
            .any(|(member_index, member)| member.sample() != self.samples[member_index.get()]);
        if has_changed {
            self.evaluate();
        }
    }

    /// Does what is due, and says when more will be.
    pub fn handle_timers(&mut self, now: Instant) -> Option<Instant> {
        let context = BondContext { bond: self.bond, spec: &self.spec, ports: &self.ports };
        let round = self.arp_monitor.probe(&context, now);
        if let Some(Round { probed, answered }) = round {
            self.selector.judge(now, probed, answered);
        }
        if round.is_some() || self.deadline.is_some_and(|deadline| deadline <= now) {
            self.evaluate();
        }
        let context = BondContext { bond: self.bond, spec: &self.spec, ports: &self.ports };
        self.announcer.repeat(&context, now);
        [self.deadline, self.arp_monitor.due(), self.announcer.due()].into_iter().flatten().min()
    }

    /// Tells the network where one pod is, or where all are.
    pub fn announce(&mut self, only: Option<Slot>) {
        let context = BondContext { bond: self.bond, spec: &self.spec, ports: &self.ports };
        self.announcer.announce(&context, only, Instant::now());
    }

    fn commit(&self, old: ActiveState, new: ActiveState) -> bool {
        old == new || self.bond.commit(old, new, monotonic_nanos().unwrap_or_default())
    }

    /// The state is read before the links, so a commit fails if the tracer has
    /// seen anything newer.
    fn evaluate(&mut self) -> ActiveState {
        let state = loop {
            let old = self.bond.state();
            self.samples = (self.spec.members.each_ref())
                .map(|member| member.as_ref().map(MemberLink::sample).unwrap_or_default());
            let new = self.selector.decide(Instant::now(), old, &self.samples);
            if self.commit(old, new) {
                break new;
            }
        };
        self.deadline = self.selector.deadline();
        if self.bond.followed.get() != state.switches() {
            self.handle_switch(state);
        }
        self.had_link = state.active().is_some();
        state
    }

    /// The same for the agent's own switch, the tracer's, and one that happened
    /// while no agent ran.
    fn handle_switch(&mut self, state: ActiveState) {
        self.announce(None);
        // An uplink's pods have nothing to change unless their carrier does.
        let was_down = !self.had_link || state.switches() != self.bond.followed.get() + 1;
        if !self.spec.id.is_uplink() || was_down || state.active().is_none() {
            self.ports.values().for_each(|port| self.worker.sync_links(port));
        }
        self.worker.report(self.spec.id, state);
        self.bond.followed.set(state.switches());
    }

    pub fn switch(&mut self, to: Option<MemberIndex>) -> bool {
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
