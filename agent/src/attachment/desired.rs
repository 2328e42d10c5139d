//! What an attachment should have in the kernel. Pure: a plan and what was observed
//! go in, and a value comes out.

#[cfg(test)]
mod tests;

use std::time::Duration;

use weir_api::{
    condition::{Condition, Reason},
    rate::{Bandwidth, Direction, PerDirection, Rate},
};
use weir_dataplane::{
    controls::ControlConfig,
    maps::{Attachment, Flags, Hook},
    shaper::{Pacer, ShaperConfig},
    sharing::PoolKind,
};
use weir_policy::{
    exemptions::Exemptions,
    limits::Plan,
    sharing::{PoolName, Pooling},
};

use super::resource::{Place, Resource};

const POD_OUT: Resource = Resource::Hook(Hook::PodOut);
const HOST_IN: Resource = Resource::Hook(Hook::HostIn);
const HOST_OUT: Resource = Resource::Hook(Hook::HostOut);
const POD_IN: Resource = Resource::Hook(Hook::PodIn);

/// What is at the far end of the pod's interface.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum FarEnd {
    /// Nothing that Weir can use, as with a macvlan or a VF.
    #[default]
    Unknown,
    HostEnd,
    /// A netkit's host end, past which the netkit's own program may send egress.
    ProgrammedHostEnd,
}

/// All that the desired state depends on, beside the plan.
#[derive(Debug, Clone, Default)]
pub struct Observed {
    pub pacer: Pacer,
    pub mtu: u32,
    pub far_end: FarEnd,
    pub pooling: Pooling,
    /// Whether a hook needs no qdisc, and so is in nobody's way.
    pub has_tcx: bool,
    /// Whether the pod's interface has a `clsact` or `ingress` qdisc already.
    pub has_ingress_qdisc: bool,
    /// Whether ingress from outside the node passes no hook at all.
    pub is_ingress_hidden: bool,
    /// What the programs go by now.
    pub entry: Attachment,
    /// Whether ingress has come, or is likely to come, by a path that misses the host end.
    pub needs_pod_queue: bool,
    /// Whether an ADD is waiting, on a kernel where each new hook waits for RCU.
    pub is_add_waiting: bool,
    /// What has turned out not to be had, and why.
    pub failures: Vec<(Resource, Condition)>,
}

impl Observed {
    fn foreign_qdisc(&self, place: Place) -> Option<&Condition> {
        let (_, failure) = self.failures.iter().find(|(it, _)| *it == Resource::Pacer(place))?;
        (failure.reason == Reason::ForeignQdisc).then_some(failure)
    }

    /// Whether a hook on the ingress of the pod's interface takes nothing that a VM's
    /// runtime will need there.
    const fn has_room_for_pod_in(&self) -> bool {
        self.has_tcx || self.has_ingress_qdisc
    }
}

/// What a direction's entry holds, if it is shaped at all: its limit, or else a pool's capacity.
pub fn shaped(plan: &Plan, pooling: &Pooling, direction: Direction) -> Option<Bandwidth> {
    plan.enforced(direction).or(pooling.least_capacity(direction).map(Bandwidth::from))
}

/// The default is an attachment that has nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Desired {
    /// What must be there before `entry` is written, in the order of making.
    pub resources: Vec<Resource>,
    /// What is neither made nor removed.
    pub untouched: Vec<Resource>,
    /// For the programs.
    pub entry: Attachment,
    pub unshaped: Exemptions,
    pub controls: PerDirection<ControlConfig>,
    pub pooling: Pooling,
    pub conditions: Vec<Condition>,
    /// Whether hooks are left for after ADD has returned.
    pub is_partial: bool,
    /// How long a queue that is no longer used may still hold packets.
    pub drain_time: Option<Duration>,
}

impl Desired {
    /// Fails if the attachment cannot even be counted.
    pub fn new(plan: &Plan, observed: &Observed) -> Result<Self, Condition> {
        let mut desired = Self { pooling: observed.pooling.clone(), ..Self::default() };
        if observed.has_tcx {
            desired.count(plan, observed)?;
        }
        for direction in Direction::BOTH {
            match shaped(plan, &observed.pooling, direction) {
                Some(limit) => desired.limit(direction, limit, observed),
                None => desired.drain(direction, observed),
            }
        }
        desired.share(plan, observed);
        if plan.steers_windows && shaped(plan, &observed.pooling, Direction::Ingress).is_some() {
            desired.steer(observed);
        }
        desired.exempt(plan, observed);
        desired.control(plan, observed);
        desired.entry.flags.set(Flags::PEER_GROUPS, plan.counts_peers);
        if desired.entry.flags.intersects(Flags::OPTIONAL) {
            // Every limit holds without them.
            let _ = desired.want(&[Resource::OptionalCounters], observed);
        }
        desired.entry.flags.set(Flags::LINK_COUNTS_INGRESS, observed.is_ingress_hidden);
        if observed.entry.ifb != 0 {
            desired.leave_to_drain([Resource::FormerIfb], Direction::Ingress, observed);
        }
        Ok(desired)
    }

    /// What must go once `entry` is written, in the order of removal.
    pub fn unwanted(&self) -> impl Iterator<Item = Resource> {
        Resource::ALL
            .into_iter()
            .filter(|it| !self.resources.contains(it) && !self.untouched.contains(it))
    }

    /// Whether no hook counts a direction, so that the links' own counters must. Without
    /// tcx a hook takes a qdisc's place that others need, and only a limit is worth that.
    pub fn is_counted_by_link(&self, direction: Direction) -> bool {
        let has = |hook| self.resources.contains(&hook) || self.untouched.contains(&hook);
        let flags = self.entry.flags;
        match direction {
            Direction::Egress => !flags.contains(Flags::HOST_IN) && !has(POD_OUT),
            Direction::Ingress if flags.contains(Flags::LINK_COUNTS_INGRESS) => true,
            Direction::Ingress => {
                !flags.intersects(Flags::IFB_OUT | Flags::NO_POD_IN) && !has(POD_IN)
            }
        }
    }

    /// Adds resources up to the first that cannot be had. That one may be there from
    /// before, as may those behind it, and a passing error is no reason to remove them.
    fn want(&mut self, resources: &[Resource], observed: &Observed) -> Result<(), Condition> {
        for (index, resource) in resources.iter().enumerate() {
            if let Some((_, failure)) = observed.failures.iter().find(|(it, _)| it == resource) {
                if failure.reason == Reason::ApplyFailed {
                    self.untouched.extend(&resources[index..]);
                }
                return Err(failure.clone());
            }
            if !self.resources.contains(resource) {
                self.resources.push(*resource);
            }
        }
        Ok(())
    }

    /// Adds a pacer, and the hook in front of it, and says how that went for each. Under tcx
    /// the hook comes first, since attaching can be slow and a pacer alone would hold back
    /// exempt traffic. Elsewhere the hook is a filter of the pacer.
    fn want_paced(
        &mut self,
        hook: Resource,
        place: Place,
        observed: &Observed,
    ) -> [Result<(), Condition>; 2] {
        if observed.has_tcx {
            [self.want(&[hook], observed), self.want(&[Resource::Pacer(place)], observed)]
        } else {
            let pacer = self.want(&[Resource::Pacer(place)], observed);
            [self.want(&[hook], observed), pacer]
        }
    }

    fn report(&mut self, reason: Reason, direction: Direction, message: String) {
        self.conditions.push(Condition::new(reason, message).about(direction));
    }

    /// Whether to leave a hook on the host end for later. The two in the pod hold both
    /// limits on every path, and count. The host end's add only ingress's queue and
    /// the backstop, and a pod has no process yet that could miss those.
    fn defers(&mut self, observed: &Observed) -> bool {
        let is_deferred = observed.is_add_waiting && observed.failures.is_empty();
        self.is_partial |= is_deferred;
        is_deferred
    }

    /// Egress is counted at the host end if possible, out of the pod's reach.
    fn count(&mut self, plan: &Plan, observed: &Observed) -> Result<(), Condition> {
        let has_pod_out = shaped(plan, &observed.pooling, Direction::Egress).is_some();
        if observed.far_end == FarEnd::HostEnd && !(has_pod_out && self.defers(observed)) {
            self.want(&[HOST_IN], observed)?;
            self.entry.flags.insert(Flags::HOST_IN);
        } else {
            self.want(&[POD_OUT], observed)?;
        }
        self.want(&[POD_IN], observed)
    }

    fn limit(&mut self, direction: Direction, limit: Bandwidth, observed: &Observed) {
        let flow_table = self.want(&[Resource::FlowTable(direction), Resource::QueueLen], observed);
        let (pacer, outcome) = match direction {
            Direction::Egress => self.hold_egress(observed),
            Direction::Ingress => (observed.pacer, self.hold_ingress(observed)),
        };
        // After a passing error the clock still drops what is over the limit.
        if let Err(failure) = outcome.and(flow_table) {
            self.conditions.push(failure.about(direction));
        }
        let (rate, burst) = (limit.rate.bits_per_second(), limit.burst.map(|burst| burst.bits()));
        self.entry.shapers[direction as usize] =
            ShaperConfig::new(direction, rate, burst, observed.mtu, pacer);
    }

    fn share(&mut self, plan: &Plan, observed: &Observed) {
        let (pooling, flags) = (&observed.pooling, &mut self.entry.flags);
        for direction in Direction::BOTH {
            for kind in PoolKind::BOTH {
                flags.set(Flags::pool(direction, kind), pooling.has(direction, kind));
            }
            let is_pooled = flags.intersects(Flags::pools(direction));
            flags
                .set(Flags::pools_only(direction), is_pooled && plan.enforced(direction).is_none());
        }
        flags.set(Flags::ON_UPLINK, matches!(pooling.link, Some(PoolName::Uplink(_))));

        if pooling.has(Direction::Egress, PoolKind::Link)
            && let Err(failure) = self.want(&[Resource::TsoSizing], observed)
        {
            let message = format!("its packets may be large enough to delay others: {failure}");
            self.report(Reason::SharingFailed, Direction::Egress, message);
        }

        // It learns which of the pod's flows through a Service stay on the node. Without it,
        // those are only held to the pod's share.
        if pooling.link == Some(PoolName::Node)
            && observed.far_end != FarEnd::Unknown
            && !self.defers(observed)
        {
            let _ = self.want(&[HOST_OUT], observed);
        }
    }

    /// For [`Resource::GsoCap`]. A limit and a budget hold traffic on the node too, and so may cut
    /// its packets. A link's pool must not.
    pub fn gso_segments(&self) -> u32 {
        let mut held = self.entry.shapers[Direction::Egress as usize];
        if self.entry.flags.contains(Flags::EGRESS_POOLS_ONLY) {
            held.bits_per_second = Rate::MAX.bits_per_second();
        }
        if let Some(budget) = self.pooling.capacities.egress[PoolKind::Budget as usize] {
            held.bits_per_second = held.bits_per_second.min(budget.bits_per_second());
        }
        held.gso_segments()
    }

    /// Egress is queued on the pod's interface, or else on the host, or else policed.
    fn hold_egress(&mut self, observed: &Observed) -> (Pacer, Result<(), Condition>) {
        if observed.far_end != FarEnd::Unknown
            && !self.defers(observed)
            && self.want(&[HOST_IN], observed).is_ok()
            && observed.far_end == FarEnd::HostEnd
        {
            self.entry.flags.insert(Flags::HOST_IN);
        }
        let Some(foreign) = observed.foreign_qdisc(Place::PodEnd) else {
            let [hook, pacer] = self.want_paced(POD_OUT, Place::PodEnd, observed);
            return (observed.pacer, hook.and(pacer).and(self.want(&[Resource::GsoCap], observed)));
        };
        let mut outcome = self.want(&[Resource::GsoCap], observed);
        let mut message = format!("dropping instead of queueing: {foreign}");
        if self.entry.flags.contains(Flags::HOST_IN) {
            self.entry.flags.insert(Flags::EGRESS_AT_HOST);
            let Err(failure) = self.want(&Resource::ifb_queue(Direction::Egress), observed) else {
                let message = format!("{foreign}, so the queue is on the host");
                self.report(Reason::QueueMoved, Direction::Egress, message);
                return (observed.pacer, outcome);
            };
            message.push_str(&format!("; {failure}"));
        } else {
            outcome = self.want(&[POD_OUT], observed).and(outcome);
        }
        if outcome.is_ok() {
            self.report(Reason::NoEgressQueue, Direction::Egress, message);
        }
        (Pacer::NONE, outcome)
    }

    /// Ingress is queued at the host end, and what misses that, in the pod.
    fn hold_ingress(&mut self, observed: &Observed) -> Result<(), Condition> {
        if observed.far_end == FarEnd::Unknown {
            return self.hold_ingress_in_pod(observed);
        }
        if let Some(foreign) = observed.foreign_qdisc(Place::HostEnd) {
            // As a backstop, out of the pod's reach and ahead of its packet sockets. The
            // limit does not depend on it.
            let _ = self.want(&[HOST_OUT], observed);
            let message = format!("{foreign}, so the queue is in the pod");
            self.report(Reason::QueueMoved, Direction::Ingress, message);
            return self.hold_ingress_in_pod(observed);
        }
        // Even ahead of the hook: what it charges must not be charged again.
        self.entry.flags.insert(Flags::HOST_OUT);
        let at_host = if !self.defers(observed) {
            let [hook, pacer] = self.want_paced(HOST_OUT, Place::HostEnd, observed);
            pacer.and(hook)
        } else if observed.pacer == Pacer::FQ {
            // Without the hook, `htb` would hold back exempt traffic too.
            self.want(&[Resource::Pacer(Place::HostEnd)], observed)
        } else {
            Ok(())
        };
        // Most veths never need the second queue.
        if observed.needs_pod_queue {
            return at_host.and(self.hold_ingress_in_pod(observed));
        }
        let has_pod_in = observed.has_room_for_pod_in() && self.want(&[POD_IN], observed).is_ok();
        self.entry.flags.set(Flags::NO_POD_IN, !has_pod_in);
        at_host
    }

    /// In an ifb, or else on a VM's tap, or else by policing.
    fn hold_ingress_in_pod(&mut self, observed: &Observed) -> Result<(), Condition> {
        let [ifb, pacer, forwarding] = Resource::ifb_queue(Direction::Ingress);
        if !observed.has_room_for_pod_in() || self.want(&[POD_IN], observed).is_err() {
            let on_ifb = [ifb, pacer, Resource::Hook(Hook::IfbOut), forwarding];
            if !observed.has_tcx && self.want(&on_ifb, observed).is_ok() {
                self.entry.flags.insert(Flags::POD_QUEUE | Flags::IFB_OUT);
                return Ok(());
            }
            self.want(&[POD_IN], observed)?;
        }
        match self.want(&[ifb, pacer, forwarding], observed) {
            Ok(()) => self.entry.flags.insert(Flags::POD_QUEUE),
            Err(_) if self.want(&[Resource::Pacer(Place::Tap)], observed).is_ok() => {
                self.entry.flags.insert(Flags::POD_QUEUE | Flags::QUEUE_ON_TAP);
            }
            Err(failure) => {
                let message = format!("dropping instead of queueing: {failure}");
                self.report(Reason::NoIngressQueue, Direction::Ingress, message);
            }
        }
        Ok(())
    }

    /// Windows are lowered by a hook on the pod's egress, on the host if there is one. They
    /// bound a queue, and are of no use to a policer.
    fn steer(&mut self, observed: &Observed) {
        if !self.entry.flags.intersects(Flags::HOST_OUT | Flags::POD_QUEUE) {
            return;
        }
        let has_pod_out = self.resources.contains(&POD_OUT);
        let is_at_host = observed.far_end == FarEnd::HostEnd
            && (self.entry.flags.contains(Flags::HOST_IN) || !has_pod_out);
        let (hook, flag) = match (is_at_host, has_pod_out) {
            (true, _) => (HOST_IN, Flags::STEER_AT_HOST),
            (false, true) => (POD_OUT, Flags::STEER_IN_POD),
            // The hook would take a qdisc's place that a VM's runtime needs.
            (false, false) => return,
        };
        match self.want(&[hook, Resource::WindowTable], observed) {
            Ok(()) => self.entry.flags.insert(flag),
            Err(failure) => {
                let message = format!("slowing TCP by loss: {failure}");
                self.report(Reason::NoSteering, Direction::Ingress, message);
            }
        }
    }

    fn control(&mut self, plan: &Plan, observed: &Observed) {
        self.controls = PerDirection::from_fn(|direction| plan.controls(direction));
        for direction in Direction::BOTH {
            if !self.controls[direction].is_set() {
                continue;
            }
            let (hook, flags) = self.place_for_controls(direction, observed);
            let wanted: Vec<_> = hook.into_iter().chain([Resource::Controls(direction)]).collect();
            match self.want(&wanted, observed) {
                Ok(()) => self.entry.flags.insert(flags),
                Err(failure) => {
                    let message = format!(
                        "its {direction} has no packet rate, connection rate or DSCP: {failure}"
                    );
                    self.conditions
                        .push(Condition::new(Reason::ControlsFailed, message).about(direction));
                }
            }
        }
    }

    /// A hook that every packet passes, and one that is there anyway if possible.
    fn place_for_controls(
        &self,
        direction: Direction,
        observed: &Observed,
    ) -> (Option<Resource>, Flags) {
        let (flags, has) = (self.entry.flags, |hook| self.resources.contains(&hook));
        match direction {
            Direction::Egress
                if flags.contains(Flags::HOST_IN)
                    || (observed.far_end == FarEnd::HostEnd && !has(POD_OUT)) =>
            {
                (Some(HOST_IN), Flags::EGRESS_CONTROLS | Flags::HOST_IN)
            }
            Direction::Egress => (Some(POD_OUT), Flags::EGRESS_CONTROLS),
            Direction::Ingress if flags.contains(Flags::IFB_OUT) => {
                (None, Flags::INGRESS_CONTROLS_IN_POD)
            }
            Direction::Ingress if has(POD_IN) || observed.far_end == FarEnd::Unknown => {
                (Some(POD_IN), Flags::INGRESS_CONTROLS_IN_POD)
            }
            Direction::Ingress => (Some(HOST_OUT), Flags::INGRESS_CONTROLS_AT_HOST),
        }
    }

    /// A lifted limit leaves everything in place until its queue is empty.
    fn drain(&mut self, direction: Direction, observed: &Observed) {
        let old = &observed.entry.shapers[direction as usize];
        if old.is_limited() {
            self.entry.shapers[direction as usize] = ShaperConfig::draining(old.pacer);
            self.entry.flags |= observed.entry.flags & Flags::of(direction);
            let own = Resource::ALL.into_iter().filter(|it| it.direction() == Some(direction));
            self.leave_to_drain(own.chain([Resource::QueueLen]), direction, observed);
        }
    }

    /// Removing a pacer drops what it holds, so it stays for as long as a packet can wait.
    fn leave_to_drain(
        &mut self,
        resources: impl IntoIterator<Item = Resource>,
        direction: Direction,
        observed: &Observed,
    ) {
        self.untouched.extend(resources);
        let longest = observed.entry.shapers[direction as usize].longest_delay();
        self.drain_time = self.drain_time.max(Some(Duration::from_nanos(longest.nanos())));
    }

    fn exempt(&mut self, plan: &Plan, observed: &Observed) {
        if plan.unshaped.is_empty() || !self.entry.shapers.iter().any(ShaperConfig::is_limited) {
            return;
        }
        self.entry.flags.insert(Flags::UNSHAPED);
        self.unshaped.clone_from(&plan.unshaped);
        if let Err(failure) = self.want(&[Resource::UnshapedSubnets], observed) {
            let condition = Condition::new(Reason::ExemptionFailed, failure.message);
            self.conditions
                .extend(Direction::BOTH.map(|direction| condition.clone().about(direction)));
        }
    }
}
