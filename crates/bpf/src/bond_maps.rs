//! Typed access to the bonds' pinned maps.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use aya::maps::{HashMap, MapData, MapError};
use bytemuck::Zeroable;
use weir_api::{names::Mac, paths::BpfDir};
use weir_dataplane::{
    bond::{
        self, Announcements, BondId, Device, FdbKey, FloodList, MAX_SEGMENT_PORTS, MemberId,
        SegmentId,
    },
    maps::Slot,
};
use weir_net::link::IfIndex;

use crate::{
    MmapArrays,
    map::{PodValue, open, tolerate},
};

/// For reading which pods each VLAN of an uplink has.
pub struct FloodLists(HashMap<MapData, u32, PodValue<FloodList>>);

impl FloodLists {
    pub fn open(dir: &BpfDir) -> Result<Self> {
        open(dir, bond::SEGMENTS).map(Self)
    }

    pub fn slots(&self, id: SegmentId) -> Result<Vec<Slot>> {
        match self.0.get(&id.0, 0) {
            Ok(PodValue(list)) => Ok(list
                .slots
                .iter()
                .take(list.len as usize)
                .map(|slot| Slot((*slot).into()))
                .collect()),
            Err(MapError::KeyNotFound) => Ok(Vec::new()),
            Err(error) => Err(error).context("cannot read the list of a VLAN's pods"),
        }
    }
}

/// What the programs announce for each slot while no agent runs.
pub struct AnnouncementMap(HashMap<MapData, u32, PodValue<Announcements>>);

impl AnnouncementMap {
    pub fn open(dir: &BpfDir) -> Result<Self> {
        open(dir, bond::ANNOUNCEMENTS).map(Self)
    }

    pub fn set(&mut self, slot: Slot, announcements: &Announcements) -> Result<()> {
        self.0.insert(slot.0, PodValue(*announcements), 0).context("cannot store the announcements")
    }
}

pub struct BondMaps {
    pub arrays: MmapArrays,
    announcements: AnnouncementMap,
    fdb: HashMap<MapData, PodValue<FdbKey>, u32>,
    flood_lists: HashMap<MapData, u32, PodValue<FloodList>>,
    devices: HashMap<MapData, PodValue<Device>, u32>,
    /// What `fdb` and `devices` hold, since neither can be searched by value.
    slots: BTreeMap<FdbKey, Slot>,
    members: BTreeMap<Device, MemberId>,
    /// The slots that this process has put in their segment.
    listed: BTreeSet<Slot>,
}

impl BondMaps {
    pub fn open(dir: &BpfDir) -> Result<Self> {
        let fdb: HashMap<_, PodValue<FdbKey>, u32> = open(dir, bond::STATIONS)?;
        let devices: HashMap<_, PodValue<Device>, u32> = open(dir, bond::DEVICES)?;
        Ok(Self {
            arrays: MmapArrays::open(dir)?,
            announcements: AnnouncementMap::open(dir)?,
            flood_lists: open(dir, bond::SEGMENTS)?,
            slots: (fdb.iter().map(|entry| entry.map(|(key, slot)| (key.0, Slot(slot)))))
                .collect::<Result<_, _>>()?,
            members: (devices.iter().map(|entry| entry.map(|(key, id)| (key.0, MemberId(id)))))
                .collect::<Result<_, _>>()?,
            listed: BTreeSet::new(),
            fdb,
            devices,
        })
    }

    /// Empties the slot, if an earlier record of its attachment filled it.
    pub fn renew(&mut self, slot: Slot, created_micros: u64) -> Result<()> {
        let stored = &self.arrays.port(slot).created_micros;
        if stored.get() != created_micros {
            self.free(slot)?;
            stored.set(created_micros);
        }
        Ok(())
    }

    /// Joins a port to the bond over its pod's own links.
    pub fn connect_own(&self, slot: Slot, index: IfIndex) {
        let port = self.arrays.port(slot);
        port.segment.set(BondId::own(slot).segment(0).0.into());
        port.ifindex.set(index.0.into());
    }

    /// Joins a port to an uplink.
    pub fn connect_to_uplink(&mut self, slot: Slot, index: IfIndex, key: FdbKey) -> Result<()> {
        let holder = self.slots.get(&key).copied();
        ensure!(
            holder.is_none_or(|holder| holder == slot),
            "another pod has the MAC {} on this uplink and VLAN",
            Mac(key.address.octets())
        );
        ensure!(
            holder.is_some() || self.slots_on(key.segment).count() < MAX_SEGMENT_PORTS,
            "one VLAN of an uplink holds at most {MAX_SEGMENT_PORTS} pods"
        );
        let port = self.arrays.port(slot);
        port.segment.set(key.segment.0.into());
        port.address.set(key.address.0);
        port.ifindex.set(index.0.into());
        if holder.is_none() {
            self.fdb.insert(PodValue(key), slot.0, 0).context("cannot record the pod's MAC")?;
            self.slots.insert(key, slot);
        }
        if !self.listed.contains(&slot) {
            self.write_flood_list(key.segment, None)?;
            self.listed.insert(slot);
        }
        Ok(())
    }

    fn slots_on(&self, id: SegmentId) -> impl Iterator<Item = Slot> {
        (self.slots.range(FdbKey::new(id, bond::MacAddr(0))..))
            .take_while(move |(key, _)| key.segment == id)
            .map(|(_, slot)| *slot)
    }

    fn write_flood_list(&mut self, id: SegmentId, except: Option<Slot>) -> Result<()> {
        let mut segment = FloodList::zeroed();
        let slots = self.slots_on(id).filter(|slot| Some(*slot) != except);
        for (place, slot) in segment.slots.iter_mut().zip(slots) {
            *place = slot.0 as u16;
            segment.len += 1;
        }
        match segment.len {
            0 => tolerate(libc::ENOENT, self.flood_lists.remove(&id.0)),
            _ => self.flood_lists.insert(id.0, PodValue(segment), 0),
        }
        .context("cannot update the list of a VLAN's pods")
    }

    pub fn has_ports(&self, bond: BondId) -> bool {
        self.slots.keys().any(|key| key.segment.bond() == bond)
    }

    /// Has the tracing programs watch these links for the bond, and no others.
    pub fn watch(&mut self, bond: BondId, wanted: &BTreeMap<Device, MemberId>) -> Result<()> {
        let stale = (self.members.iter())
            .filter(|(device, id)| id.bond() == bond && !wanted.contains_key(device));
        for device in stale.map(|(device, _)| *device).collect::<Vec<_>>() {
            tolerate(libc::ENOENT, self.devices.remove(&PodValue(device)))?;
            self.members.remove(&device);
        }
        for (device, id) in wanted {
            if self.members.get(device) != Some(id) {
                self.devices.insert(PodValue(*device), id.0, 0).context("cannot watch a link")?;
                self.members.insert(*device, *id);
            }
        }
        Ok(())
    }

    pub fn free_bond(&mut self, bond: BondId) -> Result<()> {
        self.watch(bond, &BTreeMap::new())?;
        self.arrays.wipe_bond(bond);
        Ok(())
    }

    /// Empties a slot. What tells that it is in use goes last, so that an agent
    /// that dies here finds the rest again.
    pub(crate) fn free(&mut self, slot: Slot) -> Result<()> {
        if self.arrays.port(slot).created_micros.get() == 0 {
            return Ok(());
        }
        let key = self.slots.iter().find(|(_, other)| **other == slot);
        if let Some(key) = key.map(|(key, _)| *key) {
            self.listed.remove(&slot);
            self.write_flood_list(key.segment, Some(slot))?;
            tolerate(libc::ENOENT, self.fdb.remove(&PodValue(key)))?;
            self.slots.remove(&key);
        }
        tolerate(libc::ENOENT, self.announcements.0.remove(&slot.0))?;
        self.free_bond(BondId::own(slot))?;
        self.arrays.wipe_port(slot);
        Ok(())
    }
}
