//! What the checks go by, read once.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use serde_json::Value;
use weir_api::{
    client::{self, ClientError},
    node_config::{LastGood, Mode, NodeConfig},
    paths::{BpfDir, DEFAULT_STATE_DIR},
    protocol::Request,
    record::Record,
    status::{AttachmentStatus, Listing, NodeStatus},
    store,
    text::without_bom,
};
use weir_install::{DEFAULT_BIN_DIR, DEFAULT_CONF_DIR, Setup};

use crate::agent::Agent;

/// An agent that needs longer to answer from memory is hung.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Evidence {
    pub status: Result<NodeStatus, ClientError>,
    /// Empty if the agent does not answer.
    pub attachments: Vec<AttachmentStatus>,
    pub records: Vec<Record>,
    /// The last that the agent accepted.
    pub config: NodeConfig,
    pub bpf_dir: BpfDir,
    pub bin_dirs: Vec<PathBuf>,
    pub conf_dir: PathBuf,
    /// False after `install --no-conflist`.
    pub wants_conflist: bool,
}

impl Evidence {
    pub fn gather(agent: &Agent, bin_dirs: Vec<PathBuf>, conf_dir: Option<PathBuf>) -> Self {
        let run_dir = &agent.run_dir;
        let status = client::call::<NodeStatus>(run_dir, Request::Status, PATIENCE);
        let listing = status.is_ok().then(|| agent.ask::<Listing>(Request::List).ok()).flatten();
        let ids = run_dir.record_ids().unwrap_or_default();
        let last_good = store::load::<LastGood>(&run_dir.last_good_config()).ok().flatten();

        let state_dir = agent.dirs().map_or(DEFAULT_STATE_DIR.into(), |dirs| dirs.state_dir);
        let (installed_in, chained_in) = match Setup::load(&state_dir).ok().flatten() {
            Some(setup) => (setup.bin_dirs, setup.conf_dir),
            None => (vec![DEFAULT_BIN_DIR.into()], Some(DEFAULT_CONF_DIR.into())),
        };
        Self {
            attachments: listing.map(|listing| listing.attachments).unwrap_or_default(),
            records: ids.into_iter().filter_map(|id| run_dir.load_record(id).ok()?).collect(),
            config: last_good
                .and_then(|last| NodeConfig::parse(&last.text).ok())
                .unwrap_or_default(),
            bpf_dir: status
                .as_ref()
                .map_or_else(|_| agent.bpf_dir(), |it| BpfDir(it.bpf_dir.clone())),
            bin_dirs: if bin_dirs.is_empty() { installed_in } else { bin_dirs },
            wants_conflist: chained_in.is_some(),
            conf_dir: conf_dir.or(chained_in).unwrap_or_else(|| DEFAULT_CONF_DIR.into()),
            status,
        }
    }

    pub fn mode(&self) -> Mode {
        self.status.as_ref().map_or(self.config.mode, |status| status.mode)
    }

    /// The conf dir's files, the active one first.
    pub fn configs(&self) -> Vec<PathBuf> {
        weir_install::conf_dir::configs(&self.conf_dir).unwrap_or_default()
    }
}

/// Every plugin's entry in a config file, those that Multus embeds included.
pub fn entries_in(path: &Path) -> Vec<Value> {
    fn collect(config: &Value, entries: &mut Vec<Value>) {
        entries.extend(field(config, "type").is_string().then(|| config.clone()));
        let lists = ["plugins", "delegates"].map(|key| field(config, key).as_array());
        lists.into_iter().flatten().flatten().for_each(|inner| collect(inner, entries));
    }

    let bytes = store::read_bounded(path).unwrap_or_default();
    let config = serde_json::from_str(without_bom(&String::from_utf8_lossy(&bytes)));
    let mut entries = Vec::new();
    collect(&config.unwrap_or_default(), &mut entries);
    entries
}

/// Reads a key as plugins do: in any letter case, and the last one wins.
pub fn field<'a>(object: &'a Value, key: &str) -> &'a Value {
    let mut members = object.as_object().into_iter().flatten();
    members.rfind(|(name, _)| name.eq_ignore_ascii_case(key)).map_or(&Value::Null, |(_, it)| it)
}
