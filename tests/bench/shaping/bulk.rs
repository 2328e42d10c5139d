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
    wait::{millis, secs},
};

use super::{Case, FAR_EXTRA_SECONDS, Lab};
use crate::table::{Table, figure};

/// A request on the wire.
const REQUEST_BITS: f64 = 106.0 * 8.0;
/// Requests take at most this share of the limit from the bulk flows.
const REQUEST_SHARE: f64 = 0.005;

pub const TABLE: Table = Table(&[
    ("TCP", -30),
    ("shaper", -6),
    ("first s", 7),
    ("peak s", 6),
    ("low s", 6),
    ("mean", 6),
    ("steady", 6),
    ("retrans", 7),
    ("own rtt", 7),
    ("added", 6),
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
    /// Payload over the limit, after the warm-up.
    pub steady_goodput: f64,
    pub steady_jain_index: f64,
    /// Each flow's median round trip after the warm-up, less its path's when idle.
    pub added_delays_ms: Vec<f64>,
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
            figure(self.steady_goodput),
            format!("{:.2}%", self.retransmit_share * 100.0),
            figure(self.bulk_rtt_median_ms),
            figure(stats::mean(&self.added_delays_ms)),
            figure(self.steady_jain_index),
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
    let tcp = if case.load.is_far() {
        Tcp::lasting(lab.length + secs(FAR_EXTRA_SECONDS as u64)).warm_up(secs(3))
    } else {
        Tcp::lasting(lab.length).warm_up(secs(1))
    };
    let run = lab.with_pod((case, shaper), |limited, routes| {
        let idles = routes.iter().map(|&route| Requests::every(millis(5)).count(9).run(route));
        let idles = idles.collect::<Result<Vec<_>>>()?;
        let idle = &idles[0];
        let flows: Vec<_> = routes.iter().copied().cycle().take(case.flows.into()).collect();
        let tcp = tcp.congestion(case.congestion).start_over(&flows)?;
        let requests = requests.start(routes[0])?;
        let (tcp, requests) = (tcp.wait()?, requests.stop()?);
        let attachment = (shaper == Shaper::Weir).then(|| lab.node.attachment(&limited.pod));
        let mut added_delays_ms = Vec::new();
        for (rtts, idle) in tcp.steady.flow_rtts_ms.iter().zip(idles.iter().cycle()) {
            added_delays_ms.push(stats::median(rtts) - idle.quantile_ms(0.0));
        }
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
            steady_goodput: tcp.steady.goodput() / case.bits(),
            steady_jain_index: tcp.steady.fairness(),
            added_delays_ms,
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
