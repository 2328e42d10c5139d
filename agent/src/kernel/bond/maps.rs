//! Typed access to the bonds' pinned maps.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use aya::maps::{HashMap, MapData};
use bytemuck::Zeroable;
use weir_api::{names::Mac, paths::BpfDir};
use weir_dataplane::{
    bond::{self, BondId, Device, MAX_SEGMENT_PORTS, MemberId, Segment, SegmentId, Station},
    maps::Slot,
};
use weir_net::link::IfIndex;

use super::Tables;
use crate::kernel::maps::{Plain, open, tolerate};

pub struct BondMaps {
    pub tables: Tables,
    stations: HashMap<MapData, Plain<Station>, u32>,
    segments: HashMap<MapData, u32, Plain<Segment>>,
    devices: HashMap<MapData, Plain<Device>, u32>,
    pub(super) xdp_hook: MapData,
    pub(super) xdp_member: MapData,
    /// What `stations` and `devices` hold, since neither can be searched by value.
    slots: BTreeMap<Station, Slot>,
    members: BTreeMap<Device, MemberId>,
    /// The slots that this process has put in their segment.
    listed: BTreeSet<Slot>,
}

impl BondMaps {
    pub fn open(dir: &BpfDir) -> Result<Self> {
        let stations: HashMap<_, Plain<Station>, u32> = open(dir, bond::STATIONS)?;
        let devices: HashMap<_, Plain<Device>, u32> = open(dir, bond::DEVICES)?;
        Ok(Self {
            tables: Tables::open(dir)?,
            segments: open(dir, bond::SEGMENTS)?,
            xdp_hook: MapData::from_pin(dir.map(bond::XDP_HOOK))?,
            xdp_member: MapData::from_pin(dir.map(bond::XDP_MEMBER))?,
            slots: (stations.iter().map(|entry| entry.map(|(key, slot)| (key.0, Slot(slot)))))
                .collect::<Result<_, _>>()?,
            members: (devices.iter().map(|entry| entry.map(|(key, id)| (key.0, MemberId(id)))))
                .collect::<Result<_, _>>()?,
            listed: BTreeSet::new(),
            stations,
            devices,
        })
    }

    /// Empties the slot, if an earlier record of its attachment filled it.
    pub fn renew(&mut self, slot: Slot, created_micros: u64) -> Result<()> {
        let stored = &self.tables.port(slot).created_micros;
        if stored.get() != created_micros {
            self.free(slot)?;
            stored.set(created_micros);
        }
        Ok(())
    }

    /// Joins a port to the bond over its pod's own links.
    pub fn connect_own(&self, slot: Slot, index: IfIndex) {
        let port = self.tables.port(slot);
        port.segment.set(BondId::own(slot).segment(0).0.into());
        port.ifindex.set(index.0.into());
    }

    /// Joins a port to an uplink.
    pub fn connect_station(&mut self, slot: Slot, index: IfIndex, station: Station) -> Result<()> {
        let holder = self.slots.get(&station).copied();
        ensure!(
            holder.is_none_or(|holder| holder == slot),
            "another pod has the MAC {} on this uplink and VLAN",
            Mac(station.address.octets())
        );
        ensure!(
            holder.is_some() || self.slots_on(station.segment).count() < MAX_SEGMENT_PORTS,
            "one VLAN of an uplink holds at most {MAX_SEGMENT_PORTS} pods"
        );
        let port = self.tables.port(slot);
        port.segment.set(station.segment.0.into());
        port.address.set(station.address.0);
        port.ifindex.set(index.0.into());
        if holder.is_none() {
            self.stations
                .insert(Plain(station), slot.0, 0)
                .context("cannot record the pod's MAC")?;
            self.slots.insert(station, slot);
        }
        if !self.listed.contains(&slot) {
            self.write_segment(station.segment, None)?;
            self.listed.insert(slot);
        }
        Ok(())
    }

    fn slots_on(&self, id: SegmentId) -> impl Iterator<Item = Slot> {
        (self.slots.range(Station::new(id, bond::Address(0))..))
            .take_while(move |(station, _)| station.segment == id)
            .map(|(_, slot)| *slot)
    }

    fn write_segment(&mut self, id: SegmentId, except: Option<Slot>) -> Result<()> {
        let mut segment = Segment::zeroed();
        let slots = self.slots_on(id).filter(|slot| Some(*slot) != except);
        for (place, slot) in segment.slots.iter_mut().zip(slots) {
            *place = slot.0 as u16;
            segment.len += 1;
        }
        match segment.len {
            0 => tolerate(libc::ENOENT, self.segments.remove(&id.0)),
            _ => self.segments.insert(id.0, Plain(segment), 0),
        }
        .context("cannot update the list of a VLAN's pods")
    }

    pub fn has_stations(&self, bond: BondId) -> bool {
        self.slots.keys().any(|station| station.segment.bond() == bond)
    }

    /// Has the tracing programs watch these links for the bond, and no others.
    pub fn watch(&mut self, bond: BondId, wanted: &BTreeMap<Device, MemberId>) -> Result<()> {
        let stale = (self.members.iter())
            .filter(|(device, id)| id.bond() == bond && !wanted.contains_key(device));
        for device in stale.map(|(device, _)| *device).collect::<Vec<_>>() {
            tolerate(libc::ENOENT, self.devices.remove(&Plain(device)))?;
            self.members.remove(&device);
        }
        for (device, id) in wanted {
            if self.members.get(device) != Some(id) {
                self.devices.insert(Plain(*device), id.0, 0).context("cannot watch a link")?;
                self.members.insert(*device, *id);
            }
        }
        Ok(())
    }

    pub fn free_bond(&mut self, bond: BondId) -> Result<()> {
        self.watch(bond, &BTreeMap::new())?;
        self.tables.wipe_bond(bond);
        Ok(())
    }

    /// Empties a slot. What tells that it is in use goes last, so that an agent
    /// that dies here finds the rest again.
    pub(in crate::kernel) fn free(&mut self, slot: Slot) -> Result<()> {
        if self.tables.port(slot).created_micros.get() == 0 {
            return Ok(());
        }
        let station = self.slots.iter().find(|(_, other)| **other == slot);
        if let Some(station) = station.map(|(station, _)| *station) {
            self.listed.remove(&slot);
            self.write_segment(station.segment, Some(slot))?;
            tolerate(libc::ENOENT, self.stations.remove(&Plain(station)))?;
            self.slots.remove(&station);
        }
        self.free_bond(BondId::own(slot))?;
        self.tables.wipe_port(slot);
        Ok(())
    }
}
