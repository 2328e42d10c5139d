//! Other releases' kernel programs, made by patching this one's, and a look at
//! which are running.

use std::{fs, ops::Range};

use aya::{
    maps::{Array, Map, MapData},
    programs::loaded_programs,
};
use aya_obj::{Object, generated::bpf_insn};
use weir_dataplane::maps::{self, Hook};
use weir_tests::{prelude::*, sandbox};

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../dataplane-ebpf/weir.bpf.o");

const MOVE_32: u8 = 0xb4;
const MOVE_64: u8 = 0xb7;
const EXIT: [u8; 8] = [0x95, 0, 0, 0, 0, 0, 0, 0];

/// Where the hook's instructions are in the object.
fn code_of(hook: Hook) -> Result<Range<usize>> {
    let object = Object::parse(OBJECT)?;
    let function = &object.functions[&object.programs[hook.program()].function_key()];
    let encode = |it: &bpf_insn| {
        let head = [it.code, it.src_reg() << 4 | it.dst_reg()];
        [&head[..], &it.off.to_le_bytes(), &it.imm.to_le_bytes()].concat()
    };
    let code: Vec<_> = function.instructions.iter().flat_map(encode).collect();
    let start = OBJECT.windows(code.len()).position(|it| it == code).context("no such code")?;
    Ok(start..start + code.len())
}

fn agent_with(name: &str, object: &[u8]) -> Result<Agent> {
    let path = sandbox::scratch(name);
    fs::write(&path, object)?;
    Ok(Agent::default().args(&format!("--programs {}", path.display())))
}

/// Other instructions with the same effect: a constant that is not negative is
/// the same in 32 bits as in 64.
pub fn next_release() -> Result<Agent> {
    let mut object = OBJECT.to_vec();
    for hook in Hook::ALL {
        let mut code = object[code_of(*hook)?].chunks_mut(8);
        let constant = code.find(|it| matches!(it[0], MOVE_32 | MOVE_64) && it[7] < 0x80);
        constant.context("the program loads no constant")?[0] ^= MOVE_32 ^ MOVE_64;
    }
    agent_with("next.o", &object)
}

/// The verifier passes every program but the last.
pub fn broken_release() -> Result<Agent> {
    let mut object = OBJECT.to_vec();
    let last = *Hook::ALL.last().context("no hooks")?;
    object[code_of(last)?][..8].copy_from_slice(&EXIT);
    agent_with("broken.o", &object)
}

/// A pinned map of `u32`s. A program array reads as its programs' IDs.
pub fn array(node: &Node, name: &str) -> Result<Array<MapData, u32>> {
    Ok(Map::Array(MapData::from_pin(node.bpf_dir().map(name))?).try_into()?)
}

/// The kernel's hash of the program on each hook.
pub fn running(node: &Node) -> Result<Vec<u64>> {
    let hooks = array(node, maps::HOOKS)?;
    let loaded: Vec<_> = loaded_programs().flatten().map(|it| (it.id(), it.tag())).collect();
    let tag = |hook: &Hook| {
        let id = hooks.get(&(*hook as u32), 0)?;
        Ok(loaded.iter().find(|(found, _)| *found == id).context("no such program")?.1)
    };
    Hook::ALL.iter().map(tag).collect()
}
