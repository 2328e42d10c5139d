//! The conflist that Weir keeps beside a lone `.conf` or `.json`.
//!
//! A lone config can have no second plugin, and its owner may look for it, rewrite
//! it or remove it. So it stays as it is, and a wrapper that sorts just ahead of it
//! holds a copy of it and Weir's entry.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{
    ConfigError, InstallError,
    config_file::{ConfigFile, is_list},
    conflist, file,
    json::root,
    multus,
};

/// It sorts ahead of `conf` and `json`, and behind every file with an earlier stem.
const EXTENSION: &str = "chained-by-weir.conflist";
const SOURCE_KEY: &str = "weirCopyOf";

/// What a wrapper was made from. Other installers add to a wrapper and format it
/// anew, so its own text cannot tell whether the lone config has changed.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
struct Source {
    file: String,
    sha256: String,
}

impl Source {
    fn new(file: &str, text: &str) -> Self {
        Self { file: file.to_owned(), sha256: format!("{:x}", Sha256::digest(text)) }
    }

    fn read(wrapper: &str) -> Option<Self> {
        root(wrapper).ok()?.get_as(SOURCE_KEY)
    }

    /// Makes a wrapper of a conflist. A lone config has no drop-ins, so its wrapper
    /// must have none.
    fn mark(&self, list: &str) -> Result<String, ConfigError> {
        let source = serde_json::to_string(self)?;
        let keys =
            format!("{{\n  \"{SOURCE_KEY}\": {source},\n  \"loadOnlyInlinedPlugins\": true,");
        Ok(list.replacen('{', &keys, 1))
    }
}

/// Where a new wrapper of `lone` goes.
pub fn path_for(lone: &Path) -> PathBuf {
    lone.with_extension(EXTENSION)
}

/// Where a wrapper of `lone` can be. The last two are release 0.1.0's names, which
/// live on while Multus reads them.
pub fn paths_for(lone: &Path) -> [PathBuf; 3] {
    [path_for(lone), lone.with_extension("conflist"), lone.with_added_extension("conflist")]
}

/// Whether a file at `path` with this text is Weir's to rewrite and remove. The text
/// alone does not tell, since Cilium's chaining copies it to a file of its own.
pub fn is_wrapper(path: &Path, text: &str) -> bool {
    path.as_os_str().as_encoded_bytes().ends_with(EXTENSION.as_bytes())
        || source_of(path, text).is_some()
}

/// The lone config that the wrapper at `path` was made from.
pub fn source_of(path: &Path, text: &str) -> Option<PathBuf> {
    lone_beside(path, &Source::read(text)?.file)
}

fn lone_beside(path: &Path, file: &str) -> Option<PathBuf> {
    let lone = path.with_file_name(Path::new(file).file_name()?);
    paths_for(&lone).iter().any(|it| it == path).then_some(lone)
}

/// Whether a wrapper's text was made from `lone` as it is now.
pub fn is_current(text: &str, lone: &ConfigFile) -> bool {
    let file = lone.path.file_name().unwrap_or_default().to_string_lossy();
    Source::read(text) == Some(Source::new(&file, &lone.text))
}

/// Makes the wrapper at `path` anew unless it is current, and says whether it did.
/// A lone config that is Weir's own needs none.
pub fn write(lone: &Path, path: &Path) -> Result<bool, InstallError> {
    let original = ConfigFile::read(lone)?;
    if ConfigFile::read(path).is_ok_and(|wrapper| is_current(&wrapper.text, &original)) {
        return Ok(false);
    }
    let render = || {
        let file = lone.file_name().and_then(|name| name.to_str()).ok_or(ConfigError::FileName)?;
        let list = conflist::wrap(&original.text, file)?;
        list.map(|list| Source::new(file, &original.text).mark(&list)).transpose()
    };
    match render().map_err(InstallError::config(lone))? {
        Some(text) => original.write_derived(path, &text).map(|()| true),
        None => file::remove(path).map(|()| false),
    }
}

/// A lone config that release 0.1.0 turned into a conflist, and deleted.
pub struct Renamed {
    list: ConfigFile,
    lone: PathBuf,
    source: Source,
    lone_text: String,
}

impl Renamed {
    pub fn read(path: &Path) -> Option<Self> {
        if !is_list(path) {
            return None;
        }
        let list = ConfigFile::read(path).ok().filter(|list| !is_wrapper(path, &list.text))?;
        let (file, lone_text) = conflist::wrapped(&list.text).ok()??;
        let (lone, source) = (lone_beside(path, &file)?, Source::new(&file, &lone_text));
        Some(Self { list, lone, source, lone_text })
    }

    /// If this is the thin Multus's config, the network that it embeds.
    pub fn embedded_network(&self) -> Option<String> {
        multus::embedded_network(&self.lone, &self.lone_text)
    }

    /// Whether the lone config's owner has written it again.
    pub fn is_superseded(&self) -> bool {
        self.lone.symlink_metadata().is_ok()
    }

    /// Brings the lone config back, and returns its path. The conflist lives on as
    /// its wrapper, with whatever others have added, and under the old name too if
    /// that `is_read_by_multus`.
    ///
    /// The runtime finds Weir's entry after each step, and until the last one the
    /// next call starts over.
    pub fn undo(self, is_read_by_multus: bool) -> Result<PathBuf, InstallError> {
        let list = &self.list;
        let wrapper = self.source.mark(&list.text).map_err(InstallError::config(&list.path))?;
        if !self.is_superseded() && self.embedded_network().is_none() {
            list.write_derived(&path_for(&self.lone), &wrapper)?;
        }
        if !self.is_superseded() {
            list.write_derived(&self.lone, &self.lone_text)?;
        }
        if is_read_by_multus {
            list.replace(&wrapper)?;
        } else {
            file::remove(&list.path)?;
        }
        Ok(self.lone)
    }
}
