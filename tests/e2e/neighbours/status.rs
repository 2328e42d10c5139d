//! A limit is shown as enforced only while the links' own counters bear that out.

use aya::programs::TcAttachType::Ingress;
use weir_api::condition::Reason;
use weir_tests::{
    bpf::{Foreign, Placement, Verdict},
    prelude::*,
};

use super::{
    call_weir, resync,
    wiring::{Kind, Wired},
};
use crate::shaping::{ensure_held, ensure_not_held};

const LIMIT: f64 = 2e6;

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_path_that_weir_does_not_know_is_reported).host_only(),
        case!(without_tcx_the_counters_find_ingress_that_misses_the_host_end).host_only(),
    ]
}

/// The program array is emptied behind the agent's back. Every hook is then in its place,
/// and none does anything.
fn a_path_that_weir_does_not_know_is_reported() -> Result<()> {
    let node = Node::start()?;
    let Wired { pod, far, .. } =
        Wired::new(&node, Pod::new("web")?.ingress("2M").egress("2M"), Kind::Macvlan, 1)?;
    call_weir(&node, "ADD", &pod, &["eth0"])?;
    let pinned = aya::maps::MapData::from_pin(node.bpf_dir().map(weir_dataplane::maps::HOOKS))?;
    let mut programs = aya::maps::ProgramArray::try_from(aya::maps::Map::ProgramArray(pinned))?;
    programs.clear_index(&(weir_dataplane::maps::Hook::PodIn as u32))?;
    ensure_not_held(far.to(&pod), LIMIT)?;
    ensure_held(pod.to(&far), LIMIT)?;
    eventually("the escape is reported", || {
        let status = node.attachment(&pod)?;
        ensure!(
            status.conditions.iter().map(|it| it.reason).eq([Reason::TrafficEscapes]),
            "{status:?}"
        );
        ensure!(!status.ingress.enforced && status.egress.enforced, "{status:?}");
        Ok(())
    })?;
    ensure!(
        node.metrics()?.of(&pod, "weir_pod_limit_enforced", &[("direction", "ingress")])? == 0.0
    );
    let doctor = node.weirctl("doctor").unwrap_or_else(|error| error.to_string());
    ensure!(doctor.contains("passed none of Weir's programs"), "{doctor}");
    Ok(())
}

fn without_tcx_the_counters_find_ingress_that_misses_the_host_end() -> Result<()> {
    let node = Node::new()?;
    node.start_agent_with(Agent::default().without_tcx())?;
    let (peer, mut pod) = (node.peer()?, Pod::new("web")?.ingress("2M"));
    node.add(&Conflist::chained(), &mut pod)?;
    // The agent would see a filter that is there by the time that it has heard of its own changes.
    std::thread::sleep(secs(1));
    let index = nix::net::if_::if_nametoindex(pod.host_end().context("no host end")?)?;
    let _delivery = Foreign::new(Verdict::RedirectPeer(index))?.attach(
        &node,
        "peer0",
        Ingress,
        Placement::Filter,
    )?;
    let flood = Flood::new(2.0 * LIMIT, secs(60)).start(peer.to(&pod))?;
    eventually("the pod has a queue of its own", || {
        ensure!(node.attachment(&pod)?.ingress.traffic.throttled_packets > 0);
        Ok(())
    })?;
    flood.stop()?;
    ensure_held(peer.to(&pod), LIMIT)?;
    ensure!(
        resync(&node, &pod)?.ingress.enforced && !pod.tc("qdisc show dev eth0")?.contains("ffff:")
    );
    Ok(())
}
