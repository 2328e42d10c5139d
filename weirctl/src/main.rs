//! `weirctl`: the operator's view of Weir on one node.

mod agent;
mod commands;
mod doctor;

use std::{path::PathBuf, process::ExitCode};

use clap::Parser;
use weir_api::paths::{self, RunDir};
use weir_view::output::{Format, Output};

use crate::{agent::Agent, commands::Command};

/// Shows and changes pods' bandwidth limits and bonds on this node.
#[derive(Debug, Parser)]
#[command(name = "weirctl", version, after_help = "Example:\n  weirctl top --sort-by use")]
struct Cli {
    /// How to print the result
    #[arg(short, long, global = true, value_enum, ignore_case = true, default_value_t)]
    output: Format,
    /// The agent's folder for its socket and the attachment records
    #[arg(
        long,
        global = true,
        env = "WEIR_RUN_DIR",
        default_value = paths::DEFAULT_RUN_DIR,
        value_name = "DIR"
    )]
    run_dir: PathBuf,
    /// The agent's folder of pinned maps, for when it is down [default: the one it last used]
    #[arg(long, global = true, env = "WEIR_BPF_DIR", value_name = "DIR")]
    bpf_dir: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

/// What every command works with.
pub struct Context {
    pub agent: Agent,
    pub out: Output,
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let context =
        Context { agent: Agent::new(RunDir(cli.run_dir), cli.bpf_dir), out: Output(cli.output) };
    cli.command.run(&context).unwrap_or_else(|error| context.out.fail("weirctl", &error))
}
