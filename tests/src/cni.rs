//! The runtime's side of CNI: one plugin call, and a conflist driven as libcni
//! drives it.

use std::{
    collections::BTreeMap,
    env, fmt,
    path::PathBuf,
    process::{Command, Output},
};

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{
    conflist::{self, Conflist},
    node::Node,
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

impl Node {
    /// A call of the plugin that `config` names, with `config` as it is on
    /// standard input, for the verbs that concern no pod.
    pub fn network_call(&self, verb: &str, config: &Value) -> PluginCall {
        let (kind, path) = (config["type"].as_str().unwrap_or("weir"), self.cni_path());
        let program = env::split_paths(&path).map(|dir| dir.join(kind)).find(|file| file.exists());
        PluginCall {
            program: program.unwrap_or_else(|| self.plugin_dir().join(kind)),
            env: BTreeMap::new(),
            stdin: config.to_string().into_bytes(),
        }
        .env("CNI_COMMAND", verb)
        .env("CNI_PATH", &path)
    }

    /// As [`Node::network_call`], with the pod in the environment.
    pub fn call(&self, verb: &str, config: &Value, pod: &Pod) -> PluginCall {
        let netns = if pod.path().exists() { pod.path() } else { PathBuf::new() };
        self.network_call(verb, config)
            .env("CNI_CONTAINERID", &pod.container_id)
            .env("CNI_NETNS", &netns.to_string_lossy())
            .env("CNI_IFNAME", &pod.interface)
            .env("CNI_ARGS", &pod.cni_args())
    }

    /// Runs ADD down the list, and notes the result and addresses in `pod`.
    pub fn add(&self, list: &Conflist, pod: &mut Pod) -> Result<Value, CniError> {
        let mut result = None;
        for plugin in &list.plugins {
            let config = plugin_config(list, plugin, pod, result.as_ref());
            result = Some(self.call("ADD", &config, pod).run()?);
        }
        pod.result.clone_from(&result);
        let result = result.unwrap_or_default();
        let ips = result["ips"].as_array().into_iter().flatten().map(|ip| &ip["address"]);
        pod.ns.addresses = (ips.chain([&result["ip4"]["ip"], &result["ip6"]["ip"]]))
            .filter_map(|cidr| cidr.as_str()?.split('/').next()?.parse().ok())
            .collect();
        Ok(result)
    }

    pub fn check(&self, list: &Conflist, pod: &Pod) -> Result<(), CniError> {
        list.plugins.iter().try_for_each(|plugin| {
            let config = plugin_config(list, plugin, pod, pod.result.as_ref());
            self.call("CHECK", &config, pod).run().map(drop)
        })
    }

    /// Runs DEL up the list. Like a runtime's, a repeated DEL has no
    /// `prevResult`, and one after [`crate::ns::Ns::remove`] has no namespace.
    pub fn del(&self, list: &Conflist, pod: &mut Pod) -> Result<(), CniError> {
        for plugin in list.plugins.iter().rev() {
            let config = plugin_config(list, plugin, pod, pod.result.as_ref());
            self.call("DEL", &config, pod).run()?;
        }
        pod.result = None;
        Ok(())
    }

    /// Tells every plugin that only the `valid` attachments are left.
    pub fn gc(&self, list: &Conflist, valid: &[&Pod]) -> Result<(), CniError> {
        let valid: Vec<_> = (valid.iter())
            .map(|pod| json!({"containerID": pod.container_id, "ifname": pod.interface}))
            .collect();
        list.plugins.iter().try_for_each(|plugin| {
            let mut config = network_config(list, plugin);
            config["cni.dev/valid-attachments"] = json!(valid);
            self.network_call("GC", &config).run().map(drop)
        })
    }
}

fn network_config(list: &Conflist, plugin: &Value) -> Value {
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
