//! A long cable in user space, between two tun devices, for kernels without netem.

use std::{
    collections::VecDeque,
    fs::File,
    io::{Read, Write},
    os::fd::AsFd,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use fastrand::Rng;
use nix::poll::{PollFd, PollFlags, ppoll};

use crate::{
    ns::Ns,
    peer::Path,
    relay::{self, Layer},
    wait::millis,
};

/// How often an idle line looks whether it should end.
const TICK: Duration = millis(100);
/// A busy line works in steps, since waking for each packet would take most of a core.
const STEP: Duration = Duration::from_micros(150);
/// Packets that a device keeps while the line is off the CPU.
const BACKLOG: usize = 30_000;

/// Carries packets until it is dropped, which removes both devices.
#[derive(Debug)]
pub struct DelayLine {
    _ends: Arc<[File; 2]>,
}

/// One direction. Packets leave in the order in which they came.
struct Lane {
    path: Path,
    random: Rng,
    held: VecDeque<(Instant, Vec<u8>)>,
}

impl DelayLine {
    /// Makes both devices, and leaves them down.
    pub fn between(near: (&Ns, &str), far: (&Ns, &str), path: Path, seed: u64) -> Result<Self> {
        let open = |(ns, name): (&Ns, &str)| {
            let end = relay::open(ns, name, Layer::Ip as i32)?;
            ns.ip(&format!("link set {name} txqueuelen {BACKLOG}"))?;
            // The machine's default qdisc might pace or drop.
            ns.tc(&format!("qdisc add dev {name} root noqueue"))?;
            anyhow::Ok(end)
        };
        let ends = Arc::new([open(near)?, open(far)?]);
        let shared = Arc::downgrade(&ends);
        let mut random = Rng::with_seed(seed);
        let mut lanes = [(); 2].map(|()| Lane { path, random: random.fork(), held: [].into() });
        thread::spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            while let Some(ends) = shared.upgrade() {
                wait(&ends, &lanes);
                for (from, lane) in lanes.iter_mut().enumerate() {
                    lane.take(&ends[from], &mut buffer);
                    lane.deliver(&ends[1 - from]);
                }
                thread::sleep(STEP);
            }
        });
        Ok(Self { _ends: ends })
    }
}

/// Until a packet comes or is due.
fn wait(ends: &[File; 2], lanes: &[Lane; 2]) {
    let mut timeout = TICK;
    for lane in lanes {
        if let Some((due, _)) = lane.held.front() {
            timeout = timeout.min(due.saturating_duration_since(Instant::now()));
        }
    }
    let mut fds = ends.each_ref().map(|end| PollFd::new(end.as_fd(), PollFlags::POLLIN));
    ppoll(&mut fds, Some(timeout.into()), None).ok();
}

impl Lane {
    fn take(&mut self, mut end: &File, buffer: &mut [u8]) {
        let least = self.path.round_trip.saturating_sub(self.path.jitter) / 2;
        while let Ok(len) = end.read(buffer) {
            let delay = least + self.path.jitter.mul_f64(self.random.f64());
            self.held.push_back((Instant::now() + delay, buffer[..len].to_vec()));
        }
    }

    /// An end that is down refuses packets, which are then lost.
    fn deliver(&mut self, mut end: &File) {
        let now = Instant::now();
        while let Some((_, packet)) = self.held.pop_front_if(|(due, _)| *due <= now) {
            end.write_all(&packet).ok();
        }
    }
}
