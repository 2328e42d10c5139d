//! What a node should have, given its config and what Kubernetes says. Everything
//! here is pure: it reads no file and touches no link.

mod annotated;
pub mod cluster;
pub mod controls;
pub mod exemptions;
pub mod keys;
pub mod limits;
mod selection;
pub mod sharing;
pub mod uplinks;
mod values;
