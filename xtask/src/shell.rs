//! Where things are, and running other programs.

use std::{
    env,
    ffi::OsStr,
    fmt::Display,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;

/// The checkout.
pub fn root() -> PathBuf {
    // `cargo run` sets it anew, which is right even if the checkout has moved.
    let xtask = env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    Path::new(&xtask).parent().map(Path::to_owned).unwrap_or_default()
}

/// Cargo's target folder, in which this program is `debug/xtask`.
pub fn target_dir() -> PathBuf {
    let exe = env::current_exe().ok();
    let dir = exe.as_deref().and_then(|exe| exe.ancestors().nth(2));
    dir.map_or_else(|| root().join("target"), Path::to_owned)
}

/// Says what is about to take time.
pub fn step(what: impl Display) {
    eprintln!("==> {what}");
}

/// `cargo` in the checkout, with `args` split at spaces.
pub fn cargo(args: &str) -> Command {
    let mut command = Command::new("cargo");
    command.args(args.split_whitespace()).current_dir(root());
    // Build scripts that watch these would run again, and rebuild what follows
    // them, at each change between `cargo xtask` and plain `cargo`.
    for (key, _) in env::vars_os() {
        let name = key.to_string_lossy();
        if name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") {
            command.env_remove(key);
        }
    }
    command
}

/// The same command, which then runs only when nothing else wants the processor.
pub fn at_lowest_priority(command: &Command) -> Command {
    let mut idle = Command::new("chrt");
    idle.args(["--idle", "0"])
        .arg(command.get_program())
        .args(command.get_args())
        .current_dir(root());
    for (key, value) in command.get_envs() {
        match value {
            Some(value) => idle.env(key, value),
            None => idle.env_remove(key),
        };
    }
    idle
}

/// `git` in the checkout.
pub fn git() -> Command {
    let mut command = Command::new("git");
    command.current_dir(root());
    command
}

/// `PATH`, and the system's tools even where a user's `PATH` lacks them.
pub fn search_path() -> String {
    format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default())
}

pub fn which(tool: &str) -> Option<PathBuf> {
    env::split_paths(&search_path()).map(|dir| dir.join(tool)).find(|path| path.is_file())
}

/// `program` as root, with `vars` set; sudo would drop them from [`Command::env`].
pub fn as_root(program: impl AsRef<OsStr>, vars: &[(&str, String)]) -> Command {
    let mut command = Command::new(if geteuid().is_root() { "setpriv" } else { "sudo" });
    if geteuid().is_root() {
        command.args(["--pdeathsig", "KILL"]);
    }
    command.arg("env").args(vars.iter().map(|(key, value)| format!("{key}={value}"))).arg(program);
    command
}

pub trait Run {
    /// Runs the command with its output shown. Failure is an error.
    fn run(&mut self) -> Result<()>;

    /// Returns what it printed, trimmed. Its errors show only if it fails.
    fn text(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("start {:?}", self.get_program()))?;
        ensure!(status.success(), "`{}` failed: {status}", line(self));
        Ok(())
    }

    fn text(&mut self) -> Result<String> {
        let output = (self.stdin(Stdio::null()).output())
            .with_context(|| format!("start {:?}", self.get_program()))?;
        let (status, errors) = (output.status, String::from_utf8_lossy(&output.stderr));
        ensure!(status.success(), "`{}` failed: {status}\n{errors}", line(self));
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }
}

fn line(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}
