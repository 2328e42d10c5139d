//! `weir-agent`, Weir's node agent.

use std::process::ExitCode;

use clap::Parser;
use weir_agent::cli::Cli;

fn main() -> ExitCode {
    match Cli::parse().execute() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("weir-agent: {error:#}");
            ExitCode::FAILURE
        }
    }
}
