//! Outages: requests lost in a row, times their spacing.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::{Value, json};
use weir_tests::{
    harness::is_emulated,
    lan::{Cable, Nic, PEER_V4},
    stats,
    traffic::Requests,
    wait::millis,
};

use super::{Bench, Driver, Subject};
use crate::{
    report::{Bound, Target},
    table::{Table, figure},
};

const TABLE: Table = Table(&[
    ("failure", -7),
    ("bond", -10),
    ("links", -5),
    ("requests", -8),
    ("spacing ms", 10),
    ("median ms", 9),
    ("worst ms", 8),
    ("median lost", 11),
    ("worst lost", 10),
    ("worst sent after", 16),
]);
/// Cuts are spread evenly over this, so as not to fall in step with a poll.
const PHASES: Duration = millis(100);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Failure {
    Carrier,
    Path,
}

/// Who asks. A pod that only answers depends on the bond's announcement.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Asker {
    Pod,
    Peer,
}

/// What one failure cost. The fields are as in [`Series`].
struct Cut {
    lost: f64,
    lost_after: f64,
    spacing_ms: f64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Series {
    failure: Failure,
    driver: Driver,
    links: String,
    asker: Asker,
    /// For each cut.
    lost: Vec<f64>,
    /// Leaves out those that were on their way when the link failed.
    lost_after: Vec<f64>,
    spacing_ms: Vec<f64>,
    outage_ms: Vec<f64>,
}

impl Series {
    fn print(&self) {
        let words = [
            format!("{:?}", self.failure).to_lowercase(),
            self.driver.label(),
            self.links.clone(),
            if self.asker == Asker::Pod { "from pod" } else { "to pod" }.to_owned(),
        ];
        let times = [stats::median(&self.spacing_ms), self.median(), stats::max(&self.outage_ms)];
        let counts =
            [stats::median(&self.lost), stats::max(&self.lost), stats::max(&self.lost_after)]
                .map(|it| it.to_string());
        TABLE.row(words.into_iter().chain(times.map(figure)).chain(counts));
    }

    fn median(&self) -> f64 {
        stats::median(&self.outage_ms)
    }
}

impl Failure {
    fn set(self, cable: &Cable, has_failed: bool) -> Result<()> {
        match (self, has_failed) {
            (Self::Carrier, true) => cable.cut(),
            (Self::Carrier, false) => cable.mend(),
            (Self::Path, true) => cable.silence(),
            (Self::Path, false) => cable.unsilence(),
        }
    }
}

pub fn probing() -> Value {
    json!({"arpInterval": 10, "arpIpTarget": [PEER_V4]})
}

pub fn carrier(bench: &mut Bench<'_>) -> Result<Value> {
    TABLE.header();
    let mut all = Vec::new();
    for nic in [Nic::Veth, Nic::Tap] {
        let series = |driver, asker| series(bench, Failure::Carrier, (driver, nic), asker);
        let (weir, inbound) =
            (series(Driver::Weir, Asker::Pod)?, series(Driver::Weir, Asker::Peer)?);
        let miimons = [100, 10].into_iter().filter(|_| bench.has_driver);
        let kernel = miimons.map(|miimon| series(Driver::Kernel(miimon), Asker::Pod));
        let kernel = kernel.collect::<Result<Vec<_>>>()?;

        let mut target = |what, measured, most| {
            bench.targets.push(Target::new(what, &weir.links, measured, Bound::AtMost(most)));
        };
        if let Some(stock) = kernel.first() {
            target("Median outage over miimon 100's", weir.median() / stock.median(), 0.05);
        }
        match nic {
            _ if is_emulated() => {
                target("Requests lost to the median cut", stats::median(&weir.lost), 1.0);
                target("Requests lost to the worst cut", stats::max(&weir.lost), 3.0);
            }
            Nic::Veth => target("Median outage, ms", weir.median(), 2.0),
            _ => target("Worst outage, ms", stats::max(&weir.outage_ms), 15.0),
        }
        all.extend([weir, inbound].into_iter().chain(kernel));
    }
    Ok(json!(all))
}

pub fn probes(bench: &mut Bench<'_>) -> Result<Value> {
    TABLE.header();
    let mut all = Vec::new();
    for nic in [Nic::Veth, Nic::Tap] {
        let series = series(bench, Failure::Path, (Driver::Weir, nic), Asker::Pod)?;
        let what = "Median outage of a dead path, ms";
        bench.targets.push(Target::new(what, &series.links, series.median(), Bound::AtMost(40.0)));
        all.push(series);
    }
    Ok(json!(all))
}

fn series(
    bench: &Bench<'_>,
    failure: Failure,
    (driver, nic): (Driver, Nic),
    asker: Asker,
) -> Result<Series> {
    let keys = if failure == Failure::Path { probing() } else { json!({}) };
    let cuts: Vec<_> = bench.with_pod((driver, nic), keys, |subject| {
        let phase = |cut| PHASES.mul_f64((f64::from(cut) * 0.618_034).fract());
        (0..bench.args.cuts).map(|nth| cut(bench, subject, failure, asker, phase(nth))).collect()
    })?;
    let each = |figure: fn(&Cut) -> f64| cuts.iter().map(figure).collect();
    let series = Series {
        failure,
        driver,
        links: format!("{nic:?}").to_lowercase(),
        asker,
        lost: each(|cut| cut.lost),
        lost_after: each(|cut| cut.lost_after),
        spacing_ms: each(|cut| cut.spacing_ms),
        outage_ms: each(|cut| cut.lost * cut.spacing_ms),
    };
    series.print();
    Ok(series)
}

fn cut(
    bench: &Bench<'_>,
    subject: &Subject,
    failure: Failure,
    asker: Asker,
    phase: Duration,
) -> Result<Cut> {
    let active = bench.settle(subject)?.context("no link is active")?;
    let (pod, peer) = (&subject.pod, &bench.lan.peer);
    let route = if asker == Asker::Pod { pod.to(peer) } else { peer.to(pod) };
    let interval = Duration::from_micros(if is_emulated() { 1000 } else { 100 });
    let requests = Requests::every(interval).grace(millis(40)).start(route)?;
    let start = Instant::now();
    requests.wait_for_more(10)?;
    thread::sleep(phase);
    let failed = Instant::now();
    failure.set(active, true)?;
    // More than can have been on their way at the cut.
    requests.wait_for_more(50)?;
    let length = start.elapsed();
    let report = requests.stop()?;
    failure.set(active, false)?;
    Ok(Cut {
        lost: report.gaps().into_iter().max().unwrap_or(0) as f64,
        lost_after: report.lost_since(failed) as f64,
        spacing_ms: length.as_secs_f64() * 1e3 / report.round_trips.len() as f64,
    })
}
