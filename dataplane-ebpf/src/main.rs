//! Weir's kernel programs. Each reads the packet, asks `weir_dataplane` what to
//! do, does it, and counts.
//!
//! The verifier walks an ordinary function again for each path that leads to it, and the shaper
//! has too many paths for that. So its large steps are `extern "C"` functions with a global name,
//! each of which is verified once. Those take only numbers, the context and pointers to plain
//! memory, and return a number. A chain of calls has 512 bytes of stack in all, so the programs call
//! those steps one after the other, and not one from another.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod bond;
mod controls;
mod maps;
mod peers;
mod queueing;
mod shaping;
mod sharing;
mod skb;
mod steering;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses a program that can reach this.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
