//! Real packets against limits. The bounds are those that hold on a busy
//! machine: a limit is never passed, and most of it can be used.

mod changes;
mod controls;
pub mod evasion;
mod fields;
mod neighbours;
mod ordinary;
mod peers;
mod programs;
mod steering;
mod traffic;

use std::time::Instant;

use weir_api::rate::Direction;
use weir_tests::{harness::is_emulated, prelude::*, traffic::Route};

pub fn cases() -> Vec<Case> {
    [
        traffic::cases(),
        changes::cases(),
        controls::cases(),
        peers::cases(),
        evasion::cases(),
        fields::cases(),
        neighbours::cases(),
        ordinary::cases(),
        programs::cases(),
        steering::cases(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

pub fn route<'a>(direction: Direction, pod: &'a Pod, peer: &'a Ns) -> Route<'a> {
    if direction == Direction::Egress { pod.to(peer) } else { peer.to(pod) }
}

/// What got through a flood. Loads are payload over the limit.
#[derive(Debug)]
pub struct Flooded {
    /// Timed from outside, so that a late reader cannot look like a burst.
    pub outer_load: f64,
    /// Timed from the first packet, so that slow set-up cannot look like loss.
    pub inner_load: f64,
    pub packets: u64,
}

impl Flooded {
    /// Whether it was near the limit, and at most `most` of it.
    pub fn is_held(&self, most: f64) -> bool {
        self.inner_load >= least_load() && self.outer_load <= most
    }
}

/// Floods for a second, or two under emulation. A run counts, whatever arrived, if the
/// machine has managed to offer twice `limit`.
pub fn flood(route: Route<'_>, limit: f64) -> Result<Flooded> {
    route.reach()?;
    let length = secs(if is_emulated() { 2 } else { 1 });
    let flooded = first_conclusive("the machine offers twice the limit", || {
        let started = Instant::now();
        let report = Flood::new(4.0 * limit, length).run(route)?;
        let bytes = report.received.bytes;
        Ok((report.offered > 2.0 * limit).then(|| Flooded {
            outer_load: bytes as f64 * 8.0 / started.elapsed().as_secs_f64() / limit,
            inner_load: report.received.mean() / limit,
            packets: bytes / 1400,
        }))
    })?;
    println!("to {} at {limit}: {flooded:.2?}", route.to.name());
    Ok(flooded)
}

pub fn ensure_held(route: Route<'_>, limit: f64) -> Result<()> {
    let flooded = flood(route, limit)?;
    ensure!(flooded.is_held(1.05), "to {} at {limit}: {flooded:?}", route.to.name());
    Ok(())
}

pub fn ensure_not_held(route: Route<'_>, limit: f64) -> Result<()> {
    let flooded = flood(route, limit)?;
    ensure!(flooded.inner_load > 1.6, "to {} at {limit}: {flooded:?}", route.to.name());
    Ok(())
}
