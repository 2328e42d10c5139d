//! What the programs send up: wake-ups, and debug output.

#![expect(unsafe_code, reason = "tokio cannot check that a descriptor stays open")]

use std::io;

use anyhow::Result;
use aya::maps::{MapData, RingBuf};
use bytemuck::Pod;
use tokio::io::{Interest, unix::AsyncFd};
use tracing::debug;
use weir_dataplane::maps::{Dropped, LOG_TARGET};

use crate::{
    controller::commands::{Command, ControllerHandle},
    supervisor::Supervisor,
};

/// Reads both on the current runtime.
pub fn spawn(
    supervisor: &Supervisor,
    wakeups: RingBuf<MapData>,
    drops: RingBuf<MapData>,
    controller: ControllerHandle,
) -> Result<()> {
    let log = |Dropped { slot, direction, reason, bytes }| {
        debug!(target: LOG_TARGET, "drop: slot {} way {direction} reason {reason} bytes {bytes}", slot.0);
    };
    supervisor.spawn_task("log reader", for_each(drops, log)?);
    let wake = move |slot| controller.send(Command::NeedsQueue(slot));
    supervisor.spawn_task("wake-up reader", for_each(wakeups, wake)?);
    Ok(())
}

fn for_each<T: Pod>(
    ring: RingBuf<MapData>,
    handle: impl Fn(T) + Send + 'static,
) -> Result<impl Future<Output = ()> + Send> {
    // SAFETY: a ring owns its descriptor, and keeps it for as long as it lives.
    let ring = unsafe { AsyncFd::register_with_interest(ring, Interest::READABLE) };
    let mut ring = ring.map_err(io::Error::from)?;
    Ok(async move {
        while let Ok(mut ready) = ring.readable_mut().await {
            while let Some(item) = ready.get_inner_mut().next() {
                if let Ok(item) = bytemuck::try_pod_read_unaligned(&item) {
                    handle(item);
                }
            }
            ready.clear_ready();
        }
    })
}
