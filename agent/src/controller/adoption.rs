//! Pods that run without a record: those from before Weir, and those that
//! started while its conflist entry was missing.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant, SystemTime},
};

use anyhow::Result;
use tracing::info;
use weir_api::{
    names::{AttachmentId, ContainerId, IfName, PodName},
    paths::RunDir,
    record::{Kind, NetnsCookie, NetnsRef, Phase, Record, RecordLimits},
};
use weir_policy::cluster::{Cluster, PodInfo};

use super::backend::Backend;
use crate::attachment::search::{Candidate, KUBEVIRT_SUFFIX};

/// How often a pod that was not found is looked for again.
const RETRY: Duration = Duration::from_secs(10);

/// All by pod UID.
#[derive(Default)]
pub struct Adoption {
    /// Pods whose record has ended. Their address and namespace outlast DEL for
    /// a moment, and must not be taken for a pod that Weir has missed.
    ended: BTreeMap<String, NetnsRef>,
    /// Why pods were not found.
    missing: BTreeMap<String, String>,
    retry: Option<Instant>,
}

impl Adoption {
    /// Notes that DEL has come for an attachment.
    pub fn note_end(&mut self, record: &Record, cluster: &Cluster) {
        if let Some(pod) = cluster.live_pod_of(record)
            && record.is_primary()
        {
            self.ended.insert(pod.uid.clone(), record.netns.clone());
        }
    }

    /// Why a pod that should have a record has none.
    pub fn why_missing(&self, pod: &PodInfo) -> Option<&str> {
        if self.ended.contains_key(&pod.uid) {
            return None;
        }
        self.missing.get(&pod.uid).map(String::as_str)
    }

    /// Writes a record for each running pod that has none and can be found, and returns
    /// their IDs. `cluster` must be live: in a saved one, an address may be stale.
    pub fn adopt(
        &mut self,
        backend: &impl Backend,
        run_dir: &RunDir,
        cluster: &Cluster,
        records: &[&Record],
        now: Instant,
    ) -> Vec<AttachmentId> {
        let uids: BTreeSet<_> = cluster.pods.values().map(|pod| pod.uid.as_str()).collect();
        self.ended.retain(|uid, _| uids.contains(uid.as_str()));
        let unrecorded = unrecorded(cluster, records);
        // DEL comes while a pod is terminating, and this agent may not have seen it.
        let wanted: Vec<_> = unrecorded.iter().filter(|(_, pod)| !pod.is_terminating).collect();
        self.missing.retain(|uid, _| wanted.iter().any(|(_, pod)| pod.uid == *uid));

        let is_due = self.retry.is_none_or(|retry| now >= retry);
        if !wanted.iter().any(|(_, pod)| is_due || !self.missing.contains_key(&pod.uid)) {
            return Vec::new();
        }
        self.retry = Some(now + RETRY);
        let addresses: Vec<_> = wanted.iter().map(|(_, pod)| pod.addresses[0]).collect();
        let found = backend.find_interfaces(&addresses, claimed(cluster, records));
        let mut adopted = Vec::new();
        for ((name, pod), found) in wanted.into_iter().zip(found) {
            let shares_address = |(_, other): &(_, &PodInfo)| {
                other.uid != pod.uid && other.addresses.iter().any(|ip| pod.addresses.contains(ip))
            };
            let saved = match found {
                Ok(_) if unrecorded.iter().any(shares_address) => {
                    Err("another pod has the same address".to_owned())
                }
                Ok(link) if self.ended.get(&pod.uid) == Some(&link.netns) => {
                    Err("the runtime has removed its network".to_owned())
                }
                Ok(link) => {
                    save(backend, run_dir, name, pod, link).map_err(|error| format!("{error:#}"))
                }
                Err(reason) => Err(reason),
            };
            match saved {
                Ok(id) => {
                    self.missing.remove(&pod.uid);
                    adopted.push(id);
                }
                Err(reason) => drop(self.missing.insert(pod.uid.clone(), reason)),
            }
        }
        adopted
    }
}

/// The pods that have a network of their own, and no record of it.
fn unrecorded<'a>(cluster: &'a Cluster, records: &[&Record]) -> Vec<(&'a PodName, &'a PodInfo)> {
    let primaries =
        records.iter().filter(|record| record.is_primary() || record.kind == Kind::Adopted);
    let recorded: BTreeSet<_> =
        primaries.filter_map(|it| Some(&cluster.live_pod_of(it)?.uid)).collect();
    let lacks_record = |pod: &PodInfo| {
        !pod.host_network && !pod.addresses.is_empty() && !recorded.contains(&pod.uid)
    };
    cluster.pods.iter().filter(|(_, pod)| lacks_record(pod)).collect()
}

/// The namespaces whose pod is known. An adoption stands only while the API
/// bears it out, since it may have been made on a stale address.
fn claimed(cluster: &Cluster, records: &[&Record]) -> Vec<NetnsCookie> {
    let is_known = |record: &Record| match record.kind {
        Kind::Adopted => cluster.live_pod_of(record).is_some_and(|pod| !pod.addresses.is_empty()),
        _ => record.is_primary(),
    };
    records.iter().filter(|record| is_known(record)).map(|record| record.netns.cookie).collect()
}

fn save(
    backend: &impl Backend,
    run_dir: &RunDir,
    name: &PodName,
    pod: &PodInfo,
    link: Candidate,
) -> Result<AttachmentId> {
    // The runtime's DEL and the defaults go by the name that the interface was made with.
    let interface =
        link.name.as_str().strip_suffix(KUBEVIRT_SUFFIX).unwrap_or(link.name.as_str()).parse()?;
    let container_id = ContainerId::adopted(link.netns.cookie);
    let record = synthetic_record(container_id, name, pod, link.netns, interface)?;
    backend.note_interface(&record, link.index)?;
    run_dir.save_record(&record)?;
    info!(pod = %name, netns = %record.netns.path.display(), "adopting a running pod");
    Ok(record.id())
}

/// The record that the plugin would have written, as far as the API tells.
pub(super) fn synthetic_record(
    container_id: ContainerId,
    name: &PodName,
    pod: &PodInfo,
    netns: NetnsRef,
    interface: IfName,
) -> Result<Record> {
    let mut annotations = pod.annotations.clone();
    annotations.remove(weir_api::annotations::INTERFACES);
    Ok(Record {
        container_id,
        interface,
        network: "adopted".parse()?,
        netns,
        pod: Some(name.clone()),
        pod_uid: Some(pod.uid.clone()),
        created_micros: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64,
        phase: Phase::Ready,
        kind: Kind::Adopted,
        limits: RecordLimits { annotations, capability: true, ..RecordLimits::default() },
        parent: None,
        children: Vec::new(),
    })
}
