//! The rows of bulk flows. Their times are the senders' round trips after the warm-up.

use std::time::Duration;

use anyhow::{Context, Result};
use weir_api::rate::Rate;
use weir_tests::traffic::{Route, Tcp, TcpReport};

use super::{figures::Part, plan::Row};

fn tcp(length: Duration) -> Tcp {
    Tcp::lasting(length).warm_up(length / 4)
}

fn steady(report: &TcpReport, rate: Rate) -> Part {
    // Not a number, if the first byte came too late for any to count.
    let goodput = report.steady.goodput().max(0.0) / rate.bits_per_second() as f64;
    Part::whole(goodput, &report.steady.flow_rtts_ms.concat(), report.lost_segments())
}

/// One flow. Whoever downloads also waits through slow start, so that is judged too.
pub fn download(row: &Row, route: Route<'_>) -> Result<Vec<Part>> {
    let report = tcp(row.length(9.0)).run(route)?;
    let goodput = Some(report.received.mean() / row.bits());
    Ok(vec![steady(&report, row.rate), Part { name: "with start", goodput, ..Part::default() }])
}

pub fn low(row: &Row, route: Route<'_>) -> Result<Vec<Part>> {
    Ok(vec![steady(&tcp(row.length(8.0)).flows(2).run(route)?, row.rate)])
}

/// Two flows each way.
pub fn duplex(row: &Row, route: Route<'_>) -> Result<Vec<Part>> {
    let back_rate = row.back_rate().context("the other direction has no limit")?;
    // The slow direction needs longer for enough packets.
    let is_slow = back_rate.bits_per_second() < 200_000;
    let tcp = tcp(row.length(if is_slow { 14.0 } else { 7.0 })).flows(2);
    let [forth, back] = tcp.start_both_ways(route)?;
    // Neither may go on alone.
    let (forth, back) = (forth.wait()?, back.stop()?);
    Ok(vec![steady(&forth, row.rate), Part { name: "back", ..steady(&back, back_rate) }])
}
