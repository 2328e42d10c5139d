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
    harness::is_emulated,
    node::Node,
    ns::Ns,
    peer::Path,
    pod::Pod,
    shaper::{LimitedPod, Limits, Shaper},
    traffic::{Congestion, Route},
    wait::{millis, secs},
};

use self::plan::{Case, Entry, Load};
use crate::{
    budget::Budget,
    options::direction,
    report::{Report, Target, split_failures},
    table::Table,
};

/// What a run over a long path lasts more than others, since its flows take longer to settle.
const FAR_EXTRA_SECONDS: usize = 4;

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
    /// [default: all; with --full, tcp,flood]
    #[arg(long, value_delimiter = ',')]
    load: Vec<Load>,
    /// The length of each run; 4 more over a long path
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u64).range(2..=600))]
    seconds: u64,
    /// Runs of each case
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u16).range(1..))]
    repeats: u16,
    /// The most runs at once. Only those over long paths go side by side.
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    jobs: Option<u16>,
    /// Print the runs, and measure nothing
    #[arg(long)]
    list: bool,
}

struct Lab {
    node: Node,
    peer: Ns,
    length: Duration,
}

impl Lab {
    /// Measures with a new pod, so that no run inherits a queue or a bucket. There is a
    /// route for each of the load's paths.
    fn with_pod<T>(
        &self,
        (case, shaper): Entry,
        measure: impl FnOnce(&LimitedPod, &[Route<'_>]) -> Result<T>,
    ) -> Result<T> {
        let limits = Limits { direction: case.direction, rate: case.rate, back: None };
        let limited = shaper.limit(&self.node, Pod::numbered()?, limits)?;
        let mut far_peers = Vec::new();
        if case.load.is_far() {
            for &round_trip in case.load.paths_ms() {
                far_peers.push(self.node.distant_peer(Path::of(millis(round_trip)))?);
            }
        }
        let mut peers: Vec<&Ns> = far_peers.iter().map(|peer| &**peer).collect();
        if peers.is_empty() {
            peers.push(&self.peer);
        }
        limited.pod.prepare_tcp(case.load == Load::Ecn)?;
        let mut routes = Vec::new();
        for peer in peers {
            peer.prepare_tcp(case.load == Load::Ecn)?;
            let route = limited.route(peer);
            route.reach()?;
            routes.push(route);
        }
        let result = measure(&limited, &routes)?;
        limited.remove(&self.node)?;
        far_peers.into_iter().try_for_each(|peer| self.node.remove_peer(peer))?;
        Ok(result)
    }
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
    let lab = Lab { node, peer, length: secs(args.seconds) };
    let (tcp, udp): (Vec<_>, Vec<_>) = plan.into_iter().partition(|(case, _)| case.load.is_tcp());
    let (far, near): (Vec<_>, Vec<_>) = tcp.into_iter().partition(|(case, _)| case.load.is_far());
    let alone = Budget { jobs: Some(1), ..Budget::UNLIMITED };
    let together = Budget { weight: if is_emulated() { 100e6 } else { 200e6 }, jobs: args.jobs };
    let mut targets = Vec::new();
    let bulk = |run| bulk::measure(&lab, run);
    let mut tcp = measure_all(&bulk::TABLE, &near, alone, bulk, &mut targets);
    tcp.extend(measure_all(&bulk::TABLE, &far, together, bulk, &mut targets));
    let udp =
        measure_all(&flood::TABLE, &udp, alone, |run| flood::measure(&lab, run), &mut targets);
    targets.extend(targets::of_tcp(&tcp).into_iter().chain(flood::targets(&udp)));
    (results["tcp"], results["flood"]) = (json!(tcp), json!(udp));
    Ok(Report { name: "shaping", results, targets })
}

fn measure_all<T: Send>(
    table: &Table,
    plan: &[Entry],
    budget: Budget,
    measure: impl Fn(Entry) -> Result<T> + Sync,
    failed: &mut Vec<Target>,
) -> Vec<T> {
    if !plan.is_empty() {
        table.header();
    }
    let attempt = |&(case, shaper): &Entry| {
        let name = format!("{} {}", case.name(), shaper.name());
        measure((case, shaper)).map_err(|error| Target::failed_run(&name, &error))
    };
    split_failures(budget.run(plan, |(case, _)| case.bits(), attempt), failed)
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
