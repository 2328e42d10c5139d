//! One pod interface on a bond, and all that follows a switch but has to wait
//! for RTNL: MAC addresses, the members' filters, and the pod's carrier.
//!
//! [`BondPort::sync_links`] looks at the active state and makes the links match, so
//! it does not matter how many switches it has missed.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, atomic::AtomicBool},
};

use anyhow::{Context, Result};
use rtnetlink::packet_route::link::LinkFlags;
use weir_api::{
    bond::{BondRecord, MacPolicy},
    names::Mac,
    record::Record,
};
use weir_bpf::MmapArrays;
use weir_dataplane::{
    bond::{Bond, BondFlags, BondId, MemberIndex},
    maps::Slot,
};
use weir_net::{
    link::{self, IfIndex, Link},
    multicast,
    netlink::Netlink,
    netns::Netns,
    packet_socket::PacketSocket,
    watch::LinkWatcher,
};

use super::{announce_set::AnnounceSet, frames::FrameBuilder, mac_policy};
use crate::sync::lock;

/// The most multicast addresses copied to a member.
const MAX_GROUPS: usize = 1024;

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
    ) -> Result<Self> {
        Ok(Self {
            watcher: LinkWatcher::of_links_and_addresses(netns)?,
            record: record.clone(),
            is_queued: AtomicBool::new(false),
            announce_set: Mutex::default(),
            is_released: Mutex::new(false),
            slot,
            bond,
            interface,
            ifindex,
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

    pub fn sync_links(&self, arrays: MmapArrays, host: &Netlink) -> Result<Synced> {
        let is_released = lock(&self.is_released);
        let netns = if *is_released { None } else { Netns::find(&self.record.netns)? };
        let (Some(netns), Some(wiring)) = (netns, super::wiring(&self.record)) else {
            return Ok(Synced::Unchanged);
        };
        let netlink = netns.netlink()?;
        let links = link::list(&netlink)?;
        let find = |index: IfIndex| links.iter().find(|link| link.index == index);
        let own = find(self.interface).context("the bond's interface is gone")?;
        let bond = arrays.bond(self.bond);
        let present = |member_index| {
            Some((member_index, find(IfIndex(bond.member(member_index).ifindex.get() as u32))?))
        };
        let members = MemberIndex::all().filter_map(present).collect();
        let pod = Pod { netns: &netns, netlink: &netlink, bond, own, members };

        // A member that refuses an address must not cost the pod the rest.
        let (moved, announce_set, filtered, raised) = match wiring {
            BondRecord::Links { mac_policy, members, .. } => {
                let spares: Vec<_> = members.iter().filter_map(|member| member.mac).collect();
                let moved = pod.apply_policy(*mac_policy, &spares);
                let raised = self.set_carrier(bond, &netlink);
                let announce_set = AnnounceSet::read(&netns, &netlink, own, &links)?;
                let filtered = pod.copy_filters(*mac_policy, &announce_set);
                (moved, announce_set, filtered, raised)
            }
            // Whatever else the pod has made cannot send.
            BondRecord::Uplink { mac, .. } => {
                let raised = self.set_carrier(bond, host);
                let announce_set = AnnounceSet::read(&netns, &netlink, own, &[])?;
                (Ok(false), AnnounceSet { mac: Some(*mac), ..announce_set }, Ok(()), raised)
            }
            BondRecord::Kernel { .. } => return Ok(Synced::Unchanged),
        };
        let announce_set = Arc::new(announce_set);
        let old = lock(&self.announce_set).replace(announce_set.clone());
        let (has_moved, has_come_up) = (moved?, raised?);
        filtered?;
        if has_moved || has_come_up || old.as_ref().is_none_or(|old| old.mac != announce_set.mac) {
            return Ok(Synced::NeedsAnnouncement);
        }
        if bond.has(BondFlags::ANNOUNCES) {
            self.announce_additions(&netns, &old.unwrap_or_default(), &announce_set)?;
        }
        Ok(Synced::Unchanged)
    }

    /// A veth has carrier while its other end is up. Says whether it came back.
    fn set_carrier(&self, bond: &Bond, netlink: &Netlink) -> Result<bool> {
        let port = link::by_index(netlink, self.ifindex)?.context("the bond's port is gone")?;
        let has_link = bond.state().active().is_some();
        if port.is_up() != has_link {
            let flags = if has_link { LinkFlags::Up } else { LinkFlags::empty() };
            link::set_flags(netlink, &port, LinkFlags::Up, flags)?;
        }
        Ok(has_link && !port.is_up())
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

/// A bond over a pod's own links, as it is now.
struct Pod<'a> {
    netns: &'a Netns,
    netlink: &'a Netlink,
    bond: &'a Bond,
    own: &'a Link,
    members: Vec<(MemberIndex, &'a Link)>,
}

impl Pod<'_> {
    /// Says whether an address changed.
    fn apply_policy(&self, policy: MacPolicy, spares: &[Mac]) -> Result<bool> {
        let active = self.bond.state().active();
        let active = self
            .members
            .iter()
            .find(|(member_index, _)| Some(*member_index) == active)
            .map(|it| it.1);
        let members: Vec<_> = self.members.iter().map(|(_, link)| *link).collect();
        let changes = mac_policy::changes(policy, self.own, &members, active, spares);
        for (link, mac) in &changes {
            let change = link::change(link.index).address(mac.0.to_vec()).build();
            link::set(self.netlink, format_args!("give {} the MAC {mac}", link.name), change)?;
        }
        Ok(!changes.is_empty())
    }

    /// Every member listens for all that the bond does, so a switch has no
    /// filter to move, and works without the agent.
    ///
    /// No event tells of a group that the pod joins, hence all multicast. The
    /// list is for NICs that may not do that, such as an untrusted VF.
    fn copy_filters(&self, policy: MacPolicy, announce_set: &AnnounceSet) -> Result<()> {
        // A NIC also filters VLANs, and replies to an address that only probes.
        let needs_all = self.own.is_promiscuous
            || announce_set.interfaces.iter().any(|it| it.mac.is_some() || !it.tags.is_empty())
            || (policy == MacPolicy::None && self.bond.has(BondFlags::PROBES));
        let mask = LinkFlags::Promisc | LinkFlags::Allmulti;
        let flags = if needs_all { mask } else { LinkFlags::Allmulti };
        let table = multicast::memberships(self.netns)?;
        let joined = table.iter().filter(|entry| entry.link == self.own.index);
        let groups: BTreeSet<_> = joined.map(|entry| entry.address).take(MAX_GROUPS).collect();
        for (_, link) in &self.members {
            if link.flags & mask != flags {
                link::set_flags(self.netlink, link, mask, flags)?;
            }
            multicast::set_groups(self.netns, link, &table, &groups)?;
        }
        Ok(())
    }
}
