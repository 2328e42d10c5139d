//! Limits that change under a running pod.

use weir_api::{node_config::Mode, status::LimitSource};
use weir_tests::prelude::*;

use super::{ensure_held, ensure_not_held};

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_connection_outlives_every_rate_from_1k_to_1p).host_and_newest(),
        case!(bypass_lifts_limits_with_the_agent_dead).host_and_oldest(),
        case!(the_node_config_applies_as_it_changes).host_only(),
        case!(debug_output_comes_only_when_asked_for).host_and_oldest(),
    ]
}

fn a_connection_outlives_every_rate_from_1k_to_1p() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    let mut pod = Pod::new("web")?;
    node.add(&Conflist::chained(), &mut pod)?;
    let link = || {
        anyhow::Ok((
            pod.tc("qdisc show dev eth0 root")?,
            pod.ip_json("-d link show eth0")?[0]["gso_max_segs"].clone(),
        ))
    };
    let before = link()?;
    node.weirctl("set default/web --egress 5M --ingress 5M")?;
    let connections = [
        Tcp::lasting(secs(150)).start(pod.to(&peer))?,
        Tcp::lasting(secs(150)).start(peer.to(&pod))?,
    ];
    for rate in ["20M", "1k", "1P", "unlimited", "2M"] {
        node.weirctl(&format!("set default/web --egress {rate} --ingress {rate}"))?;
        let status = node.attachment(&pod)?;
        ensure!(
            status.egress.enforced == (rate != "unlimited")
                && status.ingress.enforced == status.egress.enforced
        );
        if rate != "1k" {
            connections.iter().try_for_each(|connection| connection.wait_for_more(100_000))?;
        }
    }
    connections.into_iter().try_for_each(|connection| connection.stop().map(drop))?;
    ensure_held(pod.to(&peer), 2e6)?;

    node.weirctl("unset default/web")?;
    eventually("the pacer and the GSO cap are gone", || {
        ensure!(link()? == before && !node.has_pacer(None)?);
        Ok(())
    })
}

fn bypass_lifts_limits_with_the_agent_dead() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    let mut pod = Pod::new("web")?.ingress("1M").egress("1M");
    node.add(&Conflist::chained(), &mut pod)?;
    node.kill_agent();
    node.weirctl("bypass on")?;
    ensure_not_held(pod.to(&peer), 1e6)?;
    ensure_not_held(peer.to(&pod), 1e6)?;

    node.start_agent()?;
    ensure!(
        node.status()?.bypass && node.metrics()?.of(&pod, "weir_pod_limit_enforced", &[])? == 0.0
    );
    node.weirctl("bypass off")?;
    ensure_held(peer.to(&pod), 1e6)
}

fn the_node_config_applies_as_it_changes() -> Result<()> {
    let node = Node::new()?;
    node.write_config("limits: {default: {egress: 1M}}")?;
    node.start_agent()?;
    let peer = node.peer()?;
    let mut pod = Pod::new("web")?.ingress("1G");
    node.add(&Conflist::chained(), &mut pod)?;
    ensure!(node.attachment(&pod)?.egress.source == Some(LimitSource::NodeDefault));
    ensure_held(pod.to(&peer), 1e6)?;

    node.write_config("limits: {max: {ingress: 2M}}")?;
    eventually("the cap applies", || {
        ensure!(node.attachment(&pod)?.ingress.source == Some(LimitSource::NodeCap));
        Ok(())
    })?;
    ensure_held(peer.to(&pod), 2e6)?;
    ensure_not_held(pod.to(&peer), 1e6)?;

    node.write_config("{mode: observe, limits: {max: {ingress: 2M}}}")?;
    let ingress = eventually("the agent only observes", || {
        let ingress = node.attachment(&pod)?.ingress;
        ensure!(node.status()?.mode == Mode::Observe && !ingress.enforced, "{ingress:?}");
        Ok(ingress)
    })?;
    ensure_not_held(peer.to(&pod), 2e6)?;
    ensure!(ingress.not_enforced.is_some_and(|reason| reason.contains("observe")));
    Ok(())
}

fn debug_output_comes_only_when_asked_for() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    let mut pod = Pod::new("web")?.ingress("1M");
    node.add(&Conflist::chained(), &mut pod)?;
    let size = || anyhow::Ok(super::programs::loaded(&node, "weir_host_out")?.size_translated());
    ensure_held(peer.to(&pod), 1e6)?;
    let quiet_size = size()?;
    ensure!(!node.agent_log().contains("drop: slot"));

    node.stop_agent()?;
    node.start_agent_with(Agent::default().env("WEIR_LOG", "info,weir_ebpf=debug"))?;
    ensure_held(peer.to(&pod), 1e6)?;
    eventually("a drop is logged", || {
        ensure!(node.agent_log().contains("drop: slot"));
        Ok(())
    })?;
    ensure!(quiet_size < size()?, "the verifier left the logging in the quiet program");
    Ok(())
}
