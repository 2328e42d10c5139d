//! What can be done with the pins alone, with or without an agent.

use std::{fs, io, os::fd::AsFd, path::Path};

use anyhow::{Context, Result, bail};
use aya::maps::{Array, HashMap, Map, MapData};
use weir_api::paths::BpfDir;
use weir_dataplane::maps::{BYPASS, LAYOUT, LAYOUT_VERSION, OWNERS, Owner};

use crate::{
    map::{PodValue, open},
    sys,
};

pub struct BypassSwitch(Array<MapData, u32>);

impl BypassSwitch {
    pub fn open(dir: &BpfDir) -> Result<Self> {
        check_layout(dir)?;
        array(dir, BYPASS).map(Self)
    }

    pub fn is_on(&self) -> bool {
        self.0.get(&0, 0).is_ok_and(|value| value != 0)
    }

    pub fn set(&mut self, on: bool) -> Result<()> {
        self.0.set(0, u32::from(on), 0).context("cannot write the bypass map")
    }
}

/// The attachments that the agent has put in the kernel.
pub fn owners(dir: &BpfDir) -> Result<Vec<Owner>> {
    check_layout(dir)?;
    let owners: HashMap<_, u32, PodValue<Owner>> = open(dir, OWNERS)?;
    owners.iter().map(|entry| Ok(entry?.1.0)).collect()
}

/// In maps of another layout, the same bytes could mean anything.
fn check_layout(dir: &BpfDir) -> Result<()> {
    if matches!(dir.map(LAYOUT).try_exists(), Ok(false)) {
        bail!(
            "{} holds none of Weir's maps; if the agent used another folder, give it with \
                 --bpf-dir",
            dir.path().display()
        );
    }
    let layout = array(dir, LAYOUT)?.get(&0, 0)?;
    if layout != LAYOUT_VERSION {
        bail!(
            "the maps in {} have layout {layout}, and this weirctl knows {LAYOUT_VERSION}; use \
                 the weirctl that came with the agent",
            dir.path().display()
        );
    }
    Ok(())
}

fn array(dir: &BpfDir, name: &str) -> Result<Array<MapData, u32>> {
    let path = dir.map(name);
    let open = || anyhow::Ok(Map::from_map_data(MapData::from_pin(&path)?)?.try_into()?);
    open().with_context(|| format!("cannot open the map {}", path.display()))
}

/// Detaches and removes a pinned link, if there is one.
pub fn unpin(path: &Path) -> io::Result<()> {
    let Some(link) = sys::open_pin(path)? else { return Ok(()) };
    // Some kinds of link cannot be told to, and detach when their pin goes.
    let _ = sys::detach(link.as_fd());
    unless_gone(fs::remove_file(path))
}

/// Detaches every link in a folder and its subfolders, and removes the folder.
pub fn unpin_all(dir: &Path) -> io::Result<()> {
    let remove = || {
        for entry in fs::read_dir(dir)? {
            let path = entry?.path();
            if path.is_dir() { unpin_all(&path) } else { unpin(&path) }?;
        }
        fs::remove_dir(dir)
    };
    unless_gone(remove())
}

/// A DEL that has given up on the agent removes pins too.
pub(crate) fn unless_gone(removal: io::Result<()>) -> io::Result<()> {
    match removal {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}
