//! One attachment in the view.

use anyhow::Result;
use tracing::{info, warn};
use weir_api::{
    node_config::Mode,
    rate::{Direction, Limit, PerDirection},
    record::Record,
    status::{AttachmentStatus, DirectionStatus, Drops, Traffic},
};
use weir_dataplane::{
    maps::{Counters, DropReason, Slot, Volume},
    time::Instant,
};

use super::{Notice, notice};
use crate::{
    kernel::{Maps, way_of},
    limits::Plan,
};

pub(super) const OBSERVING: &str = "the node is in observe mode";
const BYPASSED: &str = "bypass is on";

/// What is wrong with one direction's limit.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Fault {
    NotEnforced(String),
    /// The limit holds, but not in the best way.
    Degraded(String),
}

#[derive(Debug)]
pub struct Row {
    slot: Option<Slot>,
    created_micros: u64,
    pod_uid: Option<String>,
    /// Without its counters.
    status: AttachmentStatus,
}

impl Row {
    pub fn new(
        record: &Record,
        slot: Option<Slot>,
        plan: &Plan,
        outcome: Result<&PerDirection<Option<Fault>>, &anyhow::Error>,
    ) -> Self {
        let error = outcome.err().map(|error| format!("{error:#}"));
        let PerDirection { ingress, egress } = PerDirection::from_fn(|direction| {
            let decision = &plan.directions[direction];
            let (mut not_enforced, degraded) =
                match outcome.ok().and_then(|faults| faults[direction].clone()) {
                    Some(Fault::NotEnforced(reason)) => (Some(reason), None),
                    Some(Fault::Degraded(reason)) => (None, Some(reason)),
                    None => (error.clone(), None),
                };
            if plan.mode == Mode::Observe {
                not_enforced = Some(OBSERVING.to_owned());
            }
            DirectionStatus {
                limit_bits_per_second: decision.limit.map(|limit| limit.rate),
                burst_bits: decision.limit.and_then(|limit| limit.burst),
                source: decision.source,
                enforced: decision.limit.is_some() && not_enforced.is_none(),
                not_enforced: not_enforced.filter(|_| decision.limit.is_some()),
                degraded: degraded.filter(|_| decision.limit.is_some()),
                invalid: (!decision.invalid.is_empty()).then(|| decision.invalid.join("; ")),
                traffic: Traffic::default(),
            }
        });
        let pod = record.pod_name();
        let status = AttachmentStatus {
            id: record.id(),
            namespace: pod.namespace,
            pod: pod.name,
            container_id: record.container_id.clone(),
            interface: record.interface.clone(),
            network: record.network.clone(),
            kind: record.kind.as_str().to_owned(),
            ingress,
            egress,
            error,
        };
        Self {
            slot,
            created_micros: record.created_micros,
            pod_uid: record.pod_uid.clone(),
            status,
        }
    }

    /// For a pod that has no attachment.
    pub fn with_kind(mut self, kind: &str) -> Self {
        kind.clone_into(&mut self.status.kind);
        self
    }

    pub(super) fn complaints(&self) -> impl Iterator<Item = (Option<String>, Notice)> {
        notice::complaints(&self.status).into_iter().map(|notice| (self.pod_uid.clone(), notice))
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

    /// What an operator should look at. Observe mode is their own choice.
    pub(super) fn problems(&self) -> Vec<String> {
        let status = &self.status;
        let mut problems: Vec<_> = status.error.iter().cloned().collect();
        for direction in Direction::BOTH {
            let DirectionStatus { not_enforced, degraded, invalid, .. } =
                status.direction(direction);
            let unexpected =
                not_enforced.iter().filter(|reason| *reason != OBSERVING && status.error.is_none());
            problems.extend(
                unexpected.map(|reason| format!("the {direction} limit is not enforced: {reason}")),
            );
            problems.extend(
                degraded
                    .iter()
                    .map(|reason| format!("the {direction} limit is degraded: {reason}")),
            );
            problems
                .extend(invalid.iter().map(|reason| format!("invalid for {direction}: {reason}")));
        }
        problems
            .iter()
            .map(|problem| format!("{} {}: {problem}", status.pod_name(), status.interface))
            .collect()
    }

    /// Logs what has changed, so that an audit does not repeat itself.
    pub(super) fn log_news(&self, old: Option<&Self>) {
        if old.map(Self::limits) != Some(self.limits()) {
            let [ingress, egress] = self.limits();
            info!(pod = %self.status.pod_name(), interface = %self.status.interface, %ingress, %egress, "limits set");
        }
        let known = old.map(Self::problems).unwrap_or_default();
        for problem in self.problems().iter().filter(|problem| !known.contains(problem)) {
            warn!("{problem}");
        }
    }

    /// The status with its counters. `None` if the attachment has just ended.
    pub(super) fn read(
        &self,
        maps: &Maps,
        bypass: bool,
        now_nanos: u64,
    ) -> Result<Option<AttachmentStatus>> {
        let mut status = self.status.clone();
        let Some(slot) = self.slot else { return Ok(Some(status)) };
        let Some(counters) = maps.counters(slot)? else { return Ok(None) };
        let shapes = maps.attachment(slot)?.shapes;
        for (direction, side) in
            [(Direction::Ingress, &mut status.ingress), (Direction::Egress, &mut status.egress)]
        {
            let way = way_of(direction);
            let shape = &shapes[way as usize];
            side.traffic = traffic(&counters[way as usize]);
            if shape.is_limited() {
                let delay = maps.shaper(slot, way)?.delay(shape, Instant::from_nanos(now_nanos));
                side.traffic.queue_delay_seconds = delay.nanos() as f64 / 1e9;
            }
            if bypass && side.enforced {
                (side.enforced, side.not_enforced) = (false, Some(BYPASSED.to_owned()));
            }
        }
        Ok(Some(status))
    }
}

fn traffic((volume, counters): &(Volume, Counters)) -> Traffic {
    let dropped = |reason: DropReason| counters.drops[reason as usize];
    Traffic {
        bytes: volume.bytes,
        packets: volume.packets,
        throttled_packets: counters.throttled,
        ecn_marked_packets: counters.ecn_marked,
        dropped_packets: Drops {
            congestion: dropped(DropReason::Congestion),
            flow_limit: dropped(DropReason::FlowLimit),
            horizon: dropped(DropReason::Horizon),
            policed: dropped(DropReason::Policed),
            backstop: dropped(DropReason::Backstop),
        },
        queue_delay_seconds: 0.0,
    }
}
