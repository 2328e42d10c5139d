//! Weir's node agent. Its layers import one way only:
//!
//! `cli → daemon → {server, install} → k8s → controller → sharing → {attachment, bond} → status`
//!
//! The remaining modules are small helpers that any layer may use.

mod attachment;
mod bond;
pub mod cli;
mod controller;
mod daemon;
mod dirs;
mod install;
mod k8s;
mod lock;
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
mod resolver;
mod server;
mod sharing;
mod status;
mod supervisor;
mod sync;

/// For property tests: the same cases in every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(0x5745),
        failure_persistence: None,
        ..Default::default()
    }
}
