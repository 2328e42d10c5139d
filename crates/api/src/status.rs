//! What the agent reports. `weirctl -o json` prints these types, so a field
//! may be added but never renamed or removed.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    condition::Condition,
    controls::{Dscp, Frequency},
    names::{AttachmentId, ContainerId, IfName, NetworkName, PodName},
    node_config::Mode,
    pool_status::ShareStatus,
    rate::{Burst, Direction, Rate},
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeStatus {
    pub version: String,
    /// Whether every record found at start-up has been applied, and at least one
    /// attachment works, if there are any.
    pub ready: bool,
    pub mode: Mode,
    pub bypass: bool,
    pub pacer: Pacer,
    pub attach: AttachMethod,
    pub bpf_dir: PathBuf,
    pub attachments: usize,
    /// Attachments with a limit in either direction.
    pub limited: usize,
    /// Absent where the agent runs without Kubernetes.
    #[serde(default)]
    pub kubernetes: Option<KubernetesStatus>,
    /// What an operator should look at: a refused node config, a damaged
    /// record, a limit that is invalid or not enforced.
    pub problems: Vec<String>,
    /// The same problems, each with its reason. Release 0.1.0 sends none.
    #[serde(default)]
    pub conditions: Vec<Condition>,
    /// What works now, but may be weaker than the operator expects. These are no problems.
    #[serde(default)]
    pub warnings: Vec<Condition>,
}

/// The node config's file, as the agent last read it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConfigStatus {
    /// Absent without a file.
    pub sha256: Option<String>,
    /// Why it is refused.
    pub problem: Option<String>,
}

/// The agent's watch of the API server.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KubernetesStatus {
    pub node: String,
    pub connected: bool,
    /// Why not. Absent until the first attempt has ended.
    pub error: Option<String>,
}

/// The qdisc that releases packets at their departure times.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Pacer {
    Fq,
    /// For kernels without `sch_fq`.
    Htb,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum AttachMethod {
    Tcx,
    /// For kernels without tcx.
    Clsact,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Listing {
    /// When the counters were read, on the node's monotonic clock. Two
    /// listings give rates.
    pub sampled_nanos: u64,
    pub attachments: Vec<AttachmentStatus>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AttachmentStatus {
    pub id: AttachmentId,
    pub namespace: String,
    /// The container ID where the runtime named no pod.
    pub pod: String,
    pub container_id: ContainerId,
    pub interface: IfName,
    pub network: NetworkName,
    /// `chained`, `adopted`, `routed`, or `bonded`. A pod that has a limit and
    /// no attachment is `host` if it uses the host's network, or else `missing`.
    pub kind: String,
    pub ingress: DirectionStatus,
    pub egress: DirectionStatus,
    /// Why the agent cannot serve this interface at all.
    pub error: Option<String>,
    /// All that is wrong with it. Release 0.1.0 sends none.
    #[serde(default)]
    pub conditions: Vec<Condition>,
    /// The policies that select it, from the highest.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub policies: Vec<String>,
}

impl AttachmentStatus {
    pub fn pod_name(&self) -> PodName {
        PodName { namespace: self.namespace.clone(), name: self.pod.clone() }
    }

    pub const fn direction(&self, direction: Direction) -> &DirectionStatus {
        match direction {
            Direction::Ingress => &self.ingress,
            Direction::Egress => &self.egress,
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DirectionStatus {
    pub limit_bits_per_second: Option<Rate>,
    pub burst_bits: Option<Burst>,
    /// `None` for a policy's limit, which `policy` names. Release 0.1.0 would refuse a new variant.
    pub source: Option<LimitSource>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy: Option<PolicySource>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub packet_rate: Option<Sourced<Frequency>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connection_rate: Option<Sourced<Frequency>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dscp: Option<Sourced<Dscp>>,
    /// Why those three are set aside: by bypass, or in observe mode.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub controls_not_enforced: Option<String>,
    /// Whether the kernel holds traffic to the limit. False without a limit.
    pub enforced: bool,
    /// Why a limit that was asked for is not enforced.
    pub not_enforced: Option<String>,
    /// Why a limit holds in a worse way than usual.
    pub degraded: Option<String>,
    /// A value that was passed over, with its key and what is accepted.
    pub invalid: Option<String>,
    pub traffic: Traffic,
    /// Absent if the direction is in no pool. With two, the smaller share counts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share: Option<ShareStatus>,
    /// The bytes by peer group, where there are groups.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub peer_bytes: BTreeMap<String, u64>,
}

impl DirectionStatus {
    /// Where the limit comes from, such as `annotation` or `policy-cap`.
    pub fn source_name(&self) -> Option<&'static str> {
        self.source.map(Into::into).or(self.policy.as_ref().map(|policy| policy.kind.into()))
    }
}

/// The policy that a limit comes from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PolicySource {
    pub name: String,
    pub kind: PolicyField,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
pub enum PolicyField {
    #[strum(serialize = "policy-default")]
    Default,
    #[strum(serialize = "policy-cap")]
    Max,
}

/// A setting that holds.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sourced<T> {
    pub value: T,
    /// `config`, `annotation`, or `policy` and its name.
    pub source: String,
}

/// Counters since ADD. A GSO packet counts as its segments.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Traffic {
    pub bytes: u64,
    pub packets: u64,
    /// The part of `bytes` whose peer is exempt from the limit.
    pub exempt_bytes: u64,
    pub throttled_packets: u64,
    pub ecn_marked_packets: u64,
    /// On ingress, the pod's own packets whose receive window was lowered to slow it.
    pub steered_packets: u64,
    pub dropped_packets: Drops,
    /// How long a bulk packet that arrives now would wait.
    pub queue_delay_seconds: f64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Drops {
    /// To slow a flow that keeps a queue standing and takes no ECN mark.
    pub congestion: u64,
    /// The flow has long offered more than the whole limit, and has its share queued.
    pub flow_limit: u64,
    /// The whole queue is full.
    pub horizon: u64,
    /// Over the limit on a path with no queue.
    pub policed: u64,
    /// Over the limit at the host end, having got round the pod's own queue.
    pub backstop: u64,
    /// Sent again by TCP while the first copy was still in the queue.
    pub duplicate: u64,
    /// Over the limit on packets a second.
    pub packet_rate: u64,
    /// A SYN over the limit on new connections a second.
    pub connection_rate: u64,
}

impl Drops {
    /// Each count with its `reason` label.
    pub fn each(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        self.by_reason().into_iter().chain([
            ("duplicate", self.duplicate),
            ("packet_rate", self.packet_rate),
            ("connection_rate", self.connection_rate),
        ])
    }

    /// The counts of [`Self::each`] that release 0.1.0 has.
    pub const fn by_reason(&self) -> [(&'static str, u64); 5] {
        [
            ("congestion", self.congestion),
            ("flow_limit", self.flow_limit),
            ("horizon", self.horizon),
            ("policed", self.policed),
            ("backstop", self.backstop),
        ]
    }

    pub fn total(&self) -> u64 {
        self.each().map(|(_, count)| count).sum()
    }
}

/// Where a limit comes from, highest rank first. A cap replaces any but the
/// first.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::IntoStaticStr,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum LimitSource {
    Weirctl,
    Config,
    Annotation,
    NamespaceDefault,
    NodeDefault,
    NamespaceCap,
    NodeCap,
}
