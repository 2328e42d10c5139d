//! One TCP connection that sends in bursts, and is silent in between.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    ops::Range,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::{Route, Running, TICK, join, ready};
use crate::wait::PATIENCE;

#[derive(Debug, Clone)]
pub struct Pulses {
    pub bytes: usize,
    /// From the arrival of one burst's last byte to the start of the next.
    pub pause: Range<Duration>,
    /// Decides where in that range each pause falls.
    pub seed: u64,
}

impl Pulses {
    /// It goes on until it is stopped, or for [`PATIENCE`], and returns how long each burst took.
    pub fn start(self, route: Route<'_>) -> Result<Running<Vec<Duration>>> {
        let listener = route.to.enter(|| Ok(TcpListener::bind((route.address, 0))?))?;
        let mut sender = route.from.enter(|| Ok(TcpStream::connect(listener.local_addr()?)?))?;
        let (mut receiver, _) = listener.accept()?;
        sender.set_nodelay(true)?;
        sender.set_write_timeout(Some(PATIENCE))?;
        receiver.set_read_timeout(Some(TICK))?;
        Ok(Running::spawn(move |control| {
            let (burst, mut buffer) = (vec![0; self.bytes], vec![0; 256 << 10]);
            let (mut random, mut times) = (fastrand::Rng::with_seed(self.seed), Vec::new());
            let deadline = Instant::now() + PATIENCE;
            while !control.is_stopped() && Instant::now() < deadline {
                let (started, mut left) = (Instant::now(), self.bytes);
                thread::scope(|scope| {
                    let sending = scope.spawn(|| Ok(sender.write_all(&burst)?));
                    while left > 0 && Instant::now() < deadline {
                        let bytes = ready(receiver.read(&mut buffer))?.unwrap_or(0);
                        control.advance(bytes);
                        left -= bytes;
                    }
                    join(sending)
                })?;
                times.push(started.elapsed());
                let Range { start, end } = self.pause;
                thread::sleep(start + (end - start).mul_f64(random.f64()));
            }
            Ok(times)
        }))
    }
}
