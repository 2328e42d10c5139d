//! Evenly spaced datagrams that carry their number.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::{Control, join, ready};

const NUMBER: usize = size_of::<usize>();

#[derive(Debug, Clone, Copy)]
pub struct Sequence {
    pub interval: Duration,
    pub count: usize,
    pub size: usize,
    /// How long to wait for stragglers after the last arrival.
    pub grace: Duration,
}

pub struct Log {
    /// When each number was sent.
    pub sent: Vec<Instant>,
    /// Numbers in the order of their arrival.
    pub arrivals: Vec<(usize, Instant)>,
}

impl Sequence {
    pub fn exchange(
        self,
        sender: &UdpSocket,
        target: SocketAddr,
        receiver: &UdpSocket,
        control: &Control,
    ) -> Result<Log> {
        let mut arrivals = Vec::new();
        let receive = |arrivals: &mut Vec<_>| {
            let mut number = [0; NUMBER];
            let arrived = ready(receiver.recv(&mut number))?.is_some();
            if arrived {
                arrivals.push((usize::from_ne_bytes(number), Instant::now()));
                control.advance(1);
            }
            io::Result::Ok(arrived)
        };
        let sent = thread::scope(|scope| {
            let sending = scope.spawn(|| Ok(self.send(sender, target, control)));
            while !sending.is_finished() {
                receive(&mut arrivals)?;
            }
            join(sending)
        })?;
        let mut last = Instant::now();
        loop {
            if receive(&mut arrivals)? {
                last = Instant::now();
            } else if arrivals.len() >= sent.len() || last.elapsed() > self.grace {
                return Ok(Log { sent, arrivals });
            }
        }
    }

    fn send(self, socket: &UdpSocket, target: SocketAddr, control: &Control) -> Vec<Instant> {
        let mut payload = vec![0; self.size.max(NUMBER)];
        let mut sent = Vec::new();
        let mut due = Instant::now();
        while sent.len() < self.count && !control.is_stopped() {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            payload[..NUMBER].copy_from_slice(&sent.len().to_ne_bytes());
            let now = Instant::now();
            sent.push(now);
            // A refused send is a packet lost on the way.
            socket.send_to(&payload, target).ok();
            // After a stall, carry on at the same spacing and not in a burst.
            due = (due + self.interval).max(now);
        }
        sent
    }
}

/// The length of each run of `true`.
pub fn runs(flags: impl IntoIterator<Item = bool>) -> Vec<usize> {
    let flags: Vec<_> = flags.into_iter().collect();
    flags.split(|flag| !flag).map(<[bool]>::len).filter(|&len| len > 0).collect()
}
