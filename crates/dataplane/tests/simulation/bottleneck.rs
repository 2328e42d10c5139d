//! The two shapers.

use weir_dataplane::{
    Direction,
    shaper::{Flows, Kind, Pacer, Packet, Release, ShaperConfig, State, Verdict},
    steering::Queue,
    time::{Instant, Ticks},
};

use crate::{FRAME, MILLI, Nanos, time_to_send};

pub struct Weir {
    config: ShaperConfig,
    state: State,
    flows: Box<Flows>,
}

impl Weir {
    pub fn new(direction: Direction, rate: u64) -> Self {
        let config = ShaperConfig::new(direction, rate, None, 1500, Pacer::FQ);
        Self { config, state: State::default(), flows: Box::default() }
    }

    pub fn queue(&self, now: Nanos) -> Queue<'_> {
        let now = Instant::from_nanos((1 << 40) + now);
        Queue { config: &self.config, state: &self.state, now }
    }

    /// When the packet leaves, unless it is dropped.
    pub fn offer(&self, flow: u32, bytes: u32, kind: Kind, now: Nanos) -> Option<Nanos> {
        let Queue { config, state, now: instant } = self.queue(now);
        if config.admit_idle(state, bytes, Release::OnTime, instant) {
            return Some(now);
        }
        let packet = Packet { bytes, flow_hash: hash(flow), kind, held: Ticks::ZERO };
        match config.decide(state, &self.flows, packet, Release::OnTime, instant, || false) {
            Verdict::Sparse => Some(now),
            Verdict::Bulk(wait) => Some(now + wait.nanos()),
            Verdict::Drop(_) => None,
        }
    }
}

pub fn hash(flow: u32) -> u32 {
    flow.wrapping_add(1).wrapping_mul(2_654_435_761).rotate_left(9)
}

/// `tbf` as the stock plugin sets it up with a burst of 10 ms or two frames. Its queue holds
/// 25 ms, and the burst on top.
pub struct TokenBucket {
    rate: u64,
    burst: Nanos,
    /// When the bucket will be full again.
    full_at: Nanos,
}

impl TokenBucket {
    pub fn new(rate: u64) -> Self {
        Self { rate, burst: time_to_send(2 * FRAME, rate).max(10 * MILLI), full_at: 0 }
    }

    pub fn offer(&mut self, bytes: u32, now: Nanos) -> Option<Nanos> {
        // Rounded up, or thousands of small packets would pass faster than the rate.
        let full_at = self.full_at.max(now) + time_to_send(bytes, self.rate) + 1;
        let departure = full_at.saturating_sub(self.burst).max(now);
        if departure - now > 25 * MILLI + self.burst {
            return None;
        }
        self.full_at = full_at;
        Some(departure)
    }
}
