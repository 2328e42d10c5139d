//! UDP that ignores the limit.

use anyhow::Result;
use serde::Serialize;
use weir_tests::{
    harness::is_emulated,
    shaper::Shaper,
    stats,
    traffic::{Flood, Tcp},
};

use super::{Case, Lab, Load, distinct};
use crate::{
    report::{
        Bound::{AtLeast, AtMost},
        Target,
    },
    table::{Table, figure},
};

/// Ethernet, IPv4 and UDP.
const HEADERS: usize = 42;
const SMALL_FLOWS: usize = 512;

pub const TABLE: Table = Table(&[
    ("UDP", -28),
    ("shaper", -6),
    ("offered", 7),
    ("first s", 7),
    ("peak s", 6),
    ("mean", 6),
    ("TCP", 6),
]);

/// Rates are payload over the limit.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Run {
    #[serde(flatten)]
    case: Case,
    shaper: Shaper,
    offered: f64,
    seconds: Vec<f64>,
    /// Of the TCP flow beside the flood.
    tcp_mean: Option<f64>,
}

/// How many times the limit to offer, and the payload of a packet.
fn shape_of(load: Load) -> (f64, usize) {
    match load {
        Load::Contest => (2.0, 1400),
        Load::SmallFlows => (2.0, if is_emulated() { 1000 } else { 200 }),
        _ => (5.0, 1400),
    }
}

pub fn measure(lab: &Lab, (case, shaper): (Case, Shaper)) -> Result<Run> {
    let (times, size) = shape_of(case.load);
    let sends_per_second = if is_emulated() { 2_000.0 } else { 50_000.0 };
    let flood = Flood::new(times * case.bits(), lab.length).size(size);
    let flood = match case.load {
        Load::SmallFlows => flood.flows(SMALL_FLOWS),
        Load::AllCores => flood.batched(sends_per_second).on_all_cores(),
        _ => flood.batched(sends_per_second),
    };
    let (report, tcp) = lab.with_pod((case, shaper), |_, routes| {
        let route = routes[0];
        let flood = flood.start(route)?;
        let tcp = (case.load == Load::Contest).then(|| Tcp::lasting(lab.length).start(route));
        let (tcp, report) = (tcp.transpose()?, flood.wait()?);
        // It must not go on alone once the flood has ended.
        Ok((report, tcp.map(|tcp| tcp.stop()).transpose()?))
    })?;
    let (offered, seconds) = (report.offered / case.bits(), case.shares(&report.received));
    let tcp_mean = tcp.map(|tcp| tcp.received.mean() / case.bits());
    let (peak, mean) = (stats::max(&seconds), stats::mean(&seconds));
    let figures = [offered, seconds[0], peak, mean, tcp_mean.unwrap_or(f64::NAN)];
    TABLE.row([case.name(), shaper.name().to_owned()].into_iter().chain(figures.map(figure)));
    Ok(Run { case, shaper, offered, seconds, tcp_mean })
}

pub fn targets(runs: &[Run]) -> Vec<Target> {
    let weir = || runs.iter().filter(|run| run.shaper == Shaper::Weir);
    let mut targets = Vec::new();
    for case in distinct(weir().map(|run| run.case)) {
        let all = |figure: &dyn Fn(&Run) -> f64| -> Vec<f64> {
            weir().filter(|run| run.case == case).map(figure).collect()
        };
        let (name, (times, size)) = (&case.name(), shape_of(case.load));
        // A flood that the machine could not send would prove nothing. An emulator
        // may fall short of what was asked, but must still overfill the limit.
        let least = if is_emulated() { 1.5 } else { 0.9 * times };
        targets.push(Target::worst("UDP offered", name, &all(&|run| run.offered), AtLeast(least)));
        if case.load == Load::Contest {
            let kept = all(&|run| run.tcp_mean.unwrap_or(f64::NAN));
            targets.push(Target::median("TCP beside a flood", name, &kept, AtLeast(0.35)));
            continue;
        }
        let mean = all(&|run| stats::mean(&run.seconds));
        targets.push(Target::worst("UDP received", name, &mean, AtMost(1.0)));
        if case.load != Load::Flood {
            // Payload alone would leave small packets room to pass the limit unseen.
            let peak = all(&|run| stats::max(&run.seconds) * (size + HEADERS) as f64 / size as f64);
            targets.push(Target::worst(
                "UDP fullest second, with headers",
                name,
                &peak,
                AtMost(1.02),
            ));
        }
    }
    targets
}
