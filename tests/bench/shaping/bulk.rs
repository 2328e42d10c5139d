//! Bulk TCP through a limit, with a request/response flow beside it.

use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use weir_api::status::Traffic;
use weir_tests::{
    harness::is_emulated,
    shaper::Shaper,
    stats,
    traffic::{Requests, Tcp},
    wait::millis,
};

use super::{Case, Lab};
use crate::table::{Table, figure};

/// A request on the wire.
const REQUEST_BITS: f64 = 106.0 * 8.0;
/// Requests take at most this share of the limit from the bulk flows.
const REQUEST_SHARE: f64 = 0.005;

pub const TABLE: Table = Table(&[
    ("TCP", -28),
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

/// In JSON, a quantile that falls on a lost request is null.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Run {
    #[serde(flatten)]
    pub case: Case,
    pub shaper: Shaper,
    /// Payload over the limit.
    pub seconds: Vec<f64>,
    pub retransmits: u64,
    /// Those whose first copy arrived too.
    pub needless_retransmits: u64,
    pub reorderings: u64,
    pub retransmit_share: f64,
    pub bulk_rtt_median_ms: f64,
    pub jain_index: f64,
    pub idle_least_ms: f64,
    pub idle_median_ms: f64,
    pub request_median_ms: f64,
    pub request_p99_ms: f64,
    pub requests: usize,
    pub requests_lost: usize,
    /// Weir's own counters.
    pub counters: Option<Traffic>,
}

impl Run {
    fn print(&self) {
        TABLE.row([
            self.case.name(),
            self.shaper.name().to_owned(),
            figure(self.seconds[0]),
            figure(stats::max(&self.seconds)),
            figure(stats::min(&self.seconds)),
            figure(stats::mean(&self.seconds)),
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

pub fn measure(lab: &Lab, (case, shaper): (Case, Shaper)) -> Result<Run> {
    let spacing = Duration::from_secs_f64(REQUEST_BITS / (REQUEST_SHARE * case.bits()));
    let least_spacing = millis(if is_emulated() { 20 } else { 5 });
    let requests = Requests::every(spacing.max(least_spacing));
    let tcp = Tcp::lasting(lab.length).flows(case.flows.into()).congestion(case.congestion);
    let run = lab.with_pod((case, shaper), |limited, route| {
        let idle = Requests::every(millis(5)).count(9).run(route)?;
        let (tcp, requests) = (tcp.start(route)?, requests.start(route)?);
        let (tcp, requests) = (tcp.wait()?, requests.stop()?);
        let attachment = (shaper == Shaper::Weir).then(|| lab.node.attachment(&limited.pod));
        Ok(Run {
            case,
            shaper,
            seconds: case.shares(&tcp.received),
            retransmits: tcp.retransmitted_segments,
            needless_retransmits: tcp.needless_retransmits,
            reorderings: tcp.reorderings,
            retransmit_share: tcp.retransmit_share(),
            bulk_rtt_median_ms: stats::median(&tcp.rtts_ms),
            jain_index: tcp.fairness(),
            idle_least_ms: idle.quantile_ms(0.0),
            idle_median_ms: idle.quantile_ms(0.5),
            request_median_ms: requests.quantile_ms(0.5),
            request_p99_ms: requests.quantile_ms(0.99),
            requests: requests.round_trips.len(),
            requests_lost: requests.lost(),
            counters: attachment.transpose()?.map(|found| found.direction(case.direction).traffic),
        })
    })?;
    run.print();
    Ok(run)
}
