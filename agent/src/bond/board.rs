//! The bonds as scrapes and `weirctl` see them. Names come from the reconciler's
//! last visit, and state and counts from the maps at the moment of reading.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, SystemTime},
};

use tracing::{info, warn};
use weir_api::{
    bond_status::{
        BondDrops, BondListing, BondStatus, BondUser, Datapath, Detection, Failovers, LinkState,
        LinkStatus, Switch, SwitchReason,
    },
    names::{Mac, PodName},
    record::Record,
    text::Printable,
};
use weir_dataplane::{
    bond::{Address, Bond, BondId, Choice, Discard, Reason, Seat},
    maps::Slot,
};

use crate::{
    kernel::{Tables, monotonic_nanos},
    sync::lock,
};

/// What changes only with a visit.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Card {
    /// Without attachments. For the kernel's driver the rest is complete.
    pub status: BondStatus,
    /// The seat of each of `status.links`.
    pub seats: Vec<Seat>,
    pub is_polled: bool,
}

struct User {
    bond: BondId,
    record: Record,
}

pub struct Board {
    pub(super) tables: Tables,
    pub(super) is_traced: Arc<AtomicBool>,
    cards: Mutex<BTreeMap<BondId, Arc<Card>>>,
    users: Mutex<BTreeMap<Slot, Arc<User>>>,
    /// With uplinks that have no card.
    problems: Mutex<Vec<String>>,
}

impl Board {
    pub fn new(tables: Tables) -> Self {
        Self {
            is_traced: Arc::default(),
            cards: Mutex::default(),
            users: Mutex::default(),
            problems: Mutex::default(),
            tables,
        }
    }

    pub(super) fn publish(&self, id: BondId, card: Card) {
        let card = Arc::new(card);
        let old = lock(&self.cards).insert(id, card.clone()).unwrap_or_default();
        for problem in card.status.problems.iter().filter(|it| !old.status.problems.contains(it)) {
            warn!("{}: {problem}", self.read(id, &card).title());
        }
    }

    pub(super) fn withdraw(&self, id: BondId) {
        lock(&self.cards).remove(&id);
    }

    pub(super) fn card(&self, id: BondId) -> Option<Arc<Card>> {
        lock(&self.cards).get(&id).cloned()
    }

    pub(super) fn add_user(&self, slot: Slot, bond: BondId, record: &Record) {
        lock(&self.users).insert(slot, Arc::new(User { bond, record: record.clone() }));
    }

    pub(super) fn remove_user(&self, slot: Slot) {
        lock(&self.users).remove(&slot);
    }

    pub(super) fn set_problems(&self, problems: Vec<String>) {
        *lock(&self.problems) = problems;
    }

    fn users(&self, id: BondId) -> Vec<(Slot, Arc<User>)> {
        let users = lock(&self.users);
        let slots = if id.is_uplink() { Slot(0)..=Slot(u32::MAX) } else { Slot(id.0)..=Slot(id.0) };
        let users = users.range(slots).filter(|(_, user)| user.bond == id);
        users.map(|(slot, user)| (*slot, user.clone())).collect()
    }

    fn cards(&self) -> Vec<(BondId, Arc<Card>)> {
        lock(&self.cards).iter().map(|(id, card)| (*id, card.clone())).collect()
    }

    /// For `weirctl status`.
    pub fn problems(&self) -> Vec<String> {
        let mut problems = lock(&self.problems).clone();
        for (id, card) in self.cards() {
            let is_down = card.status.datapath == Datapath::Ebpf
                && self.tables.bond(id).choice().active().is_none();
            let own = card.status.problems.iter().map(String::as_str);
            for problem in own.chain(is_down.then_some("every link is down")) {
                problems.push(format!("{}: {problem}", self.read(id, &card).title()));
            }
        }
        problems
    }

    /// Uplinks first, and then by pod and age.
    pub fn listing(&self) -> BondListing {
        let mut cards = self.cards();
        cards.sort_by_cached_key(|(id, card)| {
            let user = self.users(*id).pop().filter(|_| !id.is_uplink());
            (user.map(|(_, user)| order(&user.record)), card.status.uplink.clone())
        });
        BondListing { bonds: cards.iter().map(|(id, card)| self.read(*id, card)).collect() }
    }

    pub(super) fn status(&self, id: BondId) -> Option<BondStatus> {
        self.card(id).map(|card| self.read(id, &card))
    }

    fn read(&self, id: BondId, card: &Card) -> BondStatus {
        let mut status = card.status.clone();
        let mut users = self.users(id);
        users.sort_by_cached_key(|(_, user)| order(&user.record));
        status.attachments = users.iter().map(|(slot, it)| self.user(*slot, &it.record)).collect();
        if status.datapath == Datapath::Kernel {
            return status;
        }
        let bond = self.tables.bond(id);
        let choice = bond.choice();
        for (seat, link) in card.seats.iter().zip(&mut status.links) {
            read_link(bond, choice, *seat, link);
        }
        status.active = status.links.iter().find(|link| link.active).map(|link| link.name.clone());
        let count = |reason: Reason| bond.failovers[reason as usize].get();
        status.failovers = Failovers {
            carrier: count(Reason::Carrier),
            probe: count(Reason::Probe),
            primary: count(Reason::Primary),
            manual: count(Reason::Manual),
        };
        status.last_switch = last_switch(bond, choice, card);
        let is_traced = self.is_traced.load(SeqCst);
        let detection = [
            is_traced.then_some(Detection::Tracing),
            Some(Detection::Netlink),
            (card.is_polled && !is_traced).then_some(Detection::Poll),
            status.options.as_ref().filter(|it| it.arp_interval != 0).map(|_| Detection::Probes),
        ];
        status.detection = detection.into_iter().flatten().collect();
        status
    }

    fn user(&self, slot: Slot, record: &Record) -> BondUser {
        let port = self.tables.port(slot);
        let count = |reason: Discard| port.drops[reason as usize].get();
        let PodName { namespace, name: pod } = record.pod_name();
        BondUser {
            interface: record.interface.clone(),
            network: record.network.clone(),
            vlan: u64::from(port.segment().vlan()).try_into().ok(),
            dropped_packets: BondDrops {
                no_link: count(Discard::NoLink),
                standby: count(Discard::Standby),
                echo: count(Discard::Echo),
                spoofed: count(Discard::Spoofed),
                tagged: count(Discard::Tagged),
                control: count(Discard::Control),
                error: count(Discard::Error),
            },
            namespace,
            pod,
        }
    }

    /// Logs a switch, and returns what to tell each pod that it has moved.
    pub(super) fn report(&self, id: BondId, choice: Choice) -> Vec<(PodName, String)> {
        let card = self.card(id).unwrap_or_default();
        let Some(Switch { from, to, reason, .. }) =
            last_switch(self.tables.bond(id), choice, &card)
        else {
            return Vec::new();
        };
        let news = match to {
            Some(to) if to == from => format!("is back on {to}"),
            Some(to) => format!("switched from {from} to {to} ({reason})"),
            None => format!("lost {from}, its last link"),
        };
        info!("{} {}", self.read(id, &card).title(), Printable(&news));
        let tell = |it: &Record| Some((it.pod.clone()?, format!("{} {news}", it.interface)));
        self.users(id).iter().filter_map(|(_, user)| tell(&user.record)).collect()
    }
}

fn order(record: &Record) -> (PodName, String, u64) {
    (record.pod_name(), record.interface.to_string(), record.created_micros)
}

fn read_link(bond: &Bond, choice: Choice, seat: Seat, link: &mut LinkStatus) {
    let member = bond.member(seat);
    link.active = choice.active() == Some(seat);
    link.failures = member.failures.get();
    link.mac = Some(member.address.get()).filter(|it| *it != 0).map(|it| Mac(Address(it).octets()));
    link.state = match () {
        () if member.ifindex.get() == 0 => LinkState::Missing,
        () if choice.ready().has(seat) => LinkState::Up,
        () if choice.carrier().has(seat) => LinkState::Waiting,
        () => LinkState::Down,
    };
}

/// `None` until the bond has left its first link.
fn last_switch(bond: &Bond, choice: Choice, card: &Card) -> Option<Switch> {
    let name = |seat| {
        let link = card.seats.iter().zip(&card.status.links).find(|(other, _)| **other == seat);
        link.map_or("a removed link", |(_, link)| &link.name).to_owned()
    };
    let age = monotonic_nanos().ok()?.saturating_sub(bond.switched_nanos.get());
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().ok()?;
    Some(Switch {
        from: name(choice.previous()?),
        to: choice.active().map(name),
        reason: match choice.reason() {
            Reason::Carrier => SwitchReason::Carrier,
            Reason::Probe => SwitchReason::Probe,
            Reason::Primary => SwitchReason::Primary,
            Reason::Manual => SwitchReason::Manual,
        },
        unix_millis: since_epoch.saturating_sub(Duration::from_nanos(age)).as_millis() as u64,
    })
}
