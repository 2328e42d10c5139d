//! Rows for pods that have a limit and no interface to hold it on, so that no
//! limit goes unenforced in silence.

use std::collections::BTreeMap;

use anyhow::Result;
use weir_api::{
    names::{AttachmentId, PodName},
    node_config::{NodeConfig, NodeLimits},
    rate::{Direction, PerDirection},
    record::{NetnsCookie, NetnsRef, Record},
};

use super::{Reconciler, adoption::stand_in};
use crate::{
    cluster::PodFacts,
    limits::{self, Override, Plan},
    view::{Fault, Row},
};

const HOST_NETWORK: &str = "the pod uses the host's network, and has no interface of its own";

/// The rows that are published, each with what it was made from.
pub type Unserved = BTreeMap<AttachmentId, (Plan, String)>;

impl Reconciler {
    pub(super) fn publish_unserved(&mut self) {
        let mut rows = Unserved::new();
        for (name, pod) in &self.cluster.pods {
            let Some((kind, reason)) = self.why_unserved(pod) else { continue };
            // Only a UID that is no container ID fails, and no runtime runs such a pod.
            let Ok((record, plan)) = self.plan_unserved(name, pod) else { continue };
            let decisions = Direction::BOTH.map(|direction| &plan.directions[direction]);
            if decisions.iter().all(|it| it.limit.is_none() && it.invalid.is_empty()) {
                continue;
            }
            let made_from = (plan, reason);
            if self.unserved.get(&record.id()) != Some(&made_from) {
                let faults =
                    PerDirection::from_fn(|_| Some(Fault::NotEnforced(made_from.1.clone())));
                let row = Row::new(&record, None, &made_from.0, Ok(&faults));
                self.view.publish(record.id(), row.with_kind(kind));
            }
            rows.insert(record.id(), made_from);
        }
        let old = std::mem::replace(&mut self.unserved, rows);
        old.keys()
            .filter(|id| !self.unserved.contains_key(id))
            .for_each(|id| self.view.withdraw(*id));
    }

    /// The row's kind, and the reason.
    fn why_unserved(&self, pod: &PodFacts) -> Option<(&'static str, String)> {
        if pod.host_network {
            return (!pod.addresses.is_empty()).then(|| ("host", HOST_NETWORK.to_owned()));
        }
        let cause = self.adoption.missing.get(&pod.uid)?;
        let reason = format!("the pod started without Weir and cannot be adopted: {cause}");
        (!pod.is_terminating && !self.has_ended(pod)).then_some(("missing", reason))
    }

    fn plan_unserved(&self, name: &PodName, pod: &PodFacts) -> Result<(Record, Plan)> {
        let nowhere = NetnsRef { path: "/".into(), cookie: NetnsCookie(0) };
        let mut record = stand_in(pod.uid.parse()?, name, pod, nowhere, "eth0".parse()?)?;
        let config = self.config.current();
        if !pod.host_network {
            let plan = limits::plan(&record, Override::default(), config, &self.cluster);
            return Ok((record, plan));
        }
        // The node's own default and cap would flag every system DaemonSet.
        let (mode, standard_annotations) = (config.mode, config.standard_annotations);
        let limits = NodeLimits::default();
        let config = NodeConfig { mode, standard_annotations, limits, ..NodeConfig::default() };
        let plan = limits::plan(&record, Override::default(), &config, &self.cluster);
        (record.interface, record.network) = ("host".parse()?, "host".parse()?);
        Ok((record, plan))
    }
}
