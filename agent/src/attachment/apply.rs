//! Making the kernel match a [`Desired`] state.
//!
//! The order keeps traffic flowing at every step: first the resources that the new
//! limits need, then one write that switches the programs over, and last the removal
//! of what is no longer needed.

use std::{collections::BTreeSet, mem, time::Duration};

use anyhow::{Context, Result};
use tracing::debug;
use weir_api::{
    condition::{Condition, Reason},
    names::AttachmentId,
    rate::{Direction, PerDirection},
    status::{self, AttachMethod},
};
use weir_bpf::{Attached, Datapath, HookPoint, Position, has_netkit_program, monotonic_nanos};
use weir_dataplane::{
    maps::{Attachment, Flags, Hook, Slot, class},
    shaper::Pacer,
    time::Instant,
};
use weir_net::{
    ifb,
    link::{IfIndex, Link, LinkHandle},
    nftables::{self, Selection},
    tc::{
        self,
        filter::{self, TcAttachType},
        qdisc,
    },
};
use weir_policy::{limits::Plan, sharing::Pooling};
use weir_wiring::{
    endpoint::Endpoint,
    link_record::{LinkRecord, LinkRecords},
    queue_len, tso_sizing,
};

use super::{
    desired::{self, Desired, FarEnd, Observed},
    gso::GsoCap,
    pacer::{self, Role},
    resource::{Place, Resource},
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
    /// The directions that no hook counts.
    pub counted_by_link: PerDirection<bool>,
    /// Whether a hook on the host end holds ingress to the limit, or soon will.
    pub has_host_out: bool,
    pub pooling: Pooling,
    pub pacers: PerDirection<Vec<PlacedPacer>>,
}

/// Where a pacer is.
#[derive(Debug, Clone, Copy)]
pub struct PlacedPacer {
    pub link: IfIndex,
    pub is_on_host: bool,
    pub handle: u32,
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
    ifbs: PerDirection<Option<Link>>,
    tap: Option<Link>,
    created: Vec<RepairKind>,
    pacers: PerDirection<Vec<PlacedPacer>>,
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
            ifbs: PerDirection::default(),
            tap: None,
            created: Vec::new(),
            pacers: PerDirection::default(),
        })
    }

    /// Each resource that cannot be had is one more fact for the desired state, which
    /// then says how to do without it. `has_unseen_ingress` is the audit's verdict.
    pub fn apply(
        mut self,
        plan: &Plan,
        pooling: &Pooling,
        has_unseen_ingress: bool,
    ) -> Result<Applied> {
        let mut observed = self.observe(plan, pooling, has_unseen_ingress)?;
        let mut ensured = Vec::new();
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
            counted_by_link: PerDirection::from_fn(|it| desired.is_counted_by_link(it)),
            has_host_out: desired.entry.flags.contains(Flags::HOST_OUT)
                || desired.resources.contains(&Resource::Hook(Hook::HostOut)),
            conditions: desired.conditions,
            created: self.created,
            is_partial: desired.is_partial,
            drain_time: desired.drain_time,
            pooling: desired.pooling,
            pacers: self.pacers,
        })
    }

    pub fn remove_all(mut self) -> Result<()> {
        self.commit(&Desired::default())
    }

    fn has_tcx(&self) -> bool {
        self.datapath.features.attach == AttachMethod::Tcx
    }

    fn observe(
        &self,
        plan: &Plan,
        pooling: &Pooling,
        has_unseen_ingress: bool,
    ) -> Result<Observed> {
        let Endpoint { netlink, link, .. } = self.endpoint;
        let (host_end, has_tcx) = (self.endpoint.host_end(), self.has_tcx());
        let limits_ingress = desired::shaped(plan, pooling, Direction::Ingress).is_some();
        // The pod can raise the MTU of its own end, and with it its share of the sparse lane.
        let mtu = link.mtu.min(host_end.map_or(MAX_MTU, |end| end.link.mtu));
        let has_ingress_qdisc = !has_tcx
            && limits_ingress
            && qdisc::get(netlink, link.index, qdisc::INGRESS)?.is_some();
        let can_see_misses = has_tcx || has_ingress_qdisc;
        Ok(Observed {
            pacer: match self.datapath.features.pacer {
                status::Pacer::Fq => Pacer::FQ,
                status::Pacer::Htb => Pacer::HTB,
            },
            mtu: mtu.min(MAX_MTU),
            far_end: match host_end {
                None => FarEnd::Unknown,
                Some(end) if end.link.is_kind("netkit") && has_netkit_program(end.link.index) => {
                    FarEnd::ProgrammedHostEnd
                }
                Some(_) => FarEnd::HostEnd,
            },
            pooling: pooling.clone(),
            has_tcx,
            has_ingress_qdisc,
            is_ingress_hidden: link.is_ipvlan_l3s(),
            entry: self.old,
            needs_pod_queue: limits_ingress
                && (self.has_needed_pod_queue()?
                    || (!can_see_misses && (has_unseen_ingress || self.may_be_redirected_to()?))),
            ..Observed::default()
        })
    }

    /// Until the host end shapes, all ingress misses it, and that says nothing.
    fn has_needed_pod_queue(&self) -> Result<bool> {
        if self.stage == Stage::Remainder || !self.old.flags.contains(Flags::HOST_OUT) {
            return Ok(false);
        }
        Ok(self.old.flags.contains(Flags::POD_QUEUE)
            || self.old.ifb != 0
            || self.has_missed_host_end()?)
    }

    /// Whether another's BPF filter on the host could deliver by `bpf_redirect_peer`. One
    /// that comes later, or is only on another limited pod's host end, is left to the audit.
    fn may_be_redirected_to(&self) -> Result<bool> {
        let Some(end) = self.endpoint.host_end().filter(|end| end.is_on_host) else {
            return Ok(false);
        };
        if self.stage == Stage::Resync {
            return Ok(false);
        }
        let qdiscs = qdisc::handles(end.netlink)?;
        let with = |wanted| {
            qdiscs.iter().filter(move |(_, handle)| *handle == wanted).map(|(link, _)| *link)
        };
        let others: BTreeSet<_> =
            with(class::QDISC).filter(|link| *link != end.link.index).collect();
        for link in with(qdisc::INGRESS_HANDLE).filter(|link| !others.contains(link)) {
            let filters = filter::list(end.netlink, link, TcAttachType::Ingress)?;
            if filters.iter().any(|filter| filter.is_bpf && !filter.is_ours()) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn has_missed_host_end(&self) -> Result<bool> {
        Ok(self.datapath.maps.shaper(self.slot, Direction::Ingress)?.needs_pod_queue())
    }

    fn ensure(&mut self, resource: Resource, desired: &Desired) -> Result<()> {
        match resource {
            Resource::Hook(Hook::PodIn) => self.attach_pod_in(),
            Resource::Hook(hook) => self.attach(hook),
            Resource::FlowTable(direction) => {
                if self.stage == Stage::Resync && self.old.shapers[direction as usize].is_limited()
                {
                    return Ok(());
                }
                self.datapath.maps.add_shaper(self.slot, direction)
            }
            Resource::WindowTable => {
                if self.stage == Stage::Resync && self.old.flags.intersects(Flags::STEER) {
                    return Ok(());
                }
                self.datapath.maps.add_windows(self.slot)
            }
            Resource::Pacer(place) => self.ensure_pacer(place, desired),
            Resource::GsoCap => self.gso_caps().try_for_each(|cap| cap.set(desired.gso_segments())),
            Resource::TsoSizing => {
                let Some(former) = tso_sizing::former(&self.endpoint.netns)? else { return Ok(()) };
                self.update_link_record(|links| {
                    links.tcp_tso_rtt_log.replace(former.clone()) != Some(former)
                });
                Ok(tso_sizing::set(&self.endpoint.netns)?)
            }
            Resource::Ifb(direction) => self.ensure_ifb(direction, desired),
            Resource::Forwarding(direction) => self.ensure_forwarding(direction, desired),
            Resource::FormerIfb => Ok(()),
            Resource::Controls(direction) => {
                self.datapath.maps.set_controls(self.slot, direction, desired.controls[direction])
            }
            Resource::OptionalCounters => {
                if self.stage == Stage::Resync && self.old.flags.intersects(Flags::OPTIONAL) {
                    return Ok(());
                }
                self.datapath.maps.add_optional_counters(self.slot)
            }
            Resource::QueueLen => {
                if self.stage != Stage::Resync {
                    self.update_link_record(|links| queue_len::note(self.endpoint, links));
                }
                Ok(())
            }
            Resource::UnshapedSubnets => {
                self.datapath.maps.set_unshaped(self.slot, &desired.unshaped)
            }
        }
    }

    /// It is no error if the resource is not there.
    fn remove(&mut self, resource: Resource) -> Result<()> {
        let Endpoint { netns, netlink, link, host, .. } = self.endpoint;
        match resource {
            Resource::Hook(Hook::IfbOut) => {
                if self.ifbs.ingress.is_some() && !self.has_tcx() {
                    self.detach(Hook::IfbOut)?;
                }
                Ok(())
            }
            Resource::Hook(Hook::PodOut) => self.detach(Hook::PodOut).and(self.detach_from_tap()),
            Resource::Hook(hook) => self.detach(hook),
            Resource::FlowTable(direction) => {
                self.datapath.maps.remove_shaper(self.slot, direction)
            }
            Resource::WindowTable => self.datapath.maps.remove_windows(self.slot),
            Resource::Pacer(place) => {
                if place == Place::Tap && self.old.flags.contains(Flags::QUEUE_ON_TAP) {
                    self.tap = self.endpoint.mirror_tap()?;
                }
                let mut ends = self.links(place).into_iter();
                Ok(ends.try_for_each(|(_, end)| tc::pacer::remove(end.netlink, end.link.index))?)
            }
            Resource::GsoCap => self.gso_caps().try_for_each(|cap| cap.remove()),
            Resource::TsoSizing => {
                let Some(links) = self.link_records.load(self.id) else { return Ok(()) };
                if links.tcp_tso_rtt_log.is_some() {
                    tso_sizing::restore(netns, &links)?;
                    self.update_link_record(|links| links.tcp_tso_rtt_log.take().is_some());
                }
                Ok(())
            }
            // An ifb takes its rule along, but something else may have deleted the ifb.
            Resource::Forwarding(direction) if self.was_forwarding(direction) => {
                let netns = if direction == Direction::Ingress { netns } else { &host.netns };
                Ok(nftables::remove_forwarding(netns, &ifb::name(self.id))?)
            }
            Resource::Forwarding(_) | Resource::OptionalCounters => Ok(()),
            Resource::Controls(direction) => {
                self.datapath.maps.set_controls(self.slot, direction, Default::default())
            }
            Resource::Ifb(Direction::Ingress) => {
                Ok(ifb::remove(netns, netlink, &ifb::name(self.id))?)
            }
            Resource::Ifb(Direction::Egress) => Ok(host.remove_ifb(self.id)?),
            Resource::FormerIfb => {
                let former = ifb::get(netlink, &ifb::former_name(link.index))?;
                Ok(former.map_or(Ok(()), |former| weir_net::link::delete(netlink, &former))?)
            }
            Resource::UnshapedSubnets => {
                self.datapath.maps.set_unshaped(self.slot, &Default::default())
            }
            Resource::QueueLen => {
                let Some(links) = self.link_records.load(self.id) else { return Ok(()) };
                queue_len::restore(self.endpoint, &links)?;
                if !links.zero_queue_len.is_empty() {
                    self.update_link_record(|links| {
                        !mem::take(&mut links.zero_queue_len).is_empty()
                    });
                }
                Ok(())
            }
        }
    }

    /// A full run dir must not keep a limit from its pod.
    fn update_link_record(&self, change: impl FnOnce(&mut LinkRecord) -> bool) {
        self.link_records.update(self.id, change).unwrap_or_else(|error| debug!("{error}"));
    }

    fn was_forwarding(&self, direction: Direction) -> bool {
        let flags = self.old.flags;
        match direction {
            Direction::Ingress => {
                flags.contains(Flags::POD_QUEUE) && !flags.contains(Flags::QUEUE_ON_TAP)
            }
            Direction::Egress => flags.contains(Flags::EGRESS_AT_HOST),
        }
    }

    /// Switches the programs over, and removes what they no longer need. It carries
    /// on past a removal that fails.
    fn commit(&mut self, desired: &Desired) -> Result<()> {
        let mut entry = desired.entry;
        if desired.resources.contains(&Resource::Pacer(Place::PodEnd)) {
            entry
                .flags
                .set(Flags::POD_OUT_ON_PACER, self.role(Place::PodEnd, 0)? == Role::WithFilter);
        }
        if entry != self.old {
            self.datapath.maps.set_attachment(self.slot, entry)?;
            self.forgive_backlog(&entry)?;
        } else if self.stage == Stage::Resync {
            return Ok(());
        }
        let has_moved_to_host = (entry.flags - self.old.flags).contains(Flags::HOST_OUT);
        if (self.stage == Stage::Remainder || has_moved_to_host) && self.has_missed_host_end()? {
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

    /// Each with its number among the interface and its siblings.
    fn links(&self, place: Place) -> Vec<(usize, LinkHandle<'_>)> {
        let (link, beside) = match place {
            Place::PodEnd => return self.endpoint.pod_ends(),
            Place::HostEnd => return self.endpoint.host_ends(),
            Place::Tap => (&self.tap, Some(self.endpoint.pod_end())),
            Place::Ifb(Direction::Ingress) => (&self.ifbs.ingress, Some(self.endpoint.pod_end())),
            Place::Ifb(Direction::Egress) => (&self.ifbs.egress, self.endpoint.host_end()),
        };
        link.iter().zip(beside).map(|(link, beside)| (0, LinkHandle { link, ..beside })).collect()
    }

    fn points(&self, hook: Hook) -> Vec<HookPoint<'_>> {
        let (place, side) = match hook {
            Hook::PodOut => (Place::PodEnd, TcAttachType::Egress),
            Hook::HostIn => (Place::HostEnd, TcAttachType::Ingress),
            Hook::HostOut => (Place::HostEnd, TcAttachType::Egress),
            Hook::IfbOut => (Place::Ifb(Direction::Ingress), TcAttachType::Egress),
            _ => (Place::PodEnd, TcAttachType::Ingress),
        };
        self.links(place).into_iter().map(|link| self.point(hook, link, side)).collect()
    }

    fn point<'b>(
        &self,
        hook: Hook,
        (instance, link): (usize, LinkHandle<'b>),
        side: TcAttachType,
    ) -> HookPoint<'b> {
        let (attachment, slot, position) = (self.id, self.slot, Position::First);
        HookPoint { attachment, slot, hook, instance, link, side, position }
    }

    /// Where `pod_out` polices a VM if its runtime's qdiscs leave no room on the interface.
    fn point_on_tap<'b>(&'b self, tap: &'b Link) -> HookPoint<'b> {
        let link = LinkHandle { link: tap, ..self.endpoint.pod_end() };
        self.point(Hook::PodOut, (0, link), TcAttachType::Ingress)
    }

    fn attach(&mut self, hook: Hook) -> Result<()> {
        let mut has_attached = false;
        for point in self.points(hook) {
            let mut attached = self.datapath.hooks.attach(&point)?;
            if (hook, point.instance) == (Hook::PodOut, 0) {
                if attached != Attached::Blocked {
                    self.detach_from_tap()?;
                } else if let Some(tap) = self.endpoint.mirror_tap()? {
                    attached = self.datapath.hooks.attach(&self.point_on_tap(&tap))?;
                }
            }
            if attached == Attached::Blocked {
                let name = &point.link.link.name;
                let message = format!("another program's filter or qdisc on {name} leaves no room");
                return Err(Condition::new(Reason::ForeignFilter, message).into());
            }
            has_attached |= attached == Attached::Newly;
        }
        self.created.extend(has_attached.then_some(RepairKind::Hook));
        Ok(())
    }

    /// A hook that is out of place is attached anew before the old one goes.
    fn attach_pod_in(&mut self) -> Result<()> {
        let mut may_move = false;
        if self.old.flags.contains(Flags::HOST_OUT) {
            for point in self.points(Hook::PodIn) {
                may_move |= self.datapath.hooks.may_move(&point)?;
            }
        }
        if !may_move {
            return self.attach(Hook::PodIn);
        }
        let flags = self.old.flags | Flags::MOVING_POD_IN;
        self.datapath.maps.set_attachment(self.slot, Attachment { flags, ..self.old })?;
        let attached = self.attach(Hook::PodIn);
        self.datapath.maps.set_attachment(self.slot, self.old)?;
        attached
    }

    fn detach(&self, hook: Hook) -> Result<()> {
        self.points(hook).iter().try_for_each(|point| self.datapath.hooks.detach(point))
    }

    fn detach_from_tap(&self) -> Result<()> {
        let was_paced = self.old.shapers[Direction::Egress as usize].pacer != Pacer::NONE;
        if self.has_tcx() || was_paced {
            return Ok(());
        }
        let tap = self.endpoint.mirror_tap()?;
        tap.map_or(Ok(()), |tap| self.datapath.hooks.detach(&self.point_on_tap(&tap)))
    }

    /// What the pacer on the place's `nth` link is for.
    fn role(&self, place: Place, nth: usize) -> Result<Role> {
        let hook = match place {
            Place::PodEnd => Hook::PodOut,
            Place::HostEnd => Hook::HostOut,
            Place::Ifb(_) | Place::Tap => return Ok(Role::Side),
        };
        let has_filter = self.datapath.hooks.belongs_on_pacer(&self.points(hook)[nth])?;
        Ok(if has_filter { Role::WithFilter } else { Role::Plain })
    }

    fn ensure_pacer(&mut self, place: Place, desired: &Desired) -> Result<()> {
        if place == Place::Tap {
            let no_tap = || Condition::new(Reason::ForeignFilter, "nothing is mirrored to a tap");
            self.tap = Some(self.endpoint.mirror_tap()?.ok_or_else(no_tap)?);
        }
        let (direction, is_resync) = (place.direction(), self.stage == Stage::Resync);
        let (mut has_installed, mut placed) = (false, Vec::new());
        for (nth, (_, end)) in self.links(place).into_iter().enumerate() {
            let role = self.role(place, nth)?;
            has_installed |=
                pacer::ensure(end, role, direction, &desired.entry, &self.old, is_resync)?;
            let (link, is_on_host) = (end.link.index, end.is_on_host);
            placed.push(PlacedPacer { link, is_on_host, handle: role.handle() });
        }
        self.pacers[direction].extend(placed);
        self.created.extend(has_installed.then_some(RepairKind::Qdisc));
        Ok(())
    }

    /// The hook that decides on the packets for a direction's ifb, where it is on the link
    /// that they come from.
    fn ifb_sources(&self, direction: Direction) -> Vec<HookPoint<'_>> {
        self.points(if direction == Direction::Ingress { Hook::PodIn } else { Hook::HostIn })
    }

    /// A program behind the deciding hook may redirect a packet, which then never waits.
    /// Dropping works in any case.
    fn ensure_ifb(&mut self, direction: Direction, desired: &Desired) -> Result<()> {
        let sources = self.ifb_sources(direction);
        let decides_on_ifb =
            direction == Direction::Ingress && desired.entry.flags.contains(Flags::IFB_OUT);
        for point in sources.iter().filter(|_| !decides_on_ifb) {
            if self.datapath.hooks.has_neighbours(point)? {
                let message = format!("{} has another program or filter", point.link.link.name);
                return Err(Condition::new(Reason::ForeignFilter, message).into());
            }
        }
        let (end, name) =
            (sources.first().context("the host end is gone")?.link, ifb::name(self.id));
        let (device, is_new) = match ifb::get(end.netlink, &name)? {
            Some(device) => (device, false),
            None => (ifb::add(end.netlink, &name, end.link)?, true),
        };
        ifb::set_up(end.netlink, &device)?;
        self.created.extend(is_new.then_some(RepairKind::Ifb));
        self.ifbs[direction] = Some(device);
        Ok(())
    }

    fn ensure_forwarding(&mut self, direction: Direction, desired: &Desired) -> Result<()> {
        let sources = self.ifb_sources(direction);
        let links: Vec<_> = sources.iter().map(|point| point.link.link).collect();
        let (ifb, first) =
            self.ifbs[direction].as_ref().zip(sources.first()).context("the ifb is gone")?;
        let takes_all =
            direction == Direction::Ingress && desired.entry.flags.contains(Flags::IFB_OUT);
        let selection = if takes_all { Selection::All } else { Selection::Shaped };
        if nftables::ensure_forwarding(first.link.netns, &links, ifb, selection)? {
            self.created.push(RepairKind::Ifb);
        }
        Ok(())
    }

    fn gso_caps(&self) -> impl Iterator<Item = GsoCap<'_>> {
        let had_pacer = self.old.shapers[Direction::Egress as usize].pacer != Pacer::NONE;
        self.endpoint.pod_ends().into_iter().map(move |(number, pod)| GsoCap {
            pod,
            id: self.id,
            link_records: self.link_records,
            was_paced: had_pacer && number == 0,
        })
    }
}
