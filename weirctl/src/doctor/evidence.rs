//! What the checks go by, read once.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use serde_json::Value;
use weir_api::{
    client::{self, ClientError},
    json::{MAX_DEPTH, Object},
    node_config::{LastGood, Mode, NodeConfig},
    paths::{BpfDir, DEFAULT_STATE_DIR},
    pool_status::{PoolListing, PoolStatus},
    protocol::Request,
    record::Record,
    status::{AttachmentStatus, Listing, NodeStatus},
    store, text,
};
use weir_install::{DEFAULT_BIN_DIR, DEFAULT_CONF_DIR, Setup};

use crate::agent::Agent;

/// An agent that needs longer to answer from memory is hung.
const STATUS_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Evidence {
    pub status: Result<NodeStatus, ClientError>,
    /// Empty if the agent does not answer.
    pub attachments: Vec<AttachmentStatus>,
    pub pools: Vec<PoolStatus>,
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
        let status = client::call::<NodeStatus>(run_dir, Request::Status, STATUS_TIMEOUT);
        let listing = status.is_ok().then(|| agent.ask::<Listing>(Request::List).ok()).flatten();
        let pools = status.is_ok().then(|| agent.ask::<PoolListing>(Request::Pools).ok()).flatten();
        let ids = run_dir.record_ids().unwrap_or_default();
        let last_good = store::load::<LastGood>(&run_dir.last_good_config()).ok().flatten();

        let state_dir = agent.dirs().map_or(DEFAULT_STATE_DIR.into(), |dirs| dirs.state_dir);
        let (installed_in, chained_in) = match Setup::load(&state_dir).ok().flatten() {
            Some(setup) => (setup.bin_dirs, setup.conf_dir),
            None => (vec![DEFAULT_BIN_DIR.into()], Some(DEFAULT_CONF_DIR.into())),
        };
        Self {
            attachments: listing.map(|listing| listing.attachments).unwrap_or_default(),
            pools: pools.map(|listing| listing.pools).unwrap_or_default(),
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

/// What the checks need of one plugin's entry in a config.
#[derive(Debug, PartialEq, Eq)]
pub struct PluginEntry {
    /// Its `type`.
    pub kind: String,
    pub has_bandwidth_capability: bool,
    pub is_bond: bool,
    pub ipam_kind: Option<String>,
    /// Where Multus finds the primary network.
    pub cluster_network: Option<String>,
}

impl PluginEntry {
    pub fn is_multus(&self) -> bool {
        matches!(self.kind.as_str(), "multus" | "multus-shim")
    }
}

/// Every plugin's entry in a config file, those that Multus embeds included.
pub fn entries_in(path: &Path) -> Vec<PluginEntry> {
    parse_entries(&store::read_bounded(path).unwrap_or_default())
}

fn parse_entries(bytes: &[u8]) -> Vec<PluginEntry> {
    // The checks show nothing of the text, so a replaced byte misleads nobody.
    let (text, _) = text::decode_json(bytes);
    let mut entries = Vec::new();
    if let Ok(root) = Object::parse_any_depth(&text) {
        collect_entries(&root, 0, &mut entries);
    }
    entries
}

fn collect_entries(config: &Object<'_>, depth: usize, entries: &mut Vec<PluginEntry>) {
    if let Some(kind) = config.get_as("type") {
        let capabilities: Value = config.get_as("capabilities").unwrap_or_default();
        entries.push(PluginEntry {
            kind,
            has_bandwidth_capability: capabilities["bandwidth"] == true,
            is_bond: config.get("uplink").is_some() || config.get("links").is_some(),
            ipam_kind: config.object("ipam").unwrap_or_default().get_as("type"),
            cluster_network: config.get_as("clusterNetwork"),
        });
    }
    if depth == MAX_DEPTH {
        return;
    }
    for key in ["plugins", "delegates"] {
        let items = config.get(key).and_then(|list| list.items(usize::MAX).ok());
        for item in items.unwrap_or_default() {
            if let Ok(inner) = item.object() {
                collect_entries(&inner, depth + 1, entries);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_are_read_as_a_runtime_reads_them() {
        let config =
            b"\xef\xbb\xbf{\"TYPE\": \"multus\", \"note\": \"caf\xe9\", \"Delegates\": [7, \
            {\"plugins\": [{\"type\": \"ptp\", \"Type\": \"weir\", \"Links\": [], \
            \"IPAM\": {\"Type\": \"host-local\"}, \"Capabilities\": {\"bandwidth\": true}}]}]}";
        let [multus, weir] = &parse_entries(config)[..] else { panic!("not two entries") };
        assert_eq!((multus.kind.as_str(), multus.is_bond), ("multus", false));
        let wanted = PluginEntry {
            kind: "weir".to_owned(),
            has_bandwidth_capability: true,
            is_bond: true,
            ipam_kind: Some("host-local".to_owned()),
            cluster_network: None,
        };
        assert_eq!(*weir, wanted);
    }
}
