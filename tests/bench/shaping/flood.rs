//! UDP that ignores the limit.

use anyhow::Result;
use serde::Serialize;
use weir_tests::{harness::is_emulated, shaper::Shaper, stats, traffic::Flood};

use super::{Lab, Limit, distinct};
use crate::{
    report::{Bound, Target},
    table::{Table, figure},
};

const TIMES: f64 = 5.0;

const TABLE: Table = Table(&[
    ("UDP flood", -26),
    ("shaper", -6),
    ("offered", 7),
    ("first s", 7),
    ("peak s", 6),
    ("mean", 6),
]);

/// Rates are payload over the limit.
#[derive(Debug, Serialize)]
pub struct Run {
    #[serde(flatten)]
    limit: Limit,
    shaper: Shaper,
    offered: f64,
    seconds: Vec<f64>,
}

fn name(limit: Limit) -> String {
    format!("{} {}", limit.rate, limit.direction)
}

pub fn measure_all(lab: &Lab<'_>) -> Result<Vec<Run>> {
    let sends_per_second = if is_emulated() { 1_000.0 } else { 50_000.0 };
    TABLE.header();
    let mut runs = Vec::new();
    for limit in lab.limits()? {
        let flood = Flood::new(TIMES * limit.bits(), lab.length()).batched(sends_per_second);
        for &shaper in &lab.args.shaper {
            let report = lab.with_pod(shaper, limit, |pod| flood.run(pod.route(&lab.peer)))?;
            let (offered, seconds) =
                (report.offered / limit.bits(), limit.shares(&report.received));
            let figures = [offered, seconds[0], stats::max(&seconds), stats::mean(&seconds)];
            TABLE.row(
                [name(limit), shaper.name().to_owned()].into_iter().chain(figures.map(figure)),
            );
            runs.push(Run { limit, shaper, offered, seconds });
        }
    }
    Ok(runs)
}

/// Each is the worst of all repeats.
pub fn targets(runs: &[Run]) -> Vec<Target> {
    let weir = || runs.iter().filter(|run| run.shaper == Shaper::Weir);
    let of_limit = |limit| {
        let (offered, means): (Vec<_>, Vec<_>) = (weir().filter(|run| run.limit == limit))
            .map(|run| (run.offered, stats::mean(&run.seconds)))
            .unzip();
        let case = name(limit);
        [
            Target::new("UDP flood, received", &case, stats::max(&means), Bound::AtMost(1.0)),
            // A flood that the machine could not send would prove nothing.
            Target::new("UDP flood, offered", &case, stats::min(&offered), Bound::AtLeast(4.5)),
        ]
    };
    distinct(weir().map(|run| run.limit)).into_iter().flat_map(of_limit).collect()
}
