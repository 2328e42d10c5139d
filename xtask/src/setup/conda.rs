//! Programs that Debian lacks, from conda-forge.

use std::{error::Error, fmt, path::PathBuf, process::Command};

use anyhow::Result;

use super::cache;
use crate::shell::{Run, step, which};

pub const HOW_TO_GET_A_CLIENT: &str = "Put micromamba, mamba or conda on PATH. micromamba is one \
    file: see \"Micromamba Installation\" in the Mamba manual";

/// The machine has no program that installs from conda-forge.
#[derive(Debug)]
struct NoClient;

impl fmt::Display for NoClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a tool from conda-forge is needed. {HOW_TO_GET_A_CLIENT}")
    }
}

impl Error for NoClient {}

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

/// `None` if `outcome` failed only because the machine has no client for conda-forge.
pub fn optional<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.is::<NoClient>() => Ok(None),
        Err(error) => Err(error),
    }
}

fn client() -> Result<PathBuf, NoClient> {
    ["micromamba", "mamba", "conda"].into_iter().find_map(which).ok_or(NoClient)
}

#[cfg(test)]
mod tests {
    use anyhow::{Context, anyhow};

    use super::*;

    #[test]
    fn only_the_lack_of_a_client_is_excused() {
        assert_eq!(optional(Ok(1)).unwrap(), Some(1));
        assert_eq!(optional::<()>(Err(NoClient).context("get a tool")).unwrap(), None);
        assert!(optional::<()>(Err(anyhow!("the download failed"))).is_err());
    }
}
