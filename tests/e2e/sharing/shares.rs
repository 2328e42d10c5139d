//! Who gets how much.

use std::thread;

use weir_api::{pool_status::PoolType, status::Pacer};
use weir_tests::{
    lan::{Lan, Nic, uplink_config},
    prelude::*,
    slow_link::{TCP_OVERHEAD, UDP_OVERHEAD},
};

use super::{CAPACITY, LINK, add, ensure_near, ensure_shared, parts, pod, pools, start};

pub fn cases() -> Vec<Case> {
    vec![
        case!(classes_and_guarantees_divide_the_link_with_or_without_the_agent)
            .host_and_newest()
            .exclusive(),
        case!(a_budget_holds_a_namespace_and_spares_exempt_subnets).host_and_newest().exclusive(),
        case!(the_host_comes_first_but_pods_keep_their_guarantees).host_only().exclusive(),
        case!(pods_on_a_macvlan_of_the_link_share_it).host_only().exclusive(),
        case!(an_uplinks_pool_holds_across_a_failover).host_and_oldest().exclusive(),
    ]
}

fn classes_and_guarantees_divide_the_link_with_or_without_the_agent() -> Result<()> {
    let (node, peer) = start(LINK)?;
    let high =
        add(&node, &Conflist::chained(), Pod::new("high")?.annotation("weir/class", "high"))?;
    let [a, b] = [pod(&node, "a")?, pod(&node, "b")?];
    let out = [high.to(&peer), a.to(&peer), b.to_v6(&peer)];
    ensure_shared("by class", &out, &[0.8, 0.1, 0.1])?;

    node.weirctl("set default/high --class normal --egress 2M")?;
    node.weirctl("set default/a --egress-guarantee 4M --ingress-guarantee 4M")?;
    ensure_shared("a limit and a guarantee", &out, &[0.2, 0.6, 0.2])?;
    let inward = [peer.to(&high), peer.to(&a), peer.to_v6(&b)];
    ensure_shared("ingress", &inward, &[0.2, 0.6, 0.2])?;
    ensure!(node.attachment(&a)?.ingress.traffic.steered_packets > 0, "it was slowed by loss");

    let pacer = node.status()?.pacer;
    node.kill_agent();
    if pacer == Pacer::Fq {
        ensure_shared("alone, with no agent", &out[2..], &[1.0])?;
        return ensure_shared("with no agent", &out[1..], &[0.7, 0.3]);
    }
    // `htb` has the rates of when the agent died, and the programs soon stop using it.
    thread::sleep(secs(2));
    let alone = parts(&out[2..])?[0];
    ensure!((0.5..1.3).contains(&alone), "with no agent, a lone pod gets {alone}");
    let lumpy = Tcp::lasting(secs(4)).run_over(&out[1..])?.steady.flow_goodputs;
    let both: Vec<_> = lumpy.iter().map(|goodput| goodput / CAPACITY).collect();
    println!("with no agent: {alone:.3}, and then {both:.3?}");
    ensure!(both.iter().sum::<f64>() < 1.4 && both[1] > 0.1, "with no agent: {both:?}");
    // A policed pod keeps its share for 0.6 s, in case its sender is waiting out a timeout.
    thread::sleep(millis(700));
    ensure_shared("a limit, with no agent", &out[..1], &[0.2])?;
    node.start_agent()?;
    ensure_shared("with the agent back", &out[1..], &[0.7, 0.3])
}

fn a_budget_holds_a_namespace_and_spares_exempt_subnets() -> Result<()> {
    let limits = "limits: {perNamespace: {egress: 3M, ingress: 3M}, excludeNamespaces: [default]}";
    let (node, peer) = start(&format!("{LINK}\n{limits}\nunshapedSubnets: ['fd00:19::/32']"))?;
    let list = Conflist::chained().dual_stack();
    let member = |name| add(&node, &list, Pod::new(name)?.in_namespace("team"));
    let (a, b, other) = (member("a")?, member("b")?, pod(&node, "other")?);
    ensure_shared("egress", &[a.to(&peer), b.to(&peer), other.to(&peer)], &[0.15, 0.15, 0.7])?;
    ensure_shared("ingress", &[peer.to(&a), peer.to(&b)], &[0.15, 0.15])?;
    ensure_shared("exempt, on the link", &[a.to_v6(&peer), other.to(&peer)], &[0.5, 0.5])?;
    ensure_shared("on the node, in the budget", &[a.to(&other)], &[0.3])
}

fn the_host_comes_first_but_pods_keep_their_guarantees() -> Result<()> {
    let (node, peer) = start(LINK)?;
    let [a, b] = [pod(&node, "a")?, pod(&node, "b")?];
    node.weirctl("set default/a --egress-guarantee 2M")?;
    for (host, ideal) in [(0.4, [0.4, 0.2]), (3.0, [0.24, 0.04])] {
        let flood = Flood::new(host * CAPACITY / UDP_OVERHEAD, secs(10)).start(node.to(&peer))?;
        ensure_shared(&format!("the host sends {host}"), &[a.to(&peer), b.to(&peer)], &ideal)?;
        let report = flood.stop()?;
        ensure!(report.received.mean() > 0.9 * report.offered, "the host was held: {report:?}");
    }
    Ok(())
}

fn pods_on_a_macvlan_of_the_link_share_it() -> Result<()> {
    let (node, peer) = start(LINK)?;
    let range = json!({"subnet": "198.19.0.0/24", "rangeStart": "198.19.0.10"});
    let on = |parent| {
        let ipam = json!({"type": "host-local", "ranges": [[range]]});
        Conflist::new([conflist::macvlan(parent, ipam), conflist::weir()]).named("lan")
    };
    let (direct, routed) = (add(&node, &on("peer0"), Pod::new("direct")?)?, pod(&node, "routed")?);
    ensure_shared("egress", &[direct.to(&peer), routed.to(&peer)], &[0.5, 0.5])?;
    ensure_shared("ingress", &[peer.to(&direct), peer.to(&routed)], &[0.5, 0.5])?;

    node.peer()?;
    let elsewhere = add(&node, &on("peer1"), Pod::new("elsewhere")?)?;
    ensure!(node.attachment(&elsewhere)?.egress.share.is_none(), "it is on another link");
    ensure!(!elsewhere.has_pacer(None)?, "a pod in no pool has a pacer");
    Ok(())
}

fn an_uplinks_pool_holds_across_a_failover() -> Result<()> {
    let (node, lan) = (Node::new()?, Lan::new()?);
    let cables = lan.cables(&node, Nic::Veth)?;
    let keys = json!({"primary": cables[0].name, "egress": "10M", "ingress": "10M"});
    node.write_config(&uplink_config(&cables, keys))?;
    node.start_agent()?;
    let list = Conflist::on_uplink("lan", 0);
    let [a, b] = [add(&node, &list, Pod::new("a")?)?, add(&node, &list, Pod::new("b")?)?];
    node.weirctl("set default/a --egress-guarantee 4M --ingress-guarantee 4M")?;
    node.wait_until_active(&a, &cables[0])?;
    let out = [a.to(&lan.peer), b.to(&lan.peer)];
    out.iter().try_for_each(|route| route.reach())?;

    // Long enough that the cut falls within it, and that one timeout of TCP's is a small part.
    let across = Tcp::lasting(secs(5)).warm_up(millis(500)).start_over(&out)?;
    across.wait_for_more(700_000)?;
    cables[0].cut()?;
    let goodputs = across.wait()?.steady.flow_goodputs;
    let parts: Vec<_> = goodputs.iter().map(|it| it * TCP_OVERHEAD / CAPACITY).collect();
    ensure_near("across the cut", &parts, &[0.7, 0.3])?;
    node.wait_until_active(&a, &cables[1])?;
    ensure_shared("ingress on the other link", &[lan.peer.to(&a), lan.peer.to(&b)], &[0.7, 0.3])?;

    let between = super::parts(&[a.to(&b)])?[0];
    ensure!(between > 1.5, "between two pods of the uplink: {between}");
    for pool in pools(&node)? {
        ensure!(pool.r#type == PoolType::Uplink && pool.members.len() == 2, "{pool:?}");
        let of_members: u64 = pool.members.iter().map(|member| member.bytes).sum();
        ensure!((0.8..1.2).contains(&(pool.bytes as f64 / of_members as f64)), "{pool:?}");
    }
    Ok(())
}
