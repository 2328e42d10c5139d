//! The loaded programs with their maps and hooks, and the life of an attachment's slot.

use std::{
    collections::{BTreeSet, VecDeque},
    fs,
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use anyhow::{Context, Result};
use aya::maps::{MapData, RingBuf};
use weir_api::{names::AttachmentId, paths::BpfDir, store};
use weir_dataplane::{
    bond::{CARRIERS, DEFERRED},
    maps::{DROPS, Hook, Owner, Slot, WAKEUPS},
};

use crate::{
    bond_maps::BondMaps, hooks::Hooks, loader, map::open, maps::ShaperMaps, pins, probe::Features,
    sys, tracer::Tracer, xdp::XdpHooks,
};

/// The ID under which the hooks on the pools' links are pinned.
pub const METERS_KEY: AttachmentId = AttachmentId(*b"weir link meters");

pub struct Datapath {
    pub maps: ShaperMaps,
    pub bonds: BondMaps,
    pub hooks: Hooks,
    pub xdp: XdpHooks,
    pub features: Features,
    dir: BpfDir,
    /// Links that have no pin any more, and are yet to be detached.
    retired: VecDeque<(Slot, OwnedFd)>,
}

/// What the programs send up.
pub struct RingBuffers {
    /// The slots whose ingress needs a queue in the pod.
    pub wakeups: RingBuf<MapData>,
    /// The members whose carrier has changed.
    pub carriers: RingBuf<MapData>,
    /// Dropped packets, if the log is to show them.
    pub drops: RingBuf<MapData>,
    /// The broadcasts that are left to the agent, by their audience.
    pub deferred: [RingBuf<MapData>; 2],
}

impl Datapath {
    /// Loads the programs against the pinned maps, and puts them in the place
    /// of any that are running. If it fails, those keep running.
    pub fn load(dir: BpfDir, object: Option<&Path>) -> Result<(Self, RingBuffers, Tracer)> {
        let features = Features::detect()?;
        let mut ebpf = loader::load(&dir, object, features.attach)?;
        let mut take = |name| {
            let map =
                ebpf.take_map(name).with_context(|| format!("the object has no ring {name}"))?;
            anyhow::Ok(RingBuf::try_from(map)?)
        };
        let rings = RingBuffers {
            wakeups: open(&dir, WAKEUPS)?,
            carriers: open(&dir, CARRIERS)?,
            drops: take(DROPS)?,
            deferred: [take(DEFERRED[0])?, take(DEFERRED[1])?],
        };
        let tracer = Tracer::new(ebpf, dir.clone());
        let datapath = Self {
            maps: ShaperMaps::open(&dir)?,
            bonds: BondMaps::open(&dir)?,
            hooks: Hooks::open(&dir, features)?,
            xdp: XdpHooks::open(&dir)?,
            retired: VecDeque::new(),
            features,
            dir,
        };
        sys::release_free_memory();
        Ok((datapath, rings, tracer))
    }

    /// The attachments that have a slot or a pin.
    pub fn attachments(&self) -> Result<BTreeSet<AttachmentId>> {
        let mut ids: BTreeSet<_> = self.maps.owned().collect();
        for entry in fs::read_dir(self.dir.all_links()).context("cannot list the pinned links")? {
            ids.extend(
                entry?.file_name().to_str().and_then(|name| name.parse::<AttachmentId>().ok()),
            );
        }
        for (_, key) in self.bonds.arrays.uplinks() {
            ids.remove(&key);
        }
        ids.remove(&METERS_KEY);
        Ok(ids)
    }

    /// Gives the owner a folder for its pins and a slot with counters, or updates
    /// the slot that it has.
    pub fn claim(&mut self, owner: Owner) -> Result<Slot> {
        store::create_private_dir(&self.dir.links(AttachmentId(owner.attachment)))?;
        loop {
            match self.maps.claim(owner) {
                // That may have freed a slot.
                Err(_) if self.detach_retired() => {}
                other => return other,
            }
        }
    }

    /// Every DEL removes this folder, with or without the agent. So even an empty
    /// one says that none has come.
    pub fn has_pin_dir(&self, id: AttachmentId) -> bool {
        !matches!(self.dir.links(id).try_exists(), Ok(false))
    }

    /// Unpins these hooks of an attachment that has ended, and leaves detaching them
    /// to [`Self::detach_retired`], or to the end of the process. Each detach waits
    /// for RCU, under RTNL.
    pub fn retire(&mut self, id: AttachmentId, hooks: &[Hook]) -> Result<()> {
        let Some(slot) = self.maps.slot(id) else { return Ok(()) };
        for hook in hooks {
            if let Some(link) = self.hooks.take_link(id, *hook)? {
                self.retired.push_back((slot, link));
                self.maps.reserved.insert(slot);
            }
        }
        Ok(())
    }

    /// Detaches one retired hook, and says whether there was any.
    pub fn detach_retired(&mut self) -> bool {
        let Some((slot, link)) = self.retired.pop_front() else { return false };
        // If this fails, closing the link does the same.
        let _ = sys::detach(link.as_fd());
        if self.retired.front().is_none_or(|(next, _)| *next != slot) {
            self.maps.reserved.remove(&slot);
        }
        true
    }

    /// Detaches an attachment's pinned links, and frees its pins and map entries.
    pub fn free(&mut self, id: AttachmentId) -> Result<()> {
        self.hooks.watch.remove_all(id);
        let dir = self.dir.links(id);
        let unpinned = pins::unpin_all(&dir);
        let freed = self.maps.slot(id).map_or(Ok(()), |slot| self.bonds.free(slot));
        let freed = freed.and_then(|()| self.maps.free(id));
        unpinned.with_context(|| format!("cannot remove {}", dir.display())).and(freed)
    }
}
