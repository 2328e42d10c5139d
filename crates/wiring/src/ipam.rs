//! Running a delegated IPAM plugin, with bounds on its time and its output.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{self, Read, Seek, Write},
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use nix::{
    sys::{
        memfd::{MFdFlags, memfd_create},
        signal::{Signal, killpg},
        statvfs::statvfs,
    },
    unistd::Pid,
};
use weir_api::{
    lease::{IpamPlugin, Lease, RootId},
    text::{Printable, Quoted},
};

pub const MAX_OUTPUT_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error("the IPAM plugin {program:?} {failure}")]
pub struct IpamError {
    pub program: PathBuf,
    pub failure: Failure,
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("cannot be run: {0}")]
    Io(#[from] io::Error),
    #[error("did not finish in {0} s (ipamTimeout), and was killed")]
    TimedOut(u32),
    #[error("wrote more than {MAX_OUTPUT_BYTES} bytes, and was killed")]
    Flooded,
    /// With a CNI error of its own.
    #[error("failed: {}", Printable(.message))]
    Refused { code: u32, message: String },
    #[error("ended with {status} and the output {}", Quoted(.output))]
    Crashed { status: ExitStatus, output: String },
}

/// This process's root folder.
pub fn own_root() -> RootId {
    let file_system = statvfs("/").map_or(0, |stats| stats.filesystem_id());
    RootId(file_system, fs::metadata("/").map_or(0, |root| root.ino()))
}

/// Runs a verb that is about one attachment, and returns the plugin's output.
pub fn call(lease: &Lease, verb: &str, netns: Option<&Path>) -> Result<Vec<u8>, IpamError> {
    let variables = [
        ("CNI_CONTAINERID", OsStr::new(lease.container_id.as_str())),
        ("CNI_IFNAME", OsStr::new(lease.interface.as_str())),
        ("CNI_NETNS", netns.map(Path::as_os_str).unwrap_or_default()),
    ];
    run(&lease.plugin, verb, &variables)
}

/// Runs any verb, with `variables` added to the environment.
pub fn run(
    plugin: &IpamPlugin,
    verb: &str,
    variables: &[(&str, &OsStr)],
) -> Result<Vec<u8>, IpamError> {
    let attempt = || {
        // Unlike a pipe, a file cannot block us, and is whole even if we die.
        let input = memfd_create("config", MFdFlags::MFD_CLOEXEC).map_err(io::Error::from)?;
        let mut input = File::from(input);
        input.write_all(plugin.config.as_bytes())?;
        input.rewind()?;
        let child = Command::new(&plugin.program)
            .envs([("CNI_COMMAND", verb), ("CNI_PATH", &plugin.cni_path)])
            .env("CNI_ARGS", &plugin.cni_args)
            .envs(variables.iter().copied())
            .stdin(input)
            .stdout(Stdio::piped())
            .process_group(0)
            .spawn()?;
        finish(child, plugin.timeout_seconds)
    };
    attempt().map_err(|failure| IpamError { program: plugin.program.clone(), failure })
}

fn finish(mut child: Child, timeout_seconds: u32) -> Result<Vec<u8>, Failure> {
    let group = Pid::from_raw(child.id() as i32);
    // The group may have ended by itself just now.
    let kill = move || _ = killpg(group, Signal::SIGKILL);
    let mut collect = move || {
        let mut output = Vec::new();
        let stdout = child.stdout.take().expect("it was piped");
        stdout.take(MAX_OUTPUT_BYTES + 1).read_to_end(&mut output)?;
        let flooded = output.len() as u64 > MAX_OUTPUT_BYTES;
        if flooded {
            kill();
        }
        match child.wait()? {
            _ if flooded => Err(Failure::Flooded),
            status if status.success() => Ok(output),
            status => Err(explain(status, &output)),
        }
    };
    let (sender, outcome) = mpsc::channel();
    thread::Builder::new().spawn(move || sender.send(collect())).inspect_err(|_| kill())?;
    outcome.recv_timeout(Duration::from_secs(timeout_seconds.into())).unwrap_or_else(|_| {
        kill();
        // It must be dead before its DEL starts, if it can die at all.
        let _ = outcome.recv_timeout(Duration::from_secs(1));
        Err(Failure::TimedOut(timeout_seconds))
    })
}

fn explain(status: ExitStatus, output: &[u8]) -> Failure {
    let error: serde_json::Value = serde_json::from_slice(output).unwrap_or_default();
    let code = error["code"].as_u64().and_then(|code| code.try_into().ok());
    match (code, error["msg"].as_str(), error["details"].as_str()) {
        (Some(code), Some(message), None | Some("")) => {
            Failure::Refused { code, message: message.to_owned() }
        }
        (Some(code), Some(message), Some(details)) => {
            Failure::Refused { code, message: format!("{message}; {details}") }
        }
        _ => Failure::Crashed { status, output: String::from_utf8_lossy(output).into_owned() },
    }
}
