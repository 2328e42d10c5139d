//! The attachment record: what the plugin tells the agent about one interface
//! of one pod, and what DEL needs in order to undo it.

use std::path::PathBuf;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    annotations::Annotations,
    bond::BondRecord,
    controls::ControlTerms,
    names::{AttachmentId, ContainerId, IfName, NetworkName, PodName},
    rate::{Bandwidth, Limit, PerDirection},
    sharing::ShareTerms,
    store::Versioned,
};

/// The most exempt subnets that one source may list.
pub const MAX_UNSHAPED_SUBNETS: usize = 256;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub container_id: ContainerId,
    pub interface: IfName,
    pub network: NetworkName,
    pub netns: NetnsRef,
    /// Absent when the runtime is not Kubernetes.
    #[serde(default)]
    pub pod: Option<PodName>,
    #[serde(default)]
    pub pod_uid: Option<String>,
    /// Microseconds since the epoch. Tells a pod from an older one of its name.
    pub created_micros: u64,
    pub phase: Phase,
    pub kind: Kind,
    #[serde(default)]
    pub limits: RecordLimits,
    /// For an interface from `weir/interfaces`: the one whose ADD made it.
    #[serde(default)]
    pub parent: Option<AttachmentId>,
    /// The interfaces from `weir/interfaces` that this one's DEL removes.
    #[serde(default)]
    pub children: Vec<IfName>,
}

impl Versioned for Record {
    const VERSION: u32 = 1;
}

impl Record {
    pub fn id(&self) -> AttachmentId {
        AttachmentId::new(&self.container_id, &self.interface)
    }

    pub fn is_primary(&self) -> bool {
        self.interface.is_primary()
    }

    /// The pod, or else the container ID in no namespace.
    pub fn pod_name(&self) -> PodName {
        self.pod.clone().unwrap_or_else(|| PodName {
            namespace: String::new(),
            name: self.container_id.to_string(),
        })
    }
}

/// A network namespace. Paths are reused, cookies never are.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetnsRef {
    pub path: PathBuf,
    pub cookie: NetnsCookie,
}

/// The kernel's `SO_NETNS_COOKIE`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NetnsCookie(pub u64);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Phase {
    /// ADD is under way, or died. The agent leaves the interface alone.
    Wiring,
    Ready,
    /// DEL is under way, or died. The agent lets go of the interface.
    Releasing,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Kind {
    /// Another plugin made the interface.
    Chained,
    /// Like `Chained`, but the agent found the pod already running.
    Adopted,
    /// Weir made a veth pair.
    Routed {
        host_interface: IfName,
    },
    Bonded(Box<BondRecord>),
}

impl Kind {
    pub const fn as_str(&self) -> &'static str {
        match self {
            Self::Chained => "chained",
            Self::Adopted => "adopted",
            Self::Routed { .. } => "routed",
            Self::Bonded(_) => "bonded",
        }
    }
}

/// What the CNI call said about limits. The agent ranks these among the other
/// sources.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RecordLimits {
    /// Static keys, or the bandwidth that a Multus selection or a
    /// `weir/interfaces` entry gives this one interface. As in the stock
    /// plugin, one static key sets both directions.
    pub config: PerDirection<Option<Limit>>,
    /// `runtimeConfig.bandwidth`: the runtime's reading of the standard
    /// annotations.
    pub runtime: PerDirection<Option<Bandwidth>>,
    /// The pod's annotations that Weir reads, where the runtime sent them.
    pub annotations: Annotations,
    /// Whether the config declares the `bandwidth` capability, which lets the
    /// pod's annotations reach a secondary interface.
    pub capability: bool,
    pub unshaped_subnets: Vec<IpNet>,
    /// If there are any, only these peers are limited.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shaped_subnets: Vec<IpNet>,
    /// The keys `class`, `ingressGuarantee` and `egressGuarantee`.
    #[serde(skip_serializing_if = "ShareTerms::is_empty")]
    pub share: ShareTerms,
    #[serde(skip_serializing_if = "ControlTerms::is_empty")]
    pub controls: ControlTerms,
}
