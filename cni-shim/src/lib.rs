//! Weir's CNI plugin: parses a call, writes the attachment record, wires the
//! interface and delegates IPAM. All that is eBPF is the agent's.

mod agent;
mod attach;
pub mod config;
mod detach;
pub mod env;
pub mod error;
mod ipam;
pub mod result;
pub mod verbs;
pub mod version;
