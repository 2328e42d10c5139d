//! Packages that `cargo xtask` has unpacked, and not installed on the machine.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{cluster::overlay, process::CommandExt};

const FOLDER: &str = "WEIR_TEST_UNPACKED";

/// The files of the package `name`, and of those that it needs.
pub fn dir(name: &str) -> Result<PathBuf> {
    (env::var_os(FOLDER).map(|folder| Path::new(&folder).join(name)))
        .filter(|dir| dir.join(".complete").exists())
        .with_context(|| format!("`cargo xtask` has not fetched {name}"))
}

/// Copies the package's programs and libraries into the sandbox's `/usr`.
pub fn install(name: &str) -> Result<()> {
    overlay("/usr")?;
    let root = dir(name)?;
    // Some packages still have files outside `/usr`, where the machine has only links into it.
    for (from, to) in [("usr", "/usr"), ("bin", "/usr/bin"), ("lib", "/usr/lib")] {
        if root.join(from).exists() {
            let mut copy = Command::new("cp");
            copy.args(["-RPT", "--remove-destination"]).arg(root.join(from)).arg(to).text()?;
        }
    }
    Ok(())
}
