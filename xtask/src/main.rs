//! Weir's development commands. Each installs what it needs.
//!
//! This crate has few dependencies and none on the agent: it must build
//! quickly, and while the kernel programs are out of date.

mod ebpf;
mod setup;
mod shell;

use anyhow::Result;
use clap::Parser;

/// Weir's development commands
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Rebuild the kernel programs' committed object
    Ebpf(ebpf::Args),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Ebpf(args) => ebpf::run(&args),
    }
}
