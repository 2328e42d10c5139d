//! Live rates, from two listings.

use std::{
    collections::{BTreeMap, HashMap},
    fmt, thread,
    time::Duration,
};

use serde::{Serialize, Serializer, ser::Error};
use weir_api::{
    rate::{Direction, PerDirection},
    status::{AttachmentStatus, Listing, Traffic},
};

/// Long enough to hold dozens of packets at 1M, and short enough not to bore.
pub const SAMPLE: Duration = Duration::from_millis(500);

/// What the agents said at one moment.
#[derive(Debug, Default)]
pub struct Sample {
    /// By node. The one node of `weirctl` has no name.
    pub listings: BTreeMap<Option<String>, Listing>,
    /// Each node that did not answer, with the reason.
    pub silent_nodes: BTreeMap<String, String>,
}

impl Sample {
    pub fn of_this_node(listing: Listing) -> Self {
        Self { listings: [(None, listing)].into(), ..Self::default() }
    }

    pub fn retain(&mut self, is_wanted: impl Fn(&AttachmentStatus) -> bool) {
        self.listings.values_mut().for_each(|listing| listing.attachments.retain(&is_wanted));
    }
}

/// A sample, with what moved since the one before.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Live {
    pub sampled_nanos: u64,
    pub interval_seconds: f64,
    pub attachments: Vec<LiveAttachment>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub silent_nodes: BTreeMap<String, String>,
}

#[derive(Debug)]
pub struct LiveAttachment {
    pub node: Option<String>,
    pub status: AttachmentStatus,
    pub rates: PerDirection<Rates>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Rates {
    pub bits: PerSecond,
    /// The part of `bits` that uses none of the limit.
    pub exempt_bits: PerSecond,
    pub drops: PerSecond,
}

/// A measured rate. It shows with three digits and a suffix.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PerSecond(pub u64);

impl Live {
    /// From two samples, [`SAMPLE`] apart.
    pub fn measure(mut sample: impl FnMut() -> anyhow::Result<Sample>) -> anyhow::Result<Self> {
        let before = sample()?;
        if before.listings.values().all(|listing| listing.attachments.is_empty()) {
            return Ok(Self::between(&before, &before));
        }
        thread::sleep(SAMPLE);
        Ok(Self::between(&before, &sample()?))
    }

    /// An attachment that is new in `after` has no rate yet, and shows 0. Each node has its own
    /// clock, and the times are those of the last.
    pub fn between(before: &Sample, after: &Sample) -> Self {
        let mut live = Self { silent_nodes: after.silent_nodes.clone(), ..Self::default() };
        for (node, after) in &after.listings {
            let before = before.listings.get(node).unwrap_or(after);
            let seconds =
                after.sampled_nanos.saturating_sub(before.sampled_nanos).max(1) as f64 / 1e9;
            let earlier: HashMap<_, _> =
                before.attachments.iter().map(|old| (old.id, old)).collect();
            for new in &after.attachments {
                let old = earlier.get(&new.id).copied().unwrap_or(new);
                let rates = PerDirection::from_fn(|it| {
                    Rates::between(&old.direction(it).traffic, &new.direction(it).traffic, seconds)
                });
                live.attachments.push(LiveAttachment {
                    node: node.clone(),
                    status: new.clone(),
                    rates,
                });
            }
            (live.sampled_nanos, live.interval_seconds) = (after.sampled_nanos, seconds);
        }
        live.attachments.sort_by(|a, b| {
            (&a.status.namespace, &a.status.pod).cmp(&(&b.status.namespace, &b.status.pod))
        });
        live
    }

    /// Whether its tables need a column for the node.
    pub fn has_nodes(&self) -> bool {
        self.attachments.iter().any(|it| it.node.is_some())
    }
}

impl Rates {
    fn between(old: &Traffic, new: &Traffic, seconds: f64) -> Self {
        let rate = |count: fn(&Traffic) -> u64, scale: f64| {
            PerSecond(
                (count(new).saturating_sub(count(old)) as f64 * scale / seconds).round() as u64
            )
        };
        Self {
            bits: rate(|traffic| traffic.bytes, 8.0),
            exempt_bits: rate(|traffic| traffic.exempt_bytes, 8.0),
            drops: rate(|traffic| traffic.dropped_packets.total(), 1.0),
        }
    }
}

impl LiveAttachment {
    /// The rate that counts against the limit, over the limit.
    pub fn use_of_limit(&self, direction: Direction) -> Option<f64> {
        let limit = self.status.direction(direction).limit_bits_per_second?;
        let Rates { bits, exempt_bits, .. } = self.rates[direction];
        Some(bits.0.saturating_sub(exempt_bits.0) as f64 / limit.bits_per_second() as f64)
    }
}

/// The agent's own object, with each direction's rates beside its limit.
impl Serialize for LiveAttachment {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serde_json::to_value(&self.status).map_err(S::Error::custom)?;
        for direction in Direction::BOTH {
            let (side, rates) = (&mut object[direction.as_str()], self.rates[direction]);
            side["rateBitsPerSecond"] = rates.bits.0.into();
            side["exemptBitsPerSecond"] = rates.exempt_bits.0.into();
            side["dropsPerSecond"] = rates.drops.0.into();
            side["source"] = self.status.direction(direction).source_name().into();
        }
        if let Some(node) = &self.node {
            object["node"] = node.as_str().into();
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
