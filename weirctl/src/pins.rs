//! The pinned bypass switch, for when the agent cannot be asked.

use anyhow::{Context, Result, bail};
use aya::maps::{Array, Map, MapData};
use weir_api::paths::BpfDir;
use weir_dataplane::maps::{BYPASS, LAYOUT, LAYOUT_VERSION};

pub struct BypassSwitch(Array<MapData, u32>);

impl BypassSwitch {
    /// Refuses maps of another layout, where the same write could mean anything.
    pub fn open(dir: &BpfDir) -> Result<Self> {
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
        array(dir, BYPASS).map(Self)
    }

    pub fn set(&mut self, on: bool) -> Result<()> {
        self.0.set(0, u32::from(on), 0).context("cannot write the bypass map")
    }
}

fn array(dir: &BpfDir, name: &str) -> Result<Array<MapData, u32>> {
    let path = dir.map(name);
    let open = || anyhow::Ok(Map::from_map_data(MapData::from_pin(&path)?)?.try_into()?);
    open().with_context(|| format!("cannot open the map {}", path.display()))
}
