//! The one loop that makes the kernel match the records, the annotations and
//! the node config. Start-up, ADD, a changed limit, repair and clean-up all go
//! through [`Reconciler::visit`].

mod adoption;
mod bonds;
#[cfg(test)]
mod compatibility;
mod entry;
mod inbox;
mod kubernetes;
mod overrides;
mod records;
mod requests;
mod shaping;
mod takeover;
mod unserved;
mod visit;

use std::{
    collections::BTreeMap,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use anyhow::Result;
use weir_api::names::AttachmentId;

use self::{entry::Entry, inbox::Command, records::Records};
pub use self::{inbox::Inbox, overrides::Overrides, takeover::Takeover};
use crate::{
    bond::Bonds,
    cli::Dirs,
    cluster::Cluster,
    config::ConfigFile,
    kernel::Kernel,
    limits,
    site::Host,
    view::{Settings, View},
};

/// How often the node config and the records' folder are looked at.
const TICK: Duration = Duration::from_millis(500);
/// Each attachment is audited this often on a small node.
const MIN_AUDIT_INTERVAL: Duration = Duration::from_secs(1);
/// A full node audits one attachment in this time, to stay near idle.
const AUDIT_SPACING: Duration = Duration::from_millis(100);

pub struct Reconciler {
    kernel: Kernel,
    host: Host,
    bonds: Bonds,
    dirs: Dirs,
    config: ConfigFile,
    cluster: Arc<Cluster>,
    source: kubernetes::Source,
    adoption: adoption::Adoption,
    unserved: unserved::Unserved,
    takeover: Takeover,
    records: Records,
    overrides: Overrides,
    entries: BTreeMap<AttachmentId, Entry>,
    view: Arc<View>,
    commands: mpsc::Receiver<Command>,
}

impl Reconciler {
    pub fn new(
        mut kernel: Kernel,
        dirs: Dirs,
        config: ConfigFile,
        view: Arc<View>,
    ) -> Result<(Self, Inbox)> {
        let (inbox, commands) = Inbox::new();
        let reconciler = Self {
            host: Host::open()?,
            bonds: Bonds::start(&mut kernel, &view)?,
            records: Records::new(dirs.run()),
            overrides: Overrides::load(&dirs.run()),
            cluster: Arc::default(),
            source: Default::default(),
            adoption: Default::default(),
            unserved: Default::default(),
            takeover: Takeover::load(&dirs.run()),
            entries: BTreeMap::new(),
            kernel,
            dirs,
            config,
            view,
            commands,
        };
        // The socket answers from them before the first tick.
        reconciler.publish_settings();
        Ok((reconciler, inbox))
    }

    /// Runs until every [`Inbox`] is gone. A command waits for at most one
    /// visit, however many are due.
    pub fn run(mut self) {
        let mut next_tick = Instant::now();
        loop {
            if Instant::now() >= next_tick {
                self.tick();
                next_tick = Instant::now() + TICK;
            }
            let next_visit = self.next_visit();
            let wake = next_visit.map_or(next_tick, |(due, _)| due.min(next_tick));
            match self.commands.recv_timeout(wake.saturating_duration_since(Instant::now())) {
                Ok(command) => self.handle(command),
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
                Err(mpsc::RecvTimeoutError::Timeout) => {
                    if let Some((_, id)) = next_visit.filter(|(due, _)| *due <= Instant::now()) {
                        // The outcome is in the view, and in the log.
                        let _ = self.visit(id);
                    }
                }
            }
            if !self.view.is_ready()
                && !self.source.is_awaited()
                && self.entries.values().all(Entry::was_visited)
            {
                self.view.set_ready();
            }
        }
    }

    /// Of the visits that are due, a change goes before any audit, however late.
    fn next_visit(&self) -> Option<(Instant, AttachmentId)> {
        let now = Instant::now();
        (self.entries.iter())
            .min_by_key(|(_, entry)| (entry.due.max(now), entry.is_settled, entry.due))
            .map(|(id, entry)| (entry.due, *id))
    }

    fn handle(&mut self, command: Command) {
        match command {
            Command::Request(request, reply) => drop(reply.send(self.answer(request))),
            Command::Cluster(cluster) => self.take_cluster(cluster),
            Command::Wake(slot) => {
                let id = self.kernel.maps.owner(slot).map(|owner| AttachmentId(owner.attachment));
                id.and_then(|id| self.entries.get_mut(&id)).into_iter().for_each(Entry::hurry);
            }
        }
    }

    fn tick(&mut self) {
        if self.config.reload() {
            self.replan();
        }
        self.rescan();
        // Until the Node is known, its annotation may yet name other links.
        if !self.source.is_awaited() {
            self.keep_uplinks();
        }
        self.adopt();
        self.publish_settings();
        self.view.beat();
    }

    /// Brings forward the visits of attachments whose limits have changed.
    fn replan(&mut self) {
        let changed: Vec<_> = (self.entries.iter())
            .filter(|(_, entry)| entry.plan.as_ref() != Some(&self.plan(entry)))
            .map(|(id, _)| *id)
            .collect();
        for id in changed {
            self.entries.entry(id).and_modify(Entry::hurry);
        }
        self.publish_settings();
    }

    fn plan(&self, entry: &Entry) -> limits::Plan {
        limits::plan(
            &entry.record,
            self.overrides.get(&entry.record),
            self.config.current(),
            &self.cluster,
        )
    }

    fn audit_interval(&self) -> Duration {
        (AUDIT_SPACING * self.entries.len() as u32).max(MIN_AUDIT_INTERVAL)
    }

    fn publish_settings(&self) {
        let (mode, mut problems) = limits::mode(self.config.current(), &self.cluster);
        problems.extend(
            self.config.problem().map(|problem| format!("{problem}; the last good one stays")),
        );
        problems.extend(self.records.problems());
        self.view.set_settings(Settings {
            mode,
            config: self.config.current().clone(),
            config_is_valid: self.config.problem().is_none(),
            problems,
        });
    }
}
