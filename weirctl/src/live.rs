//! Live rates, from two listings.

use std::{collections::HashMap, fmt};

use serde::{Serialize, Serializer, ser::Error};
use weir_api::{
    rate::{Direction, PerDirection},
    status::{AttachmentStatus, DirectionStatus, Listing, Traffic},
};

/// A listing, with what moved since the one before.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Live {
    pub sampled_nanos: u64,
    pub interval_seconds: f64,
    pub attachments: Vec<LiveAttachment>,
}

#[derive(Debug)]
pub struct LiveAttachment {
    pub status: AttachmentStatus,
    pub rates: PerDirection<Rates>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Rates {
    pub bits: PerSecond,
    pub drops: PerSecond,
}

/// A measured rate. It shows with three digits and a suffix.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PerSecond(pub u64);

impl Live {
    /// An attachment that is new in `after` has no rate yet, and shows 0.
    pub fn between(before: &Listing, after: &Listing) -> Self {
        let seconds = after.sampled_nanos.saturating_sub(before.sampled_nanos).max(1) as f64 / 1e9;
        let earlier: HashMap<_, _> = before.attachments.iter().map(|old| (old.id, old)).collect();
        let live = |new: &AttachmentStatus| {
            let old = earlier.get(&new.id).copied().unwrap_or(new);
            let rates = PerDirection::from_fn(|direction| {
                let rate = |count: fn(&Traffic) -> u64, scale: f64| {
                    let [old, new] = [old, new].map(|at| count(&at.direction(direction).traffic));
                    PerSecond((new.saturating_sub(old) as f64 * scale / seconds).round() as u64)
                };
                Rates {
                    bits: rate(|traffic| traffic.bytes, 8.0),
                    drops: rate(|traffic| traffic.dropped_packets.total(), 1.0),
                }
            });
            LiveAttachment { status: new.clone(), rates }
        };
        let attachments = after.attachments.iter().map(live).collect();
        Self { sampled_nanos: after.sampled_nanos, interval_seconds: seconds, attachments }
    }
}

/// The agent's own object, with each direction's rates beside its limit.
impl Serialize for LiveAttachment {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serde_json::to_value(&self.status).map_err(S::Error::custom)?;
        for direction in Direction::BOTH {
            let (side, rates) = (&mut object[direction.as_str()], self.rates[direction]);
            side["rateBitsPerSecond"] = rates.bits.0.into();
            side["dropsPerSecond"] = rates.drops.0.into();
        }
        object.serialize(serializer)
    }
}

impl fmt::Display for PerSecond {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut value, mut suffix) = (self.0 as f64, "");
        for next in ["k", "M", "G", "T", "P"] {
            if value >= 999.5 {
                (value, suffix) = (value / 1000.0, next);
            }
        }
        let decimals = match value {
            _ if suffix.is_empty() => 0,
            ..9.995 => 2,
            ..99.95 => 1,
            _ => 0,
        };
        write!(f, "{value:.decimals$}{suffix}")
    }
}

/// A limit for a table's cell. One that does not hold is marked with `!`.
pub fn limit_cell(side: &DirectionStatus) -> String {
    match side.limit_bits_per_second {
        Some(limit) if side.enforced => limit.to_string(),
        Some(limit) => format!("{limit}!"),
        None if side.invalid.is_some() => "invalid!".to_owned(),
        None => String::new(),
    }
}

/// Why an attachment's limits are not quite what was asked for.
pub fn remarks(status: &AttachmentStatus) -> Vec<String> {
    let mut remarks: Vec<_> = status.error.iter().cloned().collect();
    let mut add = |what: &str, reason: fn(&DirectionStatus) -> &Option<String>| {
        let reasons = Direction::BOTH.map(|direction| {
            reason(status.direction(direction))
                .as_ref()
                .filter(|r| status.error.as_ref() != Some(r))
        });
        match reasons {
            [Some(ingress), Some(egress)] if ingress == egress => {
                remarks.push(format!("{what}: {egress}"));
            }
            _ => remarks.extend(Direction::BOTH.iter().zip(reasons).filter_map(
                |(direction, reason)| Some(format!("{direction} {what}: {}", reason?)),
            )),
        }
    };
    add("not enforced", |side| &side.not_enforced);
    add("degraded", |side| &side.degraded);
    add("invalid", |side| &side.invalid);
    remarks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_keep_three_digits() {
        let shown = [0, 999, 1000, 9_994, 9_996, 99_960, 999_499, 999_500, 12_345_678_901]
            .map(|rate| PerSecond(rate).to_string());
        assert_eq!(
            shown,
            ["0", "999", "1.00k", "9.99k", "10.0k", "100k", "999k", "1.00M", "12.3G"]
        );
    }
}
