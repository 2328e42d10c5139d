//! Telling the network, and the pods' own stacks, of a switch.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use weir_api::{bond::MacPolicy, names::Mac};
use weir_dataplane::{bond::Bond, maps::Slot};

use crate::bond::{
    announce_set::Announcement, frames::FrameBuilder, port::BondPort, spec::BondSpec,
};

/// The kernel's bond repeats at its monitor's interval, which is mostly this.
const REPEAT_INTERVAL: Duration = Duration::from_millis(100);

/// What it takes to send on a running bond.
pub struct BondContext<'a> {
    pub bond: &'a Bond,
    pub spec: &'a BondSpec,
    pub ports: &'a BTreeMap<Slot, Arc<BondPort>>,
}

/// The announcements that are still to come.
#[derive(Default)]
pub struct Announcer {
    due: Option<Instant>,
    /// For each pod. The last round is only a RARP: a frame that was still on
    /// its way through the old member may have taught a switch the old port.
    rounds: BTreeMap<Slot, u8>,
}

impl Announcer {
    pub const fn due(&self) -> Option<Instant> {
        self.due
    }

    /// For one pod, or for all. Every pod's announcement goes before the first
    /// query, since its unicast waits for it.
    pub fn announce(&mut self, context: &BondContext<'_>, only: Option<Slot>, now: Instant) {
        let range = only.map_or(Slot(0)..=Slot(u32::MAX), |slot| slot..=slot);
        let rounds = context.spec.options.num_grat_arp;
        if rounds != 0 {
            for (slot, port) in context.ports.range(range.clone()) {
                send_announcements(context, port, Announcement::Addresses);
                self.rounds.insert(*slot, rounds);
            }
            if only.is_none() || self.due.is_none() {
                self.due = Some(now + REPEAT_INTERVAL);
            }
        }
        for (_, port) in context.ports.range(range) {
            send_queries(context, port);
        }
    }

    pub fn repeat(&mut self, context: &BondContext<'_>, now: Instant) {
        if self.due.is_none_or(|due| now < due) {
            return;
        }
        self.rounds.retain(|slot, left| {
            let Some(port) = context.ports.get(slot) else { return false };
            *left -= 1;
            let kind = if *left == 0 { Announcement::Rarp } else { Announcement::Addresses };
            send_announcements(context, port, kind);
            *left != 0
        });
        self.due = (!self.rounds.is_empty()).then(|| now + REPEAT_INTERVAL);
    }
}

/// Straight out of the active member, past the pod's queue and its limit.
fn send_announcements(context: &BondContext<'_>, port: &BondPort, kind: Announcement) {
    let active = context.bond.state().active();
    let Some(member) =
        active.and_then(|member_index| context.spec.members[member_index.get()].as_ref())
    else {
        return;
    };
    let announce_set = port.announce_set();
    // The pod's interface may not have its new address yet.
    let follows = context.spec.policy == Some(MacPolicy::Active);
    let Some(mac) = (if follows { member.link.mac } else { announce_set.mac }) else { return };
    for frame in announce_set.frames(mac, port.vlan(), kind) {
        context.spec.socket.send(member.link.index, &frame);
    }
}

/// Into the pod, through its port.
fn send_queries(context: &BondContext<'_>, port: &BondPort) {
    let announce_set = port.announce_set();
    let Some(Mac(mut octets)) = announce_set.mac else { return };
    // Any address but the pod's own.
    octets[0] = (octets[0] | 0x02) ^ 0x04;
    // A macvlan hears the query to the link that it sits on.
    for interface in announce_set.interfaces.iter().filter(|it| it.mac.is_none()) {
        for frame in (FrameBuilder { mac: Mac(octets), tags: &interface.tags }).queries() {
            context.spec.socket.send(port.ifindex, &frame);
        }
    }
}
