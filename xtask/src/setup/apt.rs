//! Packages of the machine's distribution.

use std::process::Command;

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
    let apt = |args: &str| {
        let mut command = as_root("apt-get", &[("DEBIAN_FRONTEND", "noninteractive".to_owned())]);
        command.args(["-qq", "-o", "DPkg::Lock::Timeout=300"]).args(args.split(' '));
        command
    };
    // One broken source of a third party must not stop the others being used.
    if let Err(error) = apt("update").text() {
        eprintln!("warning: {error}");
    }
    apt("install --yes --no-install-recommends")
        .args(&missing)
        .text()
        .context("install packages")?;
    Ok(())
}
