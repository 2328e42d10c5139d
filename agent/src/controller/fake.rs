//! A [`Backend`] that needs no kernel, and notes what it is asked to do.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use anyhow::{Result, bail, ensure};
use weir_api::{
    bond_status::BondStatus,
    names::{AttachmentId, UplinkName},
    peer_groups::PeerGroups,
    protocol::Refusal,
    rate::Direction,
    record::{NetnsCookie, Record},
};
use weir_dataplane::maps::Slot;
use weir_net::{link::IfIndex, netns::Netns};
use weir_policy::{sharing::SharedLinks, uplinks::UplinkSpecs};
use weir_wiring::presence::Presence;

use super::backend::{Backend, Job};
use crate::{
    attachment::{
        apply::{Applied, Stage},
        drift::Drift,
        search::Candidate,
    },
    bond::manager::DrainChange,
    sharing::pools::LinkSync,
    status::counters::RepairKind,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Call {
    /// With the egress limit, in bits per second.
    Apply(AttachmentId, Stage, Option<u64>),
    Release(AttachmentId),
    Detach,
    Unwire(AttachmentId),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trouble {
    ApplyFails,
    Unreachable,
    Gone,
}

#[derive(Default)]
pub struct Fake {
    pub calls: Vec<Call>,
    pub trouble: BTreeMap<AttachmentId, Trouble>,
    /// What every search finds.
    pub interface: Option<Candidate>,
    slots: BTreeSet<AttachmentId>,
    retired: usize,
}

impl Backend for Fake {
    fn locate(&mut self, record: &Record) -> Result<Presence> {
        Ok(match self.trouble.get(&record.id()) {
            Some(Trouble::Gone) => Presence::Gone,
            Some(Trouble::Unreachable) => Presence::Unreachable,
            _ => Presence::Here(Netns::current()?),
        })
    }

    fn apply(&mut self, job: &Job<'_>, _: Netns) -> Result<Applied> {
        let (id, limit) = (job.record.id(), job.plan.enforced(Direction::Egress));
        self.calls.push(Call::Apply(id, job.stage, limit.map(|it| it.rate.bits_per_second())));
        ensure!(self.trouble.get(&id) != Some(&Trouble::ApplyFails), "the kernel says no");
        let is_new = self.slots.insert(id);
        Ok(Applied { is_partial: is_new && job.stage == Stage::Essential, ..Applied::default() })
    }

    fn release(&mut self, id: AttachmentId, _: Option<&Record>) -> Result<()> {
        if self.slots.remove(&id) {
            self.calls.push(Call::Release(id));
            self.retired += 1;
        }
        Ok(())
    }

    fn detach_retired(&mut self) -> bool {
        let has_any = self.retired > 0;
        if has_any {
            self.retired -= 1;
            self.calls.push(Call::Detach);
        }
        has_any
    }

    fn unwire(&mut self, record: &Record) {
        self.calls.push(Call::Unwire(record.id()));
    }

    fn slot(&self, id: AttachmentId) -> Option<Slot> {
        self.slots.contains(&id).then_some(Slot(0))
    }

    fn attachments(&self) -> Result<BTreeSet<AttachmentId>> {
        Ok(self.slots.clone())
    }

    fn has_had_del(&self, id: AttachmentId) -> bool {
        !self.slots.contains(&id)
    }

    fn affected_by(&mut self, drift: &Drift) -> Vec<AttachmentId> {
        drift.hooks.iter().copied().collect()
    }

    fn find_interfaces(
        &self,
        addresses: &[IpAddr],
        _: Vec<NetnsCookie>,
    ) -> Vec<Result<Candidate, String>> {
        vec![self.interface.clone().ok_or("nowhere".to_owned()); addresses.len()]
    }

    fn note_interface(&self, _: &Record, _: IfIndex) -> Result<()> {
        Ok(())
    }

    fn sync_uplinks(&mut self, _: UplinkSpecs) -> Result<Vec<RepairKind>> {
        Ok(Vec::new())
    }

    fn sync_pools(&mut self, _: SharedLinks) -> LinkSync {
        LinkSync::default()
    }

    fn set_peer_groups(&mut self, _: &PeerGroups) -> Result<()> {
        Ok(())
    }

    fn uplink_mtu(&self, _: &UplinkName) -> Result<u32> {
        bail!("the fake has no uplinks")
    }

    fn fail_over_uplink(&self, _: &UplinkName, _: Option<&str>) -> Result<BondStatus, Refusal> {
        Err(Refusal::failed("the fake has no uplinks"))
    }

    fn fail_over(&self, _: &Record, _: Option<&str>) -> Result<BondStatus, Refusal> {
        Err(Refusal::failed("the fake has no bonds"))
    }

    fn drain_uplink(
        &mut self,
        _: &UplinkName,
        _: &str,
        _: DrainChange,
    ) -> Result<BondStatus, Refusal> {
        Err(Refusal::failed("the fake has no uplinks"))
    }

    fn drain(&mut self, _: &Record, _: &str, _: DrainChange) -> Result<BondStatus, Refusal> {
        Err(Refusal::failed("the fake has no bonds"))
    }

    fn sync_drains(&mut self, _: &[String]) -> Result<()> {
        Ok(())
    }

    fn set_bypass(&mut self, _: bool) -> Result<()> {
        bail!("the fake has no maps")
    }
}
