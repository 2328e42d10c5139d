//! The few fields that Weir reads of a Pod, a Namespace or a Node. The rest of
//! an object is skipped while it is parsed, and never takes memory.

use std::borrow::Cow;

use kube::{
    Resource,
    api::{ApiResource, ObjectMeta},
    core::DynamicResourceScope,
};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use weir_api::{
    annotations::{self, Annotations},
    interfaces,
    names::PodName,
};

use crate::cluster::PodFacts;

/// On the mirror of a static pod: the UID under which the kubelet runs it.
const MIRROR: &str = "kubernetes.io/config.mirror";

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Object {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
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
    pub fn name(&self) -> String {
        self.metadata.name.clone().unwrap_or_default()
    }

    pub fn pod_name(&self) -> PodName {
        PodName {
            namespace: self.metadata.namespace.clone().unwrap_or_default(),
            name: self.name(),
        }
    }

    pub fn into_annotations(self) -> Annotations {
        self.metadata.annotations.unwrap_or_default()
    }

    pub fn into_pod(self) -> PodFacts {
        let addresses = self.status.pod_ips.iter().filter_map(|address| address.ip.parse().ok());
        PodFacts {
            addresses: addresses.filter(|_| !self.status.is_address_stale()).collect(),
            host_network: self.spec.host_network,
            is_terminating: self.metadata.deletion_timestamp.is_some(),
            uid: self.metadata.uid.unwrap_or_default(),
            annotations: self.metadata.annotations.unwrap_or_default(),
        }
    }
}

fn slim_metadata<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Slim {
        name: Option<String>,
        namespace: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        deletion_timestamp: Option<k8s_openapi::apimachinery::pkg::apis::meta::v1::Time>,
        annotations: Option<Annotations>,
    }

    let Slim { name, namespace, uid, resource_version, deletion_timestamp, annotations } =
        Slim::deserialize(deserializer)?;
    let mut annotations = annotations.unwrap_or_default();
    Ok(ObjectMeta {
        uid: annotations.remove(MIRROR).or(uid),
        annotations: Some(ours(annotations, namespace.is_some())),
        name,
        namespace,
        resource_version,
        deletion_timestamp,
        ..ObjectMeta::default()
    })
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

impl Resource for Object {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        resource.kind.as_str().into()
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        resource.group.as_str().into()
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        resource.version.as_str().into()
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        resource.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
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
