//! A read-only look at a node's network config.

use std::path::{Path, PathBuf};

use serde_json::value::RawValue;
use weir_api::json::{MAX_DEPTH, Object};

use crate::{
    ConfigError, InstallError, PLUGIN, conf_dir,
    config_file::{ConfigFile, is_list, read_lossy},
    drop_in,
    json::{Entry, plugins_of, root},
    multus,
    survey::Survey,
    wrapper,
};

/// The config that the runtime uses for new pods.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ActiveConfig {
    pub path: PathBuf,
    /// Its own, and then those of its drop-ins.
    pub plugins: Vec<Plugin>,
    /// Whether the thin Multus has made it of another config, whose changes reach it
    /// only when Multus writes it again.
    pub is_generated: bool,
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

    pub fn is_multus(&self) -> bool {
        self.plugins.iter().any(|plugin| matches!(&*plugin.kind, "multus" | "multus-shim"))
    }
}

/// `None` if the folder has no config.
pub fn inspect(conf_dir: &Path) -> Result<Option<ActiveConfig>, InstallError> {
    conf_dir::configs(conf_dir)?.first().map(|path| read(path)).transpose()
}

fn read(path: &Path) -> Result<ActiveConfig, InstallError> {
    let describe = |entry: &Entry| Plugin {
        kind: entry.kind(),
        bandwidth_capability: entry.capabilities().get("bandwidth") == Some(&true.into()),
    };
    let text = ConfigFile::read(path)?.text;
    let own = plugins_of(path, &text).map_err(InstallError::config(path))?;
    let mut plugins: Vec<Plugin> = own.iter().map(describe).collect();
    for drop_in in drop_ins(path)? {
        let text = read_lossy(&drop_in)?;
        let entry = Entry::lone(&text).map_err(InstallError::config(&drop_in))?;
        if entry.kind().is_empty() {
            return Err(InstallError::config(&drop_in)(ConfigError::Missing("type")));
        }
        plugins.push(describe(&entry));
    }
    if plugins.is_empty() {
        return Err(InstallError::config(path)(ConfigError::Missing("plugins")));
    }
    let is_generated = multus::embedded_network(path, &text).is_some();
    Ok(ActiveConfig { path: path.to_owned(), plugins, is_generated })
}

/// The files whose plugins libcni 1.3 runs after those of the config at `path`.
pub fn drop_ins(path: &Path) -> Result<Vec<PathBuf>, InstallError> {
    if !is_list(path) {
        return Ok(Vec::new());
    }
    let folder = drop_in::folder(path, &read_lossy(path)?).map_err(InstallError::config(path))?;
    folder.map_or(Ok(Vec::new()), |folder| drop_in::paths(&folder))
}

/// Weir's copies of lone configs that have changed or gone since.
pub fn stale_wrappers(conf_dir: &Path) -> Result<Vec<PathBuf>, InstallError> {
    let is_current = |path: &Path| {
        let text = read_lossy(path).ok()?;
        let lone = ConfigFile::read(&wrapper::source_of(path, &text)?).ok()?;
        Some(wrapper::is_current(&text, &lone))
    };
    let mut wrappers = Survey::of(conf_dir)?.wrappers;
    wrappers.retain(|path| is_current(path) != Some(true));
    Ok(wrappers)
}

/// Whether the file has an entry for Weir, be it in a network that Multus embeds.
pub(crate) fn names_weir(path: &Path) -> bool {
    let text = read_lossy(path).unwrap_or_default();
    root(&text).is_ok_and(|config| has_entry(&config, 0))
}

fn has_entry(config: &Object, depth: usize) -> bool {
    if config.get_as::<String>("type").is_some_and(|kind| kind == PLUGIN) {
        return true;
    }
    let lists = ["plugins", "delegates"].map(|key| config.get_as::<Vec<&RawValue>>(key));
    let mut inner = lists.iter().flatten().flatten().map(|raw| Object::parse_any_depth(raw.get()));
    depth < MAX_DEPTH && inner.any(|it| it.is_ok_and(|config| has_entry(&config, depth + 1)))
}
