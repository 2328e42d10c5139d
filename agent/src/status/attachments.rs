//! One attachment, as it was last reconciled.

use tracing::{info, warn};
use weir_api::{
    condition::{Condition, Effect, Reason},
    node_config::Mode,
    rate::{Direction, Limit},
    record::Record,
    sharing::Class,
    status::{AttachmentStatus, DirectionStatus, Traffic},
    text::Printable,
};
use weir_dataplane::maps::Slot;
use weir_policy::{
    controls::Controls,
    limits::{Plan, Source},
    sharing::Pooling,
};

/// The operator's own choice, and so no condition.
const OBSERVING: &str = "the node is in observe mode";

#[derive(Debug)]
pub struct AttachmentSnapshot {
    /// Without its counters.
    pub status: AttachmentStatus,
    pub(super) slot: Option<Slot>,
    pub(super) pod_uid: Option<String>,
    pub(super) pooling: Pooling,
    pub(super) class: Class,
    pub(super) counts_peers: bool,
    created_micros: u64,
}

impl AttachmentSnapshot {
    /// `conditions` are what came of applying the plan.
    pub fn new(
        record: &Record,
        slot: Option<Slot>,
        plan: &Plan,
        pooling: Pooling,
        mut conditions: Vec<Condition>,
    ) -> Self {
        let is_pooled = |direction| pooling.least_capacity(direction).is_some();
        let is_held =
            |it| plan.enforced(it).is_some() || is_pooled(it) || plan.controls(it).is_set();
        conditions.retain(|condition| condition.direction.is_none_or(is_held));
        // Outside of any pool, a class or a guarantee means nothing either way.
        if let Some(direction) = Direction::BOTH.into_iter().rfind(|it| is_pooled(*it)) {
            let overruled = plan.terms.overruled.iter();
            conditions.extend(
                overruled.map(|it| Condition::new(Reason::ShareOverruled, it).about(direction)),
            );
        }
        let error = conditions.iter().find(|it| it.direction.is_none()).map(Condition::to_string);
        conditions.extend(conditions_of(plan));
        let pod = record.pod_name();
        let status = AttachmentStatus {
            id: record.id(),
            namespace: pod.namespace,
            pod: pod.name,
            container_id: record.container_id.clone(),
            interface: record.interface.clone(),
            network: record.network.clone(),
            kind: record.kind.as_str().to_owned(),
            ingress: direction_status(Direction::Ingress, plan, &conditions),
            egress: direction_status(Direction::Egress, plan, &conditions),
            policies: plan.policies.clone(),
            error,
            conditions,
        };
        Self {
            status,
            slot,
            pooling,
            class: plan.terms.class,
            counts_peers: plan.counts_peers,
            pod_uid: record.pod_uid.clone(),
            created_micros: record.created_micros,
        }
    }

    pub(super) fn order(&self) -> impl Ord {
        (&self.status.namespace, &self.status.pod, &self.status.interface, self.created_micros)
    }

    pub(super) fn is_limited(&self) -> bool {
        self.limits() != [Limit::Unlimited; 2]
    }

    fn limits(&self) -> [Limit; 2] {
        let limit = |direction| self.status.direction(direction).limit_bits_per_second;
        Direction::BOTH.map(|direction| {
            limit(direction).map_or(Limit::Unlimited, |rate| Limit::Limited(rate.into()))
        })
    }

    /// Its conditions, with messages that say whose they are.
    pub(super) fn node_conditions(&self) -> Vec<Condition> {
        let (pod, interface) = (self.status.pod_name(), &self.status.interface);
        let describe = |condition: &Condition| {
            let about = match (condition.direction, condition.reason.effect()) {
                (Some(it), Some(Effect::NotEnforced)) => {
                    format!("the {it} limit is not enforced: ")
                }
                (Some(it), Some(Effect::Degraded)) => format!("the {it} limit is degraded: "),
                (Some(it), Some(Effect::Invalid)) => format!("invalid for {it}: "),
                _ => String::new(),
            };
            Condition { message: format!("{pod} {interface}: {about}{condition}"), ..*condition }
        };
        // A cap that does its job concerns the pod's owner, and is no problem of the node's.
        let conditions = self.status.conditions.iter();
        conditions.filter(|it| it.reason != Reason::LimitOverruled).map(describe).collect()
    }

    /// So that a resync does not repeat itself.
    pub(super) fn log_changes(&self, old: Option<&Self>) {
        if old.map(Self::limits) != Some(self.limits()) {
            let [ingress, egress] = self.limits();
            info!(pod = %self.status.pod_name(), interface = %self.status.interface, %ingress, %egress, "limits set");
        }
        let known = old.map(Self::node_conditions).unwrap_or_default();
        for condition in self.node_conditions().iter().filter(|it| !known.contains(it)) {
            warn!(reason = ?condition.reason, "{}", Printable(&condition.message));
        }
    }
}

/// Where the plan is not what people wrote.
fn conditions_of(plan: &Plan) -> Vec<Condition> {
    let mut conditions = Vec::new();
    for direction in Direction::BOTH {
        let decision = &plan.directions[direction];
        let mut add =
            |reason, message| conditions.push(Condition::new(reason, message).about(direction));
        if !decision.invalid.is_empty() {
            add(Reason::InvalidLimit, decision.invalid.join("; "));
        }
        if plan.mode == Mode::Observe {
            continue;
        }
        for message in &decision.overruled {
            add(Reason::LimitOverruled, message.clone());
        }
        if let Some(cap) = decision.lifted_cap {
            let limit = decision.limit.map_or(Limit::Unlimited, Limit::Limited);
            add(
                Reason::CapLifted,
                format!("weirctl set lifts the {direction} cap of {cap} to {limit}"),
            );
        }
    }
    conditions
        .extend(plan.stray_keys.iter().map(|it| Condition::new(Reason::UnknownAnnotation, it)));
    conditions
}

fn direction_status(
    direction: Direction,
    plan: &Plan,
    conditions: &[Condition],
) -> DirectionStatus {
    let message = |effect| {
        let applies = |it: &&Condition| {
            it.reason.effect() == Some(effect) && it.direction.is_none_or(|it| it == direction)
        };
        conditions.iter().find(applies).map(Condition::to_string)
    };
    let decision = &plan.directions[direction];
    let not_enforced = match (decision.limit, plan.mode) {
        (None, _) => None,
        (Some(_), Mode::Observe) => Some(OBSERVING.to_owned()),
        (Some(_), Mode::Enforce) => message(Effect::NotEnforced),
    };
    let (source, policy) = match decision.source.clone() {
        Some(Source::Plain(source)) => (Some(source), None),
        Some(Source::Policy(policy)) => (None, Some(policy)),
        None => (None, None),
    };
    let Controls { packet_rate, connection_rate, dscp } = decision.controls.clone();
    let is_observed = decision.controls.config().is_set() && plan.mode == Mode::Observe;
    DirectionStatus {
        controls_not_enforced: is_observed.then(|| OBSERVING.to_owned()),
        limit_bits_per_second: decision.limit.map(|limit| limit.rate),
        burst_bits: decision.limit.and_then(|limit| limit.burst),
        source,
        policy,
        packet_rate,
        connection_rate,
        dscp,
        enforced: decision.limit.is_some() && not_enforced.is_none(),
        not_enforced,
        degraded: message(Effect::Degraded),
        invalid: message(Effect::Invalid),
        traffic: Traffic::default(),
        share: None,
        peer_bytes: Default::default(),
    }
}
