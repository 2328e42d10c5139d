//! What a node should have, given its config and what Kubernetes says. Everything
//! here is pure: it reads no file and touches no link.

pub mod cluster;
pub mod limits;
pub mod uplinks;
