//! UDP at a set rate, whatever becomes of it.

use std::{
    net::{SocketAddr, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use nix::sys::socket::{setsockopt, sockopt};

use super::{Control, Route, Running, Throughput, join, meter::Meter, ready};
use crate::{cores, wait::millis};

#[derive(Debug, Clone, Copy)]
pub struct Flood {
    bits_per_second: f64,
    length: Duration,
    size: usize,
    /// Packets in each send.
    batch: usize,
    /// Sockets that each sender takes in turn.
    flows: usize,
    is_on_all_cores: bool,
}

#[derive(Debug, Clone)]
pub struct FloodReport {
    /// Payload bits a second that the sender's kernel accepted. A slow machine
    /// may offer less than was asked for.
    pub offered: f64,
    pub received: Throughput,
}

impl Flood {
    /// Payload at this rate, in packets of 1,400 bytes.
    pub fn new(bits_per_second: f64, length: Duration) -> Self {
        Self { bits_per_second, length, size: 1400, batch: 1, flows: 1, is_on_all_cores: false }
    }

    pub fn size(self, size: usize) -> Self {
        Self { size, ..self }
    }

    /// Spreads the packets evenly over this many source ports.
    pub fn flows(self, flows: usize) -> Self {
        Self { flows, ..self }
    }

    /// Shares the rate among senders, one kept on each CPU.
    pub fn on_all_cores(self) -> Self {
        Self { is_on_all_cores: true, ..self }
    }

    /// Sends and receives several packets at once (UDP GSO and GRO) where the
    /// rate would take more calls than this.
    pub fn batched(self, sends_per_second: f64) -> Self {
        let packets_per_second = self.bits_per_second / (self.size as f64 * 8.0);
        let batch = (packets_per_second / sends_per_second).ceil() as usize;
        Self { batch: batch.min(60_000 / self.size).clamp(1, 64), ..self }
    }

    pub fn start(self, route: Route<'_>) -> Result<Running<FloodReport>> {
        let (_, receiver, target) = route.udp()?;
        if self.batch > 1 {
            setsockopt(&receiver, sockopt::UdpGroSegment, &true)?;
        }
        let places = match self.is_on_all_cores {
            true => cores::allowed()?.into_iter().map(Some).collect(),
            false => vec![None],
        };
        let each = Self { bits_per_second: self.bits_per_second / places.len() as f64, ..self };
        let senders = places.into_iter().map(|core| Ok((core, self.sockets(route)?)));
        let senders = senders.collect::<Result<Vec<_>>>()?;
        Ok(Running::spawn(move |control| {
            thread::scope(|scope| {
                let mut sending = Vec::new();
                for (core, sockets) in &senders {
                    let send = move || Ok(each.send(sockets, target, control));
                    sending.push(scope.spawn(move || match core {
                        Some(core) => cores::on(*core, send),
                        None => send(),
                    }));
                }
                let received = self.receive(&receiver, control);
                control.stop();
                let offered = sending.into_iter().map(join).sum::<Result<f64>>()?;
                Ok(FloodReport { offered, received: received? })
            })
        }))
    }

    fn sockets(self, route: Route<'_>) -> Result<Vec<UdpSocket>> {
        let open = |_| {
            let (sender, ..) = route.udp()?;
            // With a small buffer, a queue in the pod would slow the sender down.
            setsockopt(&sender, sockopt::SndBufForce, &(64 << 20))?;
            if self.batch > 1 {
                setsockopt(&sender, sockopt::UdpGsoSegment, &self.size.try_into()?)?;
            }
            Ok(sender)
        };
        (0..self.flows).map(open).collect()
    }

    pub fn run(self, route: Route<'_>) -> Result<FloodReport> {
        self.start(route)?.wait()
    }

    fn send(self, sockets: &[UdpSocket], target: SocketAddr, control: &Control) -> f64 {
        let payload = vec![0; self.size * self.batch];
        let bits = payload.len() as f64 * 8.0;
        let (start, mut tried, mut accepted) = (Instant::now(), 0.0, 0.0);
        let mut turns = sockets.iter().cycle();
        while !control.is_stopped() {
            if tried > start.elapsed().as_secs_f64() * self.bits_per_second {
                thread::sleep(millis(1));
                continue;
            }
            tried += bits;
            if turns.next().is_some_and(|socket| socket.send_to(&payload, target).is_ok()) {
                accepted += bits;
            }
        }
        accepted / start.elapsed().as_secs_f64()
    }

    fn receive(self, socket: &UdpSocket, control: &Control) -> Result<Throughput> {
        let (mut meter, mut buffer) = (Meter::new(self.length), vec![0; self.size * self.batch]);
        while !control.is_stopped() && !meter.is_over()? {
            if let Some(bytes) = ready(socket.recv(&mut buffer))? {
                meter.record(bytes);
                control.advance(bytes);
            }
        }
        Ok(meter.finish())
    }
}
