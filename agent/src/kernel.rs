//! The one owner of what is pinned: maps, programs and links.

mod bond;
mod feeds;
mod hooks;
mod load;
mod maps;
mod probe;
mod stub;
mod sys;

use std::{fs, io, path::Path, time::Duration};

use anyhow::{Context, Result};
use nix::time::{ClockId, clock_gettime};
use weir_api::{names::AttachmentId, paths::BpfDir, rate::Direction};
use weir_dataplane::maps::Way;

pub use self::{
    bond::{Tables, Tracer, XdpPoint, unpin_tracers},
    feeds::Feeds,
    hooks::{Attached, HookPoint, Position, unpin},
    load::prepare_bpf_dir,
    maps::Maps,
    probe::Features,
};

pub struct Kernel {
    dir: BpfDir,
    features: Features,
    pub maps: Maps,
    pub bonds: bond::BondMaps,
    tracer: Option<Tracer>,
}

pub const fn way_of(direction: Direction) -> Way {
    match direction {
        Direction::Ingress => Way::Ingress,
        Direction::Egress => Way::Egress,
    }
}

/// The clock that the programs read.
pub fn monotonic_nanos() -> Result<u64> {
    Ok(Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC)?).as_nanos() as u64)
}

impl Kernel {
    /// Loads the programs against the pinned maps, and puts them in the place
    /// of any that are running. If it fails, those keep running.
    pub fn load(dir: BpfDir, object: Option<&Path>) -> Result<(Self, Feeds)> {
        let features = Features::probe()?;
        let mut ebpf = load::load(&dir, object, features.attach)?;
        let feeds = Feeds::take(&mut ebpf)?;
        let (maps, bonds) = (Maps::open(&dir)?, bond::BondMaps::open(&dir)?);
        let tracer = Some(Tracer::new(ebpf, dir.clone()));
        Ok((Self { dir, features, maps, bonds, tracer }, feeds))
    }

    pub const fn features(&self) -> Features {
        self.features
    }

    /// The attachments that have a slot or a pin.
    pub fn attachments(&self) -> Result<Vec<AttachmentId>> {
        let mut ids: Vec<_> = self.maps.owned().collect();
        for entry in fs::read_dir(self.dir.all_links()).context("cannot list the pinned links")? {
            ids.extend(
                entry?.file_name().to_str().and_then(|name| name.parse::<AttachmentId>().ok()),
            );
        }
        ids.retain(|id| self.bonds.tables.uplinks().all(|(_, key)| key != *id));
        ids.sort();
        ids.dedup();
        Ok(ids)
    }

    /// Every DEL removes this folder, with or without the agent. So even an empty
    /// one says that none has come.
    pub fn create_pin_dir(&self, id: AttachmentId) -> Result<()> {
        Ok(weir_api::store::create_private_dir(&self.dir.links(id))?)
    }

    pub fn has_pin_dir(&self, id: AttachmentId) -> bool {
        !matches!(self.dir.links(id).try_exists(), Ok(false))
    }

    /// Detaches an attachment's links, and frees its pins and map entries.
    pub fn forget(&mut self, id: AttachmentId) -> Result<()> {
        let dir = self.dir.links(id);
        let unpinned = match fs::read_dir(&dir) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            pins => (|| {
                pins?.try_for_each(|pin| hooks::unpin(&pin?.path()))?;
                fs::remove_dir(&dir)
            })(),
        };
        let freed = self.maps.slot(id).map_or(Ok(()), |slot| self.bonds.free(slot));
        let freed = freed.and_then(|()| self.maps.free(id));
        unpinned.with_context(|| format!("cannot remove {}", dir.display())).and(freed)
    }
}
