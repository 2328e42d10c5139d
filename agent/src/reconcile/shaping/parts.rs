//! The hooks, pacers and ifb that each direction needs, and their removal.

use anyhow::{Result, bail};
use weir_api::rate::Direction;
use weir_dataplane::{
    maps::{Flags, Hook, Way},
    shaper::Shape,
};
use weir_net::tc::filter::{Action, Side};

use super::{Work, queue};
use crate::{
    kernel::{Attached, HookPoint, Position, way_of},
    site::End,
    telemetry::Part,
    view::Fault,
};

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
    pub(super) fn count(&mut self) -> Result<()> {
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

    pub(super) fn queue_egress(&mut self, shape: &Shape) -> Result<()> {
        let end = self.site.pod_end();
        self.attach(Hook::PodOut, end)?;
        self.pace(end, Way::Egress, shape)?;
        Ok(end.netlink.cap_gso(end.link, shape.gso_segments())?)
    }

    pub(super) fn queue_ingress(&mut self, shape: &Shape) -> Result<()> {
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

    /// An audit has nothing to remove, since the visit before it did.
    pub(super) fn tidy(&mut self) -> Result<()> {
        if self.is_audit && self.new == self.old {
            return Ok(());
        }
        let is_idle = |direction| {
            self.new.shapes[way_of(direction) as usize] == Shape::default()
                && self.outcome.faults[direction].is_none()
        };
        let (egress_is_idle, ingress_is_idle) =
            (is_idle(Direction::Egress), is_idle(Direction::Ingress));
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
