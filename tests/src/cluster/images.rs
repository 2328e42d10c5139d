//! The images that the cluster starts with, made from the machine's own programs.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::json;

use super::file;
use crate::process::{CommandExt, which};

pub const PAUSE: &str = "localhost/pause:test";
/// BusyBox and iperf3. It runs an iperf3 server.
pub const TOOLS: &str = "localhost/tools:test";
/// Stands in for the public image that the examples name.
const BUSYBOX: &str = "busybox:stable";

/// The archives of the images, which differ only in their command.
pub fn create() -> Result<[PathBuf; 3]> {
    let root = file("rootfs");
    fs::create_dir_all(root.join("bin"))?;
    fs::create_dir(root.join("tmp"))?;
    for program in ["busybox", "iperf3"] {
        add_program(&root, program)?;
    }
    for applet in ["sh", "sleep", "ping", "ip", "cat", "httpd", "truncate", "wget"] {
        symlink("busybox", root.join("bin").join(applet))?;
    }
    tar("-cf layer.tar -C rootfs .")?;
    Ok([
        archive("pause", PAUSE, &["sleep", "2147483647"])?,
        archive("tools", TOOLS, &["iperf3", "--server"])?,
        archive("busybox", BUSYBOX, &["sh"])?,
    ])
}

fn add_program(root: &Path, name: &str) -> Result<()> {
    let program = which(name).with_context(|| format!("{name} is not installed"))?;
    fs::copy(&program, root.join("bin").join(name))?;
    // `ldd` fails for a static program, which needs nothing.
    let libraries = Command::new("ldd").arg(&program).text().unwrap_or_default();
    for library in libraries.split_whitespace().filter_map(|word| word.strip_prefix('/')) {
        let copy = root.join(library);
        fs::create_dir_all(copy.parent().unwrap_or(root))?;
        fs::copy(Path::new("/").join(library), copy)?;
    }
    Ok(())
}

fn archive(name: &str, tag: &str, command: &[&str]) -> Result<PathBuf> {
    let digest = Command::new("sha256sum").arg(file("layer.tar")).text()?;
    let config = json!({
        "os": "linux",
        "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
        "config": {"Cmd": command, "Env": ["PATH=/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", &digest[..64])]},
    });
    let manifest = json!([{"Config": "config.json", "RepoTags": [tag], "Layers": ["layer.tar"]}]);
    fs::write(file("config.json"), config.to_string())?;
    fs::write(file("manifest.json"), manifest.to_string())?;
    tar(&format!("-cf {name}.tar manifest.json config.json layer.tar"))?;
    Ok(file(&format!("{name}.tar")))
}

fn tar(args: &str) -> Result<()> {
    Command::new("tar").args(args.split(' ')).current_dir(file("")).text().map(drop)
}
