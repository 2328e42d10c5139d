//! The one loop that makes the kernel match the records, the annotations and the
//! node config. It decides what to do next and when, and leaves the doing to a
//! [`Backend`].
//!
//! Start-up, ADD, a changed limit, a repair, DEL and clean-up all go through the
//! [`WorkQueue`], and then through [`Controller::reconcile`].

mod adoption;
mod backend;
pub mod cluster;
pub mod commands;
#[cfg(test)]
mod compatibility;
pub mod config;
mod entry;
#[cfg(test)]
mod fake;
pub mod gc;
pub mod node;
mod overrides;
mod queue;
mod records;
mod targets;
#[cfg(test)]
mod tests;
mod unmanaged;

use std::{
    collections::BTreeMap,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use anyhow::Result;
use tracing::{info, warn};
use weir_api::{
    bond::VlanId,
    bond_status::{BondListing, BondTarget},
    condition::{Condition, Reason},
    names::{AttachmentId, ContainerId, UplinkName},
    paths::RunDir,
    protocol::{Refusal, RefusalKind, Target, UplinkGrant},
    record::Record,
    text::Printable,
};
use weir_policy::{
    keys,
    limits::{self, Plan},
    sharing::shared_links,
    uplinks::{desired_uplinks, drained_links},
};
use weir_wiring::{presence::Presence, teardown};

use self::{
    adoption::Adoption,
    backend::{Backend, Job},
    cluster::{ClusterFile, ClusterState},
    commands::{Command, OverrideChange, Reply},
    config::ConfigFile,
    entry::{Entry, Progress, served},
    overrides::{BootClock, Overrides},
    queue::{Cause, WorkQueue},
    records::{Records, Scan},
    unmanaged::Unmanaged,
};
use crate::{
    attachment::{
        apply::{Applied, condition_of},
        takeover::Takeover,
    },
    bond::{self, drains::Drains, manager::DrainChange},
    status::{
        attachments::AttachmentSnapshot,
        store::{Readiness, Settings, StatusStore},
    },
    sync::lock,
};

/// The files in the run dir that the agent writes for itself.
pub const FILES: [&str; 4] = [Overrides::FILE, ClusterFile::FILE, Takeover::FILE, Drains::FILE];

/// How often the node config and the records' folder are looked at.
const TICK: Duration = Duration::from_millis(500);
/// Each attachment is resynced this often on a small node.
const MIN_RESYNC_INTERVAL: Duration = Duration::from_secs(1);
/// A full node resyncs one attachment in this time, to stay near idle.
const RESYNC_SPACING: Duration = Duration::from_millis(200);
/// Detaching a hook holds RTNL for an RCU grace period. So it waits until no DEL has
/// come for this long,
const DETACH_DELAY: Duration = Duration::from_millis(100);
/// and leaves this long between two hooks for others to take RTNL.
const DETACH_SPACING: Duration = Duration::from_millis(5);

pub struct Controller<B> {
    backend: B,
    run_dir: RunDir,
    status: Arc<StatusStore>,
    config: ConfigFile,
    cluster: ClusterState,
    records: Records,
    overrides: Overrides,
    adoption: Adoption,
    unmanaged: Unmanaged,
    entries: BTreeMap<AttachmentId, Entry>,
    queue: WorkQueue,
    /// The ADDs and the DELs that are waiting for their attachment's turn.
    adds: BTreeMap<AttachmentId, Vec<Reply<()>>>,
    dels: BTreeMap<AttachmentId, Vec<Reply<()>>>,
    next_tick: Instant,
    next_detach: Option<Instant>,
    has_started: bool,
}

fn answer(replies: Option<Vec<Reply<()>>>, outcome: &Result<(), Refusal>) {
    for reply in replies.into_iter().flatten() {
        // The caller may have given up.
        let _ = reply.send(outcome.clone());
    }
}

impl<B: Backend> Controller<B> {
    pub fn new(
        backend: B,
        run_dir: RunDir,
        config: ConfigFile,
        cluster: ClusterState,
        status: Arc<StatusStore>,
        now: Instant,
    ) -> Self {
        let controller = Self {
            records: Records::new(run_dir.clone()),
            overrides: Overrides::load(&run_dir, BootClock::read(now)),
            adoption: Adoption::default(),
            unmanaged: Unmanaged::default(),
            entries: BTreeMap::new(),
            queue: WorkQueue::default(),
            adds: BTreeMap::new(),
            dels: BTreeMap::new(),
            next_tick: now,
            next_detach: None,
            has_started: false,
            backend,
            run_dir,
            status,
            config,
            cluster,
        };
        // The socket answers from them before the first tick.
        controller.publish_settings();
        controller
    }

    /// Runs until nothing can send a command any more. An ADD waits for at most one
    /// piece of other work, however much is due.
    pub fn run(mut self, commands: &mpsc::Receiver<Command>) {
        // No command is answered before the records have been read.
        self.tick(Instant::now());
        loop {
            self.status.heartbeat();
            self.step(Instant::now());
            let wait = self.next_due().saturating_duration_since(Instant::now());
            match commands.recv_timeout(wait) {
                Ok(first) => {
                    for command in [first].into_iter().chain(commands.try_iter()) {
                        self.handle(command, Instant::now());
                    }
                }
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn next_due(&self) -> Instant {
        [self.queue.next_due(), self.next_detach]
            .into_iter()
            .flatten()
            .fold(self.next_tick, Instant::min)
    }

    /// Does the most urgent piece of work that is due.
    fn step(&mut self, now: Instant) {
        let next = self.queue.peek(now);
        // ADDs put a tick off, but not for ever.
        let grace = if matches!(next, Some((_, Cause::Add))) { TICK } else { Duration::ZERO };
        let is_detach_due = self.next_detach.is_some_and(|due| due <= now);
        match next {
            _ if now >= self.next_tick + grace => self.tick(now),
            None | Some((_, Cause::Resync)) if is_detach_due => {
                let started = Instant::now();
                let has_more = self.backend.detach_retired();
                self.next_detach = has_more.then(|| now + started.elapsed() + DETACH_SPACING);
            }
            // The outcome is in the status, and in the log.
            Some((id, cause)) => drop(self.reconcile(id, cause, now)),
            None => {}
        }
        self.publish_readiness(now);
    }

    fn handle(&mut self, command: Command, now: Instant) {
        match command {
            Command::Apply(id, reply) => match self.queue_add(id, now) {
                Ok(()) => self.adds.entry(id).or_default().push(reply),
                Err(refusal) => drop(reply.send(Err(refusal))),
            },
            Command::Release(id, reply) => {
                if let Some(entry) = self.entries.get_mut(&id) {
                    entry.is_released = true;
                }
                self.dels.entry(id).or_default().push(reply);
                self.queue.push(id, Cause::Delete, now);
            }
            Command::Override { target, change, reply } => {
                drop(reply.send(self.set_override(&target, change, now)))
            }
            Command::Bypass(on, reply) => {
                warn!(on, "bypass changed");
                drop(reply.send(self.backend.set_bypass(on).map_err(Refusal::failed)));
            }
            Command::Uplink { uplink, vlan, namespace, reply } => {
                drop(reply.send(self.grant_uplink(&uplink, vlan, &namespace)));
            }
            Command::Failover { target, to, reply } => {
                drop(reply.send(self.fail_over(&target, to.as_deref())))
            }
            Command::Drain { target, link, change, reply } => {
                drop(reply.send(self.drain(&target, &link, change)))
            }
            Command::NeedsQueue(slot) => {
                if let Some(id) =
                    self.entries.keys().find(|id| self.backend.slot(**id) == Some(slot))
                {
                    self.queue.push(*id, Cause::Change, now);
                }
            }
            Command::Drift(drift) => {
                for id in self.backend.affected_by(&drift) {
                    if let Some(entry) = self.entries.get(&id) {
                        self.queue.push(id, Cause::Drift, entry.earliest_pass(now));
                    }
                }
                self.sync_uplinks(now);
                self.sync_pools(now);
            }
            Command::Cluster(latest) => {
                let Some(cluster) = lock(&latest).take() else { return };
                self.cluster.replace(cluster, self.entries.values().map(|entry| &entry.record));
                self.sync_drains();
                self.replan(now);
            }
        }
    }

    fn queue_add(&mut self, id: AttachmentId, now: Instant) -> Result<(), Refusal> {
        if self.dels.contains_key(&id) {
            // That DEL came first, and has its own answer.
            let _ = self.reconcile(id, Cause::Delete, now);
        }
        let Some(record) = self.records.load(id).map_err(Refusal::failed)? else {
            let path = self.run_dir.record(id);
            return Err(
                RefusalKind::Unknown.because(format!("there is no record {}", path.display()))
            );
        };
        // The limit may come from a default that was written a moment ago.
        self.reload_config(now);
        self.take_in(record, now).is_released = false;
        self.queue.push(id, Cause::Add, now);
        Ok(())
    }

    fn set_override(
        &mut self,
        target: &Target,
        change: OverrideChange,
        now: Instant,
    ) -> Result<Vec<AttachmentId>, Refusal> {
        let ids: Vec<_> = targets::interfaces(served(&self.entries), target)?
            .into_iter()
            .map(Record::id)
            .collect();
        self.overrides.change(&ids, change, now).map_err(Refusal::failed)?;
        info!(pod = %target.pod, "limits changed by weirctl");
        for id in &ids {
            self.reconcile(*id, Cause::Change, now)?;
        }
        Ok(ids)
    }

    /// The plugin's question, since it never reads the node config itself.
    fn grant_uplink(
        &mut self,
        name: &UplinkName,
        vlan: Option<VlanId>,
        namespace: &str,
    ) -> Result<UplinkGrant, Refusal> {
        let invalid = |problem: String| RefusalKind::Invalid.because(problem);
        let most = self.config.current().uplink_for(name, namespace, vlan).map_err(invalid)?.mtu;
        // Its links may have come since the last tick, and a pod cannot wait for the Node.
        self.apply_uplinks();
        let mtu = self.backend.uplink_mtu(name).map_err(|error| invalid(format!("{error:#}")))?;
        Ok(UplinkGrant { mtu: mtu.min(most.unwrap_or(u32::MAX)) })
    }

    fn fail_over(&self, target: &BondTarget, to: Option<&str>) -> Result<BondListing, Refusal> {
        let mut bonds = Vec::new();
        match target {
            BondTarget::Uplink(name) => bonds.push(self.backend.fail_over_uplink(name, to)?),
            BondTarget::Pod(target) => {
                let records = targets::interfaces(served(&self.entries), target)?;
                for record in targets::own_bonds(&records, &target.pod, to)? {
                    bonds.push(self.backend.fail_over(record, to)?);
                }
            }
        }
        Ok(BondListing { bonds })
    }

    fn drain(
        &mut self,
        target: &BondTarget,
        link: &str,
        change: DrainChange,
    ) -> Result<BondListing, Refusal> {
        let mut bonds = Vec::new();
        match target {
            BondTarget::Uplink(name) => bonds.push(self.backend.drain_uplink(name, link, change)?),
            BondTarget::Pod(target) => {
                let records = targets::interfaces(served(&self.entries), target)?;
                let mut refusal = None;
                // A MAC or a PCI address picks no bond beforehand.
                for record in targets::own_bonds(&records, &target.pod, Some(link))? {
                    match self.backend.drain(record, link, change) {
                        Ok(bond) => bonds.push(bond),
                        Err(error) => refusal = Some(error),
                    }
                }
                if let Some(refusal) = refusal.filter(|_| bonds.is_empty()) {
                    return Err(refusal);
                }
            }
        }
        info!(link = %Printable(link), ?change, "drains changed by weirctl");
        Ok(BondListing { bonds })
    }

    fn sync_drains(&mut self) {
        if let Err(error) = self.backend.sync_drains(&drained_links(&self.cluster.current().node)) {
            warn!("cannot drain the Node's links: {error:#}");
        }
    }

    /// Looks at the inputs that send no command.
    fn tick(&mut self, now: Instant) {
        self.next_tick = now + TICK;
        if self.overrides.expire(now) {
            self.replan(now);
        }
        self.reload_config(now);
        self.scan_records(now);
        self.sync_drains();
        self.sync_uplinks(now);
        self.sync_pools(now);
        self.adopt(now);
        self.publish_settings();
    }

    fn reload_config(&mut self, now: Instant) {
        let has_changed = self.config.reload();
        if let Err(error) = self.backend.set_peer_groups(&self.config.current().peer_groups) {
            warn!("cannot set the peer groups: {error:#}");
        }
        if has_changed {
            self.replan(now);
        }
    }

    /// Queues the attachments whose limits have changed.
    fn replan(&mut self, now: Instant) {
        self.sync_pools(now);
        for (id, entry) in &self.entries {
            if entry.is_served() && entry.plan.as_ref() != Some(&self.plan(&entry.record)) {
                self.queue.push(*id, Cause::Change, now);
            }
        }
        self.publish_settings();
    }

    fn plan(&self, record: &Record) -> Plan {
        limits::plan(
            record,
            self.overrides.get(record),
            self.config.current(),
            self.cluster.current(),
        )
    }

    /// Takes in new and changed records, and lets go of what has none.
    fn scan_records(&mut self, now: Instant) {
        let Some(Scan { mut ids, changed }) = self.records.scan() else { return };
        for record in changed {
            self.take_in(record, now);
        }
        let mut known =
            self.backend.attachments().inspect_err(|error| warn!("{error:#}")).unwrap_or_default();
        known.extend(self.entries.keys());
        for id in &known - &ids {
            if !self.records.is_absent(id) {
                ids.insert(id);
            } else if self.backend.has_had_del(id) {
                self.forget(id, now);
            } else {
                self.records.set_missing(id, true);
                ids.insert(id);
            }
        }
        self.overrides.retain(|id| ids.contains(&id));
    }

    fn take_in(&mut self, record: Record, now: Instant) -> &mut Entry {
        let id = record.id();
        let entry = self.entries.entry(id).or_insert_with(|| Entry::new(record.clone()));
        entry.is_released &= entry.record.created_micros == record.created_micros;
        entry.record = record;
        self.queue.push(id, if entry.is_leaving() { Cause::Delete } else { Cause::Change }, now);
        entry
    }

    fn sync_uplinks(&mut self, now: Instant) {
        // Until the Node is known, its annotation may yet name other links.
        if !self.cluster.is_awaited(now) {
            self.apply_uplinks();
        }
    }

    fn apply_uplinks(&mut self) {
        let in_use = self.entries.values().filter_map(|entry| bond::uplink_of(&entry.record));
        let desired = desired_uplinks(self.config.current(), &self.cluster.current().node, in_use);
        match self.backend.sync_uplinks(desired) {
            Ok(repairs) => self.status.counters.note_repairs("an uplink", &repairs),
            Err(error) => warn!("cannot keep the uplinks: {error:#}"),
        }
    }

    /// Which pools an attachment is in is not part of its plan, so a change queues them all.
    fn sync_pools(&mut self, now: Instant) {
        let shared = shared_links(self.config.current(), self.cluster.current());
        let synced = self.backend.sync_pools(shared);
        self.status.counters.note_repairs("a shared link", &synced.repairs);
        if synced.has_changed {
            for (id, entry) in self.entries.iter().filter(|(_, entry)| entry.is_served()) {
                self.queue.push(*id, Cause::Change, entry.earliest_pass(now));
            }
        }
    }

    /// Gives each running pod a record, or else a status that says why it has none.
    fn adopt(&mut self, now: Instant) {
        let cluster = self.cluster.current().clone();
        if self.cluster.is_live() {
            let records: Vec<_> = self.entries.values().map(|entry| &entry.record).collect();
            for id in self.adoption.adopt(&self.backend, &self.run_dir, &cluster, &records, now) {
                if let Ok(Some(record)) = self.records.load(id) {
                    self.take_in(record, now);
                }
            }
        }
        self.unmanaged.publish(&self.status, self.config.current(), &cluster, &self.adoption);
    }

    /// Makes the kernel match for one attachment, publishes how that went, answers
    /// those who wait, and queues the next pass.
    fn reconcile(&mut self, id: AttachmentId, cause: Cause, now: Instant) -> Result<(), Refusal> {
        self.queue.remove(id);
        let ended = Err(Refusal::failed("the attachment has ended"));
        let outcome = if self.dels.contains_key(&id) {
            answer(self.adds.remove(&id), &ended);
            let released = self.release(id, now).map_err(Refusal::failed);
            answer(self.dels.remove(&id), &released);
            self.requeue(id, released.is_ok(), now);
            released
        } else if let Some(entry) = self.entries.get(&id) {
            let record = entry.record.clone();
            self.converge(&record, cause, now).map_err(Refusal::failed)
        } else {
            ended
        };
        answer(self.adds.remove(&id), &outcome);
        outcome
    }

    fn converge(&mut self, record: &Record, cause: Cause, now: Instant) -> Result<(), Condition> {
        let (id, plan) = (record.id(), self.plan(record));
        let entry = &self.entries[&id];
        let (is_served, is_leaving) = (entry.is_served(), entry.is_leaving());
        let (stage, is_repair) = entry.stage(cause, &plan);
        let applied = match self.backend.locate(record) {
            Ok(Presence::Gone) => {
                self.collect_stale(record, now);
                return Err(Condition::new(Reason::ApplyFailed, "the pod's namespace is gone"));
            }
            Ok(_) if is_leaving => self.release(id, now).map(|()| Applied::default()),
            Ok(Presence::Unreachable) => Err(unreachable(record).into()),
            Ok(Presence::Here(netns)) if is_served => {
                self.end_adoption(record, now);
                let may_take_over =
                    self.cluster.is_known() && self.config.current().standard_annotations;
                self.backend.apply(&Job { record, plan: &plan, stage, may_take_over }, netns)
            }
            // ADD is still wiring it.
            Ok(Presence::Here(_)) => Ok(Applied::default()),
            Err(error) => Err(error),
        };
        let applied = applied.unwrap_or_else(|error| Applied {
            conditions: vec![condition_of(error)],
            should_retry: true,
            ..Applied::default()
        });
        if is_repair {
            let whose = format_args!("{} {}", record.pod_name(), record.interface);
            self.status.counters.note_repairs(whose, &applied.created);
        }
        self.conclude(record, plan, applied, now)
    }

    /// Fails if the interface cannot be served. A limit that does not hold is no such failure.
    fn conclude(
        &mut self,
        record: &Record,
        plan: Plan,
        applied: Applied,
        now: Instant,
    ) -> Result<(), Condition> {
        let Applied { conditions, should_retry, is_partial, drain_time, pooling, .. } = applied;
        let id = record.id();
        let failure = conditions.iter().find(|condition| condition.direction.is_none()).cloned();
        self.requeue(id, !should_retry, now);
        if is_partial {
            self.queue.push(id, Cause::Change, now);
        } else if let Some(wait) = drain_time {
            // A resync that is due sooner would cut the wait short.
            self.queue.remove(id);
            self.queue.push(id, Cause::Change, now + wait);
        }
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.is_failing =
                failure.is_some() || conditions.iter().any(|it| it.reason == Reason::ApplyFailed);
            entry.progress = if is_partial {
                Progress::Partial
            } else if let Some(wait) = drain_time {
                Progress::Draining { until: now + wait }
            } else if failure.is_some() {
                Progress::Unsettled
            } else {
                Progress::Settled
            };
            if entry.is_served() {
                self.status.publish(AttachmentSnapshot::new(
                    record,
                    self.backend.slot(id),
                    &plan,
                    pooling,
                    conditions,
                ));
            }
            entry.plan = Some(plan);
        }
        failure.map_or(Ok(()), Err)
    }

    fn requeue(&mut self, id: AttachmentId, has_succeeded: bool, now: Instant) {
        let interval = (RESYNC_SPACING * self.entries.len() as u32).max(MIN_RESYNC_INTERVAL);
        if !self.entries.contains_key(&id) {
            return;
        }
        if has_succeeded {
            self.queue.reset_backoff(id);
            self.queue.push(id, Cause::Resync, now + interval);
        } else {
            self.queue.retry(id, now, interval);
        }
    }

    /// Ends the adoption of an interface that a real ADD has come for. Two
    /// attachments on one link would each charge every packet.
    fn end_adoption(&mut self, record: &Record, now: Instant) {
        let id = AttachmentId::new(&ContainerId::adopted(record.netns.cookie), &record.interface);
        if id != record.id() && self.entries.contains_key(&id) {
            self.forget(id, now);
            teardown::remove_records(&self.run_dir, id).unwrap_or_else(|error| warn!("{error}"));
        }
    }

    fn release(&mut self, id: AttachmentId, now: Instant) -> Result<()> {
        self.status.withdraw(id);
        self.overrides.retain(|other| other != id);
        self.records.set_missing(id, false);
        let record = self.entries.get(&id).map(|entry| &entry.record);
        if let Some(record) = record {
            self.adoption.note_end(record, self.cluster.current());
        }
        if self.backend.slot(id).is_some() {
            self.next_detach = Some(now + DETACH_DELAY);
        }
        self.backend.release(id, record)
    }

    /// Lets go of an attachment whose record is gone, or about to be.
    fn forget(&mut self, id: AttachmentId, now: Instant) {
        let released = self.release(id, now).map_err(Refusal::failed);
        if let Err(error) = &released {
            warn!(%id, "cannot clean up: {error}");
        }
        answer(self.dels.remove(&id), &released);
        answer(self.adds.remove(&id), &Err(Refusal::failed("the attachment has ended")));
        self.entries.remove(&id);
        self.queue.remove(id);
        self.queue.reset_backoff(id);
    }

    /// Does the work of a DEL that never came, as far as the agent can. The
    /// runtime's own IPAM lease is left to its DEL or GC.
    fn collect_stale(&mut self, record: &Record, now: Instant) {
        let id = record.id();
        // A DEL may have come after all, since the records were last listed.
        let has_had_del = self.records.is_absent(id);
        self.forget(id, now);
        if has_had_del {
            return;
        }
        info!(pod = %record.pod_name(), interface = %record.interface, "sweeping: the namespace is gone");
        self.backend.unwire(record);
        // A new ADD may have reused the container ID since this one was read.
        if matches!(self.run_dir.load_record(id), Ok(Some(stored)) if stored.netns == record.netns)
        {
            teardown::remove_records(&self.run_dir, id).unwrap_or_else(|error| warn!("{error}"));
        }
        self.status.counters.swept.inc();
    }

    fn publish_settings(&self) {
        let (mode, mut invalid) = limits::mode(self.config.current(), self.cluster.current());
        invalid.extend(shared_links(self.config.current(), self.cluster.current()).invalid);
        let mut conditions: Vec<_> = invalid
            .into_iter()
            .map(|it| Condition::new(Reason::InvalidNodeAnnotation, it))
            .collect();
        let stray = keys::Object::Node.stray_keys(&self.cluster.current().node);
        conditions.extend(stray.iter().map(|it| Condition::new(Reason::UnknownAnnotation, it)));
        for (name, problem) in &self.cluster.current().invalid_policies {
            let outcome = match self.cluster.current().policies.contains_key(name) {
                true => "its last good version stays in force",
                false => "it is not in force",
            };
            let message = format!("the policy {name} is refused: {problem}; {outcome}");
            conditions.push(Condition::new(Reason::InvalidPolicy, message));
        }
        conditions.extend(self.config.condition());
        conditions.extend(self.records.conditions());
        self.status.set_settings(Settings {
            mode,
            config: self.config.current().clone(),
            config_sha256: self.config.sha256(),
            conditions,
        });
    }

    /// One broken pod says nothing against the agent, but a node on which nothing
    /// works must hold up a rollout.
    fn publish_readiness(&mut self, now: Instant) {
        let served = || self.entries.values().filter(|entry| entry.is_served());
        self.has_started = self.has_started
            || (!self.cluster.is_awaited(now) && served().all(|it| it.plan.is_some()));
        let has_failures = self.records.has_damaged() || served().any(|entry| entry.is_failing);
        self.status.set_readiness(if !self.has_started {
            Readiness::Starting
        } else if has_failures && served().all(|entry| entry.is_failing) {
            Readiness::Failing
        } else {
            Readiness::Ready
        });
    }
}

fn unreachable(record: &Record) -> Condition {
    let message = format!(
        "the agent cannot see the namespace {:?}, and leaves the pod as it is; mount its folder \
         from the host with HostToContainer propagation",
        record.netns.path
    );
    Condition::new(Reason::NamespaceUnreachable, message)
}
