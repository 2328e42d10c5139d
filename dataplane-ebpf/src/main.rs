//! Weir's kernel programs. Each reads the packet, asks `weir_dataplane` what to
//! do, does it, and counts.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod bond;
mod maps;
mod shaping;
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
