//! A read-only look at a node's network config.

use std::path::{Path, PathBuf};

use crate::{
    InstallError, PLUGIN, STOCK_SHAPER,
    conf_dir::{self, Config},
    json::{Entry, entries},
};

/// The config that the runtime uses for new pods.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ActiveConfig {
    pub path: PathBuf,
    pub plugins: Vec<Plugin>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Plugin {
    /// Its `type`.
    pub kind: String,
    /// Whether the runtime passes it the pod's standard limits.
    pub bandwidth_capability: bool,
}

impl ActiveConfig {
    pub fn weir(&self) -> Option<&Plugin> {
        self.plugins.iter().find(|plugin| plugin.kind == PLUGIN)
    }

    pub fn stock_shaper(&self) -> Option<&Plugin> {
        self.plugins.iter().find(|plugin| plugin.kind == STOCK_SHAPER)
    }

    pub fn is_multus(&self) -> bool {
        self.plugins.iter().any(|plugin| matches!(&*plugin.kind, "multus" | "multus-shim"))
    }
}

/// `None` if the folder has no config.
pub fn inspect(conf_dir: &Path) -> Result<Option<ActiveConfig>, InstallError> {
    conf_dir::configs(conf_dir)?.first().map(|path| read(path)).transpose()
}

pub(crate) fn read(path: &Path) -> Result<ActiveConfig, InstallError> {
    let describe = |entry: &Entry| Plugin {
        kind: entry.kind(),
        bandwidth_capability: entry.capabilities().get("bandwidth") == Some(&true.into()),
    };
    let text = Config::read(path)?.text;
    let plugins = if conf_dir::is_list(path) {
        entries(&text).map(|chain| chain.iter().map(describe).collect())
    } else {
        Entry::lone(&text).map(|entry| vec![describe(&entry)])
    };
    Ok(ActiveConfig {
        path: path.to_owned(),
        plugins: plugins.map_err(InstallError::config(path))?,
    })
}
