//! Seeded sizes, rates and pauses.

use std::{ops::Range, time::Duration};

use fastrand::Rng;

#[derive(Debug, Clone)]
pub struct Draw(Rng);

impl Draw {
    /// Each name has a stream of its own, so a row is the same whichever others run.
    pub fn new(seed: u64, name: &str) -> Self {
        let mut random = Rng::with_seed(seed);
        for byte in name.bytes() {
            random = Rng::with_seed(random.u64(..) ^ u64::from(byte));
        }
        Self(random)
    }

    pub fn seed(&mut self) -> u64 {
        self.0.u64(..)
    }

    pub fn between(&mut self, range: Range<f64>) -> f64 {
        range.start + (range.end - range.start) * self.0.f64()
    }

    /// Each doubling is as likely as any other.
    pub fn size(&mut self, range: &Range<f64>) -> usize {
        self.between(range.start.ln()..range.end.ln()).exp() as usize
    }

    pub fn pause(&mut self, seconds: Range<f64>) -> Duration {
        Duration::from_secs_f64(self.between(seconds))
    }

    /// The time until the next of events that come independently.
    pub fn gap(&mut self, per_second: f64) -> Duration {
        Duration::from_secs_f64(-(1.0 - self.0.f64()).ln() / per_second)
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        self.0.shuffle(items);
    }
}

/// Of what [`Draw::size`] gives.
pub fn mean_size(range: &Range<f64>) -> f64 {
    (range.end - range.start) / (range.end / range.start).ln()
}
