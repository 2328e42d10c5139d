//! The addresses and links by which the programs know traffic that stays on the node.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use anyhow::Result;
use weir_bpf::{Local, PoolMaps};
use weir_dataplane::maps::Slot;
use weir_net::{address, link::IfIndex, route};
use weir_wiring::endpoint::Endpoint;

/// Of one attachment. Traffic to any further address is known as local by its replies.
const MAX_ADDRESSES: usize = 6;

/// What an attachment adds. `bridge` is the one that it is on, if that has only pods, and `known`
/// are its addresses as Kubernetes has them.
///
/// A pod can give itself any address, and so make traffic to that pass for local. One counts
/// only if the host routes it straight to the pod.
pub fn find(
    endpoint: &Endpoint<'_>,
    bridge: Option<IfIndex>,
    known: &[IpAddr],
) -> Result<BTreeSet<Local>> {
    let host_ends = endpoint.host_ends().into_iter().map(|(_, end)| end.link.index);
    let links: Vec<_> = host_ends.chain(bridge).collect();
    let own = address::list(&endpoint.netlink)?.into_iter().filter(|it| it.configured);
    let is_routed = |address: &IpAddr| {
        route::direct_link(&endpoint.host.netlink, *address).is_some_and(|it| links.contains(&it))
    };
    let routed = own.map(|it| it.net.addr()).take(MAX_ADDRESSES).filter(is_routed);
    let addresses = known.iter().copied().take(2).chain(routed).map(Local::Address);
    Ok(addresses.chain(links.iter().copied().map(Local::Link)).collect())
}

/// What is in the maps, and for whom.
pub struct Locals {
    by_slot: BTreeMap<Slot, BTreeSet<Local>>,
    users: BTreeMap<Local, BTreeSet<Slot>>,
}

impl Locals {
    pub fn load(maps: &PoolMaps) -> Result<Self> {
        let mut locals = Self { by_slot: BTreeMap::new(), users: BTreeMap::new() };
        for (local, slot) in maps.locals()? {
            locals.by_slot.entry(slot).or_default().insert(local);
            locals.users.entry(local).or_default().insert(slot);
        }
        Ok(locals)
    }

    pub fn slots(&self) -> impl Iterator<Item = Slot> {
        self.by_slot.keys().copied()
    }

    pub fn set(&mut self, maps: &mut PoolMaps, slot: Slot, wanted: BTreeSet<Local>) -> Result<()> {
        let held = self.by_slot.entry(slot).or_default();
        for local in &*held - &wanted {
            let users = self.users.entry(local).or_default();
            users.remove(&slot);
            maps.set_local(local, users.first().copied())?;
            if users.is_empty() {
                self.users.remove(&local);
            }
            held.remove(&local);
        }
        for local in &wanted - held {
            maps.set_local(local, Some(slot))?;
            self.users.entry(local).or_default().insert(slot);
            held.insert(local);
        }
        if wanted.is_empty() {
            self.by_slot.remove(&slot);
        }
        Ok(())
    }
}
