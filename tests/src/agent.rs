//! The command line of the real `weir-agent`.

use std::{path::PathBuf, process::Command, time::Duration};

use anyhow::Result;

use crate::{
    process::binary,
    release::Release,
    sandbox,
    seccomp::{self, Missing},
};

/// The agent's default HTTP address, on the sandbox's own loopback.
pub const ADDRESS: &str = "127.0.0.1:9718";
/// Verifying the programs can take an emulated machine on a busy host over a minute.
pub const START_TIMEOUT: Duration = Duration::from_secs(150);

/// How to run the agent.
#[derive(Debug)]
pub struct Agent(pub Command);

impl Default for Agent {
    /// `weir-agent run`, with the node config if one has been written.
    fn default() -> Self {
        Self::new(binary("weir-agent"))
    }
}

impl Agent {
    fn new(program: PathBuf) -> Self {
        let mut command = Command::new(program);
        // Tests that run in a pod must not reach the cluster around them.
        command.arg("run").env_clear().env("NO_COLOR", "1").env("RUST_BACKTRACE", "1");
        command.envs(std::env::vars().filter(|(key, _)| key == "PATH" || key.ends_with("_LOG")));
        if config_path().exists() {
            command.arg("--config").arg(config_path());
        }
        Self(command)
    }

    /// As the default, of that release.
    pub fn of(release: Release) -> Result<Self> {
        Ok(Self::new(release.binary("weir-agent")?))
    }

    /// Adds `args`, split at spaces.
    pub fn args(mut self, args: &str) -> Self {
        self.0.args(args.split_whitespace());
        self
    }

    /// Has it attach as it would before 6.6, whatever the kernel.
    pub fn without_tcx(mut self) -> Self {
        seccomp::without(Missing::BpfLinks, &mut self.0);
        self
    }

    pub fn env(mut self, key: &str, value: &str) -> Self {
        self.0.env(key, value);
        self
    }
}

pub(crate) fn config_path() -> PathBuf {
    sandbox::scratch("config.yaml")
}
