//! Putting an attachment's limits and counters in the kernel.
//!
//! The order keeps traffic flowing at every step: first the hooks and queues
//! that the new limits need, then one write that switches the programs over,
//! and last the removal of what is no longer needed.

mod parts;
mod queue;

use std::time::Duration;

use anyhow::Result;
use weir_api::{
    names::AttachmentId,
    rate::{Direction, PerDirection},
};
use weir_dataplane::{
    maps::{Attachment, Flags, Slot, Way},
    shaper::{Pacer, Shape},
    time::Instant,
};

use self::queue::ForeignQdisc;
use crate::{
    kernel::{Kernel, monotonic_nanos, way_of},
    limits::Plan,
    site::Site,
    telemetry::Part,
    view::Fault,
};

#[derive(Debug, Default)]
pub struct Outcome {
    pub faults: PerDirection<Option<Fault>>,
    /// What was not there.
    pub made: Vec<Part>,
    /// When to come back, because a queue is still draining.
    pub revisit: Option<Duration>,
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

impl Work<'_> {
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
}
