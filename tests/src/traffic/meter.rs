//! Received payload, second by second from the first byte.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::wait::PATIENCE;

#[derive(Debug, Clone, Default)]
pub struct Throughput {
    /// Payload bits in each whole second.
    pub seconds: Vec<f64>,
    /// All payload, with that of an unfinished last second.
    pub bytes: u64,
    /// From the first byte to the end of the run.
    pub elapsed: Duration,
}

impl Throughput {
    /// Bits a second over the whole run.
    pub fn mean(&self) -> f64 {
        self.bytes as f64 * 8.0 / self.elapsed.as_secs_f64()
    }
}

#[derive(Debug)]
pub(super) struct Meter {
    length: Duration,
    created: Instant,
    first: Option<Instant>,
    bytes: Vec<u64>,
}

impl Meter {
    pub fn new(length: Duration) -> Self {
        Self { length, created: Instant::now(), first: None, bytes: Vec::new() }
    }

    /// Whether the bytes came in time to count.
    pub fn record(&mut self, bytes: usize) -> bool {
        let elapsed = self.first.get_or_insert_with(Instant::now).elapsed();
        if elapsed >= self.length {
            return false;
        }
        let second = elapsed.as_secs() as usize;
        self.bytes.resize(second + 1, 0);
        self.bytes[second] += bytes as u64;
        true
    }

    /// Since the first byte.
    pub fn elapsed(&self) -> Duration {
        self.first.map_or(Duration::ZERO, |first| first.elapsed())
    }

    pub fn is_over(&self) -> Result<bool> {
        ensure!(self.first.is_some() || self.created.elapsed() < PATIENCE, "nothing arrived");
        Ok(self.first.is_some_and(|first| first.elapsed() >= self.length))
    }

    pub fn finish(mut self) -> Throughput {
        let elapsed = self.elapsed().min(self.length);
        let bytes = self.bytes.iter().sum();
        self.bytes.resize(elapsed.as_secs() as usize, 0);
        let seconds = self.bytes.iter().map(|&bytes| bytes as f64 * 8.0).collect();
        Throughput { seconds, bytes, elapsed }
    }
}
