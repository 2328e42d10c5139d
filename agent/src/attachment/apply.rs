//! Making the kernel match a [`Desired`] state.
//!
//! The order keeps traffic flowing at every step: first the resources that the new
//! limits need, then one write that switches the programs over, and last the removal
//! of what is no longer needed.

use std::time::Duration;

use anyhow::{Context, Result};
use weir_api::{
    condition::{Condition, Reason},
    names::AttachmentId,
    rate::Direction,
    status::{self, AttachMethod},
};
use weir_bpf::{Attached, Datapath, HookPoint, Position, monotonic_nanos};
use weir_dataplane::{
    maps::{Attachment, Hook, Slot},
    shaper::Pacer,
    time::Instant,
};
use weir_net::{
    link::{Link, LinkHandle},
    tc::{
        self,
        filter::{self, Action, TcAttachType},
        ifb,
    },
};
use weir_policy::limits::Plan;
use weir_wiring::{endpoint::Endpoint, link_record::LinkRecords};

use super::{
    desired::{Desired, Observed, Place, Resource},
    gso::GsoCap,
    pacer,
};
use crate::status::counters::RepairKind;

/// No packet is longer, whatever a pod sets its MTU to.
const MAX_MTU: u32 = 65_535;

/// How much of the work one pass does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// What a new attachment needs before its ADD may return.
    Essential,
    /// What [`Self::Essential`] left.
    Remainder,
    Full,
    /// Nothing is known to have changed, so what is there is taken to be right.
    Resync,
}

#[derive(Debug, Default)]
pub struct Applied {
    pub conditions: Vec<Condition>,
    /// What was not there.
    pub created: Vec<RepairKind>,
    /// Whether a step failed that may work next time.
    pub should_retry: bool,
    /// Whether [`Stage::Remainder`] must follow.
    pub is_partial: bool,
    /// When to come back, because a queue is still draining.
    pub drain_time: Option<Duration>,
}

/// An error's own condition, if it is one.
pub fn condition_of(error: anyhow::Error) -> Condition {
    let other = |error| Condition::new(Reason::ApplyFailed, format!("{error:#}"));
    error.downcast().unwrap_or_else(other)
}

/// One pass over one attachment.
pub struct Applier<'a> {
    datapath: &'a mut Datapath,
    endpoint: &'a Endpoint<'a>,
    link_records: &'a LinkRecords,
    id: AttachmentId,
    slot: Slot,
    stage: Stage,
    /// What the programs went by when the pass began.
    old: Attachment,
    ifb: Option<Link>,
    created: Vec<RepairKind>,
}

impl<'a> Applier<'a> {
    pub fn new(
        datapath: &'a mut Datapath,
        endpoint: &'a Endpoint<'a>,
        link_records: &'a LinkRecords,
        id: AttachmentId,
        stage: Stage,
    ) -> Result<Self> {
        let slot = datapath.maps.slot(id).context("the attachment has no slot")?;
        let old = datapath.maps.attachment(slot)?;
        Ok(Self {
            datapath,
            endpoint,
            link_records,
            id,
            slot,
            stage,
            old,
            ifb: None,
            created: Vec::new(),
        })
    }

    /// Each resource that cannot be had is one more fact for the desired state, which
    /// then says how to do without it.
    pub fn apply(mut self, plan: &Plan) -> Result<Applied> {
        let (mut observed, mut ensured) = (self.observe()?, Vec::new());
        let desired = loop {
            observed.is_add_waiting =
                self.stage == Stage::Essential && self.datapath.hooks.is_attaching_slow();
            let desired = Desired::new(plan, &observed)?;
            let Some(&resource) = desired.resources.iter().find(|it| !ensured.contains(*it)) else {
                break desired;
            };
            match self.ensure(resource, &desired) {
                Ok(()) => ensured.push(resource),
                Err(error) => observed.failures.push((resource, condition_of(error))),
            }
        };
        self.commit(&desired)?;
        Ok(Applied {
            should_retry: observed.failures.iter().any(|(_, it)| it.reason == Reason::ApplyFailed),
            conditions: desired.conditions,
            created: self.created,
            is_partial: desired.is_partial,
            drain_time: desired.drain_time,
        })
    }

    pub fn remove_all(mut self) -> Result<()> {
        self.commit(&Desired::default())?;
        if self.datapath.features.attach == AttachMethod::Clsact {
            for end in self.endpoint.host_end().into_iter().chain([self.endpoint.pod_end()]) {
                filter::remove_unused_clsact(end.netlink, end.link.index)?;
            }
        }
        Ok(())
    }

    fn observe(&self) -> Result<Observed> {
        let (features, host_end) = (self.datapath.features, self.endpoint.host_end());
        // The pod can raise the MTU of its own end, and with it its share of the sparse lane.
        let mtu = self.endpoint.link.mtu.min(host_end.map_or(MAX_MTU, |end| end.link.mtu));
        Ok(Observed {
            pacer: match features.pacer {
                status::Pacer::Fq => Pacer::FQ,
                status::Pacer::Htb => Pacer::HTB,
            },
            mtu: mtu.min(MAX_MTU),
            has_host_end: host_end.is_some(),
            entry: self.old,
            // Until the remainder is in place, all ingress misses the host end.
            needs_pod_queue: self.stage != Stage::Remainder && self.has_missed_host_end()?,
            ..Observed::default()
        })
    }

    fn has_missed_host_end(&self) -> Result<bool> {
        Ok(self.datapath.maps.shaper(self.slot, Direction::Ingress)?.needs_pod_queue())
    }

    fn ensure(&mut self, resource: Resource, desired: &Desired) -> Result<()> {
        let config = |direction| &desired.entry.shapers[direction as usize];
        match resource {
            Resource::Hook(hook) => self.attach(hook),
            Resource::FlowTable(direction) => {
                if self.stage == Stage::Resync && self.old.shapers[direction as usize].is_limited()
                {
                    return Ok(());
                }
                self.datapath.maps.add_shaper(self.slot, direction)
            }
            Resource::Pacer(place) => {
                let direction = place.direction();
                let end = self.link(place).context("the pacer's link is gone")?;
                let old = &self.old.shapers[direction as usize];
                if pacer::ensure(end, config(direction), old, self.stage == Stage::Resync)? {
                    self.created.push(RepairKind::Qdisc);
                }
                Ok(())
            }
            Resource::GsoCap => self.gso_cap().set(config(Direction::Egress).gso_segments()),
            Resource::Ifb => self.ensure_ifb(),
            Resource::UnshapedSubnets => {
                self.datapath.maps.set_unshaped(self.slot, &desired.unshaped)
            }
        }
    }

    /// It is no error if the resource is not there.
    fn remove(&mut self, resource: Resource) -> Result<()> {
        match resource {
            Resource::Hook(hook) => {
                self.point(hook).map_or(Ok(()), |it| self.datapath.hooks.detach(&it))
            }
            Resource::FlowTable(direction) => {
                self.datapath.maps.remove_shaper(self.slot, direction)
            }
            Resource::Pacer(place) => match self.link(place) {
                Some(end) => Ok(tc::pacer::remove(end.netlink, end.link.index)?),
                None => Ok(()),
            },
            Resource::GsoCap => self.gso_cap().remove(),
            Resource::Ifb => Ok(ifb::remove(&self.endpoint.netlink, self.endpoint.link.index)?),
            Resource::UnshapedSubnets => self.datapath.maps.set_unshaped(self.slot, &[]),
        }
    }

    /// Switches the programs over, and removes what they no longer need. It carries
    /// on past a removal that fails.
    fn commit(&mut self, desired: &Desired) -> Result<()> {
        let mut entry = desired.entry;
        if desired.resources.contains(&Resource::Hook(Hook::PodQueue)) {
            entry.ifb = self.ifb.as_ref().map_or(0, |ifb| ifb.index.0);
        }
        if entry != self.old {
            self.datapath.maps.set_attachment(self.slot, entry)?;
            self.forgive_backlog(&entry)?;
        } else if self.stage == Stage::Resync {
            return Ok(());
        }
        if self.stage == Stage::Remainder && self.has_missed_host_end()? {
            self.datapath.maps.reset_shaper(self.slot, Direction::Ingress)?;
        }
        if desired.is_partial {
            return Ok(());
        }
        desired.unwanted().map(|resource| self.remove(resource)).fold(Ok(()), Result::and)
    }

    /// A backlog is a length of time, and one run up at a far lower rate would shut
    /// the new rate out until it had passed.
    fn forgive_backlog(&mut self, entry: &Attachment) -> Result<()> {
        let now = Instant::from_nanos(monotonic_nanos()?);
        for direction in Direction::BOTH {
            let (old, new) =
                (&self.old.shapers[direction as usize], &entry.shapers[direction as usize]);
            if new.bits_per_second > old.bits_per_second
                && self.datapath.maps.shaper(self.slot, direction)?.delay(old, now) > new.horizon
            {
                self.datapath.maps.reset_shaper(self.slot, direction)?;
            }
        }
        Ok(())
    }

    fn link(&self, place: Place) -> Option<LinkHandle<'_>> {
        match place {
            Place::PodEnd => Some(self.endpoint.pod_end()),
            Place::HostEnd => self.endpoint.host_end(),
            Place::Ifb => Some(LinkHandle { link: self.ifb.as_ref()?, ..self.endpoint.pod_end() }),
        }
    }

    /// `None` for a hook of the host end, if there is none.
    fn point(&self, hook: Hook) -> Option<HookPoint<'a>> {
        let link = match hook {
            Hook::HostIn | Hook::HostOut => self.endpoint.host_end()?,
            _ => self.endpoint.pod_end(),
        };
        let side = match hook {
            Hook::PodOut | Hook::HostOut => TcAttachType::Egress,
            _ => TcAttachType::Ingress,
        };
        let position = if hook == Hook::PodQueue { Position::Last } else { Position::First };
        Some(HookPoint {
            attachment: self.id,
            slot: self.slot,
            hook,
            instance: 0,
            link,
            side,
            position,
        })
    }

    fn attach(&mut self, hook: Hook) -> Result<()> {
        let point = self.point(hook).context("the host end is gone")?;
        let action = match &self.ifb {
            Some(ifb) if hook == Hook::PodQueue => Action::Redirect(ifb.index),
            _ => Action::Direct,
        };
        match self.datapath.hooks.attach_with(&point, action)? {
            Attached::Already => {}
            Attached::Newly => self.created.push(RepairKind::Hook),
            Attached::Blocked => {
                let name = &point.link.link.name;
                let message = format!("{name} has another program's filter where Weir's must go");
                return Err(Condition::new(Reason::ForeignFilter, message).into());
            }
        }
        Ok(())
    }

    fn ensure_ifb(&mut self) -> Result<()> {
        let Endpoint { netlink, link, .. } = self.endpoint;
        let device = match ifb::get(netlink, link.index)? {
            Some(device) => device,
            None => {
                let device = ifb::add(netlink, link)?;
                self.created.push(RepairKind::Ifb);
                device
            }
        };
        ifb::set_up(netlink, &device)?;
        self.ifb = Some(device);
        Ok(())
    }

    fn gso_cap(&self) -> GsoCap<'_> {
        GsoCap {
            pod: self.endpoint.pod_end(),
            id: self.id,
            link_records: self.link_records,
            was_paced: self.old.shapers[Direction::Egress as usize].pacer != Pacer::NONE,
        }
    }
}
