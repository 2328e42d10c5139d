//! Status for pods that have a limit and no interface to hold it on, so that no
//! limit goes unenforced in silence.

use std::{collections::BTreeMap, mem};

use anyhow::Result;
use weir_api::{
    condition::{Condition, Reason},
    names::{AttachmentId, PodName},
    node_config::{NodeConfig, NodeLimits},
    rate::Direction,
    record::{NetnsCookie, NetnsRef, Record},
};
use weir_policy::{
    cluster::{Cluster, PodInfo},
    limits::{self, Decision, Override, Plan},
    sharing::Pooling,
};

use super::adoption::{Adoption, synthetic_record};
use crate::status::{attachments::AttachmentSnapshot, store::StatusStore};

const HOST_NETWORK: &str = "the pod uses the host's network, and has no interface of its own";

/// What is published, each with what it was made from.
#[derive(Default)]
pub struct Unmanaged(BTreeMap<AttachmentId, (Plan, Condition)>);

impl Unmanaged {
    pub fn publish(
        &mut self,
        status: &StatusStore,
        config: &NodeConfig,
        cluster: &Cluster,
        adoption: &Adoption,
    ) {
        let mut old = mem::take(&mut self.0);
        for (name, pod) in &cluster.pods {
            let Some((kind, condition)) = why_unmanaged(pod, adoption) else { continue };
            // Only a UID that is no container ID fails, and no runtime runs such a pod.
            let Ok((record, plan)) = plan(name, pod, config, cluster) else { continue };
            let decisions = Direction::BOTH.map(|direction| &plan.directions[direction]);
            let asks = |it: &&Decision| {
                it.limit.is_some() || it.controls.config().is_set() || !it.invalid.is_empty()
            };
            if !decisions.iter().any(asks) {
                continue;
            }
            let inputs = (plan, condition);
            if old.remove(&record.id()).as_ref() != Some(&inputs) {
                let conditions = Direction::BOTH.map(|direction| inputs.1.clone().about(direction));
                let mut snapshot = AttachmentSnapshot::new(
                    &record,
                    None,
                    &inputs.0,
                    Pooling::default(),
                    conditions.into(),
                );
                kind.clone_into(&mut snapshot.status.kind);
                status.publish(snapshot);
            }
            self.0.insert(record.id(), inputs);
        }
        for id in old.into_keys() {
            status.withdraw(id);
        }
    }
}

/// The `kind` to show, and the reason.
fn why_unmanaged(pod: &PodInfo, adoption: &Adoption) -> Option<(&'static str, Condition)> {
    if pod.host_network && !pod.addresses.is_empty() {
        return Some(("host", Condition::new(Reason::HostNetwork, HOST_NETWORK)));
    }
    let cause = adoption.why_missing(pod)?;
    let message = format!("the pod started without Weir and cannot be adopted: {cause}");
    Some(("missing", Condition::new(Reason::NotAdopted, message)))
}

fn plan(
    name: &PodName,
    pod: &PodInfo,
    config: &NodeConfig,
    cluster: &Cluster,
) -> Result<(Record, Plan)> {
    let nowhere = NetnsRef { path: "/".into(), cookie: NetnsCookie(0) };
    let mut record = synthetic_record(pod.uid.parse()?, name, pod, nowhere, "eth0".parse()?)?;
    if !pod.host_network {
        let plan = limits::plan(&record, Override::default(), config, cluster);
        return Ok((record, plan));
    }
    // The node's own default and cap would flag every system DaemonSet.
    let (mode, standard_annotations) = (config.mode, config.standard_annotations);
    let limits = NodeLimits::default();
    let config = NodeConfig { mode, standard_annotations, limits, ..NodeConfig::default() };
    let plan = limits::plan(&record, Override::default(), &config, cluster);
    (record.interface, record.network) = ("host".parse()?, "host".parse()?);
    Ok((record, plan))
}
