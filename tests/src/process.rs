//! Finding and running programs.

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Output, Stdio},
    thread,
};

use anyhow::{Context, Result, ensure};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::{sandbox, wait::eventually};

/// One of Weir's binaries, from the same build as the running program.
pub fn binary(name: &str) -> PathBuf {
    env::current_exe().unwrap_or_default().with_file_name(name)
}

/// `PATH`, and the system's tools even where a user's `PATH` lacks them.
pub fn search_path() -> OsString {
    let mut path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    path.push(":/usr/sbin:/sbin");
    path
}

pub fn which(tool: &str) -> Option<PathBuf> {
    env::split_paths(&search_path()).map(|dir| dir.join(tool)).find(|path| path.is_file())
}

pub trait CommandExt {
    /// Standard output. A failure is an error that quotes the command and all
    /// it printed.
    fn text(&mut self) -> Result<String>;

    /// Runs the command with `input` on standard input, whatever its status.
    fn feed(&mut self, input: &[u8]) -> Result<Output>;
}

impl CommandExt for Command {
    fn text(&mut self) -> Result<String> {
        let output = self.output().with_context(|| format!("run {self:?}"))?;
        let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{self:?}: {}: {stdout}{}", output.status, stderr.trim());
        Ok(stdout)
    }

    fn feed(&mut self, input: &[u8]) -> Result<Output> {
        self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = self.spawn().with_context(|| format!("run {self:?}"))?;
        let mut stdin = child.stdin.take().context("no standard input")?;
        thread::scope(|scope| {
            // A program may rightly stop reading early.
            scope.spawn(move || stdin.write_all(input).ok());
            Ok(child.wait_with_output()?)
        })
    }
}

/// A background process, killed when dropped. Its output goes to a log that is
/// printed if the case fails.
#[derive(Debug)]
pub struct Daemon {
    child: Child,
    log: PathBuf,
}

impl Daemon {
    /// Daemons of one name add to one log.
    pub fn spawn(name: &str, command: &mut Command) -> Result<Self> {
        let log = Self::log_path(name);
        let file = File::options().create(true).append(true).open(&log)?;
        command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file);
        let child = command.spawn().with_context(|| format!("run {command:?}"))?;
        Ok(Self { child, log })
    }

    pub fn log_path(name: &str) -> PathBuf {
        Path::new(sandbox::LOGS).join(format!("{name}.log"))
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(self.pid(), signal)?)
    }

    /// The exit status, once there is one.
    pub fn exited(&mut self) -> Result<Option<ExitStatus>> {
        Ok(self.child.try_wait()?)
    }

    pub fn wait(&mut self) -> Result<ExitStatus> {
        eventually("the process ends", || self.exited()?.context("it still runs"))
    }

    /// Sends SIGTERM and waits.
    pub fn stop(mut self) -> Result<ExitStatus> {
        self.signal(Signal::SIGTERM)?;
        self.wait()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // Both fail only if it has already ended.
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
