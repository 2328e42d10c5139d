//! Senders, and what they deliver over time. Every rate is in bits on the link.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use weir_tests::{
    slow_link::{TCP_OVERHEAD, UDP_OVERHEAD},
    traffic::{Flood, FloodReport, Pulses, Route, Running, Tcp, TcpReport},
    wait::{PATIENCE, millis},
};

pub enum Sender {
    Tcp(Running<TcpReport>),
    Udp(Running<FloodReport>),
    Pulses(Running<Vec<Duration>>),
}

impl Sender {
    pub fn tcp(routes: &[Route<'_>], flows: usize) -> Result<Self> {
        Tcp::lasting(PATIENCE).flows(flows).start_over(routes).map(Self::Tcp)
    }

    pub fn flood(route: Route<'_>, flood: impl FnOnce(Flood) -> Flood, rate: f64) -> Result<Self> {
        flood(Flood::new(rate, PATIENCE).batched(20_000.0)).start(route).map(Self::Udp)
    }

    pub fn pulses(route: Route<'_>, pulses: Pulses) -> Result<Self> {
        pulses.start(route).map(Self::Pulses)
    }

    pub fn bits(&self) -> f64 {
        8.0 * match self {
            Self::Tcp(running) => running.received() as f64 * TCP_OVERHEAD,
            Self::Udp(running) => running.received() as f64 * UDP_OVERHEAD,
            Self::Pulses(running) => running.received() as f64 * TCP_OVERHEAD,
        }
    }

    /// Returns the report of bulk TCP.
    pub fn stop(self) -> Result<Option<TcpReport>> {
        match self {
            Self::Tcp(running) => running.stop().map(Some),
            Self::Udp(running) => running.stop().map(|_| None),
            Self::Pulses(running) => running.stop().map(|_| None),
        }
    }
}

/// Stops them all, and returns the part of their TCP segments that was sent again.
pub fn stop(senders: Vec<Sender>) -> Result<f64> {
    let (mut again, mut all) = (0, 0);
    for sender in senders {
        if let Some(report) = sender.stop()? {
            again += report.retransmitted_segments;
            all += report.data_segments;
        }
    }
    Ok(again as f64 / all as f64)
}

/// Each sender's mean rate over the next `length`.
pub fn rates(senders: &[Sender], length: Duration) -> Vec<f64> {
    let (started, before) = (Instant::now(), senders.iter().map(Sender::bits).collect::<Vec<_>>());
    thread::sleep(length);
    let seconds = started.elapsed().as_secs_f64();
    senders.iter().zip(before).map(|(sender, before)| (sender.bits() - before) / seconds).collect()
}

/// What some senders had delivered together, at about every millisecond.
pub struct Timeline(Vec<(Instant, f64)>);

impl Timeline {
    /// Samples until `is_over`.
    pub fn record(senders: &[Sender], mut is_over: impl FnMut() -> bool) -> Self {
        let mut samples = Vec::new();
        while !is_over() {
            samples.push((Instant::now(), senders.iter().map(Sender::bits).sum()));
            thread::sleep(millis(1));
        }
        Self(samples)
    }

    /// The milliseconds until a `window` begins whose mean is at least `rate`. Infinite if none does.
    pub fn millis_until(&self, rate: f64, window: Duration) -> f64 {
        for (index, (at, bits)) in self.0.iter().enumerate() {
            if let Some((end, later)) = self.0[index..].iter().find(|(end, _)| *end >= *at + window)
                && (later - bits) / (*end - *at).as_secs_f64() >= rate
            {
                return (*at - self.0[0].0).as_secs_f64() * 1e3;
            }
        }
        f64::INFINITY
    }
}
