//! Typed access to the shaper's pinned maps.

#![expect(unsafe_code, reason = "aya's marker trait for plain data is unsafe to implement")]

use std::{
    collections::{BTreeMap, BTreeSet},
    os::fd::{AsFd, BorrowedFd},
};

use anyhow::{Context, Result};
use aya::maps::{
    Array, HashMap, LpmTrie, Map, MapData, MapError, PerCpuArray, PerCpuHashMap, PerCpuValues,
    lpm_trie::Key,
};
use ipnet::IpNet;
use weir_api::{names::AttachmentId, paths::BpfDir};
use weir_dataplane::{
    maps::{self, Attachment, Counters, MAX_ATTACHMENTS, Owner, Slot, Subnet, Volume, Way},
    shaper::{Flows, State},
};

/// `BPF_NOEXIST`.
const ONLY_IF_ABSENT: u64 = 1;

/// A map key or value of one of the dataplane's types.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Plain<T>(pub T);

// SAFETY: `bytemuck::Pod` promises no padding and that any bytes are valid.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}

/// A subnet as a key's prefix length and data.
type SubnetKey = (u32, Subnet);

pub struct Maps {
    hooks: MapData,
    bypass: Array<MapData, u32>,
    owners: HashMap<MapData, u32, Plain<Owner>>,
    attachments: Array<MapData, Plain<Attachment>>,
    volumes: PerCpuArray<MapData, Plain<[Volume; 2]>>,
    counters: PerCpuHashMap<MapData, u32, Plain<[Counters; 2]>>,
    shapers: Array<MapData, [u64; State::WORDS]>,
    flows: HashMap<MapData, u32, [u8; size_of::<Flows>()]>,
    unshaped: LpmTrie<MapData, Plain<Subnet>, u8>,
    /// The reverse of `owners`.
    slots: BTreeMap<AttachmentId, Slot>,
    /// What `unshaped` holds, which cannot be listed by slot.
    subnets: BTreeMap<Slot, BTreeSet<SubnetKey>>,
    /// Slots are handed out in turn, so that a stub that was left behind does
    /// not soon speak for another pod.
    last_slot: Slot,
    cpus: usize,
}

/// Opens a pinned map as one of aya's map types.
pub fn open<T: TryFrom<Map, Error = MapError>>(dir: &BpfDir, name: &str) -> Result<T> {
    (MapData::from_pin(dir.map(name)).and_then(Map::from_map_data).and_then(T::try_from))
        .with_context(|| format!("cannot open the pinned map {name}"))
}

/// Passes over one errno of an update or a removal.
pub fn tolerate(errno: i32, result: Result<(), MapError>) -> Result<(), MapError> {
    match result {
        Err(MapError::SyscallError(error)) if error.io_error.raw_os_error() == Some(errno) => {
            Ok(())
        }
        other => other,
    }
}

impl Maps {
    pub fn open(dir: &BpfDir) -> Result<Self> {
        let owners: HashMap<_, u32, Plain<Owner>> = open(dir, maps::OWNERS)?;
        let slots = (owners.iter())
            .map(|entry| {
                entry.map(|(slot, Plain(owner))| (AttachmentId(owner.attachment), Slot(slot)))
            })
            .collect::<Result<BTreeMap<_, _>, _>>()?;
        let unshaped: LpmTrie<_, Plain<Subnet>, u8> = open(dir, maps::UNSHAPED)?;
        let mut subnets = BTreeMap::<_, BTreeSet<_>>::new();
        for key in unshaped.keys() {
            let (len, Plain(subnet)) = key.map(|key| (key.prefix_len(), key.data()))?;
            subnets.entry(subnet.slot).or_default().insert((len, subnet));
        }
        Ok(Self {
            hooks: MapData::from_pin(dir.map(maps::HOOKS))?,
            bypass: open(dir, maps::BYPASS)?,
            attachments: open(dir, maps::ATTACHMENTS)?,
            volumes: open(dir, maps::VOLUMES)?,
            counters: open(dir, maps::COUNTERS)?,
            shapers: open(dir, maps::SHAPERS)?,
            flows: open(dir, maps::FLOWS)?,
            last_slot: slots.values().max().copied().unwrap_or(Slot(0)),
            cpus: aya::util::nr_cpus().map_err(|(_, error)| error)?,
            owners,
            unshaped,
            slots,
            subnets,
        })
    }

    pub(super) fn hooks(&self) -> BorrowedFd<'_> {
        self.hooks.fd().as_fd()
    }

    pub fn bypass(&self) -> Result<bool> {
        Ok(self.bypass.get(&0, 0)? != 0)
    }

    pub fn set_bypass(&mut self, on: bool) -> Result<()> {
        Ok(self.bypass.set(0, u32::from(on), 0)?)
    }

    pub(super) fn owned(&self) -> impl Iterator<Item = AttachmentId> {
        self.slots.keys().copied()
    }

    pub fn slot(&self, id: AttachmentId) -> Option<Slot> {
        self.slots.get(&id).copied()
    }

    pub fn owner(&self, slot: Slot) -> Option<Owner> {
        self.owners.get(&slot.0, 0).ok().map(|owner| owner.0)
    }

    /// Gives the owner a slot with counters, or updates the one that it has.
    pub fn claim(&mut self, owner: Owner) -> Result<Slot> {
        let id = AttachmentId(owner.attachment);
        let slot = self.slot(id).map_or_else(|| self.free_slot(), Ok)?;
        if self.owner(slot) != Some(owner) {
            self.owners
                .insert(slot.0, Plain(owner), 0)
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

    fn zeros<T: bytemuck::Pod>(&self) -> Result<PerCpuValues<Plain<T>>> {
        Ok(vec![Plain(T::zeroed()); self.cpus].try_into()?)
    }

    fn free_slot(&mut self) -> Result<Slot> {
        self.last_slot = (1..=MAX_ATTACHMENTS)
            .map(|step| Slot((self.last_slot.0 + step) % MAX_ATTACHMENTS))
            .find(|slot| self.owner(*slot).is_none())
            .with_context(|| {
                format!("the map of attachments is full: a node holds {MAX_ATTACHMENTS}")
            })?;
        Ok(self.last_slot)
    }

    /// Empties the attachment's slot. The owner goes last, so that an agent
    /// that dies here finds the rest again.
    pub(super) fn free(&mut self, id: AttachmentId) -> Result<()> {
        let Some(slot) = self.slot(id) else { return Ok(()) };
        self.set_attachment(slot, Attachment::default())?;
        self.set_unshaped(slot, &[])?;
        self.remove_shaper(slot, Way::Ingress)?;
        self.remove_shaper(slot, Way::Egress)?;
        tolerate(libc::ENOENT, self.counters.remove(&slot.0))?;
        tolerate(libc::ENOENT, self.owners.remove(&slot.0))?;
        self.slots.remove(&id);
        Ok(())
    }

    pub fn attachment(&self, slot: Slot) -> Result<Attachment> {
        Ok(self.attachments.get(&slot.0, 0)?.0)
    }

    pub fn set_attachment(&mut self, slot: Slot, attachment: Attachment) -> Result<()> {
        Ok(self.attachments.set(slot.0, Plain(attachment), 0)?)
    }

    /// By [`Way`], summed over the CPUs. `None` once the slot is free.
    pub fn counters(&self, slot: Slot) -> Result<Option<[(Volume, Counters); 2]>> {
        let volumes = sum(&self.volumes.get(&slot.0, 0)?);
        let counters = match self.counters.get(&slot.0, 0) {
            Err(MapError::KeyNotFound) => return Ok(None),
            other => sum(&other?),
        };
        Ok(Some(std::array::from_fn(|way| (volumes[way], counters[way]))))
    }

    pub fn shaper(&self, slot: Slot, way: Way) -> Result<State> {
        Ok(State::from_words(self.shapers.get(&slot.shaper(way), 0)?))
    }

    /// Gives a direction its flow table, unless it has one.
    pub fn add_shaper(&mut self, slot: Slot, way: Way) -> Result<()> {
        let inserted = self.flows.insert(slot.shaper(way), [0; size_of::<Flows>()], ONLY_IF_ABSENT);
        tolerate(libc::EEXIST, inserted).context("cannot make the flow table")
    }

    /// Forgives a direction's backlog.
    pub fn reset_shaper(&mut self, slot: Slot, way: Way) -> Result<()> {
        Ok(self.shapers.set(slot.shaper(way), [0; State::WORDS], 0)?)
    }

    pub fn remove_shaper(&mut self, slot: Slot, way: Way) -> Result<()> {
        tolerate(libc::ENOENT, self.flows.remove(&slot.shaper(way)))?;
        self.reset_shaper(slot, way)
    }

    pub fn set_unshaped(&mut self, slot: Slot, subnets: &[IpNet]) -> Result<()> {
        let wanted: BTreeSet<_> = subnets.iter().map(|subnet| subnet_key(slot, subnet)).collect();
        let held = self.subnets.entry(slot).or_default();
        for (len, subnet) in &*held - &wanted {
            tolerate(libc::ENOENT, self.unshaped.remove(&Key::new(len, Plain(subnet))))?;
            held.remove(&(len, subnet));
        }
        for (len, subnet) in &wanted - held {
            self.unshaped.insert(&Key::new(len, Plain(subnet)), 0, 0).with_context(|| {
                format!("cannot exempt a subnet; a node holds {} in all", maps::MAX_SUBNETS)
            })?;
            held.insert((len, subnet));
        }
        if wanted.is_empty() {
            self.subnets.remove(&slot);
        }
        Ok(())
    }
}

/// Adds up values that are made of 64-bit counts.
fn sum<T: bytemuck::Pod>(per_cpu: &PerCpuValues<Plain<[T; 2]>>) -> [T; 2] {
    let mut total = [T::zeroed(); 2];
    for Plain(counts) in per_cpu.iter() {
        let words = bytemuck::cast_slice::<_, u64>(counts);
        for (sum, word) in bytemuck::cast_slice_mut::<_, u64>(&mut total).iter_mut().zip(words) {
            *sum = sum.wrapping_add(*word);
        }
    }
    total
}

fn subnet_key(slot: Slot, subnet: &IpNet) -> SubnetKey {
    let (ip_version, address) = match subnet {
        IpNet::V4(subnet) => (4, u128::from(subnet.network().to_bits()) << 96),
        IpNet::V6(subnet) => (6, subnet.network().to_bits()),
    };
    let data = Subnet { slot, ip_version, address: address.to_be_bytes() };
    (Subnet::FIXED_BITS + u32::from(subnet.prefix_len()), data)
}
