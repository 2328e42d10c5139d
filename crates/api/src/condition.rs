//! What is wrong, in a form that a program can act on. A message is for people,
//! and may be reworded in any release; a reason never changes.

use serde::{Deserialize, Serialize};

use crate::rate::Direction;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Condition {
    pub reason: Reason,
    pub message: String,
    /// The limit that it is about. Absent if it is about more than one limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub direction: Option<Direction>,
}

impl Condition {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), direction: None }
    }

    #[must_use]
    pub fn about(self, direction: Direction) -> Self {
        Self { direction: Some(direction), ..self }
    }
}

#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[non_exhaustive]
pub enum Reason {
    /// The node config is refused, and the last good one is in use.
    InvalidConfig,
    InvalidNodeAnnotation,
    ApiServerUnreachable,
    /// A record, or the folder of records, cannot be read.
    DamagedRecord,
    /// A record has gone with no sign of a DEL.
    MissingRecord,
    /// The pod's namespace cannot be opened, and may well be alive.
    NamespaceUnreachable,
    /// The kernel refused a change, or the interface is gone.
    ApplyFailed,
    /// Another program's qdisc is where the pacer must go.
    ForeignQdisc,
    /// Another program's filter is where a hook must go.
    ForeignFilter,
    /// The pod has no interface of its own.
    HostNetwork,
    /// The pod started without Weir, and its interface was not found.
    NotAdopted,
    /// A value was passed over.
    InvalidLimit,
    /// Ingress is held by dropping, for lack of a queue in the pod.
    NoIngressQueue,
    /// The limit also applies to subnets that should be exempt.
    ExemptionFailed,
    /// A pod's bond could not be set up.
    BondFailed,
    /// Something is wrong with one of a bond's links.
    BondDegraded,
    /// Every link of a bond is down.
    BondDown,
    UplinkFailed,
    /// Egress is held by dropping, for lack of a place for its queue.
    NoEgressQueue,
    /// Another program's qdisc is where the pacer would go, so the queue is elsewhere.
    QueueMoved,
    /// Traffic takes a path on which Weir cannot hold it.
    TrafficEscapes,
    /// TCP on ingress is slowed by loss, since its windows cannot be steered.
    NoSteering,
    /// A link cannot be shared as the node config says, or its load cannot be measured.
    SharingFailed,
    /// A pool's guarantees add up to more than its capacity, and are scaled down.
    GuaranteesDoNotFit,
    /// A pod does not get the class or the guarantee that it has asked for.
    ShareOverruled,
    /// The Node's extended resources are not as they should be.
    AdvertiseFailed,
    /// An annotation was meant for Weir, but is misspelt or on the wrong kind of object.
    UnknownAnnotation,
    /// A cap or a budget keeps a pod from what it has asked for.
    LimitOverruled,
    /// `weirctl set` lets a pod pass its cap.
    CapLifted,
    /// A `TrafficPolicy` cannot be read, and its last good version is in use if it had one.
    InvalidPolicy,
    /// A packet rate, a connection rate or a DSCP does not hold.
    ControlsFailed,
    /// A bond would not outlast the loss of one more link.
    NoSpareLink,
    /// A lost link is not made up for while the agent is down.
    FailoverNeedsAgent,
    /// A bond's links cannot follow a setting of the pod's interface.
    BondSettingRefused,
    /// A reason of a later release.
    #[serde(other)]
    Unknown,
}

/// What a condition does to an attachment's limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    NotEnforced,
    /// The limit holds, but not in the best way.
    Degraded,
    Invalid,
}

impl Reason {
    /// `None` for a reason that is not about a limit.
    pub const fn effect(self) -> Option<Effect> {
        match self {
            Self::NamespaceUnreachable
            | Self::ApplyFailed
            | Self::ForeignQdisc
            | Self::ForeignFilter
            | Self::HostNetwork
            | Self::NotAdopted
            | Self::TrafficEscapes => Some(Effect::NotEnforced),
            Self::NoIngressQueue
            | Self::NoEgressQueue
            | Self::QueueMoved
            | Self::NoSteering
            | Self::ExemptionFailed => Some(Effect::Degraded),
            Self::InvalidLimit => Some(Effect::Invalid),
            _ => None,
        }
    }
}
