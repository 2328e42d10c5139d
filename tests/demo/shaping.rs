//! The same limited pod under each shaper.

use std::{thread, time::Instant};

use anyhow::Result;
use weir_api::rate::{Direction, Rate};
use weir_tests::{
    node::Node,
    shaper::Shaper,
    traffic::{Requests, Route, Tcp},
    wait::{millis, secs},
};

const LIMIT: &str = "10M";
const FLOWS: usize = 4;
const SECONDS: u64 = 6;
/// The length of a bar that stands for the limit.
const BAR: usize = 30;

pub fn show(node: &Node) -> Result<()> {
    let (peer, rate) = (node.peer()?, LIMIT.parse()?);
    println!(
        "Each pod has kubernetes.io/egress-bandwidth: {LIMIT}. It sends {FLOWS} TCP flows, \
         and small requests beside them."
    );
    for (shaper, title) in [
        (Shaper::Stock, "The stock bandwidth plugin, as containerd sets it up"),
        (Shaper::Tuned, "The stock bandwidth plugin, with its burst tuned to 10 ms"),
        (Shaper::Weir, "Weir, as containerd sets it up"),
    ] {
        println!("\n{title}");
        let limited = shaper.add_pod(node, Direction::Egress, rate)?;
        load(limited.route(&peer), rate)?;
        if shaper == Shaper::Weir {
            show_metrics(node)?;
        }
        limited.remove(node)?;
    }
    Ok(())
}

fn load(route: Route<'_>, limit: Rate) -> Result<()> {
    route.reach()?;
    let tcp = Tcp::lasting(secs(SECONDS)).flows(FLOWS).start(route)?;
    let start = Instant::now();
    let requests = Requests::every(millis(20)).start(route)?;
    let mut before = 0;
    for second in 1..=SECONDS {
        thread::sleep(secs(second).saturating_sub(start.elapsed()));
        let total = tcp.received();
        let bits = (total - before) as f64 * 8.0;
        let bar = bar(bits / limit.bits_per_second() as f64);
        println!("  second {second} {:8.2} Mbit/s  {bar}", bits / 1e6);
        before = total;
    }
    tcp.wait()?;
    let requests = requests.stop()?;
    let [median, p99] = [0.5, 0.99].map(|share| match requests.quantile_ms(share) {
        f64::INFINITY => "no answer".to_owned(),
        time => format!("{time:.2} ms"),
    });
    let (lost, sent) = (requests.lost(), requests.round_trips.len());
    println!("  latency under load: median {median}, p99 {p99}; {lost} of {sent} unanswered");
    Ok(())
}

/// A bar for `share` of the limit, which a line marks.
fn bar(share: f64) -> String {
    let filled = "#".repeat(((share * BAR as f64).round() as usize).min(BAR));
    let over = if share > 1.05 { format!(" {share:.1} times the limit") } else { String::new() };
    format!("{filled:<BAR$}|{over}")
}

fn show_metrics(node: &Node) -> Result<()> {
    println!("\nThe pod's metrics, from the agent's /metrics (those that are not zero)");
    for line in node.metrics()?.text.lines() {
        if line.starts_with("weir_pod_") && !line.ends_with(" 0") {
            println!("  {line}");
        }
    }
    Ok(())
}
