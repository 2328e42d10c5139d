//! What a pod's owner should be told.

use weir_api::{
    condition::{Effect, Reason},
    names::PodName,
    rate::Direction,
    status::AttachmentStatus,
};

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
    ShareOverruled,
    LimitOverruled,
    CapLifted,
    UnknownAnnotation,
    BondSwitched,
    BondSettingRefused,
}

impl EventReason {
    /// For the conditions that say all there is to say.
    const fn of(reason: Reason) -> Option<Self> {
        match reason {
            Reason::ShareOverruled => Some(Self::ShareOverruled),
            Reason::LimitOverruled => Some(Self::LimitOverruled),
            Reason::ControlsFailed => Some(Self::LimitNotEnforced),
            Reason::CapLifted => Some(Self::CapLifted),
            Reason::UnknownAnnotation => Some(Self::UnknownAnnotation),
            _ => None,
        }
    }

    /// An Event's `reason`.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::InvalidLimit => "InvalidBandwidthLimit",
            Self::LimitNotEnforced => "BandwidthLimitNotEnforced",
            Self::ShareOverruled => "BandwidthShareOverruled",
            Self::LimitOverruled => "BandwidthLimitOverruled",
            Self::CapLifted => "BandwidthCapLifted",
            Self::UnknownAnnotation => "UnknownBandwidthAnnotation",
            Self::BondSwitched => "BondSwitched",
            Self::BondSettingRefused => "BondSettingRefused",
        }
    }
}

impl PodEvent {
    /// What is wrong with an interface's limits.
    pub(super) fn warnings(status: &AttachmentStatus) -> Vec<Self> {
        let mut events = Vec::new();
        for direction in Direction::BOTH {
            let side = status.direction(direction);
            let limit = side.limit_bits_per_second;
            let has_controls =
                side.packet_rate.is_some() || side.connection_rate.is_some() || side.dscp.is_some();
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
                    (Some(Effect::NotEnforced), None) if has_controls => (
                        EventReason::LimitNotEnforced,
                        format!(
                            "No packet rate, connection rate or DSCP holds on {direction}: {condition}"
                        ),
                    ),
                    _ => match EventReason::of(condition.reason) {
                        Some(reason) => (reason, format!("On {}, {condition}", status.interface)),
                        None => continue,
                    },
                };
                let event = Self { pod: status.pod_name(), reason, message };
                if !events.contains(&event) {
                    events.push(event);
                }
            }
        }
        events
    }
}
