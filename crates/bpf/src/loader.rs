//! Loading the programs against the pinned maps.

use std::{
    borrow::Cow,
    fs,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Array, MapData, MapInfo, ProgramArray},
    programs::{Program, ProgramFd, SchedClassifier, Xdp},
};
use aya_obj::{Object, maps::PinningType};
use nix::{
    mount::{MsFlags, mount},
    sys::statfs::{BPF_FS_MAGIC, statfs},
};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};
use tracing::{Level, warn};
use weir_api::{paths::BpfDir, status::AttachMethod, store};
use weir_dataplane::{
    bond,
    maps::{self, Hook, LAYOUT_VERSION},
};

use crate::map::open;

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

    let (mut ebpf, programs) = verify(&object, &dir.maps(), attach)?;
    programs.swap_in(&mut ebpf)?;
    layout(dir)?.set(0, LAYOUT_VERSION, 0)?;
    Ok(ebpf)
}

/// Has the kernel verify the built-in programs, against maps in a file system
/// that is mounted nowhere. Nothing stays behind.
pub fn verify_built_in(attach: AttachMethod) -> Result<()> {
    let mount = || {
        let context = fsopen("bpf", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_create(&context)?;
        fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
    };
    let root = mount().context("cannot mount a BPF file system")?;
    let pins = PathBuf::from(format!("/proc/self/fd/{}", root.as_raw_fd()));
    verify(OBJECT, &pins, attach).map(drop)
}

/// Every program that handles packets, verified and not yet running.
struct Programs {
    tc: Vec<(Hook, ProgramFd)>,
    xdp: ProgramFd,
}

impl Programs {
    fn swap_in(&self, ebpf: &mut Ebpf) -> Result<()> {
        let xdp = ebpf.map_mut(bond::XDP_HOOK).context("the object has no XDP array")?;
        ProgramArray::try_from(xdp)?.set(0, &self.xdp, 0)?;
        let hooks = ebpf.map_mut(maps::HOOKS).context("the object has no program array")?;
        let mut hooks = ProgramArray::try_from(hooks)?;
        // Last hook first, so that no program meets a tag that it does not know.
        for (hook, program) in self.tc.iter().rev() {
            hooks.set(*hook as u32, program, 0)?;
        }
        Ok(())
    }
}

/// Opens the maps that are pinned in `pins`, and makes the rest there.
fn verify(object: &[u8], pins: &Path, attach: AttachMethod) -> Result<(Ebpf, Programs)> {
    let log_drops = u32::from(tracing::enabled!(target: maps::LOG_TARGET, Level::DEBUG));
    let ifb_by_action = u32::from(attach == AttachMethod::Clsact);
    let mut ebpf = EbpfLoader::new()
        .default_map_pin_directory(pins)
        .override_global(maps::LOG_DROPS, &log_drops, true)
        .override_global(maps::IFB_BY_ACTION, &ifb_by_action, true)
        .load(object)
        .context("cannot create the maps")?;

    let mut tc = Vec::new();
    for hook in Hook::ALL {
        let program: &mut SchedClassifier = find(&mut ebpf, hook.program())?.try_into()?;
        program.load().with_context(|| refusal(hook.program()))?;
        tc.push((*hook, program.fd()?.try_clone()?));
    }
    let program: &mut Xdp = find(&mut ebpf, bond::XDP_PROGRAM)?.try_into()?;
    program.load().with_context(|| refusal(bond::XDP_PROGRAM))?;
    let xdp = program.fd()?.try_clone()?;
    Ok((ebpf, Programs { tc, xdp }))
}

fn find<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut Program> {
    ebpf.program_mut(name).with_context(|| format!("the object has no program {name}"))
}

fn refusal(name: &str) -> String {
    format!("the kernel refuses the program {name}")
}

fn layout(dir: &BpfDir) -> Result<Array<MapData, u32>> {
    open(dir, maps::LAYOUT)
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
