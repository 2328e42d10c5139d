//! The few instructions that tell a program whose packet it has.
//!
//! A TC program cannot ask which namespace it runs in, ifindexes repeat across
//! pods, and verifying the real programs for each pod would slow every ADD. So
//! each hook gets a stub that holds the slot and tail-calls the real program.
//! An upgrade then swaps one entry of the program array for all pods at once.

use std::{
    io,
    mem::offset_of,
    os::fd::{AsRawFd, BorrowedFd, OwnedFd},
};

use aya_obj::generated::{BPF_PSEUDO_MAP_FD, bpf_insn, bpf_prog_type::BPF_PROG_TYPE_SCHED_CLS};
use weir_dataplane::maps::{Hook, Slot};

use super::sys;

pub const MOVE_IMMEDIATE: u8 = 0xb7;
pub const LOAD_IMMEDIATE_64: u8 = 0x18;
const LOAD_WORD: u8 = 0x61;
const STORE_WORD: u8 = 0x63;
pub const CALL: u8 = 0x85;
pub const EXIT: u8 = 0x95;
pub const TAIL_CALL: i32 = 12;
/// `TCX_NEXT`, and `TC_ACT_UNSPEC`.
const NEXT: i32 = -1;

/// The start of `struct __sk_buff`.
#[repr(C)]
struct Context {
    _before_priority: [u32; 8],
    priority: u32,
    _before_cb: [u32; 3],
    cb: [u32; 5],
    _hash: u32,
    tc_classid: u32,
}

pub fn instruction(code: u8, destination: u8, source: u8, off: i16, imm: i32) -> bpf_insn {
    let _bitfield_1 = bpf_insn::new_bitfield_1(destination, source);
    bpf_insn { code, _bitfield_align_1: [], _bitfield_1, off, imm }
}

/// Loads the stub that runs `hook` of the program array `hooks` for `slot`.
pub fn load(hooks: BorrowedFd<'_>, hook: Hook, slot: Slot) -> io::Result<OwnedFd> {
    let slot_offset = (offset_of!(Context, cb) + Slot::CB_INDEX * size_of::<u32>()) as i16;
    let code = [
        instruction(MOVE_IMMEDIATE, 2, 0, 0, slot.0 as i32),
        instruction(STORE_WORD, 1, 2, slot_offset, 0),
        instruction(LOAD_IMMEDIATE_64, 2, BPF_PSEUDO_MAP_FD as u8, 0, hooks.as_raw_fd()),
        instruction(0, 0, 0, 0, 0),
        instruction(MOVE_IMMEDIATE, 3, 0, 0, hook as i32),
        instruction(CALL, 0, 0, 0, TAIL_CALL),
        // Reached only if the array has no such program.
        instruction(MOVE_IMMEDIATE, 0, 0, 0, NEXT),
        instruction(EXIT, 0, 0, 0, 0),
    ];
    sys::load_program(BPF_PROG_TYPE_SCHED_CLS, hook.program(), &code)
}

pub const CLASS_PICKER: &str = "weir_class";

/// Loads a filter that picks the class whose minor number the packet's priority has.
pub fn load_class_picker() -> io::Result<OwnedFd> {
    let code = [
        instruction(LOAD_WORD, 2, 1, offset_of!(Context, priority) as i16, 0),
        // The kernel keeps the low 16 bits.
        instruction(STORE_WORD, 1, 2, offset_of!(Context, tc_classid) as i16, 0),
        instruction(MOVE_IMMEDIATE, 0, 0, 0, 0),
        instruction(EXIT, 0, 0, 0, 0),
    ];
    sys::load_program(BPF_PROG_TYPE_SCHED_CLS, CLASS_PICKER, &code)
}

/// Loads a program that does nothing, to probe with.
pub fn load_empty() -> io::Result<OwnedFd> {
    let code = [instruction(MOVE_IMMEDIATE, 0, 0, 0, NEXT), instruction(EXIT, 0, 0, 0, 0)];
    sys::load_program(BPF_PROG_TYPE_SCHED_CLS, "weir_probe", &code)
}
