//! What the programs send up: wake-ups, and debug output.

#![expect(unsafe_code, reason = "tokio cannot check that a descriptor stays open")]

use std::{io, os::fd::AsRawFd};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{MapData, RingBuf},
};
use aya_log::EbpfLogger;
use tokio::io::{Interest, unix::AsyncFd};
use weir_dataplane::maps::{self, Slot};

pub struct Feeds {
    wakeups: RingBuf<MapData>,
    /// Writes to the `log` crate, which `tracing` takes in.
    log: EbpfLogger<&'static dyn log::Log>,
}

impl Feeds {
    pub(super) fn take(ebpf: &mut Ebpf) -> Result<Self> {
        let wakeups =
            ebpf.take_map(maps::WAKEUPS).context("the object has no ring buffer")?.try_into()?;
        Ok(Self { wakeups, log: EbpfLogger::init(ebpf)? })
    }

    /// Reads both feeds on the current runtime.
    pub fn spawn(self, wake: impl Fn(Slot) + Send + 'static) -> Result<()> {
        drain_when_readable(self.log, EbpfLogger::flush)?;
        drain_when_readable(self.wakeups, move |ring| {
            while let Some(item) = ring.next() {
                bytemuck::try_pod_read_unaligned(&item).into_iter().for_each(&wake);
            }
        })
    }
}

fn drain_when_readable<T: AsRawFd + Send + Sync + 'static>(
    source: T,
    drain: impl Fn(&mut T) + Send + 'static,
) -> Result<()> {
    // SAFETY: both rings own their descriptor, and keep it for as long as they live.
    let source = unsafe { AsyncFd::register_with_interest(source, Interest::READABLE) };
    let mut source = source.map_err(io::Error::from)?;
    tokio::spawn(async move {
        while let Ok(mut ready) = source.readable_mut().await {
            drain(ready.get_inner_mut());
            ready.clear_ready();
        }
    });
    Ok(())
}
