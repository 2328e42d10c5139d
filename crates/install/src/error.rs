//! Why an installation step failed.

use std::{
    io,
    path::{Path, PathBuf},
};

use weir_api::text::Quoted;

#[derive(Debug, thiserror::Error)]
pub enum InstallError {
    #[error("cannot {action} {path:?}: {cause}")]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("{dir:?} is read-only; name a writable folder that the container runtime reads")]
    ReadOnly { dir: PathBuf },
    #[error("{path:?} is a directory, where the plugin's file should be; remove it")]
    Directory { path: PathBuf },
    #[error("{path:?} does not run as a CNI plugin: {cause}")]
    Broken { path: PathBuf, cause: String },
    #[error("cannot use {path:?}: {cause}")]
    Config { path: PathBuf, cause: ConfigError },
    #[error(
        "Multus's {path:?} embeds the network {}, which has no config of its own beside it; \
         add Weir's entry to that network's plugins",
        Quoted(.network)
    )]
    Embedded { path: PathBuf, network: String },
    #[error("another program kept writing {path:?} while Weir was editing it")]
    Contended { path: PathBuf },
}

impl InstallError {
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause }
    }

    /// Like [`Self::io`], for a change to the folder `dir`.
    pub(crate) fn writing(dir: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| match cause.kind() {
            io::ErrorKind::ReadOnlyFilesystem => Self::ReadOnly { dir: dir.to_owned() },
            _ => Self::io("write to", dir)(cause),
        }
    }

    pub(crate) fn config(path: &Path) -> impl FnOnce(ConfigError) -> Self {
        move |cause| Self::Config { path: path.to_owned(), cause }
    }
}

/// What is wrong with a network config's text.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("it is not a valid network config: {0}")]
    Json(#[from] serde_json::Error),
    #[error("it has no {0:?}")]
    Missing(&'static str),
    #[error("its cniVersion is {}; Weir chains in 0.3.0 to 1.1.0", Quoted(.0))]
    CniVersion(String),
    #[error("its loadOnlyInlinedPlugins is {}, and not true or false", Quoted(.0))]
    InlinedOnly(String),
    #[error("its name is not UTF-8")]
    FileName,
    #[error("Weir's entry in it has format version {0}, which a later release wrote")]
    EntryVersion(u32),
}
