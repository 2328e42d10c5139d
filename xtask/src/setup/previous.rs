//! The previous release, built from this repository's history, for the tests of upgrades.

use std::{fs, path::PathBuf, process::Command};

use anyhow::Result;

use crate::{
    rig::PROGRAMS,
    setup::cache,
    shell::{Run, cargo, git, step},
};

const COMMIT: &str = "3dade96d2661767e6c550b0d683da6d14af0d2b1";

/// The folder with its programs, or `None` if the checkout lacks the commit.
pub fn programs() -> Result<Option<PathBuf>> {
    let name = format!("release-{}", &COMMIT[..7]);
    let is_in_history = git().args(["cat-file", "-e", COMMIT]).text().is_ok();
    if !is_in_history {
        return Ok(None);
    }
    let dir = cache::entry(&name, COMMIT, |dir| {
        step(format_args!("Building the previous release ({})", &COMMIT[..7]));
        let (source, archive) = (dir.join("source"), dir.join("source/source.tar"));
        fs::create_dir_all(&source)?;
        git().args(["archive", COMMIT, "--output"]).arg(&archive).run()?;
        Command::new("tar").arg("-xf").arg(&archive).current_dir(&source).run()?;
        // Not optimised, which would take several minutes more.
        cargo("build --locked --target-dir target").current_dir(&source).run()?;
        for program in PROGRAMS {
            fs::rename(source.join("target/debug").join(program), dir.join(program))?;
        }
        Ok(fs::remove_dir_all(source)?)
    })?;
    Ok(Some(dir))
}
