//! Limits and counters on each kind of interface.

use std::time::Instant;

use weir_api::{
    rate::Direction,
    status::{AttachMethod, Pacer},
};
use weir_tests::prelude::*;

use super::{ensure_held, ensure_not_held, route};

pub fn cases() -> Vec<Case> {
    vec![
        case!(tcp_is_held_and_counted_behind_ptp),
        case!(floods_are_held_behind_a_bridge_and_routed).host_only(),
        case!(ingress_with_no_host_end_is_queued_in_the_pod),
        case!(a_pod_with_no_limit_is_counted_exactly),
        case!(unshaped_subnets_pass_the_limit).host_and_newest(),
        case!(only_shaped_subnets_are_limited).host_only(),
        case!(a_flow_that_takes_ecn_is_marked).host_only(),
        case!(requests_pass_a_full_queue),
    ]
}

fn tcp_is_held_and_counted_behind_ptp() -> Result<()> {
    let node = Node::start()?;
    let status = node.status()?;
    ensure!((status.pacer == Pacer::Fq) == Need::Fq.probe().is_ok(), "{status:?}");
    ensure!((status.attach == AttachMethod::Tcx) == Need::Tcx.probe().is_ok(), "{status:?}");
    let peer = node.peer()?;
    let mut pod = Pod::new("web")?.ingress("4M").egress("2M");
    node.add(&Conflist::chained().dual_stack(), &mut pod)?;
    ensure!(pod.tc("qdisc show dev eth0")?.contains(&format!("qdisc {} 574", status.pacer)));
    ensure!(pod.link_names()? == ["lo", "eth0"], "a veth got an ifb");

    for (route, limit, noun, congestion) in [
        (pod.to_v6(&peer), 2e6, "transmit", Congestion::Cubic),
        (peer.to(&pod), 4e6, "receive", Congestion::Bbr),
    ] {
        route.reach()?;
        let started = Instant::now();
        let received = Tcp::lasting(secs(2)).flows(4).congestion(congestion).run(route)?.received;
        let bytes = received.bytes as f64;
        let outer_load = bytes * 8.0 / started.elapsed().as_secs_f64() / limit;
        let inner_load = received.mean() / limit;
        println!("{noun}: {inner_load:.2} of the limit");
        ensure!(inner_load >= least_load() && outer_load < 1.02, "{noun}: {received:?}");
        let counted = node.metrics()?.of(&pod, &format!("weir_pod_{noun}_bytes_total"), &[])?;
        let most = limit / 8.0 * (started.elapsed().as_secs_f64() + 0.1) + 100e3;
        ensure!((bytes..most).contains(&counted), "{noun}: {bytes} received, {counted} counted");
    }
    let metrics = node.metrics()?;
    for (direction, bytes_per_second) in [("egress", 250e3), ("ingress", 500e3)] {
        let of = |name| metrics.of(&pod, name, &[("direction", direction), ("network", "test")]);
        ensure!(of("weir_pod_bandwidth_limit_bytes_per_second")? == bytes_per_second);
        ensure!(
            of("weir_pod_limit_enforced")? == 1.0 && of("weir_pod_throttled_packets_total")? > 0.0
        );
    }
    Ok(())
}

fn floods_are_held_behind_a_bridge_and_routed() -> Result<()> {
    let bridged = Conflist::new([conflist::bridge(conflist::ipam()), conflist::weir()]);
    let node = Node::start()?;
    let peer = node.peer()?;
    for list in [Conflist::routed().dual_stack(), bridged.dual_stack()] {
        let mut pod = Pod::new("web")?.ingress("2M").egress("3M");
        node.add(&list, &mut pod)?;
        ensure_held(pod.to(&peer), 3e6)?;
        ensure_held(peer.to_v6(&pod), 2e6)?;
        node.del(&list, &mut pod)?;
    }
    Ok(())
}

fn ingress_with_no_host_end_is_queued_in_the_pod() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    let ipam = json!({"type": "host-local", "ranges": [[{"subnet": "198.19.0.0/24", "rangeStart": "198.19.0.9"}]]});
    let list = Conflist::new([conflist::macvlan("peer0", ipam), conflist::weir()]);
    let mut pod = Pod::new("web")?.ingress("2M").egress("3M");
    node.add(&list, &mut pod)?;
    ensure_held(peer.to(&pod), 2e6)?;
    ensure_held(pod.to(&peer), 3e6)?;
    let ingress = node.attachment(&pod)?.ingress;
    let traffic = ingress.traffic;
    ensure!(ingress.enforced && ingress.degraded.is_none(), "{ingress:?}");
    ensure!(traffic.throttled_packets > 0 && traffic.dropped_packets.policed == 0, "{traffic:?}");
    ensure!(pod.ip("-6 address show type ifb")?.is_empty(), "the ifb has an address");

    // Only Weir's part of the chain is undone.
    node.call("DEL", &weir_tests::cni::plugin_config(&list, &list.plugins[1], &pod, None), &pod)
        .run()?;
    ensure!(pod.link_names()? == ["lo", "eth0"] && !pod.has_pacer(None)?);
    ensure_not_held(peer.to(&pod), 2e6)
}

fn a_pod_with_no_limit_is_counted_exactly() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    let mut pod = Pod::new("web")?;
    node.add(&Conflist::chained(), &mut pod)?;
    ensure!(!pod.has_pacer(None)?, "a pod with no limit got a pacer");
    let link_counts = || anyhow::Ok(pod.ip_json("-s link show eth0")?[0]["stats64"].take());
    let uncounted = || {
        // The kernel's own packets can fall between the readings.
        let (link, metrics) = first_conclusive("the link is quiet", || {
            let (link, metrics) = (link_counts()?, node.metrics()?);
            Ok((link == link_counts()?).then_some((link, metrics)))
        })?;
        let mut uncounted = Vec::new();
        for (noun, side) in [("transmit", "tx"), ("receive", "rx")] {
            for unit in ["bytes", "packets"] {
                let kernel = link[side][unit].as_f64().context("no link statistics")?;
                let name = format!("weir_pod_{noun}_{unit}_total");
                uncounted.push(kernel - metrics.of(&pod, &name, &[])?);
            }
        }
        anyhow::Ok(uncounted)
    };
    pod.to(&peer).reach()?;
    let before = uncounted()?;
    for direction in Direction::BOTH {
        let packets = Numbered::every(millis(1)).count(50).size(3000);
        let report = packets.run(route(direction, &pod, &peer))?;
        ensure!(report.is_complete(), "{direction}: {report:?}");
    }
    let after = uncounted()?;
    ensure!(before == after, "uncounted before: {before:?}, after: {after:?}");
    ensure!(node.metrics()?.matching("weir_pod_limit_enforced", &[]).is_empty());
    Ok(())
}

fn unshaped_subnets_pass_the_limit() -> Result<()> {
    let node = Node::start()?;
    let (near, far) = (node.peer()?, node.peer()?);
    let list = Conflist::chained()
        .dual_stack()
        .with(json!({"unshapedSubnets": ["198.19.0.0/24", "fd00:19:1::/64"]}));
    let mut pod = Pod::new("web")?.ingress("1M").egress("1M");
    node.add(&list, &mut pod)?;
    ensure_not_held(pod.to(&near), 1e6)?;
    ensure_not_held(far.to_v6(&pod), 1e6)?;
    ensure!(node.metrics()?.of(&pod, "weir_pod_dropped_packets_total", &[])? == 0.0);
    ensure_held(far.to(&pod), 1e6)?;
    ensure_held(pod.to_v6(&near), 1e6)
}

fn only_shaped_subnets_are_limited() -> Result<()> {
    let node = Node::start()?;
    let (near, far) = (node.peer()?, node.peer()?);
    let list = Conflist::chained()
        .dual_stack()
        .with(json!({"shapedSubnets": ["198.19.0.0/24", "fd00:19:1::/64"]}));
    let mut pod = Pod::new("web")?.ingress("1M").egress("1M");
    node.add(&list, &mut pod)?;
    node.stop_agent()?;
    node.start_agent()?;
    ensure_held(pod.to(&near), 1e6)?;
    ensure_held(far.to_v6(&pod), 1e6)?;
    ensure_not_held(far.to(&pod), 1e6)?;
    ensure_not_held(pod.to_v6(&near), 1e6)
}

fn a_flow_that_takes_ecn_is_marked() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    peer.sysctl("ipv4/tcp_ecn", "1")?;
    let mut pod = Pod::new("web")?.ingress("20M").annotation("weir/steer-windows", "false");
    node.add(&Conflist::chained(), &mut pod)?;
    Tcp::lasting(secs(1)).run(peer.to(&pod))?;
    let traffic = node.attachment(&pod)?.ingress.traffic;
    let heard = pod.run("nstat", "-asz IpExtInCEPkts")?;
    let heard: u64 = heard.split_whitespace().nth(2).context("no count")?.parse()?;
    ensure!(traffic.ecn_marked_packets > 0 && heard > 0, "{heard} marks arrived; {traffic:?}");
    Ok(())
}

fn requests_pass_a_full_queue() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    let mut pod = Pod::new("web")?.ingress("200k").egress("200k");
    node.add(&Conflist::chained(), &mut pod)?;
    pod.to(&peer).reach()?;
    let floods = Direction::BOTH
        .map(|direction| Flood::new(2e6, secs(60)).start(route(direction, &pod, &peer)));
    let delay = |direction| {
        anyhow::Ok(node.attachment(&pod)?.direction(direction).traffic.queue_delay_seconds)
    };
    eventually("both queues fill", || {
        ensure!(delay(Direction::Ingress)? > 0.1 && delay(Direction::Egress)? > 0.1);
        Ok(())
    })?;
    let requests = Requests::every(millis(100)).count(10).grace(secs(20)).run(pod.to(&peer))?;
    // The quickest, which a busy machine cannot make quicker: two queues take 200 ms.
    ensure!(requests.lost() == 0 && requests.quantile_ms(0.0) < 100.0, "{requests:?}");
    floods.into_iter().try_for_each(|flood| flood?.stop().map(drop))
}
