//! `host-local` knows only its own node's leases, so on a segment that nodes
//! share it gives each of them the same addresses.

use std::{collections::BTreeSet, path::Path};

use serde_json::Value;
use weir_api::record::Kind;

use super::{
    Evidence, Finding,
    evidence::{entries_in, field},
};

/// Where `host-local` keeps each network's leases.
const LEASES: &str = "/var/lib/cni/networks";

pub fn host_local(evidence: &Evidence) -> Vec<Finding> {
    let is_host_local = |ipam: &Value| field(ipam, "type") == "host-local";
    let mut users = BTreeSet::new();
    for (name, network) in &evidence.config.networks {
        if network.ipam.as_ref().is_some_and(is_host_local) {
            users.insert(format!("the network {name}"));
        }
    }
    for path in evidence.configs() {
        let is_bond =
            |entry: &Value| ["uplink", "links"].iter().any(|it| !field(entry, it).is_null());
        if entries_in(&path).iter().any(|it| is_bond(it) && is_host_local(field(it, "ipam"))) {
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
