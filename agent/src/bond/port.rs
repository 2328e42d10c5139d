//! One pod interface on a bond, and all that follows a switch or a change in the pod but has to
//! wait for RTNL: MAC addresses, MTUs, filters, and the pod's carrier.
//!
//! [`BondPort::sync_links`] looks at the active state and makes the links match, so
//! it does not matter how many switches it has missed.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
};

use anyhow::{Context, Result};
use bytemuck::Zeroable;
use weir_api::{
    bond::{BondRecord, MacPolicy},
    record::Record,
};
use weir_bpf::{AnnouncementMap, MmapArrays};
use weir_dataplane::{
    bond::{Announcements, BondFlags, BondId, MemberIndex, MemberMask},
    maps::Slot,
};
use weir_net::{
    link::{self, IfIndex, LinkHandle},
    netns::Netns,
    packet_socket::PacketSocket,
    watch::LinkWatcher,
};
use weir_wiring::endpoint::Host;

use super::{
    announce_set::{AnnounceSet, Announcement},
    frames::FrameBuilder,
    listening,
    members::member_links,
    settings::{BondLinks, Obstacles},
    timer,
};
use crate::{
    status::bonds::{BondStatusStore, InterfaceFacts},
    sync::lock,
};

/// What every port writes to.
#[derive(Clone)]
pub struct PortOutputs {
    pub arrays: MmapArrays,
    pub announcements: Arc<Mutex<AnnouncementMap>>,
    pub status: Arc<BondStatusStore>,
}

pub struct BondPort {
    pub record: Record,
    pub slot: Slot,
    pub bond: BondId,
    pub interface: IfIndex,
    /// The other end of its veth.
    pub ifindex: IfIndex,
    pub watcher: LinkWatcher,
    /// Whether it is waiting for the worker.
    pub is_queued: AtomicBool,
    /// Whether it has the hook that takes its [`timer`]'s requests.
    pub has_timer_hook: AtomicBool,
    /// On an uplink, the node config's bound.
    pub max_mtu: AtomicU32,
    outputs: PortOutputs,
    /// `None` until it is first synced. The lock is never held for long.
    announce_set: Mutex<Option<Arc<AnnounceSet>>>,
    /// Held while its links are synced.
    is_released: Mutex<bool>,
}

/// Whether the network needs to hear from the pod again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Synced {
    Unchanged,
    NeedsAnnouncement,
}

impl BondPort {
    pub fn new(
        record: &Record,
        (slot, bond): (Slot, BondId),
        netns: &Netns,
        (interface, ifindex): (IfIndex, IfIndex),
        outputs: PortOutputs,
    ) -> Result<Self> {
        Ok(Self {
            watcher: LinkWatcher::of_links_and_addresses(netns)?,
            record: record.clone(),
            is_queued: AtomicBool::new(false),
            has_timer_hook: AtomicBool::new(false),
            max_mtu: AtomicU32::new(0),
            announce_set: Mutex::default(),
            is_released: Mutex::new(false),
            slot,
            bond,
            interface,
            ifindex,
            outputs,
        })
    }

    pub fn announce_set(&self) -> Arc<AnnounceSet> {
        lock(&self.announce_set).clone().unwrap_or_default()
    }

    /// Its VLAN on an uplink, or 0.
    pub fn vlan(&self) -> u16 {
        match super::wiring(&self.record) {
            Some(BondRecord::Uplink { vlan: Some(vlan), .. }) => vlan.get(),
            _ => 0,
        }
    }

    /// Once this returns, the pod's links are left alone.
    pub fn release(&self) {
        *lock(&self.is_released) = true;
    }

    pub fn sync_links(&self, host: &Host) -> Result<Synced> {
        let is_released = lock(&self.is_released);
        let netns = if *is_released { None } else { Netns::find(&self.record.netns)? };
        let (Some(netns), Some(wiring)) = (netns, super::wiring(&self.record)) else {
            return Ok(Synced::Unchanged);
        };
        let (pod, is_on_host) = (&netns.netlink()?, self.bond.is_uplink());
        let (outer_netns, outer) =
            if is_on_host { (&host.netns, &host.netlink) } else { (&netns, pod) };
        let in_pod = link::list(pod)?;
        let find = |index| in_pod.iter().find(|link| link.index == index);
        let find_outer = |index| {
            if is_on_host { link::by_index(outer, index) } else { Ok(find(index).cloned()) }
        };
        let own = find(self.interface).context("the bond's interface is gone")?;
        let port = &find_outer(self.ifindex)?.context("the bond's port is gone")?;
        let (bond, mut members) = (self.outputs.arrays.bond(self.bond), Vec::new());
        for (member_index, index) in MemberIndex::all().zip(member_links(bond)) {
            if let Some(index) = index {
                members.extend(find_outer(index)?.map(|link| (member_index, link)));
            }
        }
        let links = BondLinks { netns: &netns, pod, outer, bond, own, port, members };

        // A member that refuses one setting must not cost the pod the rest.
        let mut obstacles = Obstacles::default();
        let (moved, raised, announce_set, followed) = match wiring {
            BondRecord::Links { mac_policy, members, .. } => {
                let spares: Vec<_> = members.iter().filter_map(|member| member.mac).collect();
                let (moved, raised) =
                    (links.apply_policy(*mac_policy, &spares), links.set_carrier());
                let announce_set = AnnounceSet::read(&netns, pod, own, &in_pod)?;
                let filtered = links.copy_filters(*mac_policy, &announce_set);
                (moved, raised, announce_set, filtered.and(links.pass_on_mtu(&mut obstacles)))
            }
            // Whatever else the pod has made cannot send.
            BondRecord::Uplink { mac, .. } => {
                let raised = links.set_carrier();
                let announce_set =
                    AnnounceSet { mac: Some(*mac), ..AnnounceSet::read(&netns, pod, own, &[])? };
                let followed =
                    listening::update(self.outputs.arrays.listener(self.slot), &netns, pod, own)
                        .and(links.keep_mac(*mac, &mut obstacles))
                        .and(links.follow_mtu_within(self.max_mtu.load(SeqCst), &mut obstacles));
                (Ok(false), raised, announce_set, followed)
            }
            BondRecord::Kernel { .. } => return Ok(Synced::Unchanged),
        };
        let announce_set = Arc::new(announce_set);
        let old = lock(&self.announce_set).replace(announce_set.clone());
        let mut timed = Ok(());
        if self.has_timer_hook.load(SeqCst) {
            let port = LinkHandle { netns: outer_netns, netlink: outer, link: port, is_on_host };
            timed =
                self.store_announcements(&links, &announce_set).and_then(|()| timer::start(port));
        }
        // The bond works without its timer.
        self.publish(&announce_set, obstacles, timed.err());
        let (has_moved, has_come_up) = (moved?, raised?);
        followed?;
        if has_moved || has_come_up || old.as_ref().is_none_or(|old| old.mac != announce_set.mac) {
            return Ok(Synced::NeedsAnnouncement);
        }
        if bond.has(BondFlags::ANNOUNCES) {
            self.announce_additions(&netns, &old.unwrap_or_default(), &announce_set)?;
        }
        Ok(Synced::Unchanged)
    }

    fn publish(
        &self,
        announce_set: &AnnounceSet,
        obstacles: Obstacles,
        timer_error: Option<anyhow::Error>,
    ) {
        let Obstacles { undone, narrow_member } = obstacles;
        let facts = InterfaceFacts {
            mac: announce_set.mac,
            addresses: announce_set.interfaces.iter().flat_map(|it| it.addresses.clone()).collect(),
            timer_error: timer_error.map(|error| format!("{error:#}")),
            narrow_member,
        };
        self.outputs.status.set_facts(self.slot, facts);
        for message in undone {
            self.outputs.status.report_undone(self.slot, message);
        }
    }

    /// For the programs to send after a switch, if the agent is down by then.
    fn store_announcements(&self, links: &BondLinks<'_>, announce_set: &AnnounceSet) -> Result<()> {
        let senders = match super::wiring(&self.record) {
            Some(BondRecord::Links { mac_policy: MacPolicy::Active, .. }) => links
                .members
                .iter()
                .map(|(index, link)| (MemberMask::only(*index), link.mac))
                .collect(),
            _ => vec![(MemberMask::ALL, announce_set.mac)],
        };
        let frames_of = |mac| announce_set.frames(mac, self.vlan(), Announcement::Addresses);
        let mut queues: Vec<_> = senders
            .into_iter()
            .filter_map(|(members, mac)| Some((members, frames_of(mac?))))
            .collect();
        // In turns, so that each member has its share of the room.
        let mut stored = Announcements::zeroed();
        for _ in 0..stored.frames.len() {
            for (members, frames) in &mut queues {
                if let Some(frame) = frames.next() {
                    stored.push(*members, &frame);
                }
            }
        }
        lock(&self.outputs.announcements).set(self.slot, &stored)
    }

    /// An address may have been another pod's a moment ago. These go out as the
    /// pod's own frames do, so that its neighbours on an uplink hear them too.
    fn announce_additions(
        &self,
        netns: &Netns,
        old: &AnnounceSet,
        new: &AnnounceSet,
    ) -> Result<()> {
        let mut frames = Vec::new();
        for interface in &new.interfaces {
            let Some(mac) = interface.mac.or(new.mac) else { continue };
            let sender = FrameBuilder { mac, tags: &interface.tags };
            let added = interface.addresses.iter().filter(|net| !old.has(interface.index, net));
            frames.extend(added.map(|net| sender.announcement(net.addr(), interface.is_router)));
        }
        if !frames.is_empty() {
            let socket = PacketSocket::open(netns)?;
            frames.iter().for_each(|frame| socket.send(self.interface, frame));
        }
        Ok(())
    }
}
