//! Bulk TCP through a limit, with a request/response flow beside it.

use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use weir_api::status::Traffic;
use weir_tests::{
    harness::is_emulated,
    shaper::{LimitedPod, Shaper},
    stats,
    traffic::{Congestion, Requests, Tcp},
    wait::millis,
};

use super::{Lab, Limit, distinct};
use crate::{
    report::{Bound, Target},
    table::{Table, figure},
};

/// A request on the wire.
const REQUEST_BITS: f64 = 106.0 * 8.0;
/// Requests take at most this share of the limit from the bulk flows.
const REQUEST_SHARE: f64 = 0.005;

const TABLE: Table = Table(&[
    ("TCP", -26),
    ("shaper", -6),
    ("first s", 7),
    ("peak s", 6),
    ("low s", 6),
    ("mean", 6),
    ("retrans", 7),
    ("own rtt", 7),
    ("Jain", 5),
    ("idle", 6),
    ("req p50", 7),
    ("req p99", 7),
    ("lost", 7),
]);

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
struct Case {
    #[serde(flatten)]
    limit: Limit,
    congestion: Congestion,
    flows: u16,
}

impl Case {
    fn name(self) -> String {
        let Limit { rate, direction } = self.limit;
        format!("{rate} {direction} {} x {}", self.flows, self.congestion.name())
    }
}

/// In JSON, a quantile that falls on a lost request is null.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Run {
    #[serde(flatten)]
    case: Case,
    shaper: Shaper,
    /// Payload over the limit.
    seconds: Vec<f64>,
    retransmit_share: f64,
    bulk_rtt_median_ms: f64,
    jain_index: f64,
    idle_median_ms: f64,
    request_median_ms: f64,
    request_p99_ms: f64,
    requests: usize,
    requests_lost: usize,
    /// Weir's own counters.
    counters: Option<Traffic>,
}

impl Run {
    fn later_seconds(&self) -> &[f64] {
        &self.seconds[1..]
    }

    fn print(&self) {
        TABLE.row([
            self.case.name(),
            self.shaper.name().to_owned(),
            figure(self.seconds[0]),
            figure(stats::max(&self.seconds)),
            figure(stats::min(self.later_seconds())),
            figure(stats::mean(self.later_seconds())),
            format!("{:.2}%", self.retransmit_share * 100.0),
            figure(self.bulk_rtt_median_ms),
            figure(self.jain_index),
            figure(self.idle_median_ms),
            figure(self.request_median_ms),
            figure(self.request_p99_ms),
            format!("{}/{}", self.requests_lost, self.requests),
        ]);
    }
}

/// The shapers take turns at each case, so that noise hits them alike.
pub fn measure_all(lab: &Lab<'_>) -> Result<Vec<Run>> {
    let mut cases = Vec::new();
    for limit in lab.limits()? {
        for &congestion in &lab.args.cc {
            cases.extend(lab.args.flows.iter().map(|&flows| Case { limit, congestion, flows }));
        }
    }
    TABLE.header();
    let mut runs = Vec::new();
    for case in cases {
        for &shaper in &lab.args.shaper {
            let run = lab.with_pod(shaper, case.limit, |pod| measure(lab, case, shaper, pod))?;
            run.print();
            runs.push(run);
        }
    }
    Ok(runs)
}

fn measure(lab: &Lab<'_>, case: Case, shaper: Shaper, limited: &LimitedPod) -> Result<Run> {
    let route = limited.route(&lab.peer);
    let spacing = Duration::from_secs_f64(REQUEST_BITS / (REQUEST_SHARE * case.limit.bits()));
    let requests = Requests::every(spacing.max(millis(20)));
    let idle = Requests::every(millis(20)).count(9).run(route)?;

    let tcp = Tcp::lasting(lab.length()).flows(case.flows.into()).congestion(case.congestion);
    let (tcp, requests) = (tcp.start(route)?, requests.start(route)?);
    let (tcp, requests) = (tcp.wait()?, requests.stop()?);
    let attachment = (shaper == Shaper::Weir).then(|| lab.node.attachment(&limited.pod));
    Ok(Run {
        case,
        shaper,
        seconds: case.limit.shares(&tcp.received),
        retransmit_share: tcp.retransmit_share(),
        bulk_rtt_median_ms: stats::median(&tcp.rtts_ms),
        jain_index: tcp.fairness(),
        idle_median_ms: idle.quantile_ms(0.5),
        request_median_ms: requests.quantile_ms(0.5),
        request_p99_ms: requests.quantile_ms(0.99),
        requests: requests.round_trips.len(),
        requests_lost: requests.lost(),
        counters: attachment
            .transpose()?
            .map(|found| found.direction(case.limit.direction).traffic),
    })
}

/// The fullest second is the worst of all repeats; the rest are their medians.
pub fn targets(runs: &[Run]) -> Vec<Target> {
    let mut targets = Vec::new();
    for case in distinct(runs.iter().filter(|run| run.shaper == Shaper::Weir).map(|run| run.case)) {
        let all = |shaper, value: fn(&Run) -> f64| -> Vec<f64> {
            runs.iter().filter(|run| run.case == case && run.shaper == shaper).map(value).collect()
        };
        let mut add =
            |what, value, bound| targets.push(Target::new(what, &case.name(), value, bound));
        let slow = case.limit.bits() < 10e6;

        let peak = stats::max(&all(Shaper::Weir, |run| stats::max(&run.seconds)));
        add("fullest second", peak, Bound::AtMost(if slow { 1.15 } else { 1.02 }));
        let mean = stats::median(&all(Shaper::Weir, |run| stats::mean(run.later_seconds())));
        add("mean after the first second", mean, Bound::AtLeast(0.92));

        let [weir, tuned] =
            [Shaper::Weir, Shaper::Tuned].map(|shaper| all(shaper, |run| run.request_median_ms));
        if !slow && !tuned.is_empty() {
            let bound = Bound::AtLeast(if is_emulated() { 10.0 } else { 30.0 });
            let times = stats::median(&tuned) / stats::median(&weir);
            add("median request, times quicker than tuned", times, bound);
        }
    }
    targets
}
