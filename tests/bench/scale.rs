//! What a full node costs, how it takes a storm of DELs, how soon it is repaired,
//! whether many pods fail over together, and whether anything leaks.

mod costs;
mod cut;
mod fleet;
mod repair;
mod storm;
mod usage;

use anyhow::{Result, ensure};
use serde_json::json;
use weir_tests::{inventory::Inventory, node::Node, wait::eventually};

use self::{costs::Costs, fleet::Fleet, usage::Usage};
use crate::report::{
    Bound::{AtLeast, AtMost},
    Report, Target,
};

/// The size that growth is measured from.
const FEW: usize = 25;
/// The size that the absolute targets are for.
const FULL: usize = 250;
/// Enough for the agent's threads and buffers to have reached their size.
const WARM_UP_CYCLES: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Part {
    /// All pods are deleted at once, and one is added meanwhile
    Storm,
    /// Time, memory and idle CPU, and their growth with the number of pods
    Costs,
    /// The time until a deleted qdisc or hook is back
    Repair,
    /// What cycles of ADD and DEL leave behind
    Leaks,
    /// The outage of many pods on one uplink
    Cuts,
}

#[derive(clap::Args)]
pub struct Args {
    /// [default: all]
    #[arg(long, value_delimiter = ',')]
    part: Vec<Part>,
    /// Storms of each kind, for each plugin
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    storms: u8,
    /// Limited pods on the full node. Past 250, targets for time and memory grow in step
    #[arg(long, default_value_t = FULL as u16, value_parser = clap::value_parser!(u16).range(26..=3800))]
    pods: u16,
    /// Pods on the shared uplink
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u8).range(1..))]
    uplink_pods: u8,
    /// ADD and DEL cycles
    #[arg(long, default_value_t = 2000)]
    cycles: usize,
}

pub fn run(args: &Args) -> Result<Report> {
    let wants = |part| args.part.is_empty() || args.part.contains(&part);
    let node = Node::new()?;
    node.write_config("{}")?;
    node.start_agent()?;
    let (pods, mut fleet) = (usize::from(args.pods), Fleet::new(&node));
    let (mut results, mut targets) = (json!({}), Vec::new());

    if wants(Part::Storm) {
        results["storms"] = storm::measure(&node, pods, args.storms, &mut targets)?;
        // The other parts measure an agent that has not held these pods.
        node.stop_agent()?;
        node.start_agent()?;
    }
    if wants(Part::Costs) {
        let (sizes, idle) = costs(&mut fleet, pods, &mut targets)?;
        results["sizes"] = json!(sizes);
        results["idlePercent"] = json!(idle);
    }
    if wants(Part::Repair) {
        fleet.grow_to(pods)?;
        results["repairs"] = repair::measure(&fleet, &mut targets)?;
    }
    if wants(Part::Leaks) {
        fleet.grow_to(pods)?;
        let [before, after] = churn(&fleet, args.cycles, &mut targets)?;
        results["cycles"] = json!({"count": args.cycles, "before": before, "after": after});
    }
    if wants(Part::Cuts) {
        fleet.grow_to(pods)?;
        let cuts = cut::measure(&fleet, args.uplink_pods)?;
        targets.extend(cuts.targets(args.uplink_pods));
        results["cuts"] = json!(cuts);
    }
    Ok(Report { name: "scale", results, targets })
}

/// Grows the fleet to `pods`. Returns the costs at both sizes, and the idle CPU.
fn costs(
    fleet: &mut Fleet<'_>,
    pods: usize,
    targets: &mut Vec<Target>,
) -> Result<([Costs; 2], f64)> {
    let peer = fleet.node.peer()?;
    costs::TABLE.header();
    fleet.grow_to(FEW)?;
    let few = Costs::measure(fleet, &peer)?;
    fleet.grow_to(pods)?;
    let many = Costs::measure(fleet, &peer)?;
    let idle = usage::idle_percent(fleet.node, pods)?;

    let (case, growth) = (format!("{pods} pods"), format!("{FEW} to {pods} pods"));
    let size = (pods as f64 / FULL as f64).max(1.0);
    let grown = |what, cost: fn(&Costs) -> f64| {
        Target::new(what, &growth, cost(&many) / cost(&few), AtMost(1.5))
    };
    targets.extend([
        Target::new("enforced after 32 ADDs at a time", &case, many.enforced, AtLeast(pods as f64)),
        grown("growth of time per ADD", |it| it.add_ms),
        grown("growth of scrape time per pod", |it| it.scrape_ms / it.pods as f64),
        grown("growth of cost per packet", |it| it.send_ns),
        Target::new("resident MiB", &case, many.usage.resident_mib, AtMost(25.0 * size)),
        Target::new("idle CPU, % of a core", &case, idle, AtMost(1.0)),
        Target::new("BPF maps, MiB", &case, many.usage.maps_mib, AtMost(32.0 * size)),
        Target::new("scrape, ms", &case, many.scrape_ms, AtMost(100.0 * size)),
        Target::new("restart to ready, s", &case, many.restart_s, AtMost(2.0 * size)),
    ]);
    Ok(([few, many], idle))
}

fn churn(fleet: &Fleet<'_>, cycles: usize, targets: &mut Vec<Target>) -> Result<[Usage; 2]> {
    println!("\n{cycles} cycles of ADD and DEL");
    let node = fleet.node;
    fleet.churn(|done| done < WARM_UP_CYCLES)?;
    let (inventory, before) = (Inventory::take(node, &[])?, Usage::at_rest(node)?);
    fleet.churn(|done| done < cycles)?;
    let left = Inventory::take(node, &[])?.same_as(&inventory).inspect_err(|it| println!("{it}"));
    let after = Usage::at_rest(node)?;
    eventually("the agent has only the fleet", || {
        ensure!(node.status()?.attachments == fleet.pods.len());
        Ok(())
    })?;

    let case = format!("{cycles} cycles");
    let changes = left.err().map_or(0, |error| error.to_string().lines().count() - 1);
    let more = |what, read: fn(&Usage) -> f64, most| {
        Target::new(what, &case, read(&after) - read(&before), AtMost(most))
    };
    targets.extend([
        Target::new("leaked pins, map entries, links, records", &case, changes as f64, AtMost(0.0)),
        more("leaked file descriptors", |it| it.descriptors as f64, 0.0),
        // The allocator keeps some of what is freed.
        more("leaked anonymous MiB", |it| it.anonymous_mib, 1.0),
    ]);
    Ok([before, after])
}
