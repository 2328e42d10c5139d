//! `bench shaping`. Throughput is payload over the limit, so with 1,500-byte
//! packets 0.956 is a full link.

mod bulk;
mod flood;
mod plan;
mod targets;

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::value_parser;
use serde_json::json;
use weir_api::rate::{Direction, Rate};
use weir_tests::{
    node::Node,
    ns::Ns,
    shaper::{LimitedPod, Shaper},
    traffic::{Congestion, Route},
    wait::secs,
};

use self::plan::{Case, Load};
use crate::{
    report::{Bound, Report, Target},
    table::Table,
};

/// Without --full, --rates, --cc or --flows, it runs the cases that the targets
/// name, and the other options choose among those.
#[derive(clap::Args)]
pub struct Args {
    /// Run every combination of rate, congestion control and number of flows
    #[arg(long)]
    full: bool,
    /// Limits; implies --full [default: 1M,10M,100M, and 1G,5G on the host]
    #[arg(long, alias = "rate", value_delimiter = ',')]
    rates: Vec<Rate>,
    /// Congestion controls; implies --full [default: cubic,bbr]
    #[arg(long, value_delimiter = ',')]
    cc: Vec<Congestion>,
    /// Numbers of TCP flows; implies --full [default: 1,4,128]
    #[arg(long, value_delimiter = ',', value_parser = value_parser!(u16).range(1..=400))]
    flows: Vec<u16>,
    #[arg(long, value_delimiter = ',', default_value = "egress,ingress", value_parser = direction)]
    direction: Vec<Direction>,
    /// [default: all that the kernel has; with --full, weir]
    #[arg(long, value_delimiter = ',')]
    shaper: Vec<Shaper>,
    /// [default: all that the kernel can carry; with --full, tcp,flood]
    #[arg(long, value_delimiter = ',')]
    load: Vec<Load>,
    /// The length of each run
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u64).range(2..=600))]
    seconds: u64,
    /// Runs of each case
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u16).range(1..))]
    repeats: u16,
    /// Print the runs, and measure nothing
    #[arg(long)]
    list: bool,
}

fn direction(name: &str) -> Result<Direction, &'static str> {
    Direction::BOTH.into_iter().find(|way| way.as_str() == name).ok_or("not ingress or egress")
}

struct Lab {
    node: Node,
    peer: Ns,
    /// A peer 20 ms away, if a case needs one.
    far_peer: Option<Ns>,
    length: Duration,
}

impl Lab {
    /// Measures with a new pod, so that no run inherits a queue or a bucket.
    fn with_pod<T>(
        &self,
        (case, shaper): (Case, Shaper),
        measure: impl FnOnce(&LimitedPod, Route<'_>) -> Result<T>,
    ) -> Result<T> {
        let limited = shaper.add_pod(&self.node, case.direction, case.rate)?;
        let far_peer = self.far_peer.as_ref().filter(|_| case.load == Load::Far);
        let peer = far_peer.unwrap_or(&self.peer);
        for ns in [peer, &limited.pod] {
            ns.sysctl("ipv4/tcp_ecn", if case.load == Load::Ecn { "1" } else { "0" })?;
            // Or a run would start from what an earlier one learnt of the path.
            ns.sysctl("ipv4/tcp_no_metrics_save", "1")?;
        }
        let route = limited.route(peer);
        route.reach()?;
        let result = measure(&limited, route)?;
        limited.remove(&self.node)?;
        Ok(result)
    }
}

/// The node's second peer, with half of the delay on each end of its link.
fn far_peer(node: &Node) -> Result<Ns> {
    let peer = node.peer()?;
    for (ns, link) in [(&**node, "peer1"), (&peer, "eth0")] {
        ns.tc(&format!("qdisc add dev {link} root netem delay 10ms limit 100000"))?;
    }
    Ok(peer)
}

pub fn run(args: &Args) -> Result<Report> {
    let plan = plan::runs(args)?;
    ensure!(!plan.is_empty(), "no case fits these options; --full makes any combination");
    if args.list {
        plan.iter().for_each(|(case, shaper)| println!("{:<36}{}", case.name(), shaper.name()));
        std::process::exit(0);
    }
    let node = Node::start()?;
    let status = node.status()?;
    let mut results = json!({"pacer": status.pacer, "attach": status.attach});
    println!("Weir paces with {} and attaches by {}.", results["pacer"], results["attach"]);
    println!("Throughput is payload over the limit: 0.956 is a full link. Times are in ms.");
    println!("{} runs of {} s.", plan.len(), args.seconds);

    let peer = node.peer()?;
    let goes_far = plan.iter().any(|(case, _)| case.load == Load::Far);
    let far_peer = goes_far.then(|| far_peer(&node)).transpose()?;
    let lab = Lab { node, peer, far_peer, length: secs(args.seconds) };
    let (tcp, udp): (Vec<_>, Vec<_>) = plan.into_iter().partition(|(case, _)| case.load.is_tcp());
    let (tcp, mut targets) = measure_all(&bulk::TABLE, &tcp, |run| bulk::measure(&lab, run));
    let (udp, failed) = measure_all(&flood::TABLE, &udp, |run| flood::measure(&lab, run));
    targets.extend(failed.into_iter().chain(targets::of_tcp(&tcp)).chain(flood::targets(&udp)));
    (results["tcp"], results["flood"]) = (json!(tcp), json!(udp));
    Ok(Report { name: "shaping", results, targets })
}

/// A run that fails becomes a missed target, and costs no other its figures.
fn measure_all<T>(
    table: &Table,
    plan: &[(Case, Shaper)],
    measure: impl Fn((Case, Shaper)) -> Result<T>,
) -> (Vec<T>, Vec<Target>) {
    let (mut runs, mut failed) = (Vec::new(), Vec::new());
    if !plan.is_empty() {
        table.header();
    }
    for &(case, shaper) in plan {
        match measure((case, shaper)) {
            Ok(run) => runs.push(run),
            Err(error) => {
                let name = format!("{} {}", case.name(), shaper.name());
                println!("{name} failed: {error:#}");
                failed.push(Target::new("runs that failed", &name, 1.0, Bound::AtMost(0.0)));
            }
        }
    }
    (runs, failed)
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
