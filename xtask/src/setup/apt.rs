//! Packages of the machine's distribution.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result};

use crate::shell::{Run, as_root, step, which};

/// Installs those of `packages` that are missing.
pub fn install(packages: &[&str]) -> Result<()> {
    if which("dpkg-query").is_none() {
        eprintln!("This is not Debian or Ubuntu; assuming the likes of: {}", packages.join(" "));
        return Ok(());
    }
    let known =
        Command::new("dpkg-query").args(["-Wf", "${db:Status-Status} ${Package}\n"]).text()?;
    let installed: Vec<_> =
        known.lines().filter_map(|line| line.strip_prefix("installed ")).collect();
    let missing: Vec<_> =
        packages.iter().copied().filter(|name| !installed.contains(name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    step(format_args!("Installing {}", missing.join(" ")));
    update();
    let mut install = apt_get();
    install.args(["install", "--yes", "--no-install-recommends"]).args(&missing);
    install.text().map(drop).context("install packages")
}

pub fn update() {
    // One broken source of a third party must not stop the others being used.
    if let Err(error) = apt_get().arg("update").text() {
        eprintln!("warning: {error}");
    }
}

fn apt_get() -> Command {
    let mut command = as_root("apt-get", &[("DEBIAN_FRONTEND", "noninteractive".to_owned())]);
    command.args(["-qq", "-o", "DPkg::Lock::Timeout=300"]);
    command
}

/// Puts the files of `package` under `dir`, without installing it. `options`
/// go to `apt-get`.
pub fn unpack(package: &str, options: &[String], dir: &Path) -> Result<()> {
    unpack_all(&[package], options, dir)
}

/// The same for `packages`, and for all that they need and the machine lacks.
pub fn unpack_with_dependencies(packages: &[&str], dir: &Path) -> Result<()> {
    let plan = Command::new("apt-get")
        .args(["install", "--simulate", "--reinstall", "--no-install-recommends"])
        .args(packages)
        .text()?;
    let needed = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
    unpack_all(&needed.collect::<Vec<_>>(), &[], dir)
}

fn unpack_all(packages: &[&str], options: &[String], dir: &Path) -> Result<()> {
    fs::create_dir_all(dir)?;
    let download = tempfile::tempdir_in(dir)?;
    Command::new("apt-get")
        .args(options)
        .arg("download")
        .args(packages)
        .current_dir(&download)
        .text()?;
    for file in fs::read_dir(&download)? {
        Command::new("dpkg-deb").arg("--extract").arg(file?.path()).arg(dir).text()?;
    }
    Ok(())
}
