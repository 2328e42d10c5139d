//! Joining what is published with the counters in the maps, at the moment of reading.

use std::{collections::BTreeMap, env, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use weir_api::{
    condition::{Condition, Reason},
    names::AttachmentId,
    paths::BpfDir,
    peer_groups::OTHER,
    pool_status::PoolListing,
    rate::Direction,
    status::{
        AttachmentStatus, ConfigStatus, Drops, KubernetesStatus, Listing, NodeStatus, Traffic,
    },
};
use weir_bpf::{CounterMaps, Features, PeerGroupMaps, monotonic_nanos, pins::BypassSwitch};
use weir_dataplane::maps::{Counters, DropReason, OptionalCounters, Volume};

use super::{
    attachments::AttachmentSnapshot, bonds::BondStatusStore, pools::PoolReader, store::StatusStore,
};

const BYPASSED: &str = "bypass is on";

pub struct StatusReader {
    pub store: Arc<StatusStore>,
    pub bonds: Arc<BondStatusStore>,
    pools: PoolReader,
    maps: CounterMaps,
    peer_groups: PeerGroupMaps,
    bypass: BypassSwitch,
    features: Features,
    bpf_dir: BpfDir,
}

impl StatusReader {
    pub fn open(
        store: Arc<StatusStore>,
        bonds: Arc<BondStatusStore>,
        features: Features,
        bpf_dir: BpfDir,
    ) -> Result<Self> {
        let (maps, bypass) = (CounterMaps::open(&bpf_dir)?, BypassSwitch::open(&bpf_dir)?);
        Ok(Self {
            pools: PoolReader::open(&bpf_dir)?,
            peer_groups: PeerGroupMaps::open(&bpf_dir)?,
            store,
            bonds,
            maps,
            bypass,
            features,
            bpf_dir,
        })
    }

    pub fn attachment(&self, id: AttachmentId) -> Result<AttachmentStatus> {
        let status = match self.store.attachment(id) {
            Some(snapshot) => self.read(&snapshot, self.bypass.is_on(), &[])?,
            None => None,
        };
        status.context("the attachment is not ready, or has ended")
    }

    pub fn listing(&self) -> Result<Listing> {
        let (bypass, sampled_nanos) = (self.bypass.is_on(), monotonic_nanos()?);
        let (mut attachments, groups) = (Vec::new(), self.peer_groups.names()?);
        for snapshot in self.store.attachments() {
            attachments.extend(self.read(&snapshot, bypass, &groups)?);
        }
        Ok(Listing { sampled_nanos, attachments })
    }

    pub fn pools(&self) -> Result<PoolListing> {
        self.pools.listing(&self.store)
    }

    pub fn config(&self) -> ConfigStatus {
        let settings = self.store.settings();
        let problem = settings.conditions.iter().find(|it| it.reason == Reason::InvalidConfig);
        ConfigStatus {
            sha256: settings.config_sha256.clone(),
            problem: problem.map(Condition::to_string),
        }
    }

    pub fn node(&self) -> NodeStatus {
        let (settings, kubernetes) = (self.store.settings(), self.store.kubernetes());
        let mut conditions = settings.conditions.clone();
        if let Some(KubernetesStatus { error: Some(error), .. }) = &kubernetes {
            let message = format!("{error}; limits stay as they are");
            conditions.push(Condition::new(Reason::ApiServerUnreachable, message));
        }
        let attachments = self.store.attachments();
        conditions.extend(attachments.iter().flat_map(|snapshot| snapshot.node_conditions()));
        conditions.extend(self.bonds.conditions());
        conditions.extend(self.pools.conditions(&self.store, &attachments));
        conditions.extend(self.store.advertising());
        NodeStatus {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            ready: self.store.is_ready(),
            bypass: self.bypass.is_on(),
            pacer: self.features.pacer,
            attach: self.features.attach,
            bpf_dir: self.bpf_dir.0.clone(),
            attachments: attachments.len(),
            limited: attachments.iter().filter(|snapshot| snapshot.is_limited()).count(),
            mode: settings.mode,
            problems: conditions.iter().map(Condition::to_string).collect(),
            warnings: self.bonds.warnings(),
            kubernetes,
            conditions,
        }
    }

    /// `None` if the attachment has just ended.
    fn read(
        &self,
        snapshot: &AttachmentSnapshot,
        bypass: bool,
        groups: &[String],
    ) -> Result<Option<AttachmentStatus>> {
        let mut status = snapshot.status.clone();
        let Some(slot) = snapshot.slot else { return Ok(Some(status)) };
        let Some(counters) = self.maps.counters(slot)? else { return Ok(None) };
        let optional = self.maps.optional(slot)?;
        let by_link = self.store.link_counters.read(status.id);
        for (direction, side) in
            [(Direction::Ingress, &mut status.ingress), (Direction::Egress, &mut status.egress)]
        {
            let share = self.pools.share(snapshot, direction);
            side.share = share.map(|share| share.status);
            let delay = self.maps.queue_delay(slot, direction)?;
            let delay = share.map_or(delay, |share| share.delay.max(delay));
            let (by_hook, counters) = counters[direction as usize];
            let optional = &optional[direction as usize];
            side.traffic = traffic(by_hook + by_link[direction], &counters, optional, delay);
            // A link's own counters know nothing of peers.
            if snapshot.counts_peers && (by_hook.bytes != 0 || by_link[direction].bytes == 0) {
                side.peer_bytes = peer_bytes(groups, optional);
            }
            let has_rate = side.packet_rate.is_some() || side.connection_rate.is_some();
            if bypass && (has_rate || side.dscp.is_some()) {
                side.controls_not_enforced = Some(BYPASSED.to_owned());
            }
            if bypass && side.enforced {
                side.enforced = false;
                side.not_enforced = Some(BYPASSED.to_owned());
            }
        }
        Ok(Some(status))
    }
}

/// `groups` has the names by number.
fn peer_bytes(groups: &[String], counters: &OptionalCounters) -> BTreeMap<String, u64> {
    let mut bytes = BTreeMap::new();
    for (number, (name, count)) in groups.iter().zip(counters.peer_bytes).enumerate() {
        if number == 0 || !name.is_empty() {
            bytes.insert(if number == 0 { OTHER } else { name }.to_owned(), count);
        }
    }
    bytes
}

fn traffic(
    volume: Volume,
    counters: &Counters,
    optional: &OptionalCounters,
    delay: Duration,
) -> Traffic {
    let dropped = |reason: DropReason| counters.drops[reason as usize];
    Traffic {
        bytes: volume.bytes,
        packets: volume.packets,
        exempt_bytes: optional.exempt_bytes,
        throttled_packets: counters.throttled,
        ecn_marked_packets: counters.ecn_marked,
        steered_packets: counters.steered,
        dropped_packets: Drops {
            congestion: dropped(DropReason::Congestion),
            flow_limit: dropped(DropReason::FlowLimit),
            horizon: dropped(DropReason::Horizon),
            policed: dropped(DropReason::Policed),
            backstop: dropped(DropReason::Backstop),
            duplicate: dropped(DropReason::Duplicate),
            packet_rate: optional.over_packet_rate,
            connection_rate: optional.over_connection_rate,
        },
        queue_delay_seconds: delay.as_secs_f64(),
    }
}
