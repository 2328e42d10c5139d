//! The command line.

use std::io::IsTerminal;

use anyhow::Result;
use clap::{Parser, Subcommand};
use tracing_subscriber::EnvFilter;
use weir_bpf::Features;

use crate::{
    daemon::{self, RunArgs},
    install::{self, InstallArgs, helm_hook::Hook, uninstall::UninstallArgs},
};

/// Weir's node agent: shapes, counts and fails over pod traffic in eBPF.
#[derive(Debug, Parser)]
#[command(name = "weir-agent", version, after_help = "Example:\n  weir-agent run")]
pub struct Cli {
    /// What to log, such as `debug`, or `info,weir_ebpf=debug` for the kernel programs' drops
    #[arg(long, env = "WEIR_LOG", default_value = "info", global = true, value_name = "FILTER")]
    log: String,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Serve this node until stopped. Traffic and limits carry on without the agent.
    #[command(after_help = "Example:\n  weir-agent run --config /etc/weir/config.yaml")]
    Run(RunArgs),
    /// Put the plugin on this node, and chain it behind the primary CNI
    #[command(after_help = "Example:\n  weir-agent install --cni-conf-dir /etc/cni/net.d")]
    Install(InstallArgs),
    /// Restore the CNI config, and free running pods of Weir's programs and qdiscs
    #[command(after_help = "Example:\n  weir-agent uninstall --check")]
    Uninstall(UninstallArgs),
    /// Try Weir's programs on this kernel without changing anything, and say which features they would use
    #[command(after_help = "Example:\n  weir-agent probe")]
    Probe,
    /// For the Helm chart's hooks
    #[command(subcommand, hide = true)]
    Hook(Hook),
}

impl Cli {
    pub fn execute(self) -> Result<()> {
        #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
        crate::resolver::use_built_in_sources();
        tracing_subscriber::fmt()
            .with_env_filter(EnvFilter::new(&self.log))
            .with_writer(std::io::stderr)
            .with_ansi(std::io::stderr().is_terminal())
            .init();
        match self.command {
            Command::Run(args) => daemon::run(args),
            Command::Install(args) => install::install(&args),
            Command::Uninstall(args) => install::uninstall::uninstall(&args),
            Command::Probe => Features::probe().map(|features| {
                println!("attaches by {}, paces with {}", features.attach, features.pacer);
            }),
            Command::Hook(hook) => install::helm_hook::run(hook),
        }
    }
}
