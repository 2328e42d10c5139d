//! The few fields that Weir reads of a Pod, a Namespace or a Node. The rest of
//! an object is skipped while it is parsed, and never takes memory.

use std::net::IpAddr;

use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;
use weir_api::{
    annotations::{self, Annotations},
    interfaces,
    names::PodName,
};
use weir_policy::cluster::PodInfo;

/// On the mirror of a static pod: the UID under which the kubelet runs it.
const MIRROR: &str = "kubernetes.io/config.mirror";

/// Displays as messages name what is watched.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
pub enum Kind {
    #[strum(to_string = "the Node")]
    Node,
    #[strum(to_string = "namespaces")]
    Namespace,
    #[strum(to_string = "pods")]
    Pod,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Node, Self::Namespace, Self::Pod];

    pub const fn path(self) -> &'static str {
        match self {
            Self::Node => "/api/v1/nodes",
            Self::Namespace => "/api/v1/namespaces",
            Self::Pod => "/api/v1/pods",
        }
    }
}

/// An object's namespace, which may be empty, and its name.
pub type Key = (String, String);

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Object {
    pub metadata: Metadata,
    pub spec: Spec,
    status: Status,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    host_network: bool,
    pub taints: Vec<Value>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
    #[serde(rename = "podIPs")]
    pod_ips: Vec<PodIp>,
    conditions: Vec<Condition>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
}

impl Status {
    /// A pod that has finished, or lost its sandbox in a reboot, goes on showing
    /// an address that another may have by now.
    fn is_address_stale(&self) -> bool {
        let has_no_sandbox =
            |it: &Condition| it.r#type == "PodReadyToStartContainers" && it.status == "False";
        matches!(self.phase.as_str(), "Succeeded" | "Failed")
            || self.conditions.iter().any(has_no_sandbox)
    }
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct PodIp {
    ip: String,
}

impl Object {
    pub fn key(&self) -> Key {
        (self.metadata.namespace.clone(), self.metadata.name.clone())
    }

    pub fn pod_name(&self) -> PodName {
        let (namespace, name) = self.key();
        PodName { namespace, name }
    }

    pub fn into_pod(self) -> PodInfo {
        let mut addresses = Vec::new();
        if !self.status.is_address_stale() {
            addresses.extend(
                self.status.pod_ips.iter().filter_map(|pod_ip| pod_ip.ip.parse::<IpAddr>().ok()),
            );
        }
        PodInfo {
            addresses,
            host_network: self.spec.host_network,
            is_terminating: self.metadata.is_terminating,
            uid: self.metadata.uid,
            annotations: self.metadata.annotations,
        }
    }
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(from = "RawMetadata")]
pub struct Metadata {
    pub name: String,
    namespace: String,
    /// For the mirror of a static pod, the static pod's.
    pub uid: String,
    pub resource_version: String,
    is_terminating: bool,
    /// Only those that Weir reads.
    pub annotations: Annotations,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RawMetadata {
    name: String,
    namespace: String,
    uid: String,
    resource_version: String,
    deletion_timestamp: Option<IgnoredAny>,
    annotations: Option<Annotations>,
}

impl From<RawMetadata> for Metadata {
    fn from(raw: RawMetadata) -> Self {
        let mut annotations = raw.annotations.unwrap_or_default();
        Self {
            uid: annotations.remove(MIRROR).unwrap_or(raw.uid),
            annotations: ours(annotations, !raw.namespace.is_empty()),
            name: raw.name,
            namespace: raw.namespace,
            resource_version: raw.resource_version,
            is_terminating: raw.deletion_timestamp.is_some(),
        }
    }
}

/// Keeps the keys that Weir reads. A tenant may put 256 KiB on each pod, so a
/// value past its limit is cut, in a way that leaves it invalid.
fn ours(all: Annotations, is_pod: bool) -> Annotations {
    use annotations::{BANDWIDTH, BURST, INTERFACES, STANDARD_BANDWIDTH};

    let is_rate = |key: &str| {
        [BANDWIDTH, STANDARD_BANDWIDTH, BURST]
            .iter()
            .any(|it| it.ingress == key || it.egress == key)
    };
    let kept = all.into_iter().filter_map(|(key, mut value)| {
        let most = match key.as_str() {
            INTERFACES if is_pod => interfaces::MAX_BYTES,
            key if is_pod && is_rate(key) => 256,
            key if !is_pod && annotations::is_ours(key) => 16 << 10,
            _ => return None,
        };
        if value.len() > most {
            value = format!("{}... (cut)", &value[..value.floor_char_boundary(most)]);
        }
        Some((key, value))
    });
    kept.collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use weir_api::rate::Rate;

    use super::*;

    #[test]
    fn a_pod_shrinks_to_its_facts() {
        let annotations = json!({
            MIRROR: "static",
            "weir/egress-bandwidth": format!("1M{}", "é".repeat(9999)),
            "weir/ingress-bandwidth": "10M",
            "weir/padding": "x",
            "weir/mode": "observe",
        });
        let pod = |phase, sandbox| {
            let conditions = json!([{"type": "PodReadyToStartContainers", "status": sandbox}]);
            let object = json!({
                "metadata": {"namespace": "a", "uid": "mirror", "annotations": annotations},
                "status": {
                    "phase": phase, "conditions": conditions,
                    "podIPs": [{"ip": "10.0.0.1"}, {"ip": "fd00::1"}],
                },
            });
            serde_json::from_value::<Object>(object).unwrap().into_pod()
        };
        let running = pod("Running", "True");
        assert_eq!((running.uid.as_str(), running.addresses.len()), ("static", 2));
        let values: Vec<_> = running.annotations.values().collect();
        let [cut, kept] = values[..] else { panic!("{values:?}") };
        assert!(cut.len() < 300 && cut.parse::<Rate>().is_err() && kept == "10M");
        assert!(pod("Succeeded", "True").addresses.is_empty());
        assert!(pod("Running", "False").addresses.is_empty());
    }
}
