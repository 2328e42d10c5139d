//! Choosing each bond's active member, and telling the network of a switch.

mod announce;
mod arp_monitor;
pub mod commands;
mod monitor;
mod priority;
mod running;
pub mod selector;

use std::{
    collections::BTreeMap,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use anyhow::Result;
use aya::maps::{MapData, RingBuf};
use tracing::info;
use weir_api::record::NetnsCookie;
use weir_bpf::{Datapath, MmapArrays, Tracer};
use weir_dataplane::bond::Device;
use weir_net::link::IfIndex;
use weir_wiring::endpoint::Host;

use self::{
    commands::{MonitorCommand, MonitorHandle},
    monitor::Monitor,
};
use super::{
    spec::BondSpec,
    worker::{self, Worker},
};
use crate::{
    status::bonds::{BondStatusStore, Tracing},
    supervisor::Supervisor,
};

/// How long the node's first bond waits for the tracing programs.
const TRACER_TIMEOUT: Duration = Duration::from_secs(3);

/// The controller's hold on the monitor and the tracing programs.
pub struct Failover {
    pub monitor: Arc<MonitorHandle>,
    pub worker: Worker,
    status: Arc<BondStatusStore>,
    /// Until the first bond needs it.
    tracer: Option<Tracer>,
}

impl Failover {
    /// Starts the monitor's and the worker's threads.
    pub fn start(
        supervisor: &Supervisor,
        arrays: MmapArrays,
        carriers: RingBuf<MapData>,
        tracer: Tracer,
        status: &Arc<BondStatusStore>,
    ) -> Result<Self> {
        let ((worker, tasks), (handle, commands)) = (Worker::new(), MonitorHandle::new()?);
        if tracer.is_attached() {
            set_traced(&handle, status);
        }
        let monitor = Monitor::new(arrays, carriers, worker.clone(), handle.clone(), commands)?;
        supervisor.spawn_thread("failover", move || {
            priority::run_ahead_of_pods();
            monitor.run();
        })?;
        let (host, monitor, shown) = (Host::open()?, handle.clone(), status.clone());
        supervisor
            .spawn_thread("bond worker", move || worker::run(tasks, &host, &monitor, &shown))?;
        Ok(Self { monitor: handle, worker, status: status.clone(), tracer: Some(tracer) })
    }

    /// Hands a bond to the tracer and to the monitor, which has chosen a member when
    /// this returns. Returns the links that are new to it.
    pub fn run_bond(
        &mut self,
        datapath: &mut Datapath,
        spec: &BondSpec,
        netns: NetnsCookie,
    ) -> Result<Vec<IfIndex>> {
        let mut devices = BTreeMap::new();
        for (index, member) in spec.present() {
            let device = Device { netns_cookie: netns.0, ifindex: member.link.index.0.into() };
            devices.insert(device, spec.id.member(index));
        }
        let added =
            self.monitor.call(|reply| MonitorCommand::Configure(Box::new(spec.clone()), reply))?;
        // Not before, or the tracer could choose a member that is still empty.
        datapath.bonds.watch(spec.id, &devices)?;
        self.start_tracing();
        Ok(added)
    }

    /// On a thread of its own: it reads all the kernel's types, and waits for RCU.
    fn start_tracing(&mut self) {
        let Some(tracer) = self.tracer.take() else { return };
        let (monitor, status, is_upgrade) =
            (self.monitor.clone(), self.status.clone(), tracer.is_attached());
        let (running, finished) = mpsc::channel::<()>();
        let attach = move || {
            let _running = running;
            match tracer.attach() {
                Ok(()) => set_traced(&monitor, &status),
                Err(error) if is_upgrade => info!("the earlier tracing programs stay: {error:#}"),
                Err(error) => {
                    info!("bonds fail over only while the agent runs: {error:#}");
                    // A cause between these two can hold the verifier's whole log.
                    status
                        .set_tracing(Tracing::Refused(format!("{error}: {}", error.root_cause())));
                }
            }
        };
        if thread::Builder::new().name("tracer".into()).spawn(attach).is_ok() && !is_upgrade {
            let _ = finished.recv_timeout(TRACER_TIMEOUT);
        }
    }
}

fn set_traced(monitor: &MonitorHandle, status: &BondStatusStore) {
    monitor.send(MonitorCommand::StopPolling);
    status.set_tracing(Tracing::Running);
}
