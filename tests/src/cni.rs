//! The runtime's side of CNI: one plugin call, and its config as libcni makes it.

use std::{
    collections::BTreeMap,
    fmt,
    path::PathBuf,
    process::{Command, Output},
};

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{
    conflist::{self, Conflist},
    pod::Pod,
    process::{self, CommandExt},
};

/// A plugin's error. Code 0 means that it failed without a well-formed one.
#[derive(Debug, Clone, Deserialize)]
pub struct CniError {
    pub code: u32,
    pub msg: String,
    #[serde(default)]
    pub details: String,
}

impl CniError {
    fn malformed(cause: impl fmt::Display) -> Self {
        Self { code: 0, msg: format!("{cause:#}"), details: String::new() }
    }
}

impl fmt::Display for CniError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CNI error {}: {} {}", self.code, self.msg, self.details)
    }
}

impl std::error::Error for CniError {}

/// One run of one plugin. Every part can be changed before it runs.
#[derive(Debug, Clone)]
pub struct PluginCall {
    pub program: PathBuf,
    pub env: BTreeMap<String, String>,
    pub stdin: Vec<u8>,
}

impl PluginCall {
    pub fn env(mut self, key: &str, value: &str) -> Self {
        self.env.insert(key.to_owned(), value.to_owned());
        self
    }

    pub fn without_env(mut self, key: &str) -> Self {
        self.env.remove(key);
        self
    }

    pub fn stdin(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.stdin = bytes.into();
        self
    }

    /// The process, for callers that start it themselves.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.env_clear().env("PATH", process::search_path()).envs(&self.env);
        command
    }

    pub fn output(&self) -> anyhow::Result<Output> {
        self.command().feed(&self.stdin)
    }

    /// The plugin's result, which is null if it printed nothing.
    pub fn run(&self) -> Result<Value, CniError> {
        let Output { status, stdout, stderr } = self.output().map_err(CniError::malformed)?;
        let garbled = |error| {
            let [stdout, stderr] = [&stdout, &stderr].map(|bytes| String::from_utf8_lossy(bytes));
            let program = self.program.display();
            CniError::malformed(format!("{program}: {status}: {error}: {stdout}{stderr}"))
        };
        match (status.success(), stdout.trim_ascii()) {
            (true, []) => Ok(Value::Null),
            (true, text) => serde_json::from_slice(text).map_err(garbled),
            (false, text) => Err(serde_json::from_slice(text).unwrap_or_else(garbled)),
        }
    }
}

pub(crate) fn network_config(list: &Conflist, plugin: &Value) -> Value {
    conflist::with(plugin.clone(), json!({"name": list.name, "cniVersion": list.version}))
}

/// What a runtime writes to the standard input of one plugin of `list`.
pub fn plugin_config(list: &Conflist, plugin: &Value, pod: &Pod, prev: Option<&Value>) -> Value {
    let mut config = network_config(list, plugin);
    let granted: Map<_, _> = (pod.capability_args().into_iter())
        .filter(|(name, _)| plugin["capabilities"][name] == true)
        .collect();
    if !granted.is_empty() {
        config["runtimeConfig"] = granted.into();
    }
    if let Some(prev) = prev {
        config["prevResult"] = prev.clone();
    }
    config
}
