//! The thread that fails over. It never waits for RTNL, the reconciler, a scrape
//! or the log: what might is a [`Chore`] for another thread.

mod group;
mod speech;

use std::{
    collections::BTreeMap,
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use aya::maps::{MapData, RingBuf};
use nix::sys::{
    epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout},
    eventfd::{EfdFlags, EventFd},
};
use weir_dataplane::{
    bond::{BondId, MemberId, Seat},
    maps::Slot,
};
use weir_net::link::IfIndex;

use self::group::Group;
use super::{
    chores::Chores,
    sockets::{News, Newsfeed},
    spec::Spec,
    tenant::Tenant,
};
use crate::kernel::Tables;

/// How often carrier is read where nothing else reports its loss in time.
const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// The most that one netlink datagram holds.
const DATAGRAM_BYTES: usize = 64 << 10;

/// What woke the monitor. A tenant's token is its slot.
const JOBS: u64 = u64::MAX;
const CARRIERS: u64 = u64::MAX - 1;
const HOST: u64 = u64::MAX - 2;

type Job = Box<dyn FnOnce(&mut Monitor) + Send>;

/// What the monitor and the other threads share.
pub struct Signals {
    pub is_traced: Arc<AtomicBool>,
    /// Set when one of the host's links changes.
    pub host_changed: AtomicBool,
    jobs: mpsc::Sender<Job>,
    bell: EventFd,
}

impl Signals {
    /// Runs `job` on the monitor's thread.
    pub fn post(&self, job: impl FnOnce(&mut Monitor) + Send + 'static) {
        // If the monitor is gone, so is the process in a moment.
        let _ = self.jobs.send(Box::new(job));
        let _ = self.bell.write(1);
    }

    /// The same, and waits for it.
    pub fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Monitor) -> T + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = mpsc::channel();
        self.post(move |monitor| drop(reply.send(job(monitor))));
        answer.recv().context("the failover thread has stopped")
    }
}

pub struct Monitor {
    tables: Tables,
    signals: Arc<Signals>,
    jobs: mpsc::Receiver<Job>,
    chores: Chores,
    epoll: Epoll,
    carriers: RingBuf<MapData>,
    /// Only while there are uplinks.
    host: Option<Arc<Newsfeed>>,
    groups: BTreeMap<BondId, Group>,
    bonds: BTreeMap<Slot, BondId>,
    next_poll: Instant,
    buffer: Vec<u8>,
}

impl Monitor {
    pub fn new(
        tables: Tables,
        carriers: RingBuf<MapData>,
        chores: Chores,
        is_traced: Arc<AtomicBool>,
    ) -> Result<(Self, Arc<Signals>)> {
        let (sender, jobs) = mpsc::channel();
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let signals =
            Arc::new(Signals { is_traced, host_changed: true.into(), jobs: sender, bell });
        let monitor = Self {
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            signals: signals.clone(),
            host: None,
            groups: BTreeMap::new(),
            bonds: BTreeMap::new(),
            next_poll: Instant::now(),
            buffer: Vec::with_capacity(DATAGRAM_BYTES),
            tables,
            jobs,
            chores,
            carriers,
        };
        monitor.listen(signals.bell.as_fd(), JOBS)?;
        monitor.listen(monitor.carriers.as_fd(), CARRIERS)?;
        Ok((monitor, signals))
    }

    fn listen(&self, source: BorrowedFd<'_>, token: u64) -> Result<()> {
        let event = EpollEvent::new(EpollFlags::EPOLLIN, token);
        self.epoll.add(source, event).context("cannot watch for link changes")
    }

    pub fn run(mut self) {
        let mut events = [EpollEvent::empty(); 64];
        loop {
            let timeout = self.keep_time().map_or(EpollTimeout::NONE, |deadline| {
                let wait = deadline.saturating_duration_since(Instant::now());
                EpollTimeout::from(
                    u16::try_from(wait.as_micros().div_ceil(1000)).unwrap_or(u16::MAX),
                )
            });
            // The one error that can come is an interruption.
            let count = self.epoll.wait(&mut events, timeout).unwrap_or(0);
            for event in &events[..count] {
                match event.data() {
                    JOBS => self.do_jobs(),
                    CARRIERS => self.read_carriers(),
                    HOST => self.read_host(),
                    slot => self.read_pod(Slot(slot as u32)),
                }
            }
        }
    }

    /// Does what is due, and says when more will be.
    fn keep_time(&mut self) -> Option<Instant> {
        let now = Instant::now();
        let is_poll_due = now >= self.next_poll;
        if is_poll_due {
            self.next_poll = now + POLL_INTERVAL;
        }
        let is_traced = self.signals.is_traced.load(SeqCst);
        let mut deadline = None;
        for group in self.groups.values_mut() {
            let is_polled = !is_traced && group.is_polled();
            if is_polled && is_poll_due {
                group.poll();
            }
            let next = [deadline, group.keep_time(now), is_polled.then_some(self.next_poll)];
            deadline = next.into_iter().flatten().min();
        }
        deadline
    }

    fn do_jobs(&mut self) {
        let _ = self.signals.bell.read();
        while let Ok(job) = self.jobs.try_recv() {
            job(self);
        }
    }

    fn read_carriers(&mut self) {
        while let Some(item) = self.carriers.next() {
            let Ok(member) = bytemuck::try_pod_read_unaligned::<MemberId>(&item) else { continue };
            if let Some(group) = self.groups.get_mut(&member.bond()) {
                group.hear_tracer(member.seat());
            }
        }
    }

    fn read_host(&mut self) {
        let Some(host) = &self.host else { return };
        let news = host.read(&mut self.buffer);
        self.signals.host_changed.store(true, SeqCst);
        for (_, group) in self.groups.iter_mut().filter(|(id, _)| id.is_uplink()) {
            group.hear(&news);
        }
    }

    fn read_pod(&mut self, slot: Slot) {
        let Some(&id) = self.bonds.get(&slot) else { return };
        let Some(group) = self.groups.get_mut(&id) else { return };
        let Some(tenant) = group.tenants.get(&slot).cloned() else { return };
        let news: Vec<News> = tenant.newsfeed.read(&mut self.buffer);
        if !id.is_uplink() {
            group.hear(&news);
        }
        self.chores.tend(&tenant);
    }

    pub fn follow_host(&mut self, newsfeed: Option<Arc<Newsfeed>>) -> Result<()> {
        if let Some(old) = std::mem::replace(&mut self.host, newsfeed) {
            self.epoll.delete(old.as_fd())?;
        }
        self.host.iter().try_for_each(|host| self.listen(host.as_fd(), HOST))
    }

    /// Starts or changes a bond. Returns the links that are new to it, whose
    /// state the caller must [`Newsfeed::ask`] for: it may be stale by now.
    pub fn configure(&mut self, spec: Spec) -> Vec<IfIndex> {
        let new = || Group::new(self.tables.bond(spec.id), &spec, self.chores.clone());
        self.groups.entry(spec.id).or_insert_with(new).configure(spec)
    }

    pub fn remove(&mut self, id: BondId) {
        self.groups.remove(&id);
    }

    pub fn join(&mut self, tenant: Arc<Tenant>) -> Result<()> {
        let group = self.groups.get_mut(&tenant.bond).context("the bond is not running")?;
        group.tenants.insert(tenant.slot, tenant.clone());
        self.bonds.insert(tenant.slot, tenant.bond);
        self.listen(tenant.newsfeed.as_fd(), tenant.slot.0.into())
    }

    pub fn leave(&mut self, tenant: &Tenant) {
        // It fails only for a tenant that never joined.
        let _ = self.epoll.delete(tenant.newsfeed.as_fd());
        self.bonds.remove(&tenant.slot);
        self.groups.entry(tenant.bond).and_modify(|group| drop(group.tenants.remove(&tenant.slot)));
    }

    /// Tells the network where one pod is.
    pub fn announce(&mut self, id: BondId, slot: Slot) {
        self.groups.entry(id).and_modify(|group| group.announce(Some(slot)));
    }

    /// Says whether there was a member that could take over.
    pub fn switch(&mut self, id: BondId, to: Option<Seat>) -> bool {
        self.groups.get_mut(&id).is_some_and(|group| group.switch(to))
    }
}
