//! Putting an attachment's limits and counters in the kernel.
//!
//! The order keeps traffic flowing at every step: first the hooks and queues
//! that the new limits need, then one write that switches the programs over,
//! and last the removal of what is no longer needed.

use std::{fmt, time::Duration};

use anyhow::{Result, bail};
use weir_api::{
    names::AttachmentId,
    rate::{Direction, PerDirection},
};
use weir_dataplane::{
    maps::{Attachment, Flags, Hook, Slot, Way},
    shaper::{Pacer, Shape},
    time::Instant,
};
use weir_net::tc::filter::{Action, Side};

use super::{
    queue::{self, ForeignQdisc},
    site::{End, Site},
};
use crate::{
    kernel::{Attached, HookPoint, Kernel, Position},
    limits::Plan,
    view::{Fault, monotonic_nanos, way_of},
};

#[derive(Debug, Default)]
pub struct Outcome {
    pub faults: PerDirection<Option<Fault>>,
    /// What was not there.
    pub made: Vec<Part>,
    /// When to come back, because a queue is still draining.
    pub revisit: Option<Duration>,
}

/// Something that the agent keeps in place.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Hook,
    Qdisc,
    Ifb,
}

impl Part {
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Hook => "hook",
            Self::Qdisc => "qdisc",
            Self::Ifb => "ifb",
        }
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

pub fn apply(
    kernel: &mut Kernel,
    site: &Site<'_>,
    id: AttachmentId,
    slot: Slot,
    plan: &Plan,
    is_audit: bool,
) -> Result<Outcome> {
    let old = kernel.maps.attachment(slot)?;
    let mut work = Work {
        kernel,
        site,
        id,
        slot,
        is_audit,
        old,
        new: Attachment::default(),
        outcome: Outcome::default(),
    };
    work.count()?;
    for direction in Direction::BOTH {
        work.limit(direction, plan)?;
    }
    work.exempt(plan);
    work.switch_over()?;
    work.tidy()?;
    Ok(work.outcome)
}

struct Work<'a> {
    kernel: &'a mut Kernel,
    site: &'a Site<'a>,
    id: AttachmentId,
    slot: Slot,
    is_audit: bool,
    old: Attachment,
    new: Attachment,
    outcome: Outcome,
}

impl<'a> Work<'a> {
    fn point(&self, hook: Hook, end: End<'a>) -> HookPoint<'a> {
        let side =
            if matches!(hook, Hook::PodOut | Hook::HostOut) { Side::Egress } else { Side::Ingress };
        let position = if hook == Hook::PodQueue { Position::Last } else { Position::First };
        let End { netns, netlink, link } = end;
        HookPoint {
            attachment: self.id,
            slot: self.slot,
            hook,
            instance: 0,
            netns,
            netlink,
            link: link.index,
            side,
            position,
        }
    }

    /// Says whether the hook runs.
    fn try_attach(&mut self, hook: Hook, end: End<'a>, action: Action) -> Result<bool> {
        let attached = self.kernel.attach_with(&self.point(hook, end), action)?;
        if attached == Attached::Newly {
            self.outcome.made.push(Part::Hook);
        }
        Ok(attached != Attached::Blocked)
    }

    fn attach(&mut self, hook: Hook, end: End<'a>) -> Result<()> {
        self.attach_with(hook, end, Action::Direct)
    }

    fn attach_with(&mut self, hook: Hook, end: End<'a>, action: Action) -> Result<()> {
        if !self.try_attach(hook, end, action)? {
            bail!("{} has another program's filter where Weir's must go", end.link.name);
        }
        Ok(())
    }

    fn pace(&mut self, end: End<'_>, way: Way, shape: &Shape) -> Result<()> {
        if queue::ensure(end, shape, &self.old.shapes[way as usize], self.is_audit)? {
            self.outcome.made.push(Part::Qdisc);
        }
        Ok(())
    }

    /// Egress is counted at the host end if possible, out of the pod's reach.
    fn count(&mut self) -> Result<()> {
        let has_host_in = match self.site.host_end() {
            Some(end) => self.try_attach(Hook::HostIn, end, Action::Direct)?,
            None => false,
        };
        self.new.flags = self.new.flags.with(Flags::HOST_IN, has_host_in);
        if !has_host_in {
            self.attach(Hook::PodOut, self.site.pod_end())?;
        }
        self.attach(Hook::PodIn, self.site.pod_end())
    }

    fn limit(&mut self, direction: Direction, plan: &Plan) -> Result<()> {
        let way = way_of(direction);
        let old = self.old.shapes[way as usize];
        let Some(limit) = plan.enforced(direction) else {
            self.drain(way, &old);
            return Ok(());
        };
        let pacer = queue::pacer_of(self.kernel.features().pacer);
        let burst = limit.burst.map(|burst| burst.bits());
        let mut shape =
            Shape::new(way, limit.rate.bits_per_second(), burst, self.site.link.mtu, pacer);
        if shape != old {
            self.kernel.maps.add_shaper(self.slot, way)?;
        }
        let queued = match way {
            Way::Egress => self.queue_egress(&shape),
            Way::Ingress => self.queue_ingress(&shape),
        };
        if let Err(error) = queued {
            let mut reason = format!("{error:#}");
            // After any other error the clock still drops what is over the limit.
            if error.is::<ForeignQdisc>() {
                if way == Way::Egress && self.new.flags.has(Flags::HOST_IN) {
                    shape.pacer = Pacer::NONE;
                    reason.push_str("; only the backstop holds the limit, by dropping");
                } else {
                    shape = Shape::default();
                }
            }
            self.outcome.faults[direction] = Some(Fault::NotEnforced(reason));
        }
        self.new.shapes[way as usize] = shape;
        Ok(())
    }

    /// Removing a pacer drops what it holds, so a lifted limit leaves it there
    /// for as long as a packet can wait.
    fn drain(&mut self, way: Way, old: &Shape) {
        if old.is_limited() {
            self.new.shapes[way as usize] = Shape::draining(old.pacer);
            let wait = Duration::from_nanos(old.horizon.times(2).nanos());
            self.outcome.revisit = self.outcome.revisit.max(Some(wait));
        }
    }

    fn queue_egress(&mut self, shape: &Shape) -> Result<()> {
        let end = self.site.pod_end();
        self.attach(Hook::PodOut, end)?;
        self.pace(end, Way::Egress, shape)?;
        Ok(end.netlink.cap_gso(end.link, shape.gso_segments())?)
    }

    fn queue_ingress(&mut self, shape: &Shape) -> Result<()> {
        if let Some(end) = self.site.host_end() {
            self.new.flags = self.new.flags.with(Flags::HOST_OUT, true);
            let attached = self.attach(Hook::HostOut, end);
            self.pace(end, Way::Ingress, shape).and(attached)?;
            // Most veths never need the second queue.
            if self.old.ifb == 0
                && !self.kernel.maps.shaper(self.slot, Way::Ingress)?.needs_pod_queue()
            {
                return Ok(());
            }
        }
        if let Err(error) = self.queue_in_pod(shape) {
            self.outcome.faults.ingress =
                Some(Fault::Degraded(format!("dropping instead of queueing: {error:#}")));
        }
        Ok(())
    }

    fn queue_in_pod(&mut self, shape: &Shape) -> Result<()> {
        let pod = self.site.pod_end();
        let ifb = match pod.netlink.ifb(pod.link.index)? {
            Some(ifb) => ifb,
            None => {
                let ifb = pod.netlink.add_ifb(pod.link)?;
                self.outcome.made.push(Part::Ifb);
                ifb
            }
        };
        self.pace(End { link: &ifb, ..pod }, Way::Ingress, shape)?;
        pod.netlink.raise_ifb(&ifb)?;
        self.attach_with(Hook::PodQueue, pod, Action::Redirect(ifb.index))?;
        self.new.ifb = ifb.index.0;
        Ok(())
    }

    fn exempt(&mut self, plan: &Plan) {
        let is_limited = self.new.shapes.iter().any(Shape::is_limited);
        let subnets = if is_limited { plan.unshaped.as_slice() } else { &[] };
        self.new.flags = self.new.flags.with(Flags::UNSHAPED, !subnets.is_empty());
        if let Err(error) = self.kernel.maps.set_unshaped(self.slot, subnets) {
            for direction in Direction::BOTH {
                self.outcome.faults[direction].get_or_insert(Fault::Degraded(format!("{error:#}")));
            }
        }
    }

    fn switch_over(&mut self) -> Result<()> {
        if self.new == self.old {
            return Ok(());
        }
        self.kernel.maps.set_attachment(self.slot, self.new)?;
        // A backlog is a length of time, and one run up at a far lower rate
        // would shut the new rate out until it had passed.
        let now = Instant::from_nanos(monotonic_nanos()?);
        for way in [Way::Ingress, Way::Egress] {
            let (old, new) = (&self.old.shapes[way as usize], &self.new.shapes[way as usize]);
            if new.bits_per_second > old.bits_per_second
                && self.kernel.maps.shaper(self.slot, way)?.delay(old, now) > new.horizon
            {
                self.kernel.maps.reset_shaper(self.slot, way)?;
            }
        }
        Ok(())
    }

    /// An audit has nothing to remove, since the visit before it did.
    fn tidy(&mut self) -> Result<()> {
        if self.is_audit && self.new == self.old {
            return Ok(());
        }
        let is_idle = |way: Way| {
            let direction = if way == Way::Egress { Direction::Egress } else { Direction::Ingress };
            self.new.shapes[way as usize] == Shape::default()
                && self.outcome.faults[direction].is_none()
        };
        let (egress_is_idle, ingress_is_idle) = (is_idle(Way::Egress), is_idle(Way::Ingress));
        let pod = self.site.pod_end();
        if egress_is_idle {
            pod.netlink.remove_pacer(pod.link)?;
            if self.new.flags.has(Flags::HOST_IN) {
                self.kernel.detach(&self.point(Hook::PodOut, pod))?;
            }
            self.kernel.maps.remove_shaper(self.slot, Way::Egress)?;
        }
        if ingress_is_idle {
            if let Some(end) = self.site.host_end() {
                end.netlink.remove_pacer(end.link)?;
                self.kernel.detach(&self.point(Hook::HostOut, end))?;
            }
            self.kernel.detach(&self.point(Hook::PodQueue, pod))?;
            pod.netlink.remove_ifb(pod.link.index)?;
            self.kernel.maps.remove_shaper(self.slot, Way::Ingress)?;
        }
        Ok(())
    }
}
