//! `bench shaping`. Throughput is payload over the limit, so with 1,500-byte
//! packets 0.956 is a full link.

mod bulk;
mod flood;

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{ValueEnum, value_parser};
use serde::Serialize;
use serde_json::json;
use weir_api::rate::{Direction, Rate};
use weir_tests::{
    harness::is_emulated,
    node::Node,
    ns::Ns,
    shaper::{LimitedPod, Shaper},
    traffic::{Congestion, Throughput},
    wait::secs,
};

use crate::report::Report;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Load {
    /// Bulk TCP flows, with requests beside them
    Tcp,
    /// UDP at 5 times the limit
    Flood,
}

#[derive(clap::Args)]
pub struct Args {
    /// Limits [default: 1M,10M,100M, and 1G on the host]
    #[arg(long, alias = "rate", value_delimiter = ',')]
    rates: Vec<Rate>,
    #[arg(long, value_delimiter = ',', default_value = "egress,ingress", value_parser = direction)]
    direction: Vec<Direction>,
    /// Congestion controls
    #[arg(long, value_delimiter = ',', default_value = "cubic,bbr")]
    cc: Vec<Congestion>,
    /// Numbers of TCP flows
    #[arg(long, value_delimiter = ',', default_value = "4", value_parser = value_parser!(u16).range(1..=400))]
    flows: Vec<u16>,
    #[arg(long, value_delimiter = ',', default_value = "weir,tuned,stock")]
    shaper: Vec<Shaper>,
    #[arg(long, value_delimiter = ',', default_value = "tcp,flood")]
    load: Vec<Load>,
    /// The length of each run
    #[arg(long, default_value_t = 6, value_parser = value_parser!(u64).range(2..=600))]
    seconds: u64,
    /// Go through all cases this many times
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    repeats: u16,
    /// Let TCP negotiate ECN
    #[arg(long)]
    ecn: bool,
}

fn direction(name: &str) -> Result<Direction, &'static str> {
    Direction::BOTH.into_iter().find(|way| way.as_str() == name).ok_or("not ingress or egress")
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct Limit {
    #[serde(rename = "limitBitsPerSecond")]
    rate: Rate,
    direction: Direction,
}

impl Limit {
    fn bits(self) -> f64 {
        self.rate.bits_per_second() as f64
    }

    /// Each second's payload over the limit.
    fn shares(self, received: &Throughput) -> Vec<f64> {
        received.seconds.iter().map(|bits| bits / self.bits()).collect()
    }
}

struct Lab<'a> {
    args: &'a Args,
    node: Node,
    peer: Ns,
}

impl Lab<'_> {
    fn length(&self) -> Duration {
        secs(self.args.seconds)
    }

    /// Every limit, once for each repeat.
    fn limits(&self) -> Result<Vec<Limit>> {
        let mut rates = self.args.rates.clone();
        if rates.is_empty() {
            // Emulation carries about half a gigabit.
            let usual = ["1M", "10M", "100M"].into_iter().chain((!is_emulated()).then_some("1G"));
            rates = usual.map(str::parse).collect::<Result<_, _>>()?;
        }
        let directions = &self.args.direction;
        let both = |rate| directions.iter().map(move |&direction| Limit { rate, direction });
        Ok(rates.into_iter().flat_map(both).collect::<Vec<_>>().repeat(self.args.repeats.into()))
    }

    /// Measures with a new pod, so that no run inherits a queue or a bucket.
    fn with_pod<T>(
        &self,
        shaper: Shaper,
        limit: Limit,
        measure: impl FnOnce(&LimitedPod) -> Result<T>,
    ) -> Result<T> {
        let limited = shaper.add_pod(&self.node, limit.direction, limit.rate)?;
        if shaper == Shaper::Weir {
            let attachment = self.node.attachment(&limited.pod)?;
            ensure!(attachment.direction(limit.direction).enforced, "not enforced: {attachment:?}");
        }
        for ns in [&self.peer, &limited.pod] {
            ns.sysctl("ipv4/tcp_ecn", if self.args.ecn { "1" } else { "0" })?;
        }
        limited.route(&self.peer).reach()?;
        let result = measure(&limited)?;
        limited.remove(&self.node)?;
        Ok(result)
    }
}

pub fn run(args: &Args) -> Result<Report> {
    let node = Node::new()?;
    let (mut results, mut targets) = (json!({}), Vec::new());
    if args.shaper.contains(&Shaper::Weir) {
        node.start_agent()?;
        let status = node.status()?;
        results = json!({"pacer": status.pacer, "attach": status.attach});
        println!("Weir paces with {} and attaches by {}.", results["pacer"], results["attach"]);
    }
    println!("Throughput is payload over the limit: 0.956 is a full link. Times are in ms.");
    let lab = Lab { args, peer: node.peer()?, node };
    if args.load.contains(&Load::Tcp) {
        let runs = bulk::measure_all(&lab)?;
        targets.extend(bulk::targets(&runs));
        results["tcp"] = json!(runs);
    }
    if args.load.contains(&Load::Flood) {
        let runs = flood::measure_all(&lab)?;
        targets.extend(flood::targets(&runs));
        results["flood"] = json!(runs);
    }
    Ok(Report { name: "shaping", results, targets })
}

/// The values in the order in which each first appears.
fn distinct<T: PartialEq>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut seen = Vec::new();
    for value in values {
        if !seen.contains(&value) {
            seen.push(value);
        }
    }
    seen
}
