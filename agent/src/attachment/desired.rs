//! What an attachment should have in the kernel. Pure: a plan and what was observed
//! go in, and a value comes out.

#[cfg(test)]
mod tests;

use std::time::Duration;

use ipnet::IpNet;
use weir_api::{
    condition::{Condition, Reason},
    rate::{Bandwidth, Direction},
};
use weir_dataplane::{
    maps::{Attachment, Flags, Hook},
    shaper::{Pacer, ShaperConfig},
};
use weir_policy::limits::Plan;

/// The link on which a pacer sits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Place {
    PodEnd,
    HostEnd,
    /// For ingress that misses the host end.
    Ifb,
}

impl Place {
    /// The limit that a pacer there serves.
    pub const fn direction(self) -> Direction {
        match self {
            Self::PodEnd => Direction::Egress,
            Self::HostEnd | Self::Ifb => Direction::Ingress,
        }
    }
}

/// Something that the agent puts in the kernel for one attachment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resource {
    Hook(Hook),
    FlowTable(Direction),
    Pacer(Place),
    /// On the pod's interface.
    GsoCap,
    Ifb,
    UnshapedSubnets,
}

impl Resource {
    /// Every one, in an order in which they can be removed.
    pub const ALL: [Self; 13] = [
        Self::GsoCap,
        Self::Pacer(Place::PodEnd),
        Self::Hook(Hook::PodOut),
        Self::FlowTable(Direction::Egress),
        Self::Pacer(Place::HostEnd),
        Self::Hook(Hook::HostOut),
        Self::Hook(Hook::PodQueue),
        Self::Pacer(Place::Ifb),
        Self::Ifb,
        Self::FlowTable(Direction::Ingress),
        Self::UnshapedSubnets,
        Self::Hook(Hook::HostIn),
        Self::Hook(Hook::PodIn),
    ];

    /// The limit that it serves.
    const fn direction(self) -> Option<Direction> {
        match self {
            Self::FlowTable(direction) => Some(direction),
            Self::Pacer(place) => Some(place.direction()),
            Self::GsoCap | Self::Hook(Hook::PodOut) => Some(Direction::Egress),
            Self::Ifb | Self::Hook(Hook::HostOut | Hook::PodQueue) => Some(Direction::Ingress),
            Self::Hook(_) | Self::UnshapedSubnets => None,
        }
    }
}

/// All that the desired state depends on, beside the plan.
#[derive(Debug, Clone, Default)]
pub struct Observed {
    pub pacer: Pacer,
    pub mtu: u32,
    pub has_host_end: bool,
    /// What the programs go by now.
    pub entry: Attachment,
    /// Whether ingress has come by a path that misses the host end.
    pub needs_pod_queue: bool,
    /// Whether an ADD is waiting, on a kernel where each new hook waits for RCU.
    pub is_add_waiting: bool,
    /// What has turned out not to be had, and why.
    pub failures: Vec<(Resource, Condition)>,
}

/// The default is an attachment that has nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Desired {
    /// What must be there before `entry` is written, in the order of making.
    pub resources: Vec<Resource>,
    /// What is neither made nor removed.
    pub untouched: Vec<Resource>,
    /// For the programs. Its `ifb` is the applier's to fill in.
    pub entry: Attachment,
    pub unshaped: Vec<IpNet>,
    pub conditions: Vec<Condition>,
    /// Whether hooks are left for after ADD has returned.
    pub is_partial: bool,
    /// How long a lifted limit's queue may still hold packets.
    pub drain_time: Option<Duration>,
}

impl Desired {
    /// Fails if the attachment cannot even be counted.
    pub fn new(plan: &Plan, observed: &Observed) -> Result<Self, Condition> {
        let mut desired = Self::default();
        desired.count(plan, observed)?;
        for direction in Direction::BOTH {
            match plan.enforced(direction) {
                Some(limit) => desired.limit(direction, limit, observed),
                None => desired.drain(direction, observed),
            }
        }
        desired.exempt(plan, observed);
        Ok(desired)
    }

    /// What must go once `entry` is written, in the order of removal.
    pub fn unwanted(&self) -> impl Iterator<Item = Resource> {
        Resource::ALL
            .into_iter()
            .filter(|it| !self.resources.contains(it) && !self.untouched.contains(it))
    }

    /// Adds resources up to the first that cannot be had. That one may be there from
    /// before, as may those behind it, and an error is no reason to remove them.
    fn want(&mut self, resources: &[Resource], observed: &Observed) -> Result<(), Condition> {
        for (index, resource) in resources.iter().enumerate() {
            if let Some((_, failure)) = observed.failures.iter().find(|(it, _)| it == resource) {
                if failure.reason != Reason::ForeignQdisc {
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
        let has_pod_out = plan.enforced(Direction::Egress).is_some();
        if observed.has_host_end && !(has_pod_out && self.defers(observed)) {
            match self.want(&[Resource::Hook(Hook::HostIn)], observed) {
                Ok(()) => self.entry.flags.insert(Flags::HOST_IN),
                Err(failure) if failure.reason == Reason::ForeignFilter => {}
                Err(failure) => return Err(failure),
            }
        }
        if !self.entry.flags.contains(Flags::HOST_IN) {
            self.want(&[Resource::Hook(Hook::PodOut)], observed)?;
        }
        self.want(&[Resource::Hook(Hook::PodIn)], observed)
    }

    fn limit(&mut self, direction: Direction, limit: Bandwidth, observed: &Observed) {
        let (rate, burst) = (limit.rate.bits_per_second(), limit.burst.map(|burst| burst.bits()));
        let mut config = ShaperConfig::new(direction, rate, burst, observed.mtu, observed.pacer);
        let flow_table = self.want(&[Resource::FlowTable(direction)], observed);
        let queue = match direction {
            Direction::Egress => {
                let pacer = Resource::Pacer(Place::PodEnd);
                self.want(&[Resource::Hook(Hook::PodOut), pacer, Resource::GsoCap], observed)
            }
            Direction::Ingress => self.queue_ingress(observed),
        };
        if let Err(mut failure) = queue.and(flow_table) {
            // After any other failure the clock still drops what is over the limit.
            if failure.reason == Reason::ForeignQdisc {
                if direction == Direction::Egress && self.entry.flags.contains(Flags::HOST_IN) {
                    config.pacer = Pacer::NONE;
                    failure.message.push_str("; only the backstop holds the limit, by dropping");
                } else {
                    config = ShaperConfig::default();
                }
            }
            self.conditions.push(failure.about(direction));
        }
        self.entry.shapers[direction as usize] = config;
    }

    fn queue_ingress(&mut self, observed: &Observed) -> Result<(), Condition> {
        let in_pod = [Resource::Ifb, Resource::Pacer(Place::Ifb), Resource::Hook(Hook::PodQueue)];
        if observed.has_host_end {
            // Even ahead of the hook: what it charges must not be charged again.
            self.entry.flags.insert(Flags::HOST_OUT);
            let pacer = Resource::Pacer(Place::HostEnd);
            if !self.defers(observed) {
                let hook = self.want(&[Resource::Hook(Hook::HostOut)], observed);
                self.want(&[pacer], observed).and(hook)?;
            } else if observed.pacer == Pacer::FQ {
                // Without the hook, `htb` would hold back exempt traffic too.
                self.want(&[pacer], observed)?;
            }
            // Most veths never need the second queue.
            if observed.entry.ifb == 0 && !observed.needs_pod_queue {
                return Ok(());
            }
        }
        if let Err(failure) = self.want(&in_pod, observed) {
            let message = format!("dropping instead of queueing: {failure}");
            self.conditions
                .push(Condition::new(Reason::NoIngressQueue, message).about(Direction::Ingress));
        }
        Ok(())
    }

    /// Removing a pacer drops what it holds, so a lifted limit leaves it there
    /// for as long as a packet can wait.
    fn drain(&mut self, direction: Direction, observed: &Observed) {
        let old = &observed.entry.shapers[direction as usize];
        if old.is_limited() {
            self.entry.shapers[direction as usize] = ShaperConfig::draining(old.pacer);
            self.untouched
                .extend(Resource::ALL.iter().filter(|it| it.direction() == Some(direction)));
            let wait = Duration::from_nanos(old.horizon.times(2).nanos());
            self.drain_time = self.drain_time.max(Some(wait));
        }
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
