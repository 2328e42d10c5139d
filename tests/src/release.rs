//! The two releases that the tests of upgrades mix.

use std::{env, path::PathBuf};

use anyhow::{Context, Result};

use crate::process;

/// The folder in which `cargo xtask` has built the previous release.
const PREVIOUS: &str = "WEIR_TEST_PREVIOUS_RELEASE";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Release {
    /// Needs [`crate::needs::Need::PreviousRelease`].
    Previous,
    /// This checkout.
    Current,
}

impl Release {
    pub fn binary(self, name: &str) -> Result<PathBuf> {
        match self {
            Self::Previous => {
                let dir = env::var_os(PREVIOUS).context(
                    "the previous release is built from Git's history, which this checkout lacks",
                )?;
                Ok(PathBuf::from(dir).join(name))
            }
            Self::Current => Ok(process::binary(name)),
        }
    }
}
