//! Which of the conf dir's files is the primary network's, and which are Weir's.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use crate::{
    InstallError, conf_dir,
    config_file::{is_lone, read_lossy},
    json::root,
    multus,
    wrapper::{self, Renamed},
};

/// The conf dir at one moment.
pub struct Survey {
    /// The configs of others, in the runtime's order, with their texts.
    pub configs: Vec<(PathBuf, String)>,
    pub wrappers: Vec<PathBuf>,
    /// The names that Multus's configs give for the primary network's file.
    read_by_multus: Vec<OsString>,
}

impl Survey {
    pub fn of(dir: &Path) -> Result<Self, InstallError> {
        let mut survey =
            Self { configs: Vec::new(), wrappers: Vec::new(), read_by_multus: Vec::new() };
        for path in conf_dir::configs(dir)? {
            // An error comes up again if this is a file that Weir has to use.
            let text = read_lossy(&path).unwrap_or_default();
            survey.read_by_multus.extend(multus::primary_file(&path, &text));
            if wrapper::is_wrapper(&path, &text) {
                survey.wrappers.push(path);
            } else {
                survey.configs.push((path, text));
            }
        }
        Ok(survey)
    }

    /// The config whose chain gets Weir's entry: the one that the runtime would use
    /// without Weir, or else the one that the thin Multus makes that from.
    pub fn primary(&self) -> Result<Option<&Path>, InstallError> {
        let Some((first, text)) = self.configs.first() else { return Ok(None) };
        let renamed = Renamed::read(first).and_then(|renamed| renamed.embedded_network());
        let Some(network) = multus::embedded_network(first, text).or(renamed) else {
            return Ok(Some(first));
        };
        for (path, text) in &self.configs[1..] {
            let name = root(text).ok().and_then(|config| config.get_as::<String>("name"));
            let is_multus = path.with_extension("") == first.with_extension("");
            if name.as_ref() == Some(&network) && !is_multus {
                return Ok(Some(path));
            }
        }
        Err(InstallError::Embedded { path: first.clone(), network })
    }

    pub fn is_read_by_multus(&self, path: &Path) -> bool {
        self.read_by_multus.iter().any(|name| path.file_name() == Some(name))
    }

    /// Each wrapper that should exist, after its lone config: the primary's, and one
    /// that Multus has taken for the primary network and would fail without.
    pub fn wanted_wrappers(&self) -> Vec<(&Path, PathBuf)> {
        let primary = self.primary().ok().flatten();
        let mut wanted: Vec<(&Path, PathBuf)> = Vec::new();
        for (lone, _) in self.configs.iter().filter(|(path, _)| is_lone(path)) {
            for path in wrapper::paths_for(lone) {
                let is_primary = Some(&**lone) == primary && path == wrapper::path_for(lone);
                let is_taken = self.configs.iter().any(|(other, _)| *other == path)
                    || wanted.iter().any(|(_, other)| *other == path);
                if (is_primary || self.is_read_by_multus(&path)) && !is_taken {
                    wanted.push((lone, path));
                }
            }
        }
        wanted
    }
}
