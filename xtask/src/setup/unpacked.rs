//! Packages that a case copies into its sandbox. Installing them on the machine
//! would enable services, or replace its init.

use std::{
    path::{Path, PathBuf},
    sync::Once,
};

use anyhow::Result;

use super::{apt, cache};
use crate::shell::step;

const FOLDER: &str = "unpacked";
/// Unlike runc, crun can run a container without cgroup controllers.
const SETS: [&[&str]; 2] = [&["podman", "crun"], &["systemd"]];

/// Returns a folder that has one for each set, named after its first package.
/// Where a set cannot be had, the cases that need it are skipped.
pub fn fetch() -> Result<PathBuf> {
    let update = Once::new();
    for packages in SETS {
        let name = packages[0];
        let unpack = |dir: &Path| {
            step(format_args!("Fetching {name}"));
            update.call_once(apt::update);
            apt::unpack_with_dependencies(packages, dir)
        };
        if let Err(error) = cache::entry(&format!("{FOLDER}/{name}"), &packages.join(" "), unpack) {
            eprintln!("warning: some tests will be skipped: {error:#}");
        }
    }
    Ok(cache::dir()?.join(FOLDER))
}
