//! The map layouts, and every per-packet decision as a function of state and
//! time. It compiles for the kernel and for the host, where it is tested.

#![no_std]
#![cfg_attr(target_arch = "bpf", feature(core_intrinsics), allow(internal_features))]

mod abi;
pub mod bond;
pub mod cell;
pub mod controls;
mod direction;
pub mod maps;
pub mod shaper;
pub mod sharing;
pub mod steering;
pub mod tcp;
pub mod time;
pub mod wire;

pub use self::direction::Direction;
