//! The thread that fails over. It never waits for RTNL, the controller, a scrape
//! or the log: what might is a task for the [`Worker`].

use std::{
    collections::BTreeMap,
    mem,
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, atomic::Ordering::SeqCst, mpsc},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use aya::maps::{MapData, RingBuf};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use weir_bpf::MmapArrays;
use weir_dataplane::{
    bond::{BondId, MemberId},
    maps::Slot,
};
use weir_net::{netlink::RECEIVE_BYTES, watch::LinkWatcher};

use super::{
    commands::{MonitorCommand, MonitorHandle},
    running::RunningBond,
};
use crate::bond::{port::BondPort, worker::Worker};

/// How often carrier is read where nothing else reports its loss in time.
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// What woke the monitor. A port's token is its slot.
const COMMANDS: u64 = u64::MAX;
const CARRIERS: u64 = u64::MAX - 1;
const HOST: u64 = u64::MAX - 2;

pub struct Monitor {
    arrays: MmapArrays,
    handle: Arc<MonitorHandle>,
    commands: mpsc::Receiver<MonitorCommand>,
    worker: Worker,
    epoll: Epoll,
    carriers: RingBuf<MapData>,
    /// Only while there are uplinks.
    host: Option<Arc<LinkWatcher>>,
    bonds: BTreeMap<BondId, RunningBond>,
    ports: BTreeMap<Slot, Arc<BondPort>>,
    /// `None` once the tracing programs run.
    next_poll: Option<Instant>,
    buffer: Vec<u8>,
}

impl Monitor {
    pub fn new(
        arrays: MmapArrays,
        carriers: RingBuf<MapData>,
        worker: Worker,
        handle: Arc<MonitorHandle>,
        commands: mpsc::Receiver<MonitorCommand>,
    ) -> Result<Self> {
        let monitor = Self {
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            host: None,
            bonds: BTreeMap::new(),
            ports: BTreeMap::new(),
            next_poll: Some(Instant::now()),
            buffer: Vec::with_capacity(RECEIVE_BYTES),
            arrays,
            handle,
            commands,
            worker,
            carriers,
        };
        monitor.listen(monitor.handle.waker.as_fd(), COMMANDS)?;
        monitor.listen(monitor.carriers.as_fd(), CARRIERS)?;
        Ok(monitor)
    }

    fn listen(&self, source: BorrowedFd<'_>, token: u64) -> Result<()> {
        let event = EpollEvent::new(EpollFlags::EPOLLIN, token);
        self.epoll.add(source, event).context("cannot watch for link changes")
    }

    pub fn run(mut self) {
        let mut events = [EpollEvent::empty(); 64];
        loop {
            let timeout =
                self.handle_timers(Instant::now()).map_or(EpollTimeout::NONE, |deadline| {
                    let wait = deadline.saturating_duration_since(Instant::now());
                    EpollTimeout::from(
                        u16::try_from(wait.as_micros().div_ceil(1000)).unwrap_or(u16::MAX),
                    )
                });
            // The one error that can come is an interruption.
            let count = self.epoll.wait(&mut events, timeout).unwrap_or(0);
            for event in &events[..count] {
                match event.data() {
                    COMMANDS => self.read_commands(),
                    CARRIERS => self.read_carriers(),
                    HOST => self.read_host(),
                    slot => self.read_pod(Slot(slot as u32)),
                }
            }
        }
    }

    /// Does what is due, and says when more will be.
    fn handle_timers(&mut self, now: Instant) -> Option<Instant> {
        let is_poll_due = self.next_poll.is_some_and(|due| now >= due);
        if is_poll_due {
            self.next_poll = Some(now + POLL_INTERVAL);
        }
        let mut deadline = None;
        for bond in self.bonds.values_mut() {
            if bond.is_polled() && is_poll_due {
                bond.poll();
            }
            let poll = if bond.is_polled() { self.next_poll } else { None };
            deadline = [deadline, bond.handle_timers(now), poll].into_iter().flatten().min();
        }
        deadline
    }

    fn read_commands(&mut self) {
        let _ = self.handle.waker.read();
        while let Ok(command) = self.commands.try_recv() {
            self.handle_command(command);
        }
    }

    /// A caller that no longer waits for its reply is ending with the process.
    fn handle_command(&mut self, command: MonitorCommand) {
        match command {
            MonitorCommand::Configure(spec, reply) => {
                let new =
                    || RunningBond::new(self.arrays.bond(spec.id), &spec, self.worker.clone());
                let _ = reply.send(self.bonds.entry(spec.id).or_insert_with(new).configure(*spec));
            }
            MonitorCommand::Remove(id, reply) => {
                self.bonds.remove(&id);
                let _ = reply.send(());
            }
            MonitorCommand::AddPort(port, reply) => drop(reply.send(self.add_port(&port))),
            MonitorCommand::RemovePort(port) => self.remove_port(&port),
            MonitorCommand::WatchHost(watcher, reply) => drop(reply.send(self.watch_host(watcher))),
            MonitorCommand::Announce(id, slot) => {
                if let Some(bond) = self.bonds.get_mut(&id) {
                    bond.announce(Some(slot));
                }
            }
            MonitorCommand::Switch(id, to, reply) => {
                let _ = reply.send(self.bonds.get_mut(&id).is_some_and(|bond| bond.switch(to)));
            }
            MonitorCommand::Drain(id, drained, reply) => {
                if let Some(bond) = self.bonds.get_mut(&id) {
                    bond.drain(drained);
                }
                let _ = reply.send(());
            }
            MonitorCommand::StopPolling => self.next_poll = None,
        }
    }

    fn read_carriers(&mut self) {
        while let Some(item) = self.carriers.next() {
            let Ok(member) = bytemuck::try_pod_read_unaligned::<MemberId>(&item) else { continue };
            if let Some(bond) = self.bonds.get_mut(&member.bond()) {
                bond.handle_carrier(member.member_index());
            }
        }
    }

    fn read_host(&mut self) {
        let Some(host) = &self.host else { return };
        let events = host.read(&mut self.buffer);
        self.handle.host_changed.store(true, SeqCst);
        for (_, bond) in self.bonds.iter_mut().filter(|(id, _)| id.is_uplink()) {
            bond.handle_events(&events);
        }
    }

    fn read_pod(&mut self, slot: Slot) {
        let Some(port) = self.ports.get(&slot) else { return };
        let events = port.watcher.read(&mut self.buffer);
        if !port.bond.is_uplink()
            && let Some(bond) = self.bonds.get_mut(&port.bond)
        {
            bond.handle_events(&events);
        }
        self.worker.sync_links(port);
    }

    fn watch_host(&mut self, watcher: Option<Arc<LinkWatcher>>) -> Result<()> {
        if let Some(old) = mem::replace(&mut self.host, watcher) {
            self.epoll.delete(old.as_fd())?;
        }
        self.host.as_ref().map_or(Ok(()), |host| self.listen(host.as_fd(), HOST))
    }

    fn add_port(&mut self, port: &Arc<BondPort>) -> Result<()> {
        let bond = self.bonds.get_mut(&port.bond).context("the bond is not running")?;
        bond.ports.insert(port.slot, port.clone());
        self.ports.insert(port.slot, port.clone());
        self.listen(port.watcher.as_fd(), port.slot.0.into())
    }

    fn remove_port(&mut self, port: &BondPort) {
        // It fails only for a port that was never added.
        let _ = self.epoll.delete(port.watcher.as_fd());
        self.ports.remove(&port.slot);
        if let Some(bond) = self.bonds.get_mut(&port.bond) {
            bond.ports.remove(&port.slot);
        }
    }
}
