//! Small UDP requests, each echoed back, to measure latency and outages.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::{
    Route, Running, join, ready,
    sequence::{Log, Sequence, runs},
};
use crate::{stats, wait::secs};

const SIZE: usize = 64;

#[derive(Debug, Clone, Copy)]
pub struct Requests(Sequence);

#[derive(Debug, Clone)]
pub struct RequestsReport {
    /// For each request in turn; `None` if it got no answer.
    pub round_trips: Vec<Option<Duration>>,
    sent: Vec<Instant>,
}

impl Requests {
    /// Requests until stopped, or a million have gone. None waits for the
    /// answer to the one before.
    pub fn every(interval: Duration) -> Self {
        Self(Sequence { interval, count: 1_000_000, size: SIZE, grace: secs(1) })
    }

    pub fn count(self, count: usize) -> Self {
        Self(Sequence { count, ..self.0 })
    }

    /// How long to wait for missing answers at the end.
    pub fn grace(self, grace: Duration) -> Self {
        Self(Sequence { grace, ..self.0 })
    }

    pub fn start(self, route: Route<'_>) -> Result<Running<RequestsReport>> {
        let (client, server, target) = route.udp()?;
        Ok(Running::spawn(move |control| {
            let done = AtomicBool::new(false);
            let Log { sent, arrivals } = thread::scope(|scope| {
                let echo = scope.spawn(|| {
                    let mut request = [0; SIZE];
                    while !done.load(Ordering::Relaxed) {
                        if let Some((_, asker)) = ready(server.recv_from(&mut request))? {
                            server.send_to(&request, asker).ok();
                        }
                    }
                    Ok(())
                });
                let log = self.0.exchange(&client, target, &client, control);
                done.store(true, Ordering::Relaxed);
                join(echo).and(log)
            })?;
            let mut round_trips = vec![None; sent.len()];
            for (number, arrived) in arrivals {
                round_trips[number].get_or_insert(arrived - sent[number]);
            }
            Ok(RequestsReport { round_trips, sent })
        }))
    }

    pub fn run(self, route: Route<'_>) -> Result<RequestsReport> {
        self.start(route)?.wait()
    }
}

impl RequestsReport {
    pub fn lost(&self) -> usize {
        self.gaps().iter().sum()
    }

    /// How many of the requests that were sent from `start` on got no answer.
    pub fn lost_since(&self, start: Instant) -> usize {
        let requests = self.sent.iter().zip(&self.round_trips);
        requests.filter(|(sent, trip)| **sent >= start && trip.is_none()).count()
    }

    /// The length of each run of unanswered requests.
    pub fn gaps(&self) -> Vec<usize> {
        runs(self.round_trips.iter().map(Option::is_none))
    }

    /// A quantile of the round trips. A lost request counts as infinitely slow.
    pub fn quantile_ms(&self, share: f64) -> f64 {
        let in_ms = |trip: &Option<Duration>| trip.map_or(f64::INFINITY, |t| t.as_secs_f64() * 1e3);
        stats::quantile(&self.round_trips.iter().map(in_ms).collect::<Vec<_>>(), share)
    }
}
