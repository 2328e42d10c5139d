//! Real packets against pools. As with limits, the bounds are those that hold on a busy machine.

mod local;
mod settings;
mod shares;
mod tenants;

use weir_api::{
    pool_status::{PoolListing, PoolStatus},
    protocol::Request,
};
use weir_tests::{harness::is_emulated, prelude::*, slow_link::TCP_OVERHEAD, traffic::Route};

/// Low enough for an emulated machine. The link itself is a plain veth, and holds nothing back.
const CAPACITY: f64 = 10e6;
pub const LINK: &str = "link: {device: peer0, egress: 10M, ingress: 10M, maxClass: high}";

pub fn cases() -> Vec<Case> {
    [shares::cases(), tenants::cases(), local::cases(), settings::cases()].concat()
}

/// A node with this config, and the machine at the other end of its link `peer0`.
pub fn start(config: &str) -> Result<(Node, Ns)> {
    let node = Node::new()?;
    let peer = node.peer()?;
    node.write_config(config)?;
    node.start_agent()?;
    Ok((node, peer))
}

pub fn add(node: &Node, list: &Conflist, mut pod: Pod) -> Result<Pod> {
    node.add_and_check(list, &mut pod)?;
    Ok(pod)
}

fn pod(node: &Node, name: &str) -> Result<Pod> {
    add(node, &Conflist::chained().dual_stack(), Pod::new(name)?)
}

fn pools(node: &Node) -> Result<Vec<PoolStatus>> {
    Ok(node.ask::<PoolListing>(Request::Pools)?.pools)
}

fn tcp() -> Tcp {
    Tcp::lasting(millis(if is_emulated() { 2500 } else { 1500 })).warm_up(millis(500))
}

/// The part of [`CAPACITY`] that one flow on each route gets, all at once.
fn parts(routes: &[Route<'_>]) -> Result<Vec<f64>> {
    routes.iter().try_for_each(|route| route.reach())?;
    let goodputs = tcp().run_over(routes)?.steady.flow_goodputs;
    Ok(goodputs.iter().map(|goodput| goodput * TCP_OVERHEAD / CAPACITY).collect())
}

/// Each must be near its `ideal` part of what they got together, and that near the ideal sum.
fn ensure_near(what: &str, parts: &[f64], ideal: &[f64]) -> Result<()> {
    println!("{what}: {parts:.3?}");
    let used = parts.iter().sum::<f64>() / ideal.iter().sum::<f64>();
    let tolerance = 1.05 - least_load();
    // A small part is so few packets in a run that it cannot be told more exactly.
    let is_near =
        |(part, ideal): (&f64, &f64)| (part / used - ideal).abs() <= (tolerance * ideal).max(0.02);
    ensure!(
        (least_load()..=1.1).contains(&used) && parts.iter().zip(ideal).all(is_near),
        "{what}: {parts:.3?} of the capacity, and not {ideal:.3?}"
    );
    Ok(())
}

pub fn ensure_shared(what: &str, routes: &[Route<'_>], ideal: &[f64]) -> Result<()> {
    ensure_near(what, &parts(routes)?, ideal)
}
