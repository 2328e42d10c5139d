//! Joining what is published with the counters in the maps, at the moment of reading.

use std::{env, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use weir_api::{
    condition::{Condition, Reason},
    names::AttachmentId,
    paths::BpfDir,
    rate::Direction,
    status::{AttachmentStatus, Drops, KubernetesStatus, Listing, NodeStatus, Traffic},
};
use weir_bpf::{CounterMaps, Features, monotonic_nanos, pins::BypassSwitch};
use weir_dataplane::maps::{Counters, DropReason, Volume};

use super::{attachments::AttachmentSnapshot, bonds::BondStatusStore, store::StatusStore};

const BYPASSED: &str = "bypass is on";

pub struct StatusReader {
    pub store: Arc<StatusStore>,
    pub bonds: Arc<BondStatusStore>,
    maps: CounterMaps,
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
        Ok(Self { store, bonds, maps, bypass, features, bpf_dir })
    }

    pub fn attachment(&self, id: AttachmentId) -> Result<AttachmentStatus> {
        let status = match self.store.attachment(id) {
            Some(snapshot) => self.read(&snapshot, self.bypass.is_on())?,
            None => None,
        };
        status.context("the attachment is not ready, or has ended")
    }

    pub fn listing(&self) -> Result<Listing> {
        let (bypass, sampled_nanos) = (self.bypass.is_on(), monotonic_nanos()?);
        let mut attachments = Vec::new();
        for snapshot in self.store.attachments() {
            attachments.extend(self.read(&snapshot, bypass)?);
        }
        Ok(Listing { sampled_nanos, attachments })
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
            kubernetes,
            conditions,
        }
    }

    /// `None` if the attachment has just ended.
    fn read(
        &self,
        snapshot: &AttachmentSnapshot,
        bypass: bool,
    ) -> Result<Option<AttachmentStatus>> {
        let mut status = snapshot.status.clone();
        let Some(slot) = snapshot.slot else { return Ok(Some(status)) };
        let Some(counters) = self.maps.counters(slot)? else { return Ok(None) };
        let by_link = self.store.link_counters.read(status.id);
        for (direction, side) in
            [(Direction::Ingress, &mut status.ingress), (Direction::Egress, &mut status.egress)]
        {
            let delay = self.maps.queue_delay(slot, direction)?;
            let (by_hook, counters) = counters[direction as usize];
            side.traffic = traffic(by_hook + by_link[direction], &counters, delay);
            if bypass && side.enforced {
                side.enforced = false;
                side.not_enforced = Some(BYPASSED.to_owned());
            }
        }
        Ok(Some(status))
    }
}

fn traffic(volume: Volume, counters: &Counters, delay: Duration) -> Traffic {
    let dropped = |reason: DropReason| counters.drops[reason as usize];
    Traffic {
        bytes: volume.bytes,
        packets: volume.packets,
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
        },
        queue_delay_seconds: delay.as_secs_f64(),
    }
}
