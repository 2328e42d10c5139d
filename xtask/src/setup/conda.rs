//! Programs that Debian lacks, from conda-forge.

use std::{path::PathBuf, process::Command};

use anyhow::{Context, Result};

use super::cache;
use crate::shell::{Run, step, which};

/// The prefix of the environment `name`, with the packages that `args` lists.
pub fn environment(name: &str, args: &[&str]) -> Result<PathBuf> {
    cache::entry(&format!("conda/{name}"), &args.join(" "), |prefix| {
        let client = client()?;
        step(format_args!("Installing {name} from conda-forge"));
        Command::new(client)
            .args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"])
            .arg("--prefix")
            .arg(prefix)
            .args(args)
            .text()
            .map(drop)
    })
}

fn client() -> Result<PathBuf> {
    ["micromamba", "mamba", "conda"].into_iter().find_map(which).context(
        "micromamba, mamba or conda is needed, and Debian packages none of them. micromamba is \
         one file to put on PATH: see \"Micromamba Installation\" in the Mamba manual",
    )
}
