//! What the programs send up: wake-ups, and debug output.

#![expect(unsafe_code, reason = "tokio cannot check that a descriptor stays open")]

use std::{io, os::fd::AsRawFd};

use anyhow::Result;
use aya::maps::{MapData, RingBuf};
use aya_log::EbpfLogger;
use tokio::io::{Interest, unix::AsyncFd};

use crate::{
    controller::commands::{Command, ControllerHandle},
    supervisor::Supervisor,
};

/// Reads both on the current runtime.
pub fn spawn(
    supervisor: &Supervisor,
    wakeups: RingBuf<MapData>,
    log: EbpfLogger<&'static dyn log::Log>,
    controller: ControllerHandle,
) -> Result<()> {
    supervisor.spawn_task("log reader", drain_when_readable(log, EbpfLogger::flush)?);
    let wake = move |ring: &mut RingBuf<MapData>| {
        while let Some(item) = ring.next() {
            if let Ok(slot) = bytemuck::try_pod_read_unaligned(&item) {
                controller.send(Command::NeedsQueue(slot));
            }
        }
    };
    supervisor.spawn_task("wake-up reader", drain_when_readable(wakeups, wake)?);
    Ok(())
}

fn drain_when_readable<T: AsRawFd + Send + Sync + 'static>(
    source: T,
    drain: impl Fn(&mut T) + Send + 'static,
) -> Result<impl Future<Output = ()> + Send> {
    // SAFETY: both rings own their descriptor, and keep it for as long as they live.
    let source = unsafe { AsyncFd::register_with_interest(source, Interest::READABLE) };
    let mut source = source.map_err(io::Error::from)?;
    Ok(async move {
        while let Ok(mut ready) = source.readable_mut().await {
            drain(ready.get_inner_mut());
            ready.clear_ready();
        }
    })
}
