//! One visit to one attachment: serve it, leave it, or sweep it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use tracing::{info, warn};
use weir_api::{
    names::AttachmentId,
    record::{Phase, Record},
};
use weir_net::{
    link_record::{LinkRecord, LinkRecords},
    netns::Netns,
    presence::{self, Presence},
    tc, teardown,
};

use super::{
    Reconciler,
    shaping::{self, Outcome},
    takeover::Pass,
};
use crate::{bond::Visit, limits::Plan, site::Site, view::Row};

impl Reconciler {
    /// Makes the kernel match for one attachment, publishes how that went, and
    /// sets the next visit.
    pub(super) fn visit(&mut self, id: AttachmentId) -> Result<()> {
        let interval = self.audit_interval();
        let entry = self.entries.get(&id).context("the attachment has ended")?;
        let (record, plan) = (entry.record.clone(), self.plan(entry));
        let is_audit = entry.is_settled && entry.plan.as_ref() == Some(&plan);
        let (is_served, is_leaving) =
            (entry.is_served(), entry.is_released || record.phase == Phase::Releasing);

        let links = LinkRecords::of(&self.dirs.run()).load_for(&record);
        let outcome = match presence::locate(&record.netns, links.as_ref()) {
            Ok(Presence::Gone) => {
                self.sweep(&record);
                bail!("the pod's namespace is gone");
            }
            Ok(_) if is_leaving => self.release(id).map(|()| Outcome::default()),
            // A bond's sockets may be all that keeps the namespace alive.
            Ok(Presence::Unreachable) => self.bonds.release(id).and(Err(anyhow!(
                "the agent cannot see the namespace {:?}, and leaves the pod as it is; mount its \
                 folder from the host with HostToContainer propagation",
                record.netns.path
            ))),
            Ok(Presence::Here(netns)) if is_served => {
                if links.is_none() {
                    self.note_links(&record, &netns).unwrap_or_else(|error| warn!("{error:#}"));
                }
                self.serve(&record, netns, &plan, is_audit)
            }
            Ok(Presence::Here(_)) => Ok(Outcome::default()),
            Err(error) => Err(error.into()),
        };

        if is_served {
            let row = Row::new(
                &record,
                self.kernel.maps.slot(id),
                &plan,
                outcome.as_ref().map(|outcome| &outcome.faults),
            );
            self.view.publish(id, row);
        }
        let revisit: Option<Duration> = outcome.as_ref().ok().and_then(|outcome| outcome.revisit);
        self.entries.entry(id).and_modify(|entry| {
            entry.plan = Some(plan);
            entry.is_settled = outcome.is_ok() && revisit.is_none();
            entry.due = Instant::now() + revisit.unwrap_or(interval);
        });
        outcome.map(drop)
    }

    fn note_links(&self, record: &Record, netns: &Netns) -> Result<()> {
        Ok(LinkRecords::of(&self.dirs.run()).save(record.id(), &LinkRecord::new(record, netns)?)?)
    }

    fn serve(
        &mut self,
        record: &Record,
        netns: Netns,
        plan: &Plan,
        is_audit: bool,
    ) -> Result<Outcome> {
        self.end_adoption(record);
        let may_take_over = self.may_take_over();
        let site = Site::open(&self.host, &self.kernel.maps, netns, record, &self.dirs.run())?;
        if site.is_new {
            self.takeover.survey(record, &site);
        }
        self.kernel.create_pin_dir(record.id())?;
        let slot = self.kernel.maps.claim(site.owner(record))?;
        let outcome = self.takeover.around(record, &site, may_take_over.then_some(plan), |pass| {
            let is_audit = is_audit && pass == Pass::First;
            shaping::apply(&mut self.kernel, &site, record.id(), slot, plan, is_audit)
        });
        // Whatever is wrong with its limits, a bond must go on failing over.
        let visit = Visit { record, site: &site, slot, is_audit };
        let mut made = self.bonds.serve(&mut self.kernel, visit)?;
        if is_audit {
            made.extend(outcome.iter().flat_map(|outcome| &outcome.made));
            let whose = format_args!("{} {}", record.pod_name(), record.interface);
            self.view.telemetry.note_repairs(whose, &made);
        }
        outcome
    }

    /// Removes all that the agent put on an attachment. It carries on past
    /// errors, and returns the first.
    pub(super) fn release(&mut self, id: AttachmentId) -> Result<()> {
        self.view.withdraw(id);
        self.takeover.forget(id);
        self.note_end(id);
        let unbonded = self.bonds.release(id);
        let record = self
            .entries
            .get(&id)
            .map(|entry| &entry.record)
            .filter(|_| self.kernel.maps.slot(id).is_some());
        let owner = self.kernel.maps.slot(id).and_then(|slot| self.kernel.maps.owner(slot));
        let index = owner.map(|owner| weir_net::link::IfIndex(owner.ifindex));
        let stripped = record.map_or(Ok(()), |record| match Netns::find(&record.netns)? {
            Some(netns) => Ok(tc::strip(&self.host.netlink, &netns, &record.interface, index)?),
            None => Ok(()),
        });
        let forgotten = self.kernel.forget(id);
        unbonded.and(stripped).and(forgotten)
    }

    /// Lets go of an attachment whose record is gone.
    pub(super) fn drop_attachment(&mut self, id: AttachmentId) {
        if let Err(error) = self.release(id) {
            warn!(%id, "cannot clean up: {error:#}");
        }
        self.entries.remove(&id);
    }

    /// Does the work of a DEL that never came, as far as the agent can. The
    /// runtime's own IPAM lease is left to its DEL or GC.
    fn sweep(&mut self, record: &Record) {
        let run_dir = self.dirs.run();
        // A DEL has come after all, since the records were last listed.
        if matches!(run_dir.record(record.id()).try_exists(), Ok(false)) {
            return self.drop_attachment(record.id());
        }
        info!(pod = %record.pod_name(), interface = %record.interface, "sweeping: the namespace is gone");
        self.drop_attachment(record.id());
        for error in teardown::unwire(&run_dir, record) {
            warn!(pod = %record.pod_name(), "cannot clean up: {error}");
        }
        // A new ADD may have reused the container ID since this one was read.
        let is_same = run_dir
            .load_record(record.id())
            .is_ok_and(|stored| stored.is_some_and(|stored| stored.netns == record.netns));
        if is_same && let Err(error) = teardown::remove_records(&run_dir, record.id()) {
            warn!("{error}");
        }
        self.view.telemetry.swept.inc();
    }
}
