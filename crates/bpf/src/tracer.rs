//! Attaching the programs that follow carrier changes. A node without bonds
//! never gets them, and a kernel may refuse them.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use aya::{
    Btf, Ebpf,
    maps::Array,
    programs::{FExit, links::FdLink},
};
use weir_api::paths::BpfDir;
use weir_dataplane::bond::{OFFSETS, Offsets, TRACERS};

use crate::{btf::Types, map::PodValue, pins::unpin, sys};

const KERNEL_TYPES: &str = "/sys/kernel/btf/vmlinux";
/// Where a link is pinned before it takes the old one's place.
const TEMP_PIN: &str = "next_tracer";

/// The tracing programs of this release, not yet loaded.
pub struct Tracer {
    ebpf: Ebpf,
    dir: BpfDir,
}

fn pin_path(dir: &BpfDir, function: &str) -> PathBuf {
    dir.path().join(function)
}

pub fn unpin_tracers(dir: &BpfDir) -> Result<()> {
    let mut names = TRACERS.iter().map(|(_, function)| *function).chain([TEMP_PIN]);
    names
        .try_for_each(|name| unpin(&pin_path(dir, name)))
        .context("cannot detach a tracing program")
}

impl Tracer {
    pub(crate) const fn new(ebpf: Ebpf, dir: BpfDir) -> Self {
        Self { ebpf, dir }
    }

    /// Whether an earlier agent's programs are running.
    pub fn is_attached(&self) -> bool {
        TRACERS.iter().all(|(_, function)| pin_path(&self.dir, function).exists())
    }

    /// Takes the place of any that are running. For a moment both run, and the
    /// second finds nothing left to change.
    pub fn attach(mut self) -> Result<()> {
        let attached = self.load_and_attach();
        drop(self);
        sys::release_free_memory();
        attached
    }

    fn load_and_attach(&mut self) -> Result<()> {
        let data = fs::read(KERNEL_TYPES).with_context(|| format!("cannot read {KERNEL_TYPES}"))?;
        let types = Types::parse(&data)?;
        let offsets = Offsets {
            device_ifindex: types.offset("net_device", "ifindex")?,
            device_net: types.offset("net_device", "nd_net")?,
            net_cookie: types.offset("net", "net_cookie")?,
        };
        let map = self.ebpf.map_mut(OFFSETS).context("the object has no map for offsets")?;
        Array::try_from(map)?.set(0, PodValue(offsets), 0)?;

        let btf = Btf::parse(&data, aya::Endianness::default())?;
        for (name, function) in TRACERS {
            let program = self.ebpf.program_mut(name).context("the object has no such program")?;
            let program: &mut FExit = program.try_into()?;
            program.load(function, &btf).with_context(|| format!("cannot load {name}"))?;
            let link = program.attach().with_context(|| format!("cannot attach {name}"))?;
            let temp = pin_path(&self.dir, TEMP_PIN);
            unpin(&temp)?;
            FdLink::from(program.take_link(link)?).pin(&temp)?;
            fs::rename(temp, pin_path(&self.dir, function))?;
        }
        Ok(())
    }
}
