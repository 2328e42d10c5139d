//! Reaching the agent, and saying what to do when that fails.

use std::{io::ErrorKind, path::PathBuf, time::Duration};

use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;
use weir_api::{
    client::{self, ClientError},
    paths::{self, BpfDir, RunDir},
    protocol::Request,
    store::{self, AgentDirs},
};

/// Far above any healthy answer, even on a node that is short of CPU.
const TIMEOUT: Duration = Duration::from_secs(15);

pub struct Agent {
    pub run_dir: RunDir,
    bpf_dir: Option<PathBuf>,
}

impl Agent {
    pub fn new(run_dir: RunDir, bpf_dir: Option<PathBuf>) -> Self {
        Self { run_dir, bpf_dir }
    }

    pub fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        client::call(&self.run_dir, request, TIMEOUT).map_err(explain)
    }

    /// The folders that the agent last announced.
    pub fn dirs(&self) -> Option<AgentDirs> {
        store::load(&self.run_dir.agent_dirs()).ok().flatten()
    }

    pub fn bpf_dir(&self) -> BpfDir {
        let known = self.bpf_dir.clone().or_else(|| Some(self.dirs()?.bpf_dir));
        BpfDir(known.unwrap_or_else(|| paths::DEFAULT_BPF_DIR.into()))
    }
}

/// Adds the next step to an error.
pub fn explain(error: ClientError) -> anyhow::Error {
    let ClientError::Unreachable { cause, .. } = &error else { return error.into() };
    let advice = match cause.kind() {
        ErrorKind::PermissionDenied => "only root may use it, so try sudo",
        ErrorKind::NotFound => "start the agent, or give its run dir with --run-dir",
        ErrorKind::TimedOut => {
            "restart the agent; limits stay in force, and `weirctl bypass on` lifts them without it"
        }
        _ => "start the agent; limits stay in force, and `weirctl bypass on` lifts them without it",
    };
    anyhow!("{error}; {advice}")
}
