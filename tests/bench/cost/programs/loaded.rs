//! Finding a node's programs, and the stubs through which packets reach them.

use std::fs;

use anyhow::{Context, Result};
use aya::{
    maps::MapInfo,
    programs::{ProgramInfo, loaded_programs},
};
use weir_dataplane::{bond, maps};
use weir_tests::node::Node;

/// A stub uses no others.
const STUB_MAPS: [&str; 3] = [maps::HOOKS, bond::XDP_HOOK, bond::XDP_MEMBER];

/// What uses this node's maps, oldest first.
pub struct Loaded {
    pub programs: Vec<ProgramInfo>,
    stubs: Vec<ProgramInfo>,
}

pub struct Stubs(Vec<ProgramInfo>);

#[derive(Clone, Copy)]
pub struct Stub<'a> {
    /// The program that it calls.
    pub program: &'static str,
    pub info: &'a ProgramInfo,
}

impl Loaded {
    pub fn find(node: &Node) -> Result<Self> {
        let id = |path| anyhow::Ok(MapInfo::from_pin(path)?.id());
        let ours = fs::read_dir(node.bpf_dir().maps())?.map(|pin| id(pin?.path()));
        let ours = ours.collect::<Result<Vec<_>>>()?;
        let of_stubs = STUB_MAPS.into_iter().map(|name| id(node.bpf_dir().map(name)));
        let of_stubs = of_stubs.collect::<Result<Vec<_>>>()?;
        let used = |program: &ProgramInfo| program.map_ids().ok().flatten().unwrap_or_default();
        let (stubs, programs) = (loaded_programs().filter_map(Result::ok))
            .filter(|program| used(program).iter().any(|id| ours.contains(id)))
            .partition(|program| used(program).iter().all(|id| of_stubs.contains(id)));
        Ok(Self { programs, stubs })
    }

    /// The stubs that the agent loads during `work`.
    pub fn stubs_of(node: &Node, work: impl FnOnce() -> Result<()>) -> Result<Stubs> {
        let newest = Self::find(node)?.stubs.last().map_or(0, ProgramInfo::id);
        work()?;
        let mut stubs = Self::find(node)?.stubs;
        stubs.retain(|stub| stub.id() > newest);
        Ok(Stubs(stubs))
    }
}

impl Stubs {
    /// A bond's members have one each, in the order of its links.
    pub fn nth(&self, program: &'static str, index: usize) -> Result<Stub<'_>> {
        let info = self.0.iter().filter(|stub| stub.name_as_str() == Some(program)).nth(index);
        Ok(Stub { program, info: info.with_context(|| format!("{program} has no stub {index}"))? })
    }
}

/// The program with this ID, with its statistics as they are now.
pub fn read_again(id: u32) -> Result<ProgramInfo> {
    let found = loaded_programs().filter_map(Result::ok).find(|program| program.id() == id);
    found.context("a program is gone")
}
