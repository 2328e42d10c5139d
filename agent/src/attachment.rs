//! One pod interface in the kernel. [`desired`] decides what it should have, and
//! [`apply`] takes the difference, for adding, repairing and removing alike.

pub mod apply;
pub mod desired;
pub mod drift;
mod gso;
mod pacer;
pub mod search;
pub mod takeover;
