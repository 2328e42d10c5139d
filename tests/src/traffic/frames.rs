//! Video over UDP: at each tick, a frame's datagrams back to back.

use std::{
    net::{SocketAddr, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use nix::sys::socket::{setsockopt, sockopt};

use super::{Route, join, ready};
use crate::wait::secs;

const NUMBER: usize = size_of::<usize>();
/// How long to wait for missing datagrams at the end.
const GRACE: Duration = secs(1);

#[derive(Debug, Clone)]
pub struct Frames {
    pub interval: Duration,
    /// The payload of each frame.
    pub sizes: Vec<usize>,
}

#[derive(Debug, Clone)]
pub struct FramesReport {
    /// From each frame's first send to its last arrival; `None` if it is not whole.
    pub times: Vec<Option<Duration>>,
    pub lost_datagrams: usize,
}

impl Frames {
    /// The most payload in a datagram.
    pub const DATAGRAM: usize = 1200;

    pub fn run(&self, route: Route<'_>) -> Result<FramesReport> {
        let (sender, receiver, target) = route.udp()?;
        // With a small buffer, a queue in the pod would slow the sender down.
        setsockopt(&sender, sockopt::SndBufForce, &(64 << 20))?;
        let mut missing: Vec<_> = self.sizes.iter().map(|it| it.div_ceil(Self::DATAGRAM)).collect();
        let mut completed = vec![None; missing.len()];
        let sent = thread::scope(|scope| {
            let sending = scope.spawn(|| Ok(self.send(&sender, target)));
            let (mut number, mut last) = ([0; NUMBER], Instant::now());
            while !sending.is_finished() || last.elapsed() < GRACE {
                if ready(receiver.recv(&mut number))?.is_some() {
                    let frame = usize::from_ne_bytes(number);
                    last = Instant::now();
                    missing[frame] = missing[frame].saturating_sub(1);
                    if missing[frame] == 0 {
                        completed[frame].get_or_insert(last);
                    }
                }
            }
            join(sending)
        })?;
        let times = completed.iter().zip(sent).map(|(end, start)| Some((*end)? - start)).collect();
        Ok(FramesReport { times, lost_datagrams: missing.iter().sum() })
    }

    fn send(&self, socket: &UdpSocket, target: SocketAddr) -> Vec<Instant> {
        let (mut payload, mut sent) = ([0; Self::DATAGRAM], Vec::new());
        for (frame, &size) in self.sizes.iter().enumerate() {
            payload[..NUMBER].copy_from_slice(&frame.to_ne_bytes());
            let start = Instant::now();
            sent.push(start);
            for offset in (0..size).step_by(Self::DATAGRAM) {
                let len = (size - offset).clamp(NUMBER, Self::DATAGRAM);
                // A refused send is a packet lost on the way.
                socket.send_to(&payload[..len], target).ok();
            }
            // It never catches up, so that a stall makes no larger burst.
            thread::sleep(self.interval.saturating_sub(start.elapsed()));
        }
        sent
    }
}
