//! The dependencies' licences, sources and duplicates, against `deny.toml`.

use std::{path::PathBuf, process::Command};

use anyhow::Result;

use crate::{
    setup::conda,
    shell::{Run, root},
};

/// Advisories are left out: their database needs the network, and changes under a commit.
const CHECK: [&str; 6] = ["check", "licenses", "sources", "bans", "--config", "deny.toml"];
/// The findings of an entry in `deny.toml` that nothing needs.
const UNUSED_ENTRIES: [&str; 3] = ["license-not-encountered", "unmatched-skip", "unnecessary-skip"];
/// Each workspace, and what an unused entry means there. The file is written for the first.
const WORKSPACES: [(&str, &str); 3] = [
    ("Cargo.toml", "--deny"),
    ("dataplane-ebpf/Cargo.toml", "--allow"),
    ("fuzz/Cargo.toml", "--allow"),
];

pub fn program() -> Result<PathBuf> {
    Ok(conda::environment("cargo-deny", &["cargo-deny=0.19"])?.join("bin/cargo-deny"))
}

pub fn check() -> Result<()> {
    let program = program()?;
    for (manifest, level) in WORKSPACES {
        let mut deny = Command::new(&program);
        deny.current_dir(root()).args(["--locked", "--workspace", "--manifest-path", manifest]);
        // Only the fuzz targets need the licence exception in `deny.toml`, so it may go unused.
        deny.args(CHECK).args(["--allow", "license-exception-not-encountered"]);
        for finding in UNUSED_ENTRIES {
            deny.args([level, finding]);
        }
        deny.run()?;
    }
    Ok(())
}
