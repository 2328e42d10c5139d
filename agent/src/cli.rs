//! The command line.

use std::{
    net::{AddrParseError, SocketAddr},
    path::PathBuf,
};

use clap::{Args, Parser, Subcommand};
use weir_api::paths::{self, BpfDir, RunDir};

use crate::install::{InstallArgs, hook::Hook, uninstall::UninstallArgs};

/// Weir's node agent: shapes, counts and fails over pod traffic in eBPF.
#[derive(Debug, Parser)]
#[command(name = "weir-agent", version)]
pub struct Cli {
    /// What to log, such as `debug`, or `info,weir_ebpf=debug` for the kernel programs' drops
    #[arg(long, env = "WEIR_LOG", default_value = "info", global = true, value_name = "FILTER")]
    pub log: String,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Serve this node until stopped. Traffic and limits carry on without the agent.
    Run(RunArgs),
    /// Put the plugin on this node, and chain it behind the primary CNI
    Install(InstallArgs),
    /// Restore the CNI config, and free running pods of Weir's programs and qdiscs
    Uninstall(UninstallArgs),
    /// Try the kernel's features in a throwaway namespace, and say which Weir would use
    Probe,
    /// For the Helm chart's hooks
    #[command(subcommand, hide = true)]
    Hook(Hook),
}

#[derive(Debug, Args)]
pub struct RunArgs {
    #[command(flatten)]
    pub dirs: Dirs,
    /// Where to serve /metrics, /healthz and /readyz
    #[arg(
        long,
        env = "WEIR_LISTEN",
        default_value = "127.0.0.1:9718",
        value_name = "ADDRESS:PORT",
        value_parser = parse_listen
    )]
    pub listen: SocketAddr,
    /// The node config, in YAML or JSON. It is read again when it changes.
    #[arg(long, env = "WEIR_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Load the kernel programs from this object, in place of the built-in one
    #[arg(long, env = "WEIR_PROGRAMS", value_name = "FILE")]
    pub programs: Option<PathBuf>,
    #[command(flatten)]
    pub kube: crate::k8s::KubeArgs,
}

/// Where the agent keeps its state.
#[derive(Debug, Clone, Args)]
pub struct Dirs {
    /// The folder for the socket and the attachment records
    #[arg(long, env = "WEIR_RUN_DIR", default_value = paths::DEFAULT_RUN_DIR, value_name = "DIR")]
    pub run_dir: PathBuf,
    /// The folder for what must survive a reboot
    #[arg(long, env = "WEIR_STATE_DIR", default_value = paths::DEFAULT_STATE_DIR, value_name = "DIR")]
    pub state_dir: PathBuf,
    /// The folder for pinned maps and links, on the host's BPF file system
    #[arg(long, env = "WEIR_BPF_DIR", default_value = paths::DEFAULT_BPF_DIR, value_name = "DIR")]
    pub bpf_dir: PathBuf,
}

impl Dirs {
    pub fn run(&self) -> RunDir {
        RunDir(self.run_dir.clone())
    }

    pub fn bpf(&self) -> BpfDir {
        BpfDir(self.bpf_dir.clone())
    }
}

/// Also takes an IPv6 address without brackets, which is how Kubernetes gives
/// the node's.
fn parse_listen(text: &str) -> Result<SocketAddr, AddrParseError> {
    text.parse().or_else(|error| match text.rsplit_once(':') {
        Some((address, port)) => format!("[{address}]:{port}").parse(),
        None => Err(error),
    })
}
