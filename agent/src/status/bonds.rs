//! The bonds as scrapes and `weirctl` see them. Names are as they were last
//! published, and state and counts come from the maps at the moment of reading.

mod warnings;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use ipnet::IpNet;
use tracing::{info, warn};
use weir_api::{
    bond_status::{
        BondDrops, BondListing, BondStatus, BondUser, Datapath, Detection, Failovers, LinkState,
        LinkStatus, Switch, SwitchReason, WireFloods,
    },
    condition::{Condition, Reason},
    names::{Mac, PodName},
    record::Record,
    text::Printable,
};
use weir_bpf::{MmapArrays, monotonic_nanos};
use weir_dataplane::{
    bond::{
        ActiveState, Bond, BondDropReason, BondFlags, BondId, FailoverReason, MacAddr, MemberIndex,
    },
    maps::Slot,
};

use super::{
    events::{EventReason, PodEvent},
    store::StatusStore,
};
use crate::sync::lock;

/// For how long a setting that was undone stays among the warnings.
const UNDONE_SHOWN_FOR: Duration = Duration::from_secs(3600);

/// What changes only when the controller looks at the bond.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct BondSnapshot {
    /// Without attachments. For the kernel's driver the rest is complete.
    pub status: BondStatus,
    /// The member index of each of `status.links`.
    pub members: Vec<MemberIndex>,
    pub is_polled: bool,
    /// Whether a member is itself a bond of the kernel's, with spares of its own.
    pub is_over_bond: bool,
}

/// What was last seen of a pod's interface.
#[derive(Debug, Clone, Default)]
pub struct InterfaceFacts {
    pub mac: Option<Mac>,
    pub addresses: Vec<IpNet>,
    /// Says which member carries less than the interface sends.
    pub narrow_member: Option<String>,
    /// Why the programs cannot announce it by themselves.
    pub timer_error: Option<String>,
}

#[derive(Clone)]
struct BondAttachment {
    bond: BondId,
    record: Record,
    facts: InterfaceFacts,
    /// The last setting that was undone, and when.
    undone: Option<(String, Instant)>,
}

/// Whether the programs that fail over without the agent run.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Tracing {
    #[default]
    Untried,
    Running,
    Refused(String),
}

pub struct BondStatusStore {
    arrays: MmapArrays,
    node: Arc<StatusStore>,
    tracing: Mutex<Tracing>,
    snapshots: Mutex<BTreeMap<BondId, Arc<BondSnapshot>>>,
    attachments: Mutex<BTreeMap<Slot, Arc<BondAttachment>>>,
    /// With uplinks that have no snapshot.
    problems: Mutex<Vec<String>>,
    /// With the Node's annotation.
    drain_problems: Mutex<Vec<String>>,
}

impl BondStatusStore {
    pub fn new(arrays: MmapArrays, node: Arc<StatusStore>) -> Self {
        Self {
            tracing: Mutex::default(),
            drain_problems: Mutex::default(),
            snapshots: Mutex::default(),
            attachments: Mutex::default(),
            problems: Mutex::default(),
            arrays,
            node,
        }
    }

    pub fn set_tracing(&self, tracing: Tracing) {
        *lock(&self.tracing) = tracing;
    }

    pub fn is_traced(&self) -> bool {
        *lock(&self.tracing) == Tracing::Running
    }

    pub fn publish(&self, id: BondId, snapshot: BondSnapshot) {
        let snapshot = Arc::new(snapshot);
        let old = lock(&self.snapshots).insert(id, snapshot.clone()).unwrap_or_default();
        for problem in
            snapshot.status.problems.iter().filter(|it| !old.status.problems.contains(it))
        {
            warn!("{}: {}", self.read(id, &snapshot).title(), Printable(problem));
        }
    }

    pub fn withdraw(&self, id: BondId) {
        lock(&self.snapshots).remove(&id);
    }

    fn snapshot(&self, id: BondId) -> Option<Arc<BondSnapshot>> {
        lock(&self.snapshots).get(&id).cloned()
    }

    pub fn add_attachment(&self, slot: Slot, bond: BondId, record: &Record) {
        let mut attachments = lock(&self.attachments);
        let (facts, undone) = attachments
            .get(&slot)
            .map(|it| (it.facts.clone(), it.undone.clone()))
            .unwrap_or_default();
        attachments
            .insert(slot, Arc::new(BondAttachment { bond, record: record.clone(), facts, undone }));
    }

    pub fn set_facts(&self, slot: Slot, facts: InterfaceFacts) {
        if let Some(attachment) = lock(&self.attachments).get_mut(&slot) {
            Arc::make_mut(attachment).facts = facts;
        }
    }

    /// Tells the operator and the pod's owner that a setting of its interface did not last.
    pub fn report_undone(&self, slot: Slot, problem: String) {
        let mut attachments = lock(&self.attachments);
        let Some(attachment) = attachments.get_mut(&slot).map(Arc::make_mut) else { return };
        let message = format!("On {}, {problem}", attachment.record.interface);
        let is_first = attachment.undone.replace((problem, Instant::now())).is_none();
        let record = attachment.record.clone();
        drop(attachments);
        // A pod can do this as often as it likes. Events have a limit of their own.
        if is_first {
            warn!(pod = %record.pod_name(), "{}", Printable(&message));
        }
        if let Some(pod) = record.pod {
            self.node.send_pod_event(PodEvent {
                pod,
                reason: EventReason::BondSettingRefused,
                message,
            });
        }
    }

    pub fn remove_attachment(&self, slot: Slot) {
        lock(&self.attachments).remove(&slot);
    }

    pub fn set_problems(&self, problems: Vec<String>) {
        *lock(&self.problems) = problems;
    }

    pub fn set_drain_problems(&self, problems: Vec<String>) {
        *lock(&self.drain_problems) = problems;
    }

    fn attachments(&self, id: BondId) -> Vec<(Slot, Arc<BondAttachment>)> {
        let attachments = lock(&self.attachments);
        let slots = if id.is_uplink() { Slot(0)..=Slot(u32::MAX) } else { Slot(id.0)..=Slot(id.0) };
        let attachments = attachments.range(slots).filter(|(_, attachment)| attachment.bond == id);
        attachments.map(|(slot, attachment)| (*slot, attachment.clone())).collect()
    }

    fn snapshots(&self) -> Vec<(BondId, Arc<BondSnapshot>)> {
        lock(&self.snapshots).iter().map(|(id, snapshot)| (*id, snapshot.clone())).collect()
    }

    pub fn conditions(&self) -> Vec<Condition> {
        let failed = |problem: &String| Condition::new(Reason::UplinkFailed, problem);
        let mut conditions: Vec<_> = lock(&self.problems).iter().map(failed).collect();
        let invalid = |problem: &String| Condition::new(Reason::InvalidNodeAnnotation, problem);
        conditions.extend(lock(&self.drain_problems).iter().map(invalid));
        for (id, snapshot) in self.snapshots() {
            let mut add = |reason, problem: &str| {
                let title = self.read(id, &snapshot).title();
                conditions.push(Condition::new(reason, format!("{title}: {problem}")));
            };
            for problem in &snapshot.status.problems {
                add(Reason::BondDegraded, problem);
            }
            if snapshot.status.datapath == Datapath::Ebpf
                && self.arrays.bond(id).state().active().is_none()
            {
                add(Reason::BondDown, "every link is down");
            }
        }
        conditions
    }

    pub fn warnings(&self) -> Vec<Condition> {
        let (tracing, mut found) = (lock(&self.tracing).clone(), Vec::new());
        let snapshots = self.snapshots();
        if snapshots.iter().any(|(_, snapshot)| snapshot.status.datapath == Datapath::Ebpf) {
            found.extend(warnings::of_node(&tracing));
        }
        for (id, snapshot) in snapshots {
            found.extend(warnings::of_bond(&self.read(id, &snapshot), snapshot.is_over_bond));
        }
        for BondAttachment { record, facts, undone, .. } in
            lock(&self.attachments).values().map(Arc::as_ref)
        {
            let undone = undone.as_ref().filter(|(_, when)| when.elapsed() < UNDONE_SHOWN_FOR);
            for problem in facts.narrow_member.iter().chain(undone.map(|(problem, _)| problem)) {
                let message = format!("{} {}: {problem}", record.pod_name(), record.interface);
                found.push(Condition::new(Reason::BondSettingRefused, message));
            }
            if let Some(error) = &facts.timer_error {
                let message = format!(
                    "{} {}: only the agent can announce a switch: {error}",
                    record.pod_name(),
                    record.interface
                );
                found.push(Condition::new(Reason::FailoverNeedsAgent, message));
            }
        }
        found
    }

    /// Uplinks first, and then by pod and age.
    pub fn listing(&self) -> BondListing {
        let mut snapshots = self.snapshots();
        snapshots.sort_by_cached_key(|(id, snapshot)| {
            let attachment = self.attachments(*id).pop().filter(|_| !id.is_uplink());
            (
                attachment.map(|(_, attachment)| order(&attachment.record)),
                snapshot.status.uplink.clone(),
            )
        });
        BondListing {
            bonds: snapshots.iter().map(|(id, snapshot)| self.read(*id, snapshot)).collect(),
        }
    }

    pub fn status(&self, id: BondId) -> Option<BondStatus> {
        self.snapshot(id).map(|snapshot| self.read(id, &snapshot))
    }

    fn read(&self, id: BondId, snapshot: &BondSnapshot) -> BondStatus {
        let mut status = snapshot.status.clone();
        let mut attachments = self.attachments(id);
        attachments.sort_by_cached_key(|(_, attachment)| order(&attachment.record));
        status.attachments =
            attachments.iter().map(|(slot, it)| self.attachment(*slot, it)).collect();
        if status.datapath == Datapath::Kernel {
            return status;
        }
        let bond = self.arrays.bond(id);
        let state = bond.state();
        for (member_index, link) in snapshot.members.iter().zip(&mut status.links) {
            read_link(bond, state, *member_index, link);
        }
        if !bond.has(BondFlags::BALANCE) {
            status.active =
                status.links.iter().find(|link| link.active).map(|link| link.name.clone());
        }
        let (copies, dropped_packets) = (bond.wire_copies.get(), bond.wire_refusals.get());
        status.wire_floods = id.is_uplink().then_some(WireFloods { copies, dropped_packets });
        let count = |reason: FailoverReason| bond.failovers[reason as usize].get();
        status.failovers = Failovers {
            carrier: count(FailoverReason::Carrier),
            probe: count(FailoverReason::Probe),
            primary: count(FailoverReason::Primary),
            manual: count(FailoverReason::Manual),
        };
        status.last_switch = last_switch(bond, state, snapshot);
        let is_traced = self.is_traced();
        let detection = [
            is_traced.then_some(Detection::Tracing),
            Some(Detection::Netlink),
            (snapshot.is_polled && !is_traced).then_some(Detection::Poll),
            status.options.as_ref().filter(|it| it.arp_interval != 0).map(|_| Detection::Probes),
        ];
        status.detection = detection.into_iter().flatten().collect();
        status
    }

    fn attachment(&self, slot: Slot, attachment: &BondAttachment) -> BondUser {
        let BondAttachment { bond, record, facts, .. } = attachment;
        let port = self.arrays.port(slot);
        let count = |reason: BondDropReason| port.drops[reason as usize].get();
        let PodName { namespace, name: pod } = record.pod_name();
        BondUser {
            interface: record.interface.clone(),
            network: record.network.clone(),
            vlan: u64::from(port.segment().vlan()).try_into().ok(),
            dropped_packets: BondDrops {
                no_link: count(BondDropReason::NoLink),
                standby: count(BondDropReason::Standby),
                echo: count(BondDropReason::Echo),
                spoofed: count(BondDropReason::Spoofed),
                tagged: count(BondDropReason::Tagged),
                control: count(BondDropReason::Control),
                error: count(BondDropReason::Error),
                flood: count(BondDropReason::Flood),
            },
            mac: facts.mac,
            addresses: facts.addresses.clone(),
            flood_copies: bond.is_uplink().then(|| self.arrays.listener(slot).copies.get()),
            namespace,
            pod,
        }
    }

    /// Logs a switch, and tells each pod that it has moved.
    pub fn report(&self, id: BondId, state: ActiveState) {
        let snapshot = self.snapshot(id).unwrap_or_default();
        let bond = self.arrays.bond(id);
        let Some(switch) = last_switch(bond, state, &snapshot) else { return };
        let (reason, Switch { from, to, .. }) = (switch.cause(), switch);
        let change = match to {
            Some(to) if to == from => format!("is back on {to}"),
            Some(_) if bond.has(BondFlags::BALANCE) => {
                format!("moved its flows off {from} ({reason})")
            }
            Some(to) => format!("switched from {from} to {to} ({reason})"),
            None => format!("lost {from}, its last link"),
        };
        info!("{} {}", self.read(id, &snapshot).title(), Printable(&change));
        for (_, attachment) in self.attachments(id) {
            let Some(pod) = attachment.record.pod.clone() else { continue };
            let message = format!("{} {change}", attachment.record.interface);
            self.node.send_pod_event(PodEvent { pod, reason: EventReason::BondSwitched, message });
        }
    }
}

fn order(record: &Record) -> (PodName, String, u64) {
    (record.pod_name(), record.interface.to_string(), record.created_micros)
}

fn read_link(bond: &Bond, state: ActiveState, member_index: MemberIndex, link: &mut LinkStatus) {
    let member = bond.member(member_index);
    link.active = bond.in_use().has(member_index);
    link.drained = bond.drained().has(member_index);
    link.failures = member.failures.get();
    link.mac = Some(member.address.get()).filter(|it| *it != 0).map(|it| Mac(MacAddr(it).octets()));
    link.state = if member.ifindex.get() == 0 {
        LinkState::Missing
    } else if !state.carrier().has(member_index) {
        LinkState::Down
    } else if state.ready().has(member_index) {
        LinkState::Up
    } else {
        LinkState::Waiting
    };
}

/// `None` until the bond has left its first link.
fn last_switch(bond: &Bond, state: ActiveState, snapshot: &BondSnapshot) -> Option<Switch> {
    let name = |member_index| {
        let link = snapshot
            .members
            .iter()
            .zip(&snapshot.status.links)
            .find(|(other, _)| **other == member_index);
        link.map_or("a removed link", |(_, link)| &link.name).to_owned()
    };
    let age = monotonic_nanos().ok()?.saturating_sub(bond.switched_nanos.get());
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().ok()?;
    Some(Switch {
        from: name(state.previous()?),
        to: state.active().map(name),
        reason: match state.reason() {
            FailoverReason::Carrier => SwitchReason::Carrier,
            FailoverReason::Probe => SwitchReason::Probe,
            FailoverReason::Primary => SwitchReason::Primary,
            FailoverReason::Manual | FailoverReason::Drain => SwitchReason::Manual,
        },
        for_drain: state.reason() == FailoverReason::Drain,
        unix_millis: since_epoch.saturating_sub(Duration::from_nanos(age)).as_millis() as u64,
    })
}
