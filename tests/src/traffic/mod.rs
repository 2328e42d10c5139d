//! Bounded traffic between two namespaces, sent and received by this process.
//!
//! Each generator has `run`, which returns its report, and most have `start`, which
//! leaves it [`Running`] while the caller does something else.

mod exchange;
mod flood;
mod frames;
pub(crate) mod md5;
mod meter;
mod numbered;
mod pulses;
mod requests;
mod sequence;
mod tcp;
mod tcp_info;
mod windows;

use std::{
    io::{self, ErrorKind},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    thread::{self, JoinHandle, ScopedJoinHandle},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
pub use exchange::{Connection, Unconnected, is_timeout};
pub use flood::{Flood, FloodReport};
pub use frames::{Frames, FramesReport};
pub use meter::Throughput;
use nix::sys::socket::{setsockopt, sockopt};
pub use numbered::{Numbered, NumberedReport};
pub use pulses::Pulses;
pub use requests::{Requests, RequestsReport};
pub use tcp::{Congestion, Dialect, Steady, Tcp, TcpReport};
pub use windows::Windows;

use crate::{
    harness::is_emulated,
    ns::Ns,
    steal,
    wait::{eventually, millis},
};

/// How often a waiting thread looks whether it should end.
const TICK: Duration = millis(20);

/// The least share of its limit that a sender who wants more must get, as payload. A busy
/// machine reaches it, and a shaper that charged each packet twice would not.
///
/// Nothing is sent while a hypervisor holds a CPU back. All the time that it has taken during
/// the case may have fallen into one run, and the shortest runs last a second.
pub fn least_load() -> f64 {
    let usual = if is_emulated() { 0.6 } else { 0.8 };
    (usual - steal::so_far().as_secs_f64()).max(0.5)
}

/// From one namespace to an address in another; see [`Ns::to`].
#[derive(Debug, Clone, Copy)]
pub struct Route<'a> {
    pub from: &'a Ns,
    pub to: &'a Ns,
    pub address: IpAddr,
}

impl Route<'_> {
    /// Waits until a request is answered, so that neighbours are resolved.
    pub fn reach(self) -> Result<()> {
        eventually(&format!("{} reaches {}", self.from.name(), self.address), || {
            let report = Requests::every(millis(10)).count(1).grace(millis(300)).run(self)?;
            ensure!(report.lost() == 0, "no answer");
            Ok(())
        })
    }

    /// A sender, its receiver, and where to send. They are not connected, so
    /// ICMP errors do not end a run. Reads wait for one tick.
    pub fn udp(self) -> Result<(UdpSocket, UdpSocket, SocketAddr)> {
        let any: IpAddr = match self.address {
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let open = |ns: &Ns| {
            let socket = ns.enter(|| UdpSocket::bind((any, 0)).context("open a UDP socket"))?;
            // A reader that is kept off the CPU must not look like loss.
            setsockopt(&socket, sockopt::RcvBufForce, &(32 << 20))?;
            socket.set_read_timeout(Some(TICK))?;
            socket.set_write_timeout(Some(TICK * 50))?;
            anyhow::Ok(socket)
        };
        let (sender, receiver) = (open(self.from)?, open(self.to)?);
        let target = SocketAddr::new(self.address, receiver.local_addr()?.port());
        Ok((sender, receiver, target))
    }
}

#[derive(Debug, Default)]
struct Control {
    stop: AtomicBool,
    progress: AtomicU64,
}

impl Control {
    fn stop(&self) {
        self.stop.store(true, Ordering::Relaxed);
    }

    fn is_stopped(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }

    fn advance(&self, amount: usize) {
        self.progress.fetch_add(amount as u64, Ordering::Relaxed);
    }
}

/// A generator at work. Dropping it stops it.
#[derive(Debug)]
pub struct Running<T> {
    control: Arc<Control>,
    thread: Option<JoinHandle<Result<T>>>,
}

impl<T: Send + 'static> Running<T> {
    fn spawn(work: impl FnOnce(&Control) -> Result<T> + Send + 'static) -> Self {
        let control = Arc::new(Control::default());
        let shared = Arc::clone(&control);
        Self { control, thread: Some(thread::spawn(move || work(&shared))) }
    }

    /// What has arrived so far: payload bytes of [`Tcp`] and [`Flood`], packets
    /// of [`Numbered`], answers to [`Requests`].
    pub fn received(&self) -> u64 {
        self.control.progress.load(Ordering::Relaxed)
    }

    /// Waits until `amount` more has arrived.
    pub fn wait_for_more(&self, amount: u64) -> Result<()> {
        let goal = self.received() + amount;
        eventually("more traffic arrives", || {
            ensure!(self.received() >= goal, "{} of {goal}", self.received());
            Ok(())
        })
    }

    /// Waits for the planned end.
    pub fn wait(mut self) -> Result<T> {
        let thread = self.thread.take().context("already ended")?;
        thread.join().map_err(|_| anyhow!("a traffic generator panicked"))?
    }

    /// Ends the run early.
    pub fn stop(self) -> Result<T> {
        self.control.stop();
        self.wait()
    }
}

impl<T> Drop for Running<T> {
    fn drop(&mut self) {
        self.control.stop();
    }
}

fn join<T>(thread: ScopedJoinHandle<'_, Result<T>>) -> Result<T> {
    thread.join().map_err(|_| anyhow!("a traffic generator panicked"))?
}

/// `None` if the call would have had to wait longer.
fn ready<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(None)
        }
        other => other.map(Some),
    }
}
