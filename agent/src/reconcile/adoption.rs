//! Pods that run without a record: those from before Weir, and those that
//! started while its conflist entry was missing.

mod search;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant, SystemTime},
};

use anyhow::Result;
use tracing::{info, warn};
use weir_api::{
    names::{AttachmentId, ContainerId, IfName, PodName},
    record::{Kind, NetnsRef, Phase, Record, RecordLimits},
};

use self::search::Search;
use super::Reconciler;
use crate::cluster::PodFacts;

/// How often a pod that was not found is looked for again.
const RETRY: Duration = Duration::from_secs(10);

/// All by pod UID.
#[derive(Default)]
pub struct Adoption {
    /// Pods whose record has ended. Their address and namespace outlast DEL for
    /// a moment, and must not be taken for a pod that Weir has missed.
    ended: BTreeMap<String, NetnsRef>,
    /// Why pods were not found.
    pub missing: BTreeMap<String, String>,
    retry: Option<Instant>,
}

impl Reconciler {
    /// Gives each running pod a record, or else a row that says why it has none.
    pub(super) fn adopt(&mut self) {
        let cluster = self.cluster.clone();
        let uids: BTreeSet<_> = cluster.pods.values().map(|pod| pod.uid.as_str()).collect();
        self.adoption.ended.retain(|uid, _| uids.contains(uid.as_str()));

        let served: BTreeSet<_> = (self.entries.values().map(|entry| &entry.record))
            .filter(|record| record.is_primary() || record.kind == Kind::Adopted)
            .filter_map(|record| Some(cluster.live_pod_of(record)?.uid.as_str()))
            .collect();
        let orphans: Vec<_> = (cluster.pods.iter())
            .filter(|(_, pod)| !pod.host_network && !pod.addresses.is_empty())
            .filter(|(_, pod)| !served.contains(pod.uid.as_str()))
            .collect();
        self.adoption.missing.retain(|uid, _| orphans.iter().any(|(_, pod)| pod.uid == *uid));

        let is_due = self.adoption.retry.is_none_or(|retry| Instant::now() >= retry);
        let is_new = |(_, pod): &(_, &PodFacts)| !self.adoption.missing.contains_key(&pod.uid);
        // An address in the saved view may be another pod's by now.
        if self.source.is_live && !orphans.is_empty() && (is_due || orphans.iter().any(is_new)) {
            self.adoption.retry = Some(Instant::now() + RETRY);
            self.look_for(&orphans);
        }
        self.publish_unserved();
    }

    fn look_for(&mut self, orphans: &[(&PodName, &PodFacts)]) {
        // A record that the plugin has just written comes first.
        self.rescan();
        let claimed = self.claimed().into_iter().map(|netns| netns.cookie);
        let search =
            Search::run(&self.host.netlink, claimed.chain(self.host.netns.cookie().ok()).collect());
        for (name, pod) in orphans {
            let is_contested = |(_, other): &(_, &PodFacts)| {
                other.uid != pod.uid && other.addresses.iter().any(|ip| pod.addresses.contains(ip))
            };
            let route = self.host.netlink.direct_route(pod.addresses[0]);
            let adopted = match search.find(pod.addresses[0], route).map(|it| (&it.netns, &it.name))
            {
                Ok(_) if orphans.iter().any(is_contested) => {
                    Err("another pod has the same address".to_owned())
                }
                Ok((netns, _)) if self.adoption.ended.get(&pod.uid) == Some(netns) => {
                    Err("the runtime has removed its network".to_owned())
                }
                Ok((netns, interface)) => (self.enrol(name, pod, netns.clone(), interface.clone()))
                    .map_err(|error| format!("{error:#}")),
                Err(reason) => Err(reason),
            };
            match adopted {
                Ok(()) => drop(self.adoption.missing.remove(&pod.uid)),
                Err(reason) => drop(self.adoption.missing.insert(pod.uid.clone(), reason)),
            }
        }
    }

    /// The namespaces whose pod is known. An adoption stands only while the API
    /// bears it out, since it may have been made on a stale address.
    fn claimed(&self) -> Vec<&NetnsRef> {
        let is_borne_out =
            |record| self.cluster.live_pod_of(record).is_some_and(|pod| !pod.addresses.is_empty());
        (self.entries.values().map(|entry| &entry.record))
            .filter(|record| match record.kind {
                Kind::Adopted => is_borne_out(record),
                _ => record.is_primary(),
            })
            .map(|record| &record.netns)
            .collect()
    }

    fn enrol(
        &mut self,
        name: &PodName,
        pod: &PodFacts,
        netns: NetnsRef,
        link: IfName,
    ) -> Result<()> {
        let record = stand_in(ContainerId::adopted(netns.cookie), name, pod, netns, link)?;
        self.dirs.run().save_record(&record)?;
        info!(pod = %name, netns = %record.netns.path.display(), "adopting a running pod");
        self.reload(record.id()).map(drop).map_err(anyhow::Error::msg)
    }

    /// Notes that DEL has come for an attachment.
    pub(super) fn note_end(&mut self, id: AttachmentId) {
        let Some(record) = self.entries.get(&id).map(|entry| &entry.record) else { return };
        if let Some(pod) = self.cluster.live_pod_of(record).filter(|_| record.is_primary()) {
            self.adoption.ended.insert(pod.uid.clone(), record.netns.clone());
        }
    }

    pub(super) fn has_ended(&self, pod: &PodFacts) -> bool {
        self.adoption.ended.contains_key(&pod.uid)
    }

    /// Ends the adoption of an interface that a real ADD has come for. Two
    /// attachments on one link would each charge every packet.
    pub(super) fn end_adoption(&mut self, record: &Record) {
        let id = AttachmentId::new(&ContainerId::adopted(record.netns.cookie), &record.interface);
        if id != record.id() && self.entries.contains_key(&id) {
            self.drop_attachment(id);
            self.dirs.run().remove_record(id).unwrap_or_else(|error| warn!("{error}"));
        }
    }
}

/// The record that the plugin would have written, as far as the API tells.
pub(super) fn stand_in(
    container_id: ContainerId,
    name: &PodName,
    pod: &PodFacts,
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
