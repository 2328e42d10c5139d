//! The arrays that the agent shares with the programs as memory, so that
//! both can swap a word atomically, and a failover makes no system call.

#![expect(unsafe_code, reason = "memory that is shared with the kernel")]

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
    ptr, slice,
    sync::OnceLock,
};

use anyhow::{Context, Result, ensure};
use aya::maps::MapData;
use weir_api::{names::AttachmentId, paths::BpfDir};
use weir_dataplane::{
    bond::{BONDS, Bond, BondId, LISTENERS, Listener, MAX_BONDS, PORTS, Port},
    cell::AtomicWord,
    maps::{MAX_ATTACHMENTS, Slot},
};

/// Mapped for the rest of the process's life.
#[derive(Clone, Copy)]
pub struct MmapArrays {
    bonds: &'static [Bond],
    ports: &'static [Port],
    listeners: &'static LazyArray<Listener>,
}

/// Mapped at its first use. All of a mapped array is resident, and most nodes never need this one.
struct LazyArray<T: 'static> {
    map: MapData,
    mapped: OnceLock<&'static [T]>,
}

/// # Safety
///
/// The type must be `repr(C)`, and hold nothing but [`AtomicWord`]s.
unsafe trait Words: Sized + Sync {
    fn words(&self) -> &[AtomicWord] {
        // SAFETY: the trait's own condition.
        unsafe { slice::from_raw_parts(ptr::from_ref(self).cast(), size_of::<Self>() / 8) }
    }

    fn wipe(&self) {
        self.words().iter().for_each(|word| word.set(0));
    }
}

// SAFETY: its fields are words, or arrays and structures of them.
unsafe impl Words for Bond {}
// SAFETY: as for `Bond`.
unsafe impl Words for Port {}
// SAFETY: as for `Bond`.
unsafe impl Words for Listener {}

fn map_pinned<T: Words>(dir: &BpfDir, name: &str, len: u32) -> Result<&'static [T]> {
    map(&MapData::from_pin(dir.map(name))?, len)
}

fn map<T: Words>(map: &MapData, len: u32) -> Result<&'static [T]> {
    let info = map.info()?;
    ensure!(
        (info.value_size() as usize, info.max_entries()) == (size_of::<T>(), len),
        "it has another layout"
    );
    let (bytes, access) = (size_of::<T>() * len as usize, libc::PROT_READ | libc::PROT_WRITE);
    let fd = map.fd().as_fd().as_raw_fd();
    // SAFETY: the kernel picks a range that nothing else uses.
    let start = unsafe { libc::mmap(ptr::null_mut(), bytes, access, libc::MAP_SHARED, fd, 0) };
    ensure!(start != libc::MAP_FAILED, io::Error::last_os_error());
    // SAFETY: the range holds `len` values and is never unmapped. Any bytes are
    // valid words, and those are atomic.
    Ok(unsafe { slice::from_raw_parts(start.cast(), len as usize) })
}

impl MmapArrays {
    pub fn open(dir: &BpfDir) -> Result<Self> {
        let cannot = |name| format!("cannot map the pinned array {name}");
        Ok(Self {
            bonds: map_pinned(dir, BONDS, MAX_BONDS).with_context(|| cannot(BONDS))?,
            ports: map_pinned(dir, PORTS, MAX_ATTACHMENTS).with_context(|| cannot(PORTS))?,
            listeners: Box::leak(Box::new(LazyArray {
                map: MapData::from_pin(dir.map(LISTENERS)).with_context(|| cannot(LISTENERS))?,
                mapped: OnceLock::new(),
            })),
        })
    }

    /// Only the bonds, which release 0.1.0 has pinned too.
    pub fn uplink_bonds(dir: &BpfDir) -> Result<&'static [Bond]> {
        let bonds = map_pinned(dir, BONDS, MAX_BONDS).context("cannot map the pinned bonds")?;
        Ok(&bonds[MAX_ATTACHMENTS as usize..])
    }

    pub fn bond(self, id: BondId) -> &'static Bond {
        &self.bonds[id.0 as usize]
    }

    pub fn port(self, slot: Slot) -> &'static Port {
        &self.ports[slot.0 as usize]
    }

    pub fn listener(self, slot: Slot) -> &'static Listener {
        let LazyArray { map: data, mapped } = self.listeners;
        // The loader has checked the layout, so this fails only as an allocation would.
        let listeners = mapped.get_or_init(|| map(data, MAX_ATTACHMENTS).expect("out of memory"));
        &listeners[slot.0 as usize]
    }

    pub(crate) fn wipe_bond(self, id: BondId) {
        self.bond(id).wipe();
    }

    pub(crate) fn wipe_port(self, slot: Slot) {
        self.listener(slot).wipe();
        self.port(slot).wipe();
    }

    /// Each uplink in the kernel, and the ID under which its links are pinned.
    pub fn uplinks(self) -> impl Iterator<Item = (BondId, AttachmentId)> {
        BondId::uplinks().filter_map(move |id| {
            let key = self.bond(id).key.each_ref().map(AtomicWord::get);
            (key != [0; 2]).then(|| (id, AttachmentId(bytemuck::cast(key))))
        })
    }

    /// Finds the uplink, or gives it a number. `None` if there is no room.
    pub fn claim_uplink(self, key: AttachmentId) -> Option<BondId> {
        if let Some((id, _)) = self.uplinks().find(|(_, other)| *other == key) {
            return Some(id);
        }
        let id = BondId::uplinks().find(|id| self.uplinks().all(|(taken, _)| taken != *id))?;
        self.wipe_bond(id);
        let words: [u64; 2] = bytemuck::cast(key.0);
        self.bond(id).key.iter().zip(words).for_each(|(word, value)| word.set(value));
        Some(id)
    }
}
