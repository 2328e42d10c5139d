//! A network's drop-ins: the files `NETWORK/*.conf` beside its conflist.
//!
//! From 1.3, libcni runs them after the conflist's own plugins, in the order of
//! their names. Earlier releases ignore them.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::{
    ConfigError, InstallError,
    config_file::{ConfigFile, folder_of, has_extension, paths_in, read_lossy},
    conflist::{self, Role},
    json::root,
};

const LAST: &str = "zz-weir.conf";

pub struct DropIn {
    pub path: PathBuf,
    pub role: Role,
    /// `None` if its text cannot be written back exactly.
    pub file: Option<ConfigFile>,
}

impl DropIn {
    /// A file that cannot be read counts as another plugin's. It stops only the
    /// runtimes that read drop-ins, and the others still need Weir's entry.
    pub fn read(path: &Path) -> Result<Self, InstallError> {
        let file = ConfigFile::read(path).ok();
        let text = match &file {
            Some(file) => file.text.clone(),
            None => read_lossy(path).unwrap_or_default(),
        };
        let role = conflist::role_of(&text).map_err(InstallError::config(path))?;
        Ok(Self { path: path.to_owned(), role, file })
    }
}

/// The folder from which libcni takes more plugins for the conflist at `path`.
pub fn folder(path: &Path, text: &str) -> Result<Option<PathBuf>, ConfigError> {
    let list = root(text)?;
    // Unlike a plugin's keys, these two must be spelled exactly.
    let get = |wanted: &str| {
        let (_, raw) = list.iter_raw().filter(|(key, _)| *key == wanted).last()?;
        serde_json::from_str::<Value>(raw.get()).ok()
    };
    let is_inlined_only = match get("loadOnlyInlinedPlugins") {
        None => false,
        Some(Value::Bool(flag)) => flag,
        Some(Value::String(word)) if word.eq_ignore_ascii_case("true") => true,
        Some(Value::String(word)) if word.eq_ignore_ascii_case("false") => false,
        Some(other) => return Err(ConfigError::InlinedOnly(other.to_string())),
    };
    let Some(Value::String(name)) = get("name") else { return Ok(None) };
    // libcni starts no pod on a network whose name is a path.
    let is_file_name = Path::new(&name).file_name().is_some_and(|last| *last == *name);
    Ok((is_file_name && !is_inlined_only).then(|| folder_of(path).join(name)))
}

/// The drop-ins in `folder`, in the order in which they run.
pub fn paths(folder: &Path) -> Result<Vec<PathBuf>, InstallError> {
    let mut paths = if folder.is_dir() { paths_in(folder)? } else { Vec::new() };
    paths.retain(|path| has_extension(path, "conf") && !path.is_dir());
    Ok(paths)
}

/// The drop-ins of every network in the conf dir, whether it has a conflist or not.
/// Other programs keep folders there too, which may not be readable.
pub fn all(dir: &Path) -> Result<Vec<PathBuf>, InstallError> {
    Ok(paths_in(dir)?.iter().flat_map(|folder| paths(folder).unwrap_or_default()).collect())
}

/// A name for a drop-in that runs after the one at `last`.
pub fn path_after(last: &Path) -> PathBuf {
    let usual = last.with_file_name(LAST);
    if *usual > *last { usual } else { last.with_added_extension(LAST) }
}
