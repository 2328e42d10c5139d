//! Which limit applies to an attachment.

#[cfg(test)]
mod tests;

use std::{fmt, str::FromStr};

use ipnet::IpNet;
use weir_api::{
    annotations::{self, Annotations},
    node_config::{Mode, NodeConfig},
    rate::{Bandwidth, Burst, Direction, Limit, PerDirection, Rate},
    record::{MAX_UNSHAPED_SUBNETS, Record},
    status::LimitSource,
    text::Quoted,
};

use crate::cluster::Cluster;

/// Under a cap, a burst is at most the cap's bits per second over this.
const BURSTS_PER_SECOND: u64 = 10;

/// What `weirctl set` chose.
pub type Override = PerDirection<Option<Limit>>;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Plan {
    pub mode: Mode,
    pub directions: PerDirection<Decision>,
    /// Sorted, without repeats.
    pub unshaped: Vec<IpNet>,
    /// Whether an ingress limit slows TCP by its receive window.
    pub steers_windows: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Decision {
    pub limit: Option<Bandwidth>,
    /// Also set when the source chose no limit.
    pub source: Option<LimitSource>,
    /// Values that were passed over, each with its key.
    pub invalid: Vec<String>,
}

impl Plan {
    /// The limit that the kernel should hold.
    pub fn enforced(&self, direction: Direction) -> Option<Bandwidth> {
        self.directions[direction].limit.filter(|_| self.mode == Mode::Enforce)
    }
}

/// The node's mode, and what is wrong with its annotation if that is ignored.
pub fn mode(config: &NodeConfig, cluster: &Cluster) -> (Mode, Vec<String>) {
    let mut invalid = Vec::new();
    let mode = read(Some(&cluster.node), "node", annotations::MODE, &mut invalid);
    (mode.unwrap_or(config.mode), invalid)
}

pub fn plan(record: &Record, chosen: Override, config: &NodeConfig, cluster: &Cluster) -> Plan {
    let sources = Sources { record, config, cluster };
    let mut directions = PerDirection::from_fn(|direction| match chosen[direction] {
        Some(limit) => Decision {
            limit: limit.bandwidth(),
            source: Some(LimitSource::Weirctl),
            invalid: Vec::new(),
        },
        None => sources.decide(direction),
    });
    let mut invalid = Vec::new();
    let unshaped = sources.unshaped(&mut invalid);
    for direction in Direction::BOTH {
        directions[direction].invalid.extend(invalid.iter().cloned());
    }
    let steers_windows =
        directions.ingress.limit.is_some() && sources.steers(&mut directions.ingress.invalid);
    Plan { mode: mode(config, cluster).0, directions, unshaped, steers_windows }
}

struct Sources<'a> {
    record: &'a Record,
    config: &'a NodeConfig,
    cluster: &'a Cluster,
}

impl Sources<'_> {
    fn decide(&self, direction: Direction) -> Decision {
        let mut invalid = Vec::new();
        let asked = match self.record.limits.config[direction] {
            Some(limit) => Some((limit.bandwidth(), LimitSource::Config)),
            None => self
                .annotated(direction, &mut invalid)
                .map(|asked| (Some(asked), LimitSource::Annotation)),
        };
        let is_misspelt = asked.is_none() && !invalid.is_empty();
        let cap = self.cap(direction, &mut invalid);
        let asked = asked.or_else(|| {
            let (rate, source) = self.default(direction, &mut invalid)?;
            (!is_misspelt || cap.is_none()).then_some((Some(rate.into()), source))
        });

        let (mut limit, mut source) = (asked.and_then(|asked| asked.0), asked.map(|asked| asked.1));
        let mut burst = limit.and_then(|limit| limit.burst);
        if source != Some(LimitSource::Config) {
            burst =
                read(self.pod_annotations(), "pod", annotations::BURST[direction], &mut invalid)
                    .or(burst);
        }
        if let Some((cap, cap_source)) = cap {
            if limit.is_none_or(|limit| limit.rate > cap) {
                (limit, source) = (Some(cap.into()), Some(cap_source));
            }
            burst = burst.min(Some(Burst::from_bits(cap.bits_per_second() / BURSTS_PER_SECOND)));
        }
        Decision { limit: limit.map(|limit| Bandwidth { burst, ..limit }), source, invalid }
    }

    /// The API server's once it has answered, until then the runtime's.
    fn latest_annotations(&self) -> &Annotations {
        let live = self.cluster.pod_of(self.record).map(|pod| &pod.annotations);
        live.unwrap_or(&self.record.limits.annotations)
    }

    /// `None` for an interface that the pod's limits do not reach.
    fn pod_annotations(&self) -> Option<&Annotations> {
        (self.record.is_primary() || self.record.limits.capability)
            .then(|| self.latest_annotations())
    }

    /// A pod can turn steering off, for all of its interfaces, but not on.
    fn steers(&self, invalid: &mut Vec<String>) -> bool {
        let pod = read(Some(self.latest_annotations()), "pod", annotations::STEER_WINDOWS, invalid);
        self.config.steer_windows && pod.is_none_or(|Switch(is_on)| is_on)
    }

    fn annotated(&self, direction: Direction, invalid: &mut Vec<String>) -> Option<Bandwidth> {
        let pod = Some(self.pod_annotations()?);
        let mut rate = |key| read::<Rate>(pod, "pod", key, invalid).map(Bandwidth::from);
        rate(annotations::BANDWIDTH[direction]).or_else(|| {
            if !self.config.standard_annotations {
                return None;
            }
            let is_live = self.cluster.pod_of(self.record).is_some();
            let from_runtime = self.record.limits.runtime[direction].filter(|_| !is_live);
            from_runtime.or_else(|| rate(annotations::STANDARD_BANDWIDTH[direction]))
        })
    }

    fn default(
        &self,
        direction: Direction,
        invalid: &mut Vec<String>,
    ) -> Option<(Rate, LimitSource)> {
        if !self.record.is_primary() {
            return None;
        }
        let node =
            self.config.limits.default[direction].map(|rate| (rate, LimitSource::NodeDefault));
        (self.of_namespace(annotations::DEFAULT_BANDWIDTH[direction], invalid))
            .map(|rate| (rate, LimitSource::NamespaceDefault))
            .or(node.filter(|_| !self.is_excluded()))
    }

    fn cap(&self, direction: Direction, invalid: &mut Vec<String>) -> Option<(Rate, LimitSource)> {
        let node = self.config.limits.max[direction].map(|rate| (rate, LimitSource::NodeCap));
        (self.of_namespace(annotations::MAX_BANDWIDTH[direction], invalid))
            .map(|rate| (rate, LimitSource::NamespaceCap))
            .or(node.filter(|_| !self.is_excluded()))
    }

    fn is_excluded(&self) -> bool {
        let excluded = &self.config.limits.exclude_namespaces;
        self.record.pod.as_ref().is_some_and(|pod| excluded.contains(&pod.namespace))
    }

    fn of_namespace<T: FromStr<Err: fmt::Display>>(
        &self,
        key: &str,
        invalid: &mut Vec<String>,
    ) -> Option<T> {
        read(self.cluster.namespace_of(self.record), "namespace", key, invalid)
    }

    fn unshaped(&self, invalid: &mut Vec<String>) -> Vec<IpNet> {
        // A tenant can write the CNI config of a secondary network.
        let is_capped =
            Direction::BOTH.iter().any(|direction| self.cap(*direction, &mut Vec::new()).is_some());
        let of_config = self.record.limits.unshaped_subnets.iter().filter(|_| !is_capped);
        let Subnets(of_namespace) =
            self.of_namespace(annotations::UNSHAPED_SUBNETS, invalid).unwrap_or_default();
        let mut subnets: Vec<_> = self
            .config
            .unshaped_subnets()
            .chain(of_config)
            .chain(&of_namespace)
            .map(IpNet::trunc)
            .collect();
        subnets.sort();
        subnets.dedup();
        subnets
    }
}

/// An annotation's value. A bad one counts as absent, and is noted.
fn read<T: FromStr<Err: fmt::Display>>(
    annotations: Option<&Annotations>,
    owner: &str,
    key: &str,
    invalid: &mut Vec<String>,
) -> Option<T> {
    let value = annotations?.get(key)?.parse();
    value.map_err(|error| invalid.push(format!("the {owner}'s {key}: {error}"))).ok()
}

/// `true` or `false`, in any letter case.
struct Switch(bool);

impl FromStr for Switch {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let value = text.trim().to_ascii_lowercase().parse();
        value.map(Self).map_err(|_| format!("{} is neither true nor false", Quoted(text)))
    }
}

/// CIDRs, with commas or white space between them.
#[derive(Debug, Default)]
struct Subnets(Vec<IpNet>);

impl FromStr for Subnets {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts =
            text.split(|c: char| c == ',' || c.is_whitespace()).filter(|part| !part.is_empty());
        let subnets = parts
            .take(MAX_UNSHAPED_SUBNETS + 1)
            .map(|part| {
                part.parse()
                    .map_err(|_| format!("{} is not a CIDR such as 10.0.0.0/8", Quoted(part)))
            })
            .collect::<Result<Vec<IpNet>, String>>()?;
        if subnets.len() > MAX_UNSHAPED_SUBNETS {
            return Err(format!("it lists more than {MAX_UNSHAPED_SUBNETS} subnets"));
        }
        Ok(Self(subnets))
    }
}
