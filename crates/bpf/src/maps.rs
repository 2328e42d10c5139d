//! Typed access to the shaper's pinned maps.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use aya::maps::{
    Array, HashMap, LpmTrie, MapData, MapError, PerCpuArray, PerCpuHashMap, PerCpuValues,
    lpm_trie::Key,
};
use ipnet::IpNet;
use weir_api::{names::AttachmentId, paths::BpfDir, rate::Direction};
use weir_dataplane::{
    controls::{ControlConfig, Controls},
    maps::{
        self, Attachment, Counters, Flags, MAX_ATTACHMENTS, OptionalCounters, Owner, Peers, Slot,
        Subnet, Volume,
    },
    shaper::{Flows, State},
    steering::Windows,
};

use crate::map::{ONLY_IF_ABSENT, PodValue, open, tolerate};

/// A subnet as a key's prefix length and data.
pub(crate) type SubnetKey = (u32, Subnet);

pub struct ShaperMaps {
    owners: HashMap<MapData, u32, PodValue<Owner>>,
    attachments: Array<MapData, PodValue<Attachment>>,
    volumes: PerCpuArray<MapData, PodValue<[Volume; 2]>>,
    counters: PerCpuHashMap<MapData, u32, PodValue<[Counters; 2]>>,
    shapers: Array<MapData, [u64; State::WORDS]>,
    flows: HashMap<MapData, u32, [u8; size_of::<Flows>()]>,
    windows: HashMap<MapData, u32, [u8; size_of::<Windows>()]>,
    unshaped: LpmTrie<MapData, PodValue<Subnet>, u8>,
    controls: HashMap<MapData, u32, [u8; size_of::<Controls>()]>,
    optional_counters: PerCpuHashMap<MapData, u32, PodValue<[OptionalCounters; 2]>>,
    /// The reverse of `owners`.
    slots: BTreeMap<AttachmentId, Slot>,
    /// What `unshaped` holds, which cannot be listed by slot.
    subnets: BTreeMap<Slot, BTreeMap<SubnetKey, u8>>,
    /// Slots are handed out in turn, so that a stub that was left behind does
    /// not soon speak for another pod.
    last_slot: Slot,
    /// Free slots whose stubs are still attached.
    pub(crate) reserved: BTreeSet<Slot>,
    cpus: usize,
}

impl ShaperMaps {
    pub fn open(dir: &BpfDir) -> Result<Self> {
        let owners: HashMap<_, u32, PodValue<Owner>> = open(dir, maps::OWNERS)?;
        let slots = (owners.iter())
            .map(|entry| {
                entry.map(|(slot, PodValue(owner))| (AttachmentId(owner.attachment), Slot(slot)))
            })
            .collect::<Result<BTreeMap<_, _>, _>>()?;
        let unshaped: LpmTrie<_, PodValue<Subnet>, u8> = open(dir, maps::UNSHAPED)?;
        let mut subnets = BTreeMap::<_, BTreeMap<_, _>>::new();
        for entry in unshaped.iter() {
            let (key, peers) = entry?;
            let PodValue(subnet) = key.data();
            subnets.entry(subnet.slot).or_default().insert((key.prefix_len(), subnet), peers);
        }
        let mut maps = Self {
            attachments: open(dir, maps::ATTACHMENTS)?,
            volumes: open(dir, maps::VOLUMES)?,
            counters: open(dir, maps::COUNTERS)?,
            shapers: open(dir, maps::SHAPERS)?,
            flows: open(dir, maps::FLOWS)?,
            windows: open(dir, maps::WINDOWS)?,
            controls: open(dir, maps::CONTROLS)?,
            optional_counters: open(dir, maps::OPTIONAL_COUNTERS)?,
            last_slot: slots.values().max().copied().unwrap_or(Slot(0)),
            cpus: aya::util::nr_cpus().map_err(|(_, error)| error)?,
            reserved: BTreeSet::new(),
            owners,
            unshaped,
            slots,
            subnets,
        };
        maps.remove_unused_entries()?;
        Ok(maps)
    }

    /// Release 0.1.0 knows nothing of these tables, so what they hold after it is out of date.
    fn remove_unused_entries(&mut self) -> Result<()> {
        for slot in self.windows.keys().collect::<Result<Vec<_>, _>>()? {
            if !self.attachment(Slot(slot))?.flags.intersects(Flags::STEER) {
                self.remove_windows(Slot(slot))?;
            }
        }
        for slot in self.optional_counters.keys().collect::<Result<Vec<_>, _>>()? {
            if !self.attachment(Slot(slot))?.flags.intersects(Flags::OPTIONAL) {
                self.remove_optional(Slot(slot))?;
            }
        }
        Ok(())
    }

    pub(crate) fn owned(&self) -> impl Iterator<Item = AttachmentId> {
        self.slots.keys().copied()
    }

    pub fn slot(&self, id: AttachmentId) -> Option<Slot> {
        self.slots.get(&id).copied()
    }

    pub fn owner(&self, slot: Slot) -> Option<Owner> {
        self.owners.get(&slot.0, 0).ok().map(|owner| owner.0)
    }

    /// Gives the owner a slot with counters, or updates the one that it has.
    pub(crate) fn claim(&mut self, owner: Owner) -> Result<Slot> {
        let id = AttachmentId(owner.attachment);
        let slot = self.slot(id).map_or_else(|| self.free_slot(), Ok)?;
        if self.owner(slot) != Some(owner) {
            self.owners
                .insert(slot.0, PodValue(owner), 0)
                .context("cannot record the attachment's slot")?;
            self.slots.insert(id, slot);
        }
        // The counters come last: once they exist, the volumes are this owner's.
        if matches!(self.counters.get(&slot.0, 0), Err(MapError::KeyNotFound)) {
            self.volumes.set(slot.0, self.zeros()?, 0)?;
            self.counters
                .insert(slot.0, self.zeros()?, 0)
                .context("cannot make the attachment's counters")?;
        }
        Ok(slot)
    }

    fn zeros<T: bytemuck::Pod>(&self) -> Result<PerCpuValues<PodValue<T>>> {
        Ok(vec![PodValue(T::zeroed()); self.cpus].try_into()?)
    }

    fn free_slot(&mut self) -> Result<Slot> {
        self.last_slot = (1..=MAX_ATTACHMENTS)
            .map(|step| Slot((self.last_slot.0 + step) % MAX_ATTACHMENTS))
            .find(|slot| !self.reserved.contains(slot) && self.owner(*slot).is_none())
            .with_context(|| {
                format!("the map of attachments is full: a node holds {MAX_ATTACHMENTS}")
            })?;
        Ok(self.last_slot)
    }

    /// Empties the attachment's slot. The owner goes last, so that an agent
    /// that dies here finds the rest again.
    pub(crate) fn free(&mut self, id: AttachmentId) -> Result<()> {
        let Some(slot) = self.slot(id) else { return Ok(()) };
        self.set_attachment(slot, Attachment::default())?;
        self.set_unshaped(slot, &BTreeMap::new())?;
        self.remove_shaper(slot, Direction::Ingress)?;
        self.remove_shaper(slot, Direction::Egress)?;
        self.remove_windows(slot)?;
        self.remove_optional(slot)?;
        tolerate(libc::ENOENT, self.counters.remove(&slot.0))?;
        tolerate(libc::ENOENT, self.owners.remove(&slot.0))?;
        self.slots.remove(&id);
        Ok(())
    }

    pub fn attachment(&self, slot: Slot) -> Result<Attachment> {
        Ok(self.attachments.get(&slot.0, 0)?.0)
    }

    pub fn set_attachment(&mut self, slot: Slot, attachment: Attachment) -> Result<()> {
        Ok(self.attachments.set(slot.0, PodValue(attachment), 0)?)
    }

    pub fn shaper(&self, slot: Slot, direction: Direction) -> Result<State> {
        Ok(State::from_words(self.shapers.get(&slot.shaper(direction), 0)?))
    }

    /// Gives a direction its flow table, unless it has one.
    pub fn add_shaper(&mut self, slot: Slot, direction: Direction) -> Result<()> {
        let inserted =
            self.flows.insert(slot.shaper(direction), [0; size_of::<Flows>()], ONLY_IF_ABSENT);
        tolerate(libc::EEXIST, inserted).context("cannot make the flow table")
    }

    /// Forgives a direction's backlog.
    pub fn reset_shaper(&mut self, slot: Slot, direction: Direction) -> Result<()> {
        Ok(self.shapers.set(slot.shaper(direction), [0; State::WORDS], 0)?)
    }

    pub fn remove_shaper(&mut self, slot: Slot, direction: Direction) -> Result<()> {
        tolerate(libc::ENOENT, self.flows.remove(&slot.shaper(direction)))?;
        self.reset_shaper(slot, direction)
    }

    /// Gives the attachment its table of steered connections, unless it has one.
    pub fn add_windows(&mut self, slot: Slot) -> Result<()> {
        let inserted = self.windows.insert(slot.0, [0; size_of::<Windows>()], ONLY_IF_ABSENT);
        tolerate(libc::EEXIST, inserted).context("cannot make the table of connections")
    }

    pub fn remove_windows(&mut self, slot: Slot) -> Result<()> {
        Ok(tolerate(libc::ENOENT, self.windows.remove(&slot.0))?)
    }

    /// The clocks go on if nothing changes.
    pub fn set_controls(
        &mut self,
        slot: Slot,
        direction: Direction,
        config: ControlConfig,
    ) -> Result<()> {
        let (key, config_bytes) = (slot.shaper(direction), bytemuck::bytes_of(&config));
        if !config.is_set() {
            return Ok(tolerate(libc::ENOENT, self.controls.remove(&key))?);
        }
        if self.controls.get(&key, 0).is_ok_and(|held| held.starts_with(config_bytes)) {
            return Ok(());
        }
        let mut value = [0; size_of::<Controls>()];
        value[..config_bytes.len()].copy_from_slice(config_bytes);
        self.controls.insert(key, value, 0).context("cannot set the packet and connection rates")
    }

    /// They stay until the slot is freed, so that no count starts again.
    pub fn add_optional_counters(&mut self, slot: Slot) -> Result<()> {
        let inserted = self.optional_counters.insert(slot.0, self.zeros()?, ONLY_IF_ABSENT);
        tolerate(libc::EEXIST, inserted).context("cannot make the attachment's further counters")
    }

    fn remove_optional(&mut self, slot: Slot) -> Result<()> {
        for direction in Direction::BOTH {
            self.set_controls(slot, direction, ControlConfig::default())?;
        }
        Ok(tolerate(libc::ENOENT, self.optional_counters.remove(&slot.0))?)
    }

    /// The steps that can exempt a peer come last, so that no limited one passes meanwhile.
    pub fn set_unshaped(&mut self, slot: Slot, subnets: &BTreeMap<IpNet, Peers>) -> Result<()> {
        let entry = |(subnet, peers): (&IpNet, &Peers)| (subnet_key(slot, subnet), *peers as u8);
        let wanted: BTreeMap<_, _> = subnets.iter().map(entry).collect();
        let held = self.subnets.entry(slot).or_default();
        let gone = held.iter().filter(|(key, _)| !wanted.contains_key(key));
        let new = wanted.iter().filter(|(key, it)| held.get(key) != Some(it));
        let is_exempt = |peers: &u8| *peers == Peers::Exempt as u8;
        let mut steps: Vec<_> = (gone.map(|(key, it)| (!is_exempt(it), *key, None)))
            .chain(new.map(|(key, it)| (is_exempt(it), *key, Some(*it))))
            .collect();
        // Among those that tighten and those that loosen, removals make room first.
        steps.sort_by_key(|(loosens, _, peers)| (*loosens, peers.is_some()));
        for (_, (len, subnet), peers) in steps {
            let key = Key::new(len, PodValue(subnet));
            if let Some(peers) = peers {
                self.unshaped.insert(&key, peers, 0).with_context(|| {
                    format!("cannot exempt a subnet; a node holds {} in all", maps::MAX_SUBNETS)
                })?;
                held.insert((len, subnet), peers);
            } else {
                tolerate(libc::ENOENT, self.unshaped.remove(&key))?;
                held.remove(&(len, subnet));
            }
        }
        if wanted.is_empty() {
            self.subnets.remove(&slot);
        }
        Ok(())
    }
}

pub(crate) fn subnet_key(slot: Slot, subnet: &IpNet) -> SubnetKey {
    let (ip_version, address) = match subnet {
        IpNet::V4(subnet) => (4, u128::from(subnet.network().to_bits()) << 96),
        IpNet::V6(subnet) => (6, subnet.network().to_bits()),
    };
    let data = Subnet { slot, ip_version, address: address.to_be_bytes() };
    (Subnet::FIXED_BITS + u32::from(subnet.prefix_len()), data)
}
