//! Weir beside another CNI's programs.

use aya::programs::TcAttachType::{Egress, Ingress};
use weir_api::rate::Direction;
use weir_tests::{
    bpf::{Foreign, Placement, Verdict},
    cni::plugin_config,
    prelude::*,
};

use super::{ensure_held, flood, route};

const LIMIT: f64 = 2e6;

pub fn cases() -> Vec<Case> {
    vec![
        case!(filters_that_end_the_chain_see_what_weir_passes).host_and_oldest(),
        case!(tcx_programs_that_end_the_chain_see_what_weir_passes).needs(Need::Tcx),
        case!(ingress_by_redirect_peer_is_held),
    ]
}

/// Runs `between` after `ptp` and before Weir, with the host end's name.
fn add_around<T>(node: &Node, pod: &mut Pod, between: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    let list = Conflist::chained();
    let result = node.add(&Conflist::new([list.plugins[0].clone()]), pod)?;
    let made = between(pod.host_end().context("no host end")?)?;
    node.call("ADD", &plugin_config(&list, &list.plugins[1], pod, Some(&result)), pod).run()?;
    Ok(made)
}

fn filters_that_end_the_chain_see_what_weir_passes() -> Result<()> {
    beside_programs(Placement::Filter, Placement::Filter)
}

fn tcx_programs_that_end_the_chain_see_what_weir_passes() -> Result<()> {
    beside_programs(Placement::TcxLast, Placement::TcxFirst)
}

/// One pair of programs is there before ADD, and a second is attached after it.
fn beside_programs(before: Placement, after: Placement) -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    let attach = |host_end: &str, placement| {
        let on = |side| Foreign::new(Verdict::Accept)?.attach(&node, host_end, side, placement);
        // The host end's egress is the pod's ingress.
        anyhow::Ok([(Direction::Ingress, on(Egress)?), (Direction::Egress, on(Ingress)?)])
    };
    let mut pod = Pod::new("web")?.ingress("2M").egress("2M");
    let check = |pod: &Pod, programs: &[(Direction, Foreign)]| {
        for (direction, foreign) in programs {
            let counted =
                || anyhow::Ok(node.attachment(pod)?.direction(*direction).traffic.packets);
            let (counted_before, seen_before) = (counted()?, foreign.packets()?);
            let flooded = flood(route(*direction, pod, &peer), LIMIT)?;
            let (counted, seen) = (counted()? - counted_before, foreign.packets()? - seen_before);
            ensure!(flooded.is_held(1.05), "{direction}: {flooded:?}");
            ensure!(
                seen >= flooded.packets && counted >= flooded.packets,
                "{direction}: {seen} seen, {counted} counted, {flooded:?}"
            );
        }
        Ok(())
    };
    let earlier = add_around(&node, &mut pod, |host_end| attach(host_end, before))?;
    check(&pod, &earlier)?;

    drop(earlier);
    let later = attach(pod.host_end().context("no host end")?, after)?;
    // A filter runs after every tcx program, so it displaces none.
    if after != Placement::Filter || Need::Tcx.probe().is_err() {
        // Nor does it displace a filter of the pacer.
        let displaced = if after == Placement::Filter { 1.0 } else { 2.0 };
        eventually("the hooks are first again", || {
            ensure!(
                node.metrics()?.get("weir_agent_repairs_total", &[("kind", "hook")])? >= displaced
            );
            Ok(())
        })?;
    }
    check(&pod, &later)
}

fn ingress_by_redirect_peer_is_held() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    let mut pod = Pod::new("web")?.ingress("2M");
    let _delivery = add_around(&node, &mut pod, |host_end| {
        let index = nix::net::if_::if_nametoindex(host_end)?;
        Foreign::new(Verdict::RedirectPeer(index))?.attach(
            &node,
            "peer0",
            Ingress,
            Placement::Filter,
        )
    })?;
    ensure_held(peer.to(&pod), LIMIT)?;
    eventually("the pod has a queue of its own", || {
        ensure!(pod.tc("qdisc show")?.contains("5747: dev weirq"));
        Ok(())
    })?;

    // The node's own traffic comes through the host end, against the same clock.
    let before = node.attachment(&pod)?.ingress.traffic;
    let started = std::time::Instant::now();
    let from_node = Flood::new(2.0 * LIMIT, secs(2)).start(node.to(&pod))?;
    let from_peer = Flood::new(2.0 * LIMIT, secs(2)).run(peer.to(&pod))?.received.bytes;
    let from_node = from_node.wait()?.received.bytes;
    let load = (from_node + from_peer) as f64 * 8.0 / started.elapsed().as_secs_f64() / LIMIT;
    let inner_load = (from_node + from_peer) as f64 * 8.0 / 2.0 / LIMIT;
    ensure!(
        load <= 1.05 && inner_load >= least_load() && from_node > 0 && from_peer > 0,
        "{load}: {from_node} and {from_peer} bytes"
    );
    let after = node.attachment(&pod)?.ingress.traffic;
    ensure!(after.dropped_packets.policed == before.dropped_packets.policed, "{after:?}");
    Ok(())
}
