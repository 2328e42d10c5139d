//! Counting traffic by the links' own counters, for the directions that no hook counts.

use std::{collections::BTreeMap, sync::Mutex};

use anyhow::Result;
use weir_api::{
    names::AttachmentId,
    rate::{Direction, PerDirection},
};
use weir_dataplane::maps::Volume;
use weir_net::{link::IfIndex, netlink::Netlink, nsid::NetnsId, stats};
use weir_wiring::link_record::Tally;

use crate::sync::lock;

/// An attachment's links in its pod.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PodLinks {
    pub nsid: NetnsId,
    pub indexes: Vec<IfIndex>,
}

struct Entry {
    links: PodLinks,
    tallies: PerDirection<Tally>,
    /// What was last read. It stands while the links cannot be read.
    totals: PerDirection<Volume>,
}

impl Entry {
    fn refresh(&mut self, host: &Netlink) {
        let is_running = Direction::BOTH.iter().any(|it| self.tallies[*it].is_running);
        let links = is_running.then(|| stats::sum(host, self.links.nsid, &self.links.indexes));
        for direction in Direction::BOTH {
            let tally = self.tallies[direction];
            let base = match &links {
                Some(Ok(links)) if tally.is_running => links[direction],
                _ if tally.is_running => continue,
                _ => Volume::default(),
            };
            self.totals[direction] = Volume {
                bytes: base.bytes.saturating_add_signed(tally.bytes),
                packets: base.packets.saturating_add_signed(tally.packets),
            };
        }
    }
}

pub struct LinkCounters(Mutex<(Netlink, BTreeMap<AttachmentId, Entry>)>);

impl LinkCounters {
    /// The calling thread must be in the node's own namespace.
    pub fn open() -> Result<Self> {
        Ok(Self(Mutex::new((Netlink::open()?, BTreeMap::new()))))
    }

    /// Counts from now on the directions that are `running`, and keeps what has been
    /// counted. `stored` is where an earlier agent stopped. Returns what to store, if that
    /// has changed.
    pub fn set(
        &self,
        id: AttachmentId,
        links: PodLinks,
        running: PerDirection<bool>,
        stored: Option<PerDirection<Tally>>,
    ) -> Result<Option<PerDirection<Tally>>> {
        if running == PerDirection::default()
            && stored.is_none()
            && !lock(&self.0).1.contains_key(&id)
        {
            return Ok(None);
        }
        let (host, entries) = &mut *lock(&self.0);
        let entry = entries.entry(id).or_insert_with(|| Entry {
            links: links.clone(),
            tallies: stored.unwrap_or_default(),
            totals: PerDirection::default(),
        });
        if entry.links == links
            && PerDirection::from_fn(|it| entry.tallies[it].is_running) == running
        {
            return Ok(None);
        }
        entry.refresh(host);
        let now = stats::sum(host, links.nsid, &links.indexes)?;
        entry.links = links;
        entry.tallies = PerDirection::from_fn(|direction| {
            let (total, is_running) = (entry.totals[direction], running[direction]);
            let base = if is_running { now[direction] } else { Volume::default() };
            Tally {
                is_running,
                bytes: total.bytes.wrapping_sub(base.bytes).cast_signed(),
                packets: total.packets.wrapping_sub(base.packets).cast_signed(),
            }
        });
        Ok(Some(entry.tallies))
    }

    pub fn remove(&self, id: AttachmentId) {
        lock(&self.0).1.remove(&id);
    }

    /// What is to be added to the hooks' counts.
    pub(super) fn read(&self, id: AttachmentId) -> PerDirection<Volume> {
        let (host, entries) = &mut *lock(&self.0);
        let Some(entry) = entries.get_mut(&id) else { return PerDirection::default() };
        entry.refresh(host);
        entry.totals
    }
}
