//! The few fields that Weir reads of a Pod, a Namespace, a Node or a policy. The rest of
//! an object is skipped while it is parsed, and never takes memory.

use std::{collections::BTreeMap, net::IpAddr};

use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;
use weir_api::{
    annotations::{self, Annotations},
    interfaces,
    names::PodName,
    quantity,
    rate::{Direction, PerDirection},
    sharing::{GUARANTEE_RESOURCES, Guarantee},
    traffic_policy::{self, Labels, TrafficPolicy},
};
use weir_policy::{
    cluster::{MAX_POD_LABELS, NAMESPACE_NAME_LABEL, PodInfo},
    keys,
};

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
    /// The only one that a cluster may lack.
    #[strum(to_string = "TrafficPolicies")]
    Policy,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Node, Self::Namespace, Self::Pod, Self::Policy];

    pub const fn path(self) -> &'static str {
        match self {
            Self::Node => "/api/v1/nodes",
            Self::Namespace => "/api/v1/namespaces",
            Self::Pod => "/api/v1/pods",
            Self::Policy => traffic_policy::PATH,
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
    /// Only for a policy: its `spec`, or what is wrong with that.
    #[serde(skip)]
    pub policy: Option<Result<TrafficPolicy, String>>,
}

/// A policy's `spec` has keys that a pod's has too, so it is read apart.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct PolicyObject {
    metadata: Metadata,
    spec: serde_json::Map<String, Value>,
}

impl From<PolicyObject> for Object {
    fn from(PolicyObject { metadata, spec }: PolicyObject) -> Self {
        let policy = TrafficPolicy::parse(&Value::from(spec).to_string()).map_err(|it| it.0);
        Self { metadata, policy: Some(policy), ..Self::default() }
    }
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    host_network: bool,
    pub taints: Vec<Value>,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    resources: Resources,
    /// `Always` makes an init container a sidecar.
    restart_policy: String,
}

/// An extended resource's request is always equal to its limit, and may be left out.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Resources {
    limits: BTreeMap<String, String>,
}

impl Spec {
    /// What the scheduler has set aside for the pod: the most that it needs at any one time.
    fn guarantee(&self, direction: Direction) -> Guarantee {
        let amount = |container: &Container| {
            let text = container.resources.limits.get(GUARANTEE_RESOURCES[direction]);
            text.and_then(|text| quantity::parse(text).ok()).unwrap_or(0)
        };
        let (mut sidecars, mut most) = (0u64, 0);
        for container in &self.init_containers {
            let running = sidecars.saturating_add(amount(container));
            most = most.max(running);
            if container.restart_policy == "Always" {
                sidecars = running;
            }
        }
        self.containers.iter().map(amount).fold(sidecars, u64::saturating_add).max(most).into()
    }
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
        self.has_finished() || self.conditions.iter().any(has_no_sandbox)
    }

    fn has_finished(&self) -> bool {
        matches!(self.phase.as_str(), "Succeeded" | "Failed")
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
        let guarantee = |direction| match self.status.has_finished() {
            true => Guarantee::NONE,
            false => self.spec.guarantee(direction),
        };
        PodInfo {
            addresses,
            guarantees: PerDirection::from_fn(guarantee),
            host_network: self.spec.host_network,
            is_terminating: self.metadata.is_terminating,
            uid: self.metadata.uid,
            annotations: self.metadata.annotations,
            last_good: Annotations::new(),
            labels: self.metadata.labels,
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
    pub labels: Labels,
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
    labels: Option<Labels>,
}

impl From<RawMetadata> for Metadata {
    fn from(raw: RawMetadata) -> Self {
        let mut annotations = raw.annotations.unwrap_or_default();
        let is_pod = !raw.namespace.is_empty();
        let labels = raw
            .labels
            .into_iter()
            .flatten()
            .filter(|(key, _)| is_pod || key != NAMESPACE_NAME_LABEL);
        Self {
            uid: annotations.remove(MIRROR).unwrap_or(raw.uid),
            annotations: ours(annotations, is_pod),
            labels: labels.take(if is_pod { MAX_POD_LABELS + 1 } else { usize::MAX }).collect(),
            name: raw.name,
            namespace: raw.namespace,
            resource_version: raw.resource_version,
            is_terminating: raw.deletion_timestamp.is_some(),
        }
    }
}

/// Keeps the keys that Weir reads, and the first few that were meant for it. A tenant may put
/// 256 KiB on each pod, so a value past its limit is cut, in a way that leaves it invalid.
fn ours(all: Annotations, is_pod: bool) -> Annotations {
    let (mut kept, mut stray) = (Annotations::new(), 0);
    for (key, mut value) in all {
        let most = match key.as_str() {
            annotations::INTERFACES if is_pod => interfaces::MAX_BYTES,
            key if is_pod && keys::Object::Pod.has(key) => 256,
            key if !is_pod && (keys::Object::Namespace.has(key) || keys::Object::Node.has(key)) => {
                16 << 10
            }
            key if stray < keys::MAX_STRAY
                && (annotations::is_ours(key) || keys::Object::Pod.is_stray(key)) =>
            {
                stray += 1;
                0
            }
            _ => continue,
        };
        if value.len() > most {
            value = format!("{}... (cut)", &value[..value.floor_char_boundary(most)]);
        }
        kept.insert(key, value);
    }
    kept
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
            "example.com/padding": "x",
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

    #[test]
    fn every_key_that_a_pod_may_have_is_kept() {
        let entry = |key: &str| (key.to_owned(), "x".to_owned());
        let own: Annotations = keys::Object::Pod.keys().map(entry).collect();
        assert_eq!(ours(own.clone(), true), own);
        let stray = (0..1000).map(|n| (format!("weir/a{n}"), "x".repeat(200)));
        let kept = ours(stray.chain(own.clone()).collect(), true);
        assert_eq!(kept.len(), own.len() + keys::MAX_STRAY);
        assert!(kept.values().all(|value| value.len() < 10));
    }

    #[test]
    fn a_guarantee_is_what_the_scheduler_counts() {
        let container = |amount: &str, policy: &str| {
            let limits = json!({"weir/egress-guarantee": amount, "cpu": "1"});
            json!({"resources": {"limits": limits}, "restartPolicy": policy})
        };
        let guarantee = |phase: &str, init: &str| {
            let spec = json!({
                "initContainers": [container("5M", "Always"), container(init, "")],
                "containers": [container("10M", ""), container("20M", ""), {}],
            });
            let object = json!({"spec": spec, "status": {"phase": phase}});
            serde_json::from_value::<Object>(object)
                .unwrap()
                .into_pod()
                .guarantees
                .egress
                .to_string()
        };
        assert_eq!(guarantee("Running", "1M"), "35M");
        assert_eq!(guarantee("Running", "40M"), "45M");
        assert_eq!(guarantee("Succeeded", "1M"), "none");
    }
}
