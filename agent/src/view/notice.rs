//! What a pod's owner should be told.

use weir_api::{names::PodName, rate::Direction, status::AttachmentStatus};

use super::row::OBSERVING;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Notice {
    pub pod: PodName,
    pub reason: Reason,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    InvalidLimit,
    LimitNotEnforced,
    BondSwitched,
}

impl Reason {
    /// An Event's `reason`.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::InvalidLimit => "InvalidBandwidthLimit",
            Self::LimitNotEnforced => "BandwidthLimitNotEnforced",
            Self::BondSwitched => "BondSwitched",
        }
    }
}

/// What is wrong with an interface's limits. Observe mode is the operator's
/// choice for the whole node, and no pod's problem.
pub fn complaints(status: &AttachmentStatus) -> Vec<Notice> {
    let mut notices = Vec::new();
    let mut add =
        |reason, message| notices.push(Notice { pod: status.pod_name(), reason, message });
    for direction in Direction::BOTH {
        let (side, interface) = (status.direction(direction), &status.interface);
        if let Some(invalid) = &side.invalid {
            add(Reason::InvalidLimit, format!("Ignored on {interface}: {invalid}"));
        }
        if let (Some(limit), Some(why)) = (side.limit_bits_per_second, &side.not_enforced)
            && why != OBSERVING
        {
            let message = format!("The {direction} limit of {limit} is not enforced: {why}");
            add(Reason::LimitNotEnforced, message);
        }
    }
    notices
}
