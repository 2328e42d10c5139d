//! Traffic that stays on the node is in no link's pool, and all other traffic is.

use weir_tests::{prelude::*, slow_link::TCP_OVERHEAD, traffic::Route};

use super::{CAPACITY, LINK, add, ensure_near, ensure_shared, pools, start, tcp};

/// Of the second pod.
const SERVICE: &str = "10.96.0.1";

pub fn cases() -> Vec<Case> {
    let cases =
        [case!(between_routed_pods).host_and_oldest(), case!(between_bridged_pods).host_only()];
    cases.map(|case| case.needs(Need::Tool("nft")).exclusive()).into()
}

fn between_routed_pods() -> Result<()> {
    only_what_leaves_the_node_is_shared(&Conflist::chained().dual_stack())
}

fn between_bridged_pods() -> Result<()> {
    let bridge = conflist::bridge(conflist::dual_stack_ipam());
    only_what_leaves_the_node_is_shared(&Conflist::new([bridge, conflist::weir()]))
}

fn only_what_leaves_the_node_is_shared(list: &Conflist) -> Result<()> {
    let (node, peer) = start(LINK)?;
    let [a, b] = [add(&node, list, Pod::new("a")?)?, add(&node, list, Pod::new("b")?)?];
    // What comes through the Service seems to come from the node, as with a NodePort.
    node.nft(&format!(
        "table ip services {{
            chain translate {{ type nat hook prerouting priority dstnat; ip daddr {SERVICE} dnat to {}; }}
            chain hide {{ type nat hook postrouting priority srcnat; ct status dnat masquerade; }}
        }}",
        b.v4()
    ))?;
    let mut host = Ns::clone(&node);
    host.addresses = vec!["198.19.0.1".parse()?];
    let (direct, service) = (Tcp::lasting(secs(60)), SERVICE.parse()?);

    let segments = a.ip_json("link show eth0")?[0]["gso_max_segs"].take();
    ensure!(segments == 65_535, "packets on the node are cut to {segments} segments");
    let charged = || {
        let members = pools(&node)?.into_iter().flat_map(|pool| pool.members);
        anyhow::Ok(members.map(|member| member.bytes).sum::<u64>())
    };
    let ways: [(&str, Tcp, Route<'_>); 5] = [
        ("to a pod", direct, a.to(&b)),
        ("to a pod over IPv6", direct, a.to_v6(&b)),
        ("through a Service", direct.through(service), a.to(&b)),
        ("to the node", direct, a.to(&host)),
        ("from the node", direct, host.to(&a)),
    ];
    for (what, tcp, route) in ways {
        route.reach()?;
        let before = charged()?;
        let connection = tcp.start(route)?;
        connection.wait_for_more(1_000_000).context(what)?;
        connection.stop()?;
        // A handshake's first packet cannot be told from one that leaves.
        let bytes = charged()? - before;
        ensure!(bytes < 2000, "{what}: {bytes} bytes were charged to the link");
    }
    let before = charged()?;
    Flood::new(2.0 * CAPACITY, millis(300)).run(a.to(&b))?;
    ensure!(charged()? - before < 2000, "one-way UDP to a pod was charged to the link");

    ensure_shared("to another machine", &[a.to(&peer)], &[1.0])?;
    let service = tcp().through(service);
    for (what, route) in [("in by a NodePort", peer.to(&b)), ("out by a NodePort", b.to(&peer))] {
        let tcp = if route.to.name() == b.ns.name() { service } else { service.fetched() };
        ensure_near(what, &[tcp.run(route)?.steady.goodput() * TCP_OVERHEAD / CAPACITY], &[1.0])?;
    }
    Ok(())
}
