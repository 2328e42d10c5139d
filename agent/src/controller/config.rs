//! The node config's file: read at start, and again whenever it changes.

#[cfg(test)]
mod tests;

use std::{path::PathBuf, sync::Arc};

use anyhow::{Error, Result, anyhow, bail};
use sha2::{Digest, Sha256};
use tracing::{error, info, warn};
use weir_api::{
    condition::{Condition, Reason},
    node_config::{LastGood, NodeConfig},
    paths::RunDir,
    store,
    text::{Printable, decode},
};

pub struct ConfigFile {
    path: Option<PathBuf>,
    /// Lets an agent that restarts on a broken file carry on as before.
    last_good_path: PathBuf,
    /// What the file held when it was last read, or why it could not be.
    seen: Option<Result<Vec<u8>, String>>,
    config: Arc<NodeConfig>,
    sha256: Option<String>,
    problem: Option<String>,
}

impl ConfigFile {
    /// Fails if the file is bad and there is no earlier good one to go on with.
    pub fn open(path: Option<PathBuf>, run_dir: &RunDir) -> Result<Self> {
        let last_good_path = run_dir.last_good_config();
        if path.is_none() {
            // `weirctl doctor` would take an earlier agent's config for this one's.
            store::remove(&last_good_path).unwrap_or_else(|error| warn!("{error}"));
        }
        let mut file = Self {
            path,
            last_good_path,
            seen: None,
            sha256: None,
            config: Arc::default(),
            problem: None,
        };
        file.reload();
        if let Some(problem) = &file.problem {
            let Some(config) = file.last_good().and_then(|text| NodeConfig::parse(&text).ok())
            else {
                bail!("{problem}");
            };
            file.config = Arc::new(config);
        }
        Ok(file)
    }

    pub fn current(&self) -> &Arc<NodeConfig> {
        &self.config
    }

    /// Of the file as it was last read, accepted or not.
    pub fn sha256(&self) -> Option<String> {
        self.sha256.clone()
    }

    /// Why the file as it stands is not in use.
    pub fn condition(&self) -> Option<Condition> {
        let problem = self.problem.as_ref()?;
        Some(Condition::new(Reason::InvalidConfig, format!("{problem}; the last good one stays")))
    }

    /// Reads the file, and says whether it changed. Comparing contents works
    /// however the file is replaced, a ConfigMap's swapped symlinks included.
    pub fn reload(&mut self) -> bool {
        let Some(path) = &self.path else { return false };
        let contents = store::read_bounded(path).map_err(|error| error.to_string());
        if self.seen.as_ref() == Some(&contents) {
            return false;
        }
        match self.accept(&contents) {
            Ok(config) => {
                info!(path = %path.display(), "node config loaded");
                (self.config, self.problem) = (Arc::new(config), None);
            }
            Err(cause) => {
                let cause = format!("{cause:#}");
                let problem =
                    format!("the node config {} is refused: {}", path.display(), Printable(&cause));
                error!("{problem}");
                self.problem = Some(problem);
            }
        }
        self.sha256 = contents.as_ref().ok().map(|bytes| format!("{:x}", Sha256::digest(bytes)));
        self.seen = Some(contents);
        true
    }

    fn last_good(&self) -> Option<String> {
        Some(store::load::<LastGood>(&self.last_good_path).ok()??.text)
    }

    fn accept(&self, contents: &Result<Vec<u8>, String>) -> Result<NodeConfig> {
        let bytes = contents.as_ref().map_err(|error| anyhow!("{error}"))?;
        // An editor that writes in place empties the file first, and every cap
        // would lift for that moment.
        if bytes.is_empty()
            && (self.seen.is_some() || self.last_good().is_some_and(|text| !text.is_empty()))
        {
            bail!("it is empty; write {{}} to go back to the defaults");
        }
        let text = decode(bytes)?;
        let config = NodeConfig::parse(text).map_err(Error::msg)?;
        if let Err(error) = store::save(&self.last_good_path, &LastGood { text: text.to_owned() }) {
            warn!("{error}");
        }
        Ok(config)
    }
}
