//! The node config's `peerGroups`: named sets of peers, by which bytes are also counted.

use std::collections::BTreeMap;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use weir_dataplane::maps::{MAX_PEER_GROUPS, MAX_PEER_SUBNETS, PeerGroupName};

use crate::text::Quoted;

/// The group of the peers that are in no other.
pub const OTHER: &str = "other";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Option<BTreeMap<String, Vec<IpNet>>>")]
pub struct PeerGroups(pub BTreeMap<String, Vec<IpNet>>);

impl From<Option<BTreeMap<String, Vec<IpNet>>>> for PeerGroups {
    fn from(groups: Option<BTreeMap<String, Vec<IpNet>>>) -> Self {
        Self(groups.unwrap_or_default())
    }
}

impl PeerGroups {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn validate(&self) -> Result<(), String> {
        let (groups, subnets) = (self.0.len(), self.0.values().map(Vec::len).sum::<usize>());
        if groups > MAX_PEER_GROUPS || subnets > MAX_PEER_SUBNETS as usize {
            return Err(format!(
                "peerGroups: {groups} groups with {subnets} subnets; the most is {MAX_PEER_GROUPS} \
                 with {MAX_PEER_SUBNETS}"
            ));
        }
        let mut owners = BTreeMap::new();
        for (name, subnets) in &self.0 {
            let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
            if !is_plain || !(1..size_of::<PeerGroupName>()).contains(&name.len()) || name == OTHER
            {
                return Err(format!(
                    "peerGroups: {} is not a name of 1 to 63 letters, digits, '-', '_' and '.', or \
                     is \"{OTHER}\", which stands for the rest",
                    Quoted(name)
                ));
            }
            for subnet in subnets {
                if let Some(other) = owners.insert(subnet.trunc(), name).filter(|it| *it != name) {
                    return Err(format!("peerGroups.{name}: {subnet} is also in {other}"));
                }
            }
        }
        Ok(())
    }
}
