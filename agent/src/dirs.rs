//! The agent's folders.

use std::path::PathBuf;

use clap::Args;
use weir_api::paths::{self, BpfDir, RunDir};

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
    /// A folder of pods' network namespaces, besides /run/netns and /run/docker/netns; repeat
    /// it, or separate several with colons
    #[arg(long = "netns-dir", env = "WEIR_NETNS_DIR", value_delimiter = ':', value_name = "DIR")]
    pub netns_dirs: Vec<PathBuf>,
}

impl Dirs {
    pub fn run(&self) -> RunDir {
        RunDir(self.run_dir.clone())
    }

    pub fn bpf(&self) -> BpfDir {
        BpfDir(self.bpf_dir.clone())
    }
}
