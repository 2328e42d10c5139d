//! One pod interface on a bond, and all that follows a switch but has to wait
//! for RTNL: MAC addresses, the members' filters, and the pod's carrier.
//!
//! [`Tenant::tend`] looks at the choice in force and makes the links match, so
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
use weir_dataplane::{
    bond::{Bond, BondId, Seat, Trait},
    maps::Slot,
};
use weir_net::{
    link::{self, IfIndex},
    netlink::Netlink,
    netns::Netns,
    receive,
};

use super::{
    facts::Facts,
    frames::Sender,
    inventory::Inventory,
    sockets::{Newsfeed, Wire},
};
use crate::{kernel::Tables, sync::lock};

/// The most multicast addresses copied to a member.
const MAX_GROUPS: usize = 1024;

pub struct Tenant {
    pub record: Record,
    pub slot: Slot,
    pub bond: BondId,
    pub interface: IfIndex,
    pub port: IfIndex,
    pub newsfeed: Newsfeed,
    /// Whether it is waiting to be tended.
    pub is_queued: AtomicBool,
    /// `None` until it is first tended. The lock is never held for long.
    inventory: Mutex<Option<Arc<Inventory>>>,
    /// Held while it is tended.
    is_released: Mutex<bool>,
}

/// Whether the network needs to hear from the pod again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tended {
    Quietly,
    WithNews,
}

impl Tenant {
    pub fn new(
        record: &Record,
        (slot, bond): (Slot, BondId),
        netns: &Netns,
        (interface, port): (IfIndex, IfIndex),
    ) -> Result<Self> {
        Ok(Self {
            newsfeed: Newsfeed::of_links_and_addresses(netns)?,
            record: record.clone(),
            is_queued: AtomicBool::new(false),
            inventory: Mutex::default(),
            is_released: Mutex::new(false),
            slot,
            bond,
            interface,
            port,
        })
    }

    pub fn inventory(&self) -> Arc<Inventory> {
        lock(&self.inventory).clone().unwrap_or_default()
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

    pub fn tend(&self, tables: Tables, host: &Netlink) -> Result<Tended> {
        let is_released = lock(&self.is_released);
        let netns = if *is_released { None } else { Netns::find(&self.record.netns)? };
        let (Some(netns), Some(wiring)) = (netns, super::wiring(&self.record)) else {
            return Ok(Tended::Quietly);
        };
        let netlink = netns.netlink()?;
        let links = Facts::list(&netlink)?;
        let find = |index: IfIndex| links.iter().find(|link| link.index == index);
        let own = find(self.interface).context("the bond's interface is gone")?;
        let bond = tables.bond(self.bond);
        let seated = |seat| Some((seat, find(IfIndex(bond.member(seat).ifindex.get() as u32))?));
        let members = Seat::all().filter_map(seated).collect();
        let pod = Pod { netns: &netns, netlink: &netlink, bond, own, members };

        // A member that refuses an address must not cost the pod the rest.
        let (moved, inventory, filtered, raised) = match wiring {
            BondRecord::Links { mac_policy, members, .. } => {
                let spares: Vec<_> = members.iter().filter_map(|member| member.mac).collect();
                let moved = pod.apply_policy(*mac_policy, &spares);
                let raised = self.set_carrier(bond, &netlink);
                let inventory = Inventory::read(&netns, &netlink, own, &links)?;
                let filtered = pod.copy_filters(*mac_policy, &inventory);
                (moved, inventory, filtered, raised)
            }
            // Whatever else the pod has made cannot send.
            BondRecord::Uplink { mac, .. } => {
                let raised = self.set_carrier(bond, host);
                let inventory = Inventory::read(&netns, &netlink, own, &[])?;
                (Ok(false), Inventory { mac: Some(*mac), ..inventory }, Ok(()), raised)
            }
            BondRecord::Kernel { .. } => return Ok(Tended::Quietly),
        };
        let inventory = Arc::new(inventory);
        let old = lock(&self.inventory).replace(inventory.clone());
        let has_news = moved? | raised? | old.as_ref().is_none_or(|old| old.mac != inventory.mac);
        filtered?;
        if has_news {
            return Ok(Tended::WithNews);
        }
        if bond.has(Trait::Announces) {
            self.announce_additions(&netns, &old.unwrap_or_default(), &inventory)?;
        }
        Ok(Tended::Quietly)
    }

    /// A veth has carrier while its other end is up. Says whether it came back.
    fn set_carrier(&self, bond: &Bond, netlink: &Netlink) -> Result<bool> {
        let port = netlink.link_by_index(self.port)?.context("the bond's port is gone")?;
        let has_link = bond.choice().active().is_some();
        if port.up != has_link {
            let flags = if has_link { LinkFlags::Up } else { LinkFlags::empty() };
            netlink.set_flags((port.index, &port.name), LinkFlags::Up, flags)?;
        }
        Ok(has_link && !port.up)
    }

    /// An address may have been another pod's a moment ago. These go out as the
    /// pod's own frames do, so that its neighbours on an uplink hear them too.
    fn announce_additions(&self, netns: &Netns, old: &Inventory, new: &Inventory) -> Result<()> {
        let mut frames = Vec::new();
        for interface in &new.interfaces {
            let Some(mac) = interface.mac.or(new.mac) else { continue };
            let sender = Sender { mac, tags: &interface.tags };
            let added = interface.addresses.iter().filter(|net| !old.has(interface.index, net));
            frames.extend(added.map(|net| sender.announcement(net.addr(), interface.is_router)));
        }
        if !frames.is_empty() {
            let wire = Wire::open(netns)?;
            frames.iter().for_each(|frame| wire.send(self.interface, frame));
        }
        Ok(())
    }
}

/// A bond over a pod's own links, as it is now.
struct Pod<'a> {
    netns: &'a Netns,
    netlink: &'a Netlink,
    bond: &'a Bond,
    own: &'a Facts,
    members: Vec<(Seat, &'a Facts)>,
}

impl Pod<'_> {
    /// Says whether an address changed.
    fn apply_policy(&self, policy: MacPolicy, spares: &[Mac]) -> Result<bool> {
        let active = self.bond.choice().active();
        let active = self.members.iter().find(|(seat, _)| Some(*seat) == active).map(|it| it.1);
        let members = || self.members.iter().map(|(_, link)| *link);
        let changes: Vec<_> = match (policy, active) {
            (MacPolicy::None, _) => members().map(|link| (link, self.own.mac)).collect(),
            (_, None) => Vec::new(),
            (MacPolicy::Active, Some(active)) => vec![(self.own, active.mac)],
            (MacPolicy::Follow, Some(active)) => {
                let standbys = || members().filter(|link| link.index != active.index);
                let is_free = |mac: &Option<Mac>| {
                    *mac != self.own.mac && standbys().all(|link| link.mac != *mac)
                };
                let free = spares.iter().map(|mac| Some(*mac)).filter(is_free);
                // The old member first: some NICs refuse an address that a sibling has.
                let holders = standbys().filter(|link| link.mac == self.own.mac);
                holders.zip(free).chain([(active, self.own.mac)]).collect()
            }
        };
        let mut has_changed = false;
        for (link, mac) in changes {
            if let Some(mac) = mac.filter(|mac| link.mac != Some(*mac)) {
                let change = link::change(link.index).address(mac.0.to_vec()).build();
                self.netlink.set_link(format_args!("give {} the MAC {mac}", link.name), change)?;
                has_changed = true;
            }
        }
        Ok(has_changed)
    }

    /// Every member listens for all that the bond does, so a switch has no
    /// filter to move, and works without the agent.
    ///
    /// No event tells of a group that the pod joins, hence all multicast. The
    /// list is for NICs that may not do that, such as an untrusted VF.
    fn copy_filters(&self, policy: MacPolicy, inventory: &Inventory) -> Result<()> {
        // A NIC also filters VLANs, and replies to an address that only probes.
        let needs_all = self.own.is_promiscuous
            || inventory.interfaces.iter().any(|it| it.mac.is_some() || !it.tags.is_empty())
            || (policy == MacPolicy::None && self.bond.has(Trait::Probes));
        let mask = LinkFlags::Promisc | LinkFlags::Allmulti;
        let flags = if needs_all { mask } else { LinkFlags::Allmulti };
        let table = receive::memberships(self.netns)?;
        let joined = table.iter().filter(|entry| entry.link == self.own.index);
        let groups: BTreeSet<_> = joined.map(|entry| entry.address).take(MAX_GROUPS).collect();
        for (_, link) in &self.members {
            if link.flags & mask != flags {
                self.netlink.set_flags(link.label(), mask, flags)?;
            }
            receive::set_groups(self.netns, link.label(), &table, &groups)?;
        }
        Ok(())
    }
}
