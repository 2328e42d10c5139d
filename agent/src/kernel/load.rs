//! Loading the programs against the pinned maps.

use std::{borrow::Cow, fs, path::Path};

use anyhow::{Context, Result, bail, ensure};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Array, Map, MapData, MapInfo, ProgramArray},
    programs::SchedClassifier,
};
use aya_obj::{Object, maps::PinningType};
use nix::{
    mount::{MsFlags, mount},
    sys::statfs::{BPF_FS_MAGIC, statfs},
};
use tracing::{Level, warn};
use weir_api::{paths::BpfDir, status::AttachMethod, store};
use weir_dataplane::{
    bond,
    maps::{self, Hook, LAYOUT_VERSION},
};

use super::sys;

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../dataplane-ebpf/weir.bpf.o");
const USUAL_MOUNT: &str = "/sys/fs/bpf";

/// Makes the folder, mounting a BPF file system first if none is there.
pub fn prepare_bpf_dir(dir: &BpfDir) -> Result<()> {
    let path = std::path::absolute(dir.path())?;
    let nearest = path.ancestors().find_map(|ancestor| statfs(ancestor).ok());
    if nearest.is_none_or(|stats| stats.filesystem_type() != BPF_FS_MAGIC) {
        let target = if path.starts_with(USUAL_MOUNT) { Path::new(USUAL_MOUNT) } else { &path };
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
        store::create_private_dir(target)
            .and_then(|()| Ok(mount(Some("bpf"), target, Some("bpf"), flags, Some("mode=700"))?))
            .with_context(|| format!("cannot mount a BPF file system at {}", target.display()))?;
        warn!(
            path = %target.display(),
            "mounted a BPF file system; if the host does not see this mount, limits end with the agent"
        );
    }
    [dir.maps(), dir.all_links()].iter().try_for_each(|path| {
        store::create_private_dir(path).with_context(|| format!("cannot create {}", path.display()))
    })
}

pub fn load(dir: &BpfDir, object: Option<&Path>, attach: AttachMethod) -> Result<Ebpf> {
    let object = match object {
        Some(path) => {
            Cow::Owned(fs::read(path).with_context(|| format!("cannot read {}", path.display()))?)
        }
        None => Cow::Borrowed(OBJECT),
    };
    let definitions = Object::parse(&object).context("cannot parse the kernel programs")?;
    check_pinned_maps(dir, &definitions).with_context(|| {
        format!("the state pinned in {} is not of a layout that this release knows, and is left running", dir.path().display())
    })?;

    // The level is a constant to the verifier, which removes what it turns off.
    let is_logging = tracing::enabled!(target: "weir_ebpf", Level::DEBUG);
    let level = if is_logging { aya_log::Level::Debug as u8 } else { 0 };
    let ifb_by_action = u32::from(attach == AttachMethod::Clsact);
    let mut ebpf = EbpfLoader::new()
        .default_map_pin_directory(dir.maps())
        .override_global(aya_log::LEVEL, &level, true)
        .override_global(maps::IFB_BY_ACTION, &ifb_by_action, true)
        .load(&object)
        .context("cannot create the maps")?;
    sys::release_free_memory();
    layout(dir)?.set(0, LAYOUT_VERSION, 0)?;
    swap_in(&mut ebpf)?;
    Ok(ebpf)
}

/// The verifier must pass every program before the first is swapped.
fn swap_in(ebpf: &mut Ebpf) -> Result<()> {
    let mut programs = Vec::new();
    for hook in Hook::ALL {
        let name = hook.program();
        let program =
            ebpf.program_mut(name).with_context(|| format!("the object has no program {name}"))?;
        let program: &mut SchedClassifier = program.try_into()?;
        program.load().with_context(|| format!("the kernel refuses the program {name}"))?;
        programs.push((*hook as u32, program.fd()?.try_clone()?));
    }
    let xdp = super::bond::verify_xdp(ebpf)?;
    let xdp_hook = ebpf.map_mut(bond::XDP_HOOK).context("the object has no XDP array")?;
    ProgramArray::try_from(xdp_hook)?.set(0, &xdp, 0)?;
    let mut hooks = ProgramArray::try_from(
        ebpf.map_mut(maps::HOOKS).context("the object has no program array")?,
    )?;
    // Last hook first, so that no program meets a tag that it does not know.
    programs.iter().rev().try_for_each(|(index, program)| Ok(hooks.set(*index, program, 0)?))
}

fn layout(dir: &BpfDir) -> Result<Array<MapData, u32>> {
    Ok(Map::from_map_data(MapData::from_pin(dir.map(maps::LAYOUT))?)?.try_into()?)
}

/// aya reuses a pinned map without looking at it.
fn check_pinned_maps(dir: &BpfDir, definitions: &Object) -> Result<()> {
    if dir.map(maps::LAYOUT).exists() {
        // Zero is what an agent leaves that is killed in its first start.
        match layout(dir)?.get(&0, 0)? {
            0 | LAYOUT_VERSION => {}
            other => bail!("it has layout version {other}, not {LAYOUT_VERSION}"),
        }
    }
    for (name, wanted) in &definitions.maps {
        if wanted.pinning() != PinningType::ByName || !dir.map(name).exists() {
            continue;
        }
        let found = MapInfo::from_pin(dir.map(name))
            .with_context(|| format!("cannot open the map {name}"))?;
        let found =
            [found.map_type()? as u32, found.key_size(), found.value_size(), found.max_entries()];
        let wanted =
            [wanted.map_type(), wanted.key_size(), wanted.value_size(), wanted.max_entries()];
        ensure!(
            found == wanted,
            "the map {name} has type, key size, value size and entries {found:?}, not {wanted:?}"
        );
    }
    Ok(())
}
