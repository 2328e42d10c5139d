//! Real packets against limits. The bounds are those that hold on a busy
//! machine: a limit is never passed, and traffic gets through.

mod changes;
mod evasion;
mod fields;
mod neighbours;
mod programs;
mod traffic;

use std::time::Instant;

use weir_api::rate::Direction;
use weir_tests::{prelude::*, traffic::Route};

pub fn cases() -> Vec<Case> {
    [
        traffic::cases(),
        changes::cases(),
        evasion::cases(),
        fields::cases(),
        neighbours::cases(),
        programs::cases(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

pub fn route<'a>(direction: Direction, pod: &'a Pod, peer: &'a Ns) -> Route<'a> {
    if direction == Direction::Egress { pod.to(peer) } else { peer.to(pod) }
}

/// What got through a flood.
#[derive(Debug)]
pub struct Flooded {
    /// Payload over the limit.
    pub load: f64,
    pub packets: u64,
}

/// Floods for a second, and again until the machine has managed to offer at
/// least twice `limit`.
pub fn flood(route: Route<'_>, limit: f64) -> Result<Flooded> {
    route.reach()?;
    eventually("the machine offers twice the limit", || {
        // Timed from outside, so that a late reader cannot look like a burst.
        let started = Instant::now();
        let report = Flood::new(4.0 * limit, secs(1)).run(route)?;
        ensure!(report.offered > 2.0 * limit, "{report:?}");
        let bytes = report.received.bytes;
        Ok(Flooded {
            load: bytes as f64 * 8.0 / started.elapsed().as_secs_f64() / limit,
            packets: bytes / 1400,
        })
    })
}

pub fn ensure_held(route: Route<'_>, limit: f64) -> Result<()> {
    let flooded = flood(route, limit)?;
    ensure!((0.1..=1.05).contains(&flooded.load), "to {} at {limit}: {flooded:?}", route.to.name());
    Ok(())
}

pub fn ensure_not_held(route: Route<'_>, limit: f64) -> Result<()> {
    eventually("traffic passes the limit", || {
        let flooded = flood(route, limit)?;
        ensure!(flooded.load > 1.6, "to {} at {limit}: {flooded:?}", route.to.name());
        Ok(())
    })
}
