//! The two arrays that the agent shares with the programs as memory, so that
//! both can swap a word atomically, and a failover makes no system call.

#![expect(unsafe_code, reason = "memory that is shared with the kernel")]

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
    ptr, slice,
};

use anyhow::{Context, Result, ensure};
use aya::maps::MapData;
use weir_api::{names::AttachmentId, paths::BpfDir};
use weir_dataplane::{
    bond::{BONDS, Bond, BondId, MAX_BONDS, PORTS, Port},
    cell::AtomicWord,
    maps::{MAX_ATTACHMENTS, Slot},
};

/// Mapped for the rest of the process's life.
#[derive(Clone, Copy)]
pub struct MmapArrays {
    bonds: &'static [Bond],
    ports: &'static [Port],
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

fn map<T: Words>(dir: &BpfDir, name: &str, len: u32) -> Result<&'static [T]> {
    let map = MapData::from_pin(dir.map(name))?;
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
            bonds: map(dir, BONDS, MAX_BONDS).with_context(|| cannot(BONDS))?,
            ports: map(dir, PORTS, MAX_ATTACHMENTS).with_context(|| cannot(PORTS))?,
        })
    }

    pub fn bond(self, id: BondId) -> &'static Bond {
        &self.bonds[id.0 as usize]
    }

    pub fn port(self, slot: Slot) -> &'static Port {
        &self.ports[slot.0 as usize]
    }

    pub(crate) fn wipe_bond(self, id: BondId) {
        self.bond(id).wipe();
    }

    pub(crate) fn wipe_port(self, slot: Slot) {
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
