//! One pod interface in the kernel. [`desired`] decides what it should have, and
//! [`apply`] takes the difference, for adding, repairing and removing alike.

pub mod apply;
pub mod audit;
pub mod desired;
pub mod drift;
pub mod escapes;
mod gso;
mod pacer;
mod resource;
pub mod search;
pub mod siblings;
pub mod takeover;
