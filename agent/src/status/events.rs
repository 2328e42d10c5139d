//! What a pod's owner should be told.

use weir_api::{condition::Effect, names::PodName, rate::Direction, status::AttachmentStatus};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodEvent {
    pub pod: PodName,
    pub reason: EventReason,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum EventReason {
    InvalidLimit,
    LimitNotEnforced,
    BondSwitched,
}

impl EventReason {
    /// An Event's `reason`.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::InvalidLimit => "InvalidBandwidthLimit",
            Self::LimitNotEnforced => "BandwidthLimitNotEnforced",
            Self::BondSwitched => "BondSwitched",
        }
    }
}

impl PodEvent {
    /// What is wrong with an interface's limits.
    pub(super) fn warnings(status: &AttachmentStatus) -> Vec<Self> {
        let mut events = Vec::new();
        for direction in Direction::BOTH {
            let limit = status.direction(direction).limit_bits_per_second;
            for condition in &status.conditions {
                if condition.direction.is_some_and(|other| other != direction) {
                    continue;
                }
                let (reason, message) = match (condition.reason.effect(), limit) {
                    (Some(Effect::Invalid), _) => (
                        EventReason::InvalidLimit,
                        format!("Ignored on {}: {condition}", status.interface),
                    ),
                    (Some(Effect::NotEnforced), Some(limit)) => (
                        EventReason::LimitNotEnforced,
                        format!("The {direction} limit of {limit} is not enforced: {condition}"),
                    ),
                    _ => continue,
                };
                events.push(Self { pod: status.pod_name(), reason, message });
            }
        }
        events
    }
}
