//! `cargo xtask bench`: Weir beside its peers, in one run on one machine.

mod apps;
mod budget;
mod cost;
mod failover;
mod kubernetes;
mod options;
mod plot;
mod report;
mod scale;
mod shaping;
mod sharing;
mod table;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{Parser, Subcommand};
use weir_tests::sandbox;

/// Measures Weir beside its peers, and fails if a target is missed
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench", after_help = XTASK_OPTIONS)]
struct Args {
    #[command(subcommand)]
    benchmark: Benchmark,
    /// Where to write the results
    #[arg(
        long,
        global = true,
        hide = true,
        env = "WEIR_BENCH_OUT",
        default_value = "target/bench"
    )]
    out: PathBuf,
}

const XTASK_OPTIONS: &str = "\
Every benchmark also takes:
      --kernel <KERNELS>  Any of host, 6.12 and 6.1 [default: host,6.12]
      --icount            Give the virtual machine one CPU, whose clock counts instructions
      --dev               Measure the dev build, which is quicker to make";

#[derive(Subcommand)]
enum Benchmark {
    /// Throughput by the second, latency under load, and UDP floods
    #[command(after_help = XTASK_OPTIONS)]
    Shaping(shaping::Args),
    /// Video, replies, incast, long paths, QUIC and more, beside a token bucket
    #[command(after_help = XTASK_OPTIONS)]
    Apps(apps::Args),
    /// Use, shares, settling times and latency on a shared link, beside none and one htb
    #[command(after_help = XTASK_OPTIONS)]
    Sharing(sharing::Args),
    /// The time added to a packet and to ADD, and each program's size and run time
    #[command(after_help = XTASK_OPTIONS)]
    Cost(cost::Args),
    /// The outage of a cut link or a dead path, and a bond's throughput
    #[command(after_help = XTASK_OPTIONS)]
    Failover(failover::Args),
    /// How soon an annotation takes effect, and the agent's memory. On the host only.
    Kubernetes(kubernetes::Args),
    /// A full node: costs, a storm of DELs, repairs, failover and leaks. On the host by default.
    Scale(scale::Args),
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    sandbox::enter()?;
    let report = match &args.benchmark {
        Benchmark::Apps(args) => apps::run(args),
        Benchmark::Cost(args) => cost::run(args),
        Benchmark::Failover(args) => failover::run(args),
        Benchmark::Kubernetes(args) => kubernetes::run(args),
        Benchmark::Scale(args) => scale::run(args),
        Benchmark::Shaping(args) => shaping::run(args),
        Benchmark::Sharing(args) => sharing::run(args),
    };
    report.inspect_err(|_| sandbox::print_logs())?.publish(&args.out)
}
