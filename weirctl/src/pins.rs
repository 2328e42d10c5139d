//! The pinned maps, for when the agent cannot be asked.

use anyhow::{Context, Result, bail};
use aya::maps::{Array, HashMap, Map, MapData};
use weir_api::{names::AttachmentId, paths::BpfDir};
use weir_dataplane::maps::{BYPASS, LAYOUT, LAYOUT_VERSION, OWNERS, Owner};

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
pub fn attachments(dir: &BpfDir) -> Result<Vec<AttachmentId>> {
    check_layout(dir)?;
    let map = Map::from_map_data(MapData::from_pin(dir.map(OWNERS))?)?;
    let owners: HashMap<_, u32, [u8; size_of::<Owner>()]> = map.try_into()?;
    let id = |bytes: &[u8]| AttachmentId(bytemuck::pod_read_unaligned::<Owner>(bytes).attachment);
    owners.iter().map(|entry| Ok(id(&entry?.1))).collect()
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
