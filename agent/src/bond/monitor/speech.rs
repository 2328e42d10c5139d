//! What a running bond sends: announcements after a switch, and probes.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    time::{Duration, Instant},
};

use weir_api::{bond::MacPolicy, names::Mac};
use weir_dataplane::{
    bond::{MAX_SEATS, Seat, Seats},
    maps::Slot,
};

use super::group::Group;
use crate::bond::{
    frames::{Sender, vlan_tag},
    inventory::{Interface, Inventory},
    tenant::Tenant,
};

/// The kernel's bond repeats at its monitor's interval, which is mostly this.
const REPEAT_INTERVAL: Duration = Duration::from_millis(100);

/// The announcements that are still to come.
#[derive(Default)]
pub struct Repeats {
    pub due: Option<Instant>,
    /// For each pod. The last round is only a beacon: a frame that was still on
    /// its way through the old member may have taught a switch the old port.
    rounds: BTreeMap<Slot, u8>,
}

/// The round of probes that is out.
#[derive(Default)]
pub struct Prober {
    pub due: Option<Instant>,
    probed: Seats,
    /// Each member's count of replies before it.
    replies: [u64; MAX_SEATS],
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Round {
    Addresses,
    Beacon,
}

impl Group {
    /// For one pod, or for all. Every pod's announcement goes before the first
    /// query, since its unicast waits for it.
    pub fn announce(&mut self, only: Option<Slot>) {
        let range = only.map_or(Slot(0)..=Slot(u32::MAX), |slot| slot..=slot);
        let rounds = self.spec.options.num_grat_arp;
        if rounds != 0 {
            for (slot, tenant) in self.tenants.range(range.clone()) {
                self.speak_for(tenant, Round::Addresses);
                self.repeats.rounds.insert(*slot, rounds);
            }
            let due = Instant::now() + REPEAT_INTERVAL;
            self.repeats.due = self.repeats.due.filter(|_| only.is_some()).or(Some(due));
        }
        self.tenants.range(range).for_each(|(_, tenant)| self.query(tenant));
    }

    pub(super) fn repeat(&mut self, now: Instant) {
        if self.repeats.due.is_none_or(|due| now < due) {
            return;
        }
        let mut rounds = std::mem::take(&mut self.repeats.rounds);
        rounds.retain(|slot, left| {
            let Some(tenant) = self.tenants.get(slot) else { return false };
            *left -= 1;
            self.speak_for(tenant, if *left == 0 { Round::Beacon } else { Round::Addresses });
            *left != 0
        });
        self.repeats.due = (!rounds.is_empty()).then(|| now + REPEAT_INTERVAL);
        self.repeats.rounds = rounds;
    }

    /// Straight out of the active member, past the pod's queue and its limit.
    fn speak_for(&self, tenant: &Tenant, round: Round) {
        let active = self.bond.choice().active();
        let Some(member) = active.and_then(|seat| self.spec.seats[seat.index()].as_ref()) else {
            return;
        };
        let inventory = tenant.inventory();
        // The pod's interface may not have its new address yet.
        let follows = self.spec.policy == Some(MacPolicy::Active);
        let Some(mac) = (if follows { member.facts.mac } else { inventory.mac }) else { return };
        for Interface { mac: own, tags, addresses, is_router, .. } in &inventory.interfaces {
            let tags: Vec<_> = vlan_tag(tenant.vlan()).into_iter().chain(tags.clone()).collect();
            let sender = Sender { mac: own.unwrap_or(mac), tags: &tags };
            let send = |frame: Vec<u8>| self.spec.wire.send(member.facts.index, &frame);
            if round == Round::Beacon || addresses.is_empty() {
                send(sender.beacon());
            } else {
                addresses.iter().for_each(|net| send(sender.announcement(net.addr(), *is_router)));
            }
        }
    }

    /// Into the pod, through its port.
    fn query(&self, tenant: &Tenant) {
        let inventory = tenant.inventory();
        let Some(Mac(mut octets)) = inventory.mac else { return };
        // Any address but the pod's own.
        octets[0] = (octets[0] | 0x02) ^ 0x04;
        // A macvlan hears the query to the link that it sits on.
        for interface in inventory.interfaces.iter().filter(|it| it.mac.is_none()) {
            for frame in (Sender { mac: Mac(octets), tags: &interface.tags }).queries() {
                self.spec.wire.send(tenant.port, &frame);
            }
        }
    }

    /// Judges the last round and sends the next, if that is due, and says
    /// whether it was. A round always has a whole interval, however late it left.
    pub(super) fn probe(&mut self, now: Instant) -> bool {
        let Some(interval) = self.spec.probe_interval() else {
            self.prober.due = None;
            return false;
        };
        if self.prober.due.is_some_and(|due| now < due) {
            return false;
        }
        let replies = self.bond.members.each_ref().map(|member| member.replies.get());
        let is_answered = |seat: &Seat| replies[seat.index()] != self.prober.replies[seat.index()];
        let answered = Seat::all().filter(is_answered).collect();
        self.selector.judge(now, self.prober.probed, answered);
        let probed = self.send_probes();
        self.prober = Prober { due: Some(Instant::now() + interval), probed, replies };
        true
    }

    fn send_probes(&self) -> Seats {
        let (choice, options) = (self.bond.choice(), &self.spec.options);
        let own = self.tenants.values().next().filter(|_| !self.spec.id.is_uplink());
        let inventory = own.map(|tenant| tenant.inventory()).unwrap_or_default();
        let v4 = options.arp_ip_target.iter().copied().map(IpAddr::from);
        let targets = v4.chain(options.ns_ip6_target.iter().copied().map(IpAddr::from));
        let mut probed = Seats::NONE;
        for (seat, member) in self.spec.seated().filter(|(seat, _)| choice.carrier().has(*seat)) {
            let Some(mac) = member.probe_mac.or(member.facts.mac) else { continue };
            // Until an old member has given up the pod's address, a probe from
            // it would draw the pod's traffic back.
            if self.is_stale(&inventory, mac) && choice.active() != Some(seat) {
                continue;
            }
            for target in targets.clone() {
                let on_uplink = self.spec.probe_tag.as_slice();
                let tags = if own.is_some() { inventory.tags_toward(target) } else { on_uplink };
                self.spec.wire.send(member.facts.index, &Sender { mac, tags }.probe(target));
            }
            probed = probed.with(seat);
        }
        probed
    }

    fn is_stale(&self, inventory: &Inventory, mac: Mac) -> bool {
        self.spec.policy == Some(MacPolicy::Follow) && inventory.mac.is_none_or(|own| own == mac)
    }
}
