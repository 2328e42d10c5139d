//! Running the real `weir-agent` on a node.

use std::{
    fs,
    path::PathBuf,
    process::{Command, ExitStatus},
    sync::{MutexGuard, PoisonError},
};

use anyhow::{Context, Result, bail, ensure};
use nix::{
    sys::stat::Mode,
    unistd::{Pid, mkfifo},
};

use crate::{
    http,
    metrics::Metrics,
    node::Node,
    process::{Daemon, binary},
    release::Release,
    sandbox,
    wait::eventually,
};

/// The agent's default HTTP address, on the sandbox's own loopback.
pub const ADDRESS: &str = "127.0.0.1:9718";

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

    pub fn env(mut self, key: &str, value: &str) -> Self {
        self.0.env(key, value);
        self
    }
}

fn config_path() -> PathBuf {
    sandbox::scratch("config.yaml")
}

impl Node {
    /// Replaces the node config in one step. An agent reads it only if it
    /// started after the first call.
    pub fn write_config(&self, yaml: &str) -> Result<()> {
        let draft = sandbox::scratch("config.draft");
        fs::write(&draft, yaml)?;
        Ok(fs::rename(draft, config_path())?)
    }

    /// Starts the agent and waits until it is ready.
    pub fn start_agent(&self) -> Result<()> {
        self.start_agent_with(Agent::default())
    }

    pub fn start_agent_with(&self, agent: Agent) -> Result<()> {
        self.spawn_agent(agent)?;
        self.wait_until_ready()
    }

    /// Starts the agent and returns at once.
    pub fn spawn_agent(&self, mut agent: Agent) -> Result<()> {
        let mut slot = self.agent();
        ensure!(slot.is_none(), "the agent is already running");
        *slot = Some(Daemon::spawn("agent", &mut agent.0)?);
        Ok(())
    }

    /// The same, but `prepare` gets the process before the agent's first instruction.
    pub fn spawn_agent_paused<T>(
        &self,
        Agent(agent): Agent,
        prepare: impl FnOnce(Pid) -> Result<T>,
    ) -> Result<T> {
        let fifo = sandbox::scratch("agent-may-start");
        mkfifo(&fifo, Mode::S_IRWXU)?;
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", r#"read -r _ <"$0" && exec "$@""#]).arg(&fifo);
        shell.arg(agent.get_program()).args(agent.get_args()).env_clear();
        shell.envs(agent.get_envs().filter_map(|(key, value)| Some((key, value?))));
        self.spawn_agent(Agent(shell))?;
        let prepared = prepare(self.agent_pid()?)?;
        fs::write(&fifo, "\n")?;
        fs::remove_file(fifo)?;
        Ok(prepared)
    }

    pub fn wait_until_ready(&self) -> Result<()> {
        let exited = eventually("the agent is ready", || {
            match self.agent().as_mut().context("no agent was started")?.exited()? {
                None => http::get(ADDRESS, "/readyz")?.success().map(|_| None),
                exited => Ok(exited),
            }
        })?;
        if let Some(status) = exited {
            self.kill_agent();
            bail!("the agent ended before it was ready: {status}");
        }
        Ok(())
    }

    /// Sends SIGTERM and waits.
    pub fn stop_agent(&self) -> Result<ExitStatus> {
        self.agent().take().context("the agent is not running")?.stop()
    }

    /// Sends SIGKILL and waits.
    pub fn kill_agent(&self) {
        self.agent().take();
    }

    pub fn agent_pid(&self) -> Result<Pid> {
        Ok(self.agent().as_ref().context("the agent is not running")?.pid())
    }

    /// All that this node's agents have printed.
    pub fn agent_log(&self) -> String {
        fs::read_to_string(Daemon::log_path("agent")).unwrap_or_default()
    }

    pub fn metrics(&self) -> Result<Metrics> {
        Metrics::parse(http::get(ADDRESS, "/metrics")?.success()?)
    }

    fn agent(&self) -> MutexGuard<'_, Option<Daemon>> {
        self.agent.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
