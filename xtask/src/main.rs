//! Weir's development commands. Each installs what it needs.
//!
//! This crate has few dependencies and none on the agent: it must build
//! quickly, and while the kernel programs are out of date.

mod bench;
mod ebpf;
mod package;
mod rig;
mod setup;
mod shell;
mod test;
mod vm;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// Weir's development commands
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Show Weir beside the stock plugin, on a small node in namespaces
    Demo,
    /// Measure Weir beside its peers
    Bench(bench::Args),
    /// Run the lints and the tests, on this kernel and in virtual machines
    Test(test::Args),
    /// Run a command on another kernel, in QEMU
    Vm(vm::Args),
    /// Get every tool now; the other commands do so when they need one
    Setup,
    /// Rebuild the kernel programs' committed object
    Ebpf(ebpf::Args),
    /// Build the image, the chart, a .deb and a tarball, in target/dist
    Package(package::Args),
}

fn main() -> Result<ExitCode> {
    match Task::parse() {
        Task::Demo => bench::demo(),
        Task::Bench(args) => return bench::run(&args),
        Task::Test(args) => return test::run(&args),
        Task::Vm(args) => return vm::run(&args),
        Task::Setup => test::set_up(),
        Task::Ebpf(args) => ebpf::run(&args),
        Task::Package(args) => package::run(&args),
    }
    .map(|()| ExitCode::SUCCESS)
}
