//! `host-local` knows only its own node's leases, so on a segment that nodes
//! share it gives each of them the same addresses.

use std::{collections::BTreeSet, path::Path};

use serde_json::Value;
use weir_api::{any_case, record::Kind};

use super::{
    Evidence, Finding,
    evidence::{PluginEntry, entries_in},
};

/// Where `host-local` keeps each network's leases.
const LEASES: &str = "/var/lib/cni/networks";
const HOST_LOCAL: &str = "host-local";

pub fn host_local(evidence: &Evidence) -> Vec<Finding> {
    let mut users = BTreeSet::new();
    for (name, network) in &evidence.config.networks {
        let ipam = network.ipam.as_ref().and_then(Value::as_object);
        if ipam.and_then(|ipam| any_case::find(ipam, "type")).is_some_and(|kind| kind == HOST_LOCAL)
        {
            users.insert(format!("the network {name}"));
        }
    }
    let mut paths = evidence.configs();
    for config in evidence.configs() {
        paths.extend(weir_install::drop_ins(&config).unwrap_or_default());
    }
    for path in paths {
        let is_user =
            |entry: &PluginEntry| entry.is_bond && entry.ipam_kind.as_deref() == Some(HOST_LOCAL);
        if entries_in(&path).iter().any(is_user) {
            users.insert(format!("the bond in {}", path.display()));
        }
    }
    // A NetworkAttachmentDefinition is in no file, but its leases are.
    for record in evidence.records.iter().filter(|record| matches!(record.kind, Kind::Bonded(_))) {
        if Path::new(LEASES).join(record.network.as_str()).is_dir() {
            users.insert(format!("the network {}", record.network));
        }
    }
    let finding = |user| {
        Finding::failed(
            format!(
                "{user} uses host-local on a segment that nodes share, so addresses will repeat"
            ),
            "Use cluster-wide IPAM, such as whereabouts or dhcp. If each node has a range of its \
             own, or there is only one node, pass --skip ipam.",
        )
    };
    Finding::ok("no bond uses host-local").unless(users.iter().map(finding).collect())
}
