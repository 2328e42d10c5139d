//! Which limit applies to an attachment.

#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};
use weir_api::{
    annotations,
    node_config::{Mode, NodeConfig},
    rate::{Bandwidth, Burst, Direction, Limit, PerDirection, Rate},
    record::Record,
    sharing::ShareTerms,
    status::{LimitSource, PolicyField, PolicySource},
};
use weir_dataplane::controls::ControlConfig;

use crate::{
    annotated::Annotated,
    cluster::Cluster,
    controls::{self, Controls},
    exemptions::{self, Exemptions},
    selection::Selected,
    sharing::{self, Terms},
    values::Switch,
};

/// Under a cap, a burst is at most the cap's bits per second over this.
const BURSTS_PER_SECOND: u64 = 10;

/// What `weirctl set` chose.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Override {
    pub limits: PerDirection<Option<Limit>>,
    pub share: ShareTerms,
}

impl Override {
    /// This choice, and the `earlier` one where it says nothing.
    #[must_use]
    pub fn or(self, earlier: Self) -> Self {
        let limits = PerDirection::from_fn(|it| self.limits[it].or(earlier.limits[it]));
        Self { limits, share: self.share.or(earlier.share) }
    }

    /// This choice, less all that a `later` one speaks of.
    #[must_use]
    pub fn without(mut self, later: Self) -> Self {
        self.share.class.take_if(|_| later.share.class.is_some());
        for direction in Direction::BOTH {
            self.limits[direction].take_if(|_| later.limits[direction].is_some());
            self.share.guarantee[direction].take_if(|_| later.share.guarantee[direction].is_some());
        }
        self
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Plan {
    pub mode: Mode,
    pub directions: PerDirection<Decision>,
    pub unshaped: Exemptions,
    /// Whether an ingress limit or share slows TCP by its receive window.
    pub steers_windows: bool,
    pub terms: Terms,
    /// What is wrong with the keys of its pod and its namespace that Weir does not read.
    pub stray_keys: Vec<String>,
    /// The names of the policies that select it, from the highest.
    pub policies: Vec<String>,
    /// Whether its bytes are also counted by peer group.
    pub counts_peers: bool,
}

/// Where a limit comes from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Source {
    Plain(LimitSource),
    Policy(PolicySource),
}

impl Source {
    fn policy(name: &str, kind: PolicyField) -> Self {
        Self::Policy(PolicySource { name: name.to_owned(), kind })
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Decision {
    pub limit: Option<Bandwidth>,
    /// Also set when the source chose no limit.
    pub source: Option<Source>,
    pub controls: Controls,
    /// Values that were passed over, each with its key.
    pub invalid: Vec<String>,
    /// What was asked for and does not hold, each with the reason.
    pub overruled: Vec<String>,
    /// The cap that `weirctl set` has let the interface pass.
    pub lifted_cap: Option<Rate>,
}

impl Plan {
    /// The limit that the kernel should hold.
    pub fn enforced(&self, direction: Direction) -> Option<Bandwidth> {
        self.directions[direction].limit.filter(|_| self.mode == Mode::Enforce)
    }

    /// The same for the controls.
    pub fn controls(&self, direction: Direction) -> ControlConfig {
        let config = self.directions[direction].controls.config();
        if self.mode == Mode::Enforce { config } else { ControlConfig::default() }
    }

    /// In bits per second. What is over the limit could never be used, and so is not reserved.
    pub fn guarantee(&self, direction: Direction) -> u64 {
        let limit = self.enforced(direction).map_or(Rate::MAX, |limit| limit.rate);
        self.terms.guarantees[direction].bits_per_second().min(limit.bits_per_second())
    }
}

/// The node's mode, and what is wrong with its annotation if that is ignored.
pub fn mode(config: &NodeConfig, cluster: &Cluster) -> (Mode, Vec<String>) {
    let mut invalid = Vec::new();
    let mode = cluster.of_node().read(annotations::MODE, &mut invalid);
    (mode.unwrap_or(config.mode), invalid)
}

pub fn plan(record: &Record, chosen: Override, config: &NodeConfig, cluster: &Cluster) -> Plan {
    let policies = &Selected::new(record, cluster);
    let sources = Sources { record, config, cluster, policies };
    let mut directions = PerDirection::from_fn(|direction| match chosen.limits[direction] {
        Some(limit) => sources.overridden(direction, limit),
        None => sources.decide(direction),
    });
    let mode = mode(config, cluster).0;
    // These concern both directions.
    let (mut all_invalid, mut all_overruled) = (Vec::new(), Vec::new());
    let mut terms =
        sharing::terms(record, chosen.share, config, cluster, policies, &mut all_invalid);
    let unshaped = sources.unshaped(&mut all_invalid, &mut all_overruled);
    all_overruled.extend(policies.doubt());
    for direction in Direction::BOTH {
        let Decision { invalid, overruled, controls, .. } = &mut directions[direction];
        overruled.extend(all_overruled.iter().cloned());
        invalid.extend(all_invalid.iter().cloned());
        let budget = sharing::budget(record, direction, config, cluster, invalid);
        terms.budgets[direction] = budget.filter(|_| mode == Mode::Enforce);
        let (configured, pod) = (record.limits.controls, sources.pod_annotations());
        *controls =
            controls::Sources { direction, configured, pod, policies, invalid, overruled }.decide();
    }
    let steers_windows = sources.steers(&mut directions.ingress.invalid);
    Plan {
        stray_keys: sources.stray_keys(),
        policies: policies.names(),
        counts_peers: !config.peer_groups.is_empty(),
        mode,
        directions,
        unshaped,
        steers_windows,
        terms,
    }
}

struct Sources<'a> {
    record: &'a Record,
    config: &'a NodeConfig,
    cluster: &'a Cluster,
    policies: &'a Selected<'a>,
}

impl Sources<'_> {
    fn overridden(&self, direction: Direction, limit: Limit) -> Decision {
        let (limit, mut invalid) = (limit.bandwidth(), Vec::new());
        let cap = self.cap(direction, &mut invalid).map(|(cap, _)| cap);
        Decision {
            lifted_cap: cap.filter(|cap| limit.is_none_or(|limit| limit.rate > *cap)),
            source: Some(Source::Plain(LimitSource::Weirctl)),
            limit,
            invalid,
            ..Decision::default()
        }
    }

    fn decide(&self, direction: Direction) -> Decision {
        let (mut invalid, mut overruled) = (Vec::new(), Vec::new());
        let configured = self.record.limits.config[direction];
        let asked = match configured {
            Some(limit) => Some((limit.bandwidth(), Source::Plain(LimitSource::Config))),
            None => (self.annotated(direction, &mut invalid))
                .map(|asked| (Some(asked), Source::Plain(LimitSource::Annotation))),
        };
        let own_rate = asked.as_ref().and_then(|asked| asked.0).map(|limit| limit.rate);
        let is_misspelt = asked.is_none() && !invalid.is_empty();
        let cap = self.cap(direction, &mut invalid);
        let asked = asked.or_else(|| {
            let (rate, source) = self.default(direction, &mut invalid)?;
            (!is_misspelt || cap.is_none()).then_some((Some(rate.into()), source))
        });
        let (limit, mut source) = asked.unzip();
        let mut limit = limit.flatten();

        let mut burst = limit.and_then(|limit| limit.burst);
        if let Some(pod) = self.pod_annotations().filter(|_| configured.is_none()) {
            burst = pod.read(annotations::BURST[direction], &mut invalid).or(burst);
        }
        if let Some((cap, cap_source)) = cap {
            if let Some(asked) = own_rate.filter(|asked| *asked > cap) {
                let whose = match &cap_source {
                    Source::Policy(policy) => format!("the policy {}", policy.name),
                    Source::Plain(LimitSource::NodeCap) => "the node's cap".to_owned(),
                    Source::Plain(_) => "the namespace's cap".to_owned(),
                };
                overruled.push(format!(
                    "the {direction} limit is {cap}, not {asked}: {whose} allows no more"
                ));
            }
            if limit.is_none_or(|limit| limit.rate > cap) {
                (limit, source) = (Some(cap.into()), Some(cap_source));
            }
            burst = burst.min(Some(Burst::from_bits(cap.bits_per_second() / BURSTS_PER_SECOND)));
        }
        let limit = limit.map(|limit| Bandwidth { burst, ..limit });
        Decision { limit, source, invalid, overruled, ..Decision::default() }
    }

    /// `None` for an interface that the pod's limits do not reach.
    fn pod_annotations(&self) -> Option<Annotated<'_>> {
        (self.record.is_primary() || self.record.limits.capability)
            .then(|| self.cluster.of_pod(self.record))
    }

    /// A pod can turn steering off, for all of its interfaces, but not on.
    fn steers(&self, invalid: &mut Vec<String>) -> bool {
        let pod = self.cluster.of_pod(self.record).read(annotations::STEER_WINDOWS, invalid);
        self.config.steer_windows && pod.is_none_or(|Switch(is_on)| is_on)
    }

    fn annotated(&self, direction: Direction, invalid: &mut Vec<String>) -> Option<Bandwidth> {
        let pod = self.pod_annotations()?;
        let mut rate = |key| pod.read::<Rate>(key, invalid).map(Bandwidth::from);
        rate(annotations::BANDWIDTH[direction]).or_else(|| {
            if !self.config.standard_annotations {
                return None;
            }
            let is_live = self.cluster.pod_of(self.record).is_some();
            let from_runtime = self.record.limits.runtime[direction].filter(|_| !is_live);
            from_runtime.or_else(|| rate(annotations::STANDARD_BANDWIDTH[direction]))
        })
    }

    fn default(&self, direction: Direction, invalid: &mut Vec<String>) -> Option<(Rate, Source)> {
        if let Some((rate, policy)) = self.policies.first(|it| it.default[direction]) {
            return Some((rate, Source::policy(policy, PolicyField::Default)));
        }
        if !self.record.is_primary() {
            return None;
        }
        let node = self.config.limits.default[direction].filter(|_| !self.is_excluded());
        (self.of_namespace(annotations::DEFAULT_BANDWIDTH[direction], invalid))
            .map(|rate| (rate, Source::Plain(LimitSource::NamespaceDefault)))
            .or(node.map(|rate| (rate, Source::Plain(LimitSource::NodeDefault))))
    }

    /// The lowest of the policies' caps, and the namespace's or else the node's.
    fn cap(&self, direction: Direction, invalid: &mut Vec<String>) -> Option<(Rate, Source)> {
        let node = self.config.limits.max[direction].filter(|_| !self.is_excluded());
        let own = (self.of_namespace(annotations::MAX_BANDWIDTH[direction], invalid))
            .map(|rate| (rate, Source::Plain(LimitSource::NamespaceCap)))
            .or(node.map(|rate| (rate, Source::Plain(LimitSource::NodeCap))));
        let of_policy = self.policies.max(direction);
        let of_policy =
            of_policy.map(|(rate, name)| (rate, Source::policy(name, PolicyField::Max)));
        own.into_iter().chain(of_policy).min_by_key(|(rate, _)| *rate)
    }

    fn is_excluded(&self) -> bool {
        let excluded = &self.config.limits.exclude_namespaces;
        self.record.pod.as_ref().is_some_and(|pod| excluded.contains(&pod.namespace))
    }

    fn of_namespace(&self, key: &str, invalid: &mut Vec<String>) -> Option<Rate> {
        self.cluster.of_namespace(self.record).read(key, invalid)
    }

    fn unshaped(&self, invalid: &mut Vec<String>, overruled: &mut Vec<String>) -> Exemptions {
        let Self { record, config, cluster, policies } = *self;
        let is_capped = Direction::BOTH.into_iter().any(|direction| {
            self.cap(direction, &mut Vec::new()).is_some()
                || sharing::budget(record, direction, config, cluster, &mut Vec::new()).is_some()
        });
        // A tenant can write the CNI config of a secondary network.
        let [unshaped, shaped] = [
            ("unshapedSubnets", &record.limits.unshaped_subnets),
            ("shapedSubnets", &record.limits.shaped_subnets),
        ]
        .map(|(key, subnets)| {
            if is_capped && !subnets.is_empty() {
                overruled
                    .push(format!("the CNI config's {key} is ignored under a cap or a budget"));
                return &[][..];
            }
            subnets
        });
        let namespace = cluster.of_namespace(record);
        let of_namespace = namespace.subnets(annotations::UNSHAPED_SUBNETS, invalid);
        let of_policy = policies.first(|it| it.unshaped_subnets.as_deref()).unwrap_or_default().0;
        let shaped = policies.first(|it| it.shaped_subnets.as_deref()).map_or(shaped, |it| it.0);
        let unshaped =
            config.unshaped_subnets().chain(unshaped).chain(&of_namespace).chain(of_policy);
        exemptions::combine(unshaped, shaped)
    }

    /// One interface speaks for the pod.
    fn stray_keys(&self) -> Vec<String> {
        if !self.record.is_primary() {
            return Vec::new();
        }
        let Self { record, cluster, .. } = *self;
        [cluster.of_pod(record).stray_keys(), cluster.of_namespace(record).stray_keys()].concat()
    }
}
