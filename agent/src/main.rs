//! `weir-agent`: the one owner of Weir's programs, maps and qdiscs on a node.

mod bond;
mod cli;
mod cluster;
mod config;
mod install;
mod janitor;
mod k8s;
mod kernel;
mod limits;
mod reconcile;
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
mod resolver;
mod run;
mod serve;
mod site;
mod sole;
mod sync;
mod telemetry;
mod view;

use std::{io::IsTerminal, process::ExitCode};

use clap::Parser;
use tracing_subscriber::EnvFilter;

use crate::cli::{Cli, Command};

fn main() -> ExitCode {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    resolver::use_built_in_sources();
    let cli = Cli::parse();
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(&cli.log))
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .init();
    let outcome = match cli.command {
        Command::Run(args) => run::run(args),
        Command::Install(args) => install::install(&args),
        Command::Uninstall(args) => install::uninstall::uninstall(&args),
        Command::Probe => kernel::Features::probe().map(|features| {
            println!("attaches by {}, paces with {}", features.attach, features.pacer);
        }),
        Command::Hook(hook) => install::hook::run(hook),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("weir-agent: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// For property tests: the same cases in every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(0x5745),
        failure_persistence: None,
        ..Default::default()
    }
}
