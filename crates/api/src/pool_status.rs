//! What the agent reports of its pools. `weirctl link -o json` prints these types, so a
//! field may be added but never renamed or removed.

use serde::{Deserialize, Serialize};

use crate::{
    names::{AttachmentId, IfName},
    rate::{Direction, Rate},
    sharing::Class,
};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolListing {
    /// When the counters were read, on the node's monotonic clock. Two listings give rates.
    pub sampled_nanos: u64,
    pub pools: Vec<PoolStatus>,
}

#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum PoolType {
    /// The node's own link.
    Link,
    Uplink,
    /// A namespace's budget on this node.
    Namespace,
}

/// One direction of a link or a budget.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolStatus {
    pub r#type: PoolType,
    /// The device, the uplink or the namespace.
    pub name: String,
    pub direction: Direction,
    pub capacity_bits_per_second: Rate,
    /// What the link itself reports, if anything.
    pub speed_bits_per_second: Option<Rate>,
    /// The sum of the members' guarantees, before any scaling down.
    pub guaranteed_bits_per_second: u64,
    /// All that a link has carried, the host's traffic included. For a budget, its members' sum.
    pub bytes: u64,
    pub members: Vec<PoolMember>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolMember {
    pub id: AttachmentId,
    pub namespace: String,
    pub pod: String,
    pub interface: IfName,
    #[serde(flatten)]
    pub share: ShareStatus,
    /// What it has sent or received in this pool.
    pub bytes: u64,
}

/// What one direction of an interface has of its pools.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ShareStatus {
    pub class: Class,
    /// After scaling down, where the guarantees do not fit.
    pub guarantee_bits_per_second: u64,
    /// What it gets now, or would get if it began to send. It is never over its limit.
    pub share_bits_per_second: u64,
    /// Whether it wants more than its share.
    pub backlogged: bool,
}
