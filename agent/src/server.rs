//! The two ways to reach the agent: a root-only socket, and read-only HTTP.

mod connections;
pub mod http;
mod metrics;
pub mod service;
pub mod socket;
