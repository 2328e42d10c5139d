//! Bytes by peer group, and exempt bytes.

use weir_tests::{prelude::*, traffic::Route};

pub fn cases() -> Vec<Case> {
    vec![case!(bytes_are_counted_by_the_longest_match_and_exempt_ones_apart).host_and_oldest()]
}

fn bytes_are_counted_by_the_longest_match_and_exempt_ones_apart() -> Result<()> {
    let node = Node::new()?;
    let (near, far) = (node.peer()?, node.peer()?);
    let config = |first: &str| {
        let groups = format!("{first}, wide: [198.19.0.0/16], six: ['fd00:19:1::/64']");
        node.write_config(&format!("unshapedSubnets: [198.19.0.0/24]\npeerGroups: {{{groups}}}"))
    };
    config("near: [198.19.0.0/24]")?;
    node.start_agent()?;
    let mut pod = Pod::new("web")?.egress("2M").ingress("10M");
    node.add(&Conflist::chained().dual_stack(), &mut pod)?;
    let send = |route: Route<'_>, count| {
        route.reach()?;
        ensure!(Numbered::every(millis(5)).count(count).size(1000).run(route)?.lost == 0);
        Ok(())
    };
    send(pod.to(&near), 10)?;
    send(pod.to(&far), 20)?;
    send(pod.to_v6(&near), 30)?;
    send(far.to_v6(&pod), 40)?;
    // Headers and neighbour discovery add a little.
    let ensure_counted = |name, labels: &[(&str, &str)], packets: f64| {
        let bytes = node.metrics()?.of(&pod, name, labels)?;
        ensure!(
            (packets * 1042.0..packets * 1062.0 + 4000.0).contains(&bytes),
            "{labels:?}: {bytes}"
        );
        Ok(())
    };
    let ensure_group = |direction, group, packets| {
        ensure_counted(
            "weir_pod_peer_bytes_total",
            &[("direction", direction), ("group", group)],
            packets,
        )
    };
    for (direction, group, packets) in [
        ("egress", "near", 10.0),
        ("egress", "wide", 20.0),
        ("egress", "other", 30.0),
        ("ingress", "six", 40.0),
    ] {
        ensure_group(direction, group, packets)?;
    }
    ensure_counted("weir_pod_exempt_bytes_total", &[("direction", "egress")], 10.0)?;
    let metrics = node.metrics()?;
    let (total, groups) = ("weir_pod_transmit_bytes_total", "weir_pod_peer_bytes_total");
    let rest =
        metrics.of(&pod, total, &[])? - metrics.of(&pod, groups, &[("direction", "egress")])?;
    ensure!(rest.abs() < 200.0, "{rest} bytes are in no group");

    // A new group takes the number of one that has gone, but none of its bytes.
    node.stop_agent()?;
    config("another: [192.0.2.0/24]")?;
    node.start_agent()?;
    ensure_group("egress", "another", 0.0)?;
    ensure_group("egress", "wide", 20.0)?;

    let flood = Flood::new(6e6, secs(60)).start(pod.to(&near))?;
    flood.wait_for_more(100_000)?;
    let top = node.weirctl("top -c 1")?;
    ensure!(
        top.lines().nth(2).and_then(|row| row.split_whitespace().nth(7)) == Some("0%"),
        "{top}"
    );
    flood.stop().map(drop)
}
