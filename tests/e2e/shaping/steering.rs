//! TCP into an ingress limit, which Weir slows by its receive window.

use std::time::Instant;

use weir_api::status::Traffic;
use weir_tests::{
    prelude::*,
    traffic::{Dialect, Route, Windows},
};

const LIMIT: &str = "4M";
const BITS: f64 = 4e6;
/// More than any steered window at this limit, and less than Linux's first one.
const SMALL_WINDOW: u32 = 50_000;

pub fn cases() -> Vec<Case> {
    vec![
        case!(transfers_lose_nothing_whichever_end_opens_them),
        case!(checksums_hold_with_offloads_on_and_off),
        case!(a_service_with_strict_conntrack_finds_nothing_invalid).host_and_newest(),
        case!(a_pod_with_no_host_end_is_steered_in_the_pod).needs(Need::Tcx),
        case!(signed_connections_are_left_alone).needs(Need::Tcp(Dialect::Signed)).host_only(),
        case!(multipath_connections_are_left_alone)
            .needs(Need::Tcp(Dialect::Multipath))
            .host_only(),
        case!(data_goes_both_ways_on_one_connection).host_only(),
        case!(a_connection_older_than_the_limit_is_left_to_the_queue).host_only(),
        case!(a_full_table_harms_neither_its_own_pod_nor_another).host_only(),
        case!(a_connection_outlives_whatever_steered_it).host_only(),
        case!(the_node_or_the_pod_turns_it_off).host_only(),
    ]
}

fn limited(node: &Node, pod: Pod) -> Result<Pod> {
    let mut pod = pod.ingress(LIMIT);
    node.add_and_check(&Conflist::chained().dual_stack(), &mut pod)?;
    Ok(pod)
}

fn ingress(node: &Node, pod: &Pod) -> Result<Traffic> {
    Ok(node.attachment(pod)?.ingress.traffic)
}

fn tcp() -> Tcp {
    Tcp::lasting(secs(1))
}

fn run_held(tcp: Tcp, route: Route<'_>) -> Result<()> {
    route.reach()?;
    let started = Instant::now();
    let received = tcp.run(route)?.received;
    let outer_load = received.bytes as f64 * 8.0 / started.elapsed().as_secs_f64() / BITS;
    ensure!(received.mean() >= least_load() * BITS && outer_load < 1.05, "{tcp:?}: {received:?}");
    Ok(())
}

/// Runs `tcp`, which must be held to the limit, and must see no window move back.
fn transfer(tcp: Tcp, route: Route<'_>) -> Result<Windows> {
    let watch = Windows::watch(route)?;
    run_held(tcp, route)?;
    let windows = watch.stop()?;
    ensure!(windows.acks > 0 && windows.retreats == 0, "{tcp:?}: {windows:?}");
    Ok(windows)
}

fn ensure_steered(node: &Node, pod: &Pod, tcp: Tcp, route: Route<'_>) -> Result<()> {
    let before = ingress(node, pod)?;
    let windows = transfer(tcp, route)?;
    let after = ingress(node, pod)?;
    ensure!(windows.largest < SMALL_WINDOW, "{tcp:?}: {windows:?}");
    ensure!(after.steered_packets > before.steered_packets, "{tcp:?}: {after:?}");
    ensure!(lost(&after) == lost(&before), "{tcp:?}: {after:?}");
    Ok(())
}

/// A copy of what is still queued is no loss.
pub fn lost(traffic: &Traffic) -> u64 {
    traffic.dropped_packets.total() - traffic.dropped_packets.duplicate
}

fn ensure_not_steered(node: &Node, pod: &Pod, tcp: Tcp, route: Route<'_>) -> Result<()> {
    let before = ingress(node, pod)?.steered_packets;
    let windows = transfer(tcp, route)?;
    ensure!(windows.largest > SMALL_WINDOW, "{tcp:?}: {windows:?}");
    ensure!(ingress(node, pod)?.steered_packets == before, "{tcp:?} was steered");
    Ok(())
}

fn transfers_lose_nothing_whichever_end_opens_them() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    let pod = limited(&node, Pod::new("web")?)?;
    let bbr = tcp().congestion(Congestion::Bbr);
    for (tcp, route) in [
        (tcp().flows(4), peer.to(&pod)),
        (bbr.fetched(), peer.to(&pod)),
        (bbr.flows(4), peer.to_v6(&pod)),
        (tcp().fetched(), peer.to_v6(&pod)),
    ] {
        ensure_steered(&node, &pod, tcp, route)?;
    }
    let counted = ingress(&node, &pod)?.steered_packets as f64;
    ensure!(node.metrics()?.of(&pod, "weir_pod_steered_packets_total", &[])? >= counted);
    Ok(())
}

fn checksums_hold_with_offloads_on_and_off() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    let pod = limited(&node, Pod::new("web")?)?;
    // The node fills in what the pod left to its NIC, and the peer checks every sum.
    node.run("ethtool", "-K peer0 tx off")?;
    peer.run("ethtool", "-K eth0 rx off")?;
    for (offloads, route) in
        [("on", peer.to(&pod)), ("off", peer.to(&pod)), ("off", peer.to_v6(&pod))]
    {
        pod.run("ethtool", &format!("-K eth0 tx {offloads} tso {offloads} gro {offloads}"))?;
        ensure_steered(&node, &pod, tcp(), route).context(offloads)?;
    }
    let errors = peer.run("nstat", "-asz TcpInCsumErrors")?;
    ensure!(errors.split_whitespace().nth(2) == Some("0"), "{errors}");
    Ok(())
}

fn a_service_with_strict_conntrack_finds_nothing_invalid() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    let pod = limited(&node, Pod::new("web")?)?;
    let (to_pod, to_peer) = ("198.19.200.1", "198.19.200.2");
    node.nft(&format!(
        "table ip services {{
            chain translate {{
                type nat hook prerouting priority dstnat
                ip daddr {to_pod} dnat to {}
                ip daddr {to_peer} dnat to {}
            }}
            chain hide {{ type nat hook postrouting priority srcnat; ct status dnat masquerade; }}
            chain strict {{
                type filter hook forward priority 0
                ct state invalid counter drop
            }}
        }}",
        pod.v4(),
        peer.v4()
    ))?;
    node.sysctl("netfilter/nf_conntrack_tcp_be_liberal", "0")?;
    let (watch, tcp) = (Windows::watch(peer.to(&pod))?, Tcp::lasting(secs(150)));
    let connections = [
        tcp.through(to_pod.parse()?).start(peer.to(&pod))?,
        tcp.fetched().through(to_peer.parse()?).start(peer.to(&pod))?,
    ];
    connections.iter().try_for_each(|connection| connection.wait_for_more(200_000))?;
    let rules = node.nft("list chain ip services strict")?;
    ensure!(rules.contains("packets 0 "), "{rules}");
    let (windows, traffic) = (watch.stop()?, ingress(&node, &pod)?);
    ensure!(windows.largest < SMALL_WINDOW && windows.retreats == 0, "{windows:?}");
    ensure!(traffic.steered_packets > 0 && lost(&traffic) == 0, "{traffic:?}");
    Ok(())
}

fn a_pod_with_no_host_end_is_steered_in_the_pod() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    let range = json!({"subnet": "198.19.0.0/24", "rangeStart": "198.19.0.9"});
    let ipam = json!({"type": "host-local", "ranges": [[range]]});
    let mut pod = Pod::new("web")?.ingress(LIMIT);
    node.add_and_check(
        &Conflist::new([conflist::macvlan("peer0", ipam), conflist::weir()]),
        &mut pod,
    )?;
    ensure_steered(&node, &pod, tcp().flows(2), peer.to(&pod))
}

fn is_left_alone(dialect: Dialect) -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    let pod = limited(&node, Pod::new("web")?)?;
    let tcp = Tcp::lasting(secs(2)).dialect(dialect);
    for tcp in [tcp, tcp.fetched()] {
        run_held(tcp, peer.to(&pod))?;
    }
    let traffic = ingress(&node, &pod)?;
    ensure!(traffic.throttled_packets > 0 && traffic.steered_packets == 0, "{traffic:?}");
    Ok(())
}

fn signed_connections_are_left_alone() -> Result<()> {
    is_left_alone(Dialect::Signed)
}

fn multipath_connections_are_left_alone() -> Result<()> {
    is_left_alone(Dialect::Multipath)
}

fn data_goes_both_ways_on_one_connection() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    let pod = limited(&node, Pod::new("web")?.egress(LIMIT))?;
    peer.to(&pod).reach()?;
    let watch = Windows::watch(peer.to(&pod))?;
    for running in Tcp::lasting(secs(2)).start_duplex(peer.to(&pod))? {
        let received = running.wait()?.received;
        ensure!(received.mean() >= least_load() * BITS, "{received:?}");
    }
    let (windows, traffic) = (watch.stop()?, ingress(&node, &pod)?);
    ensure!(windows.acks > 0 && windows.retreats == 0, "{windows:?}");
    ensure!(traffic.steered_packets > 0 && lost(&traffic) == 0, "{traffic:?}");
    Ok(())
}

fn a_connection_older_than_the_limit_is_left_to_the_queue() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    // So that it is not a flood before it has a limit.
    peer.tc("qdisc add dev eth0 root tbf rate 20mbit burst 20k latency 20ms")?;
    let mut pod = Pod::new("web")?;
    node.add(&Conflist::chained(), &mut pod)?;
    let watch = Windows::watch(peer.to(&pod))?;
    let old = Tcp::lasting(secs(150)).start(peer.to(&pod))?;
    old.wait_for_more(100_000)?;
    node.weirctl(&format!("set default/web --ingress {LIMIT}"))?;
    old.wait_for_more(500_000)?;
    let traffic = ingress(&node, &pod)?;
    ensure!(traffic.throttled_packets > 0 && traffic.steered_packets == 0, "{traffic:?}");

    let before = old.received();
    let new = Tcp::lasting(secs(4)).run(peer.to(&pod))?.received.bytes as f64;
    let share = new / (new + (old.received() - before) as f64);
    ensure!((0.2..0.8).contains(&share), "a new connection gets {share:.2} beside it");
    let windows = watch.stop()?;
    ensure!(windows.retreats == 0 && ingress(&node, &pod)?.steered_packets > 0, "{windows:?}");
    old.stop().map(drop)
}

fn a_full_table_harms_neither_its_own_pod_nor_another() -> Result<()> {
    const CROWD: usize = 700;
    weir_tests::sandbox::allow_many_files()?;
    let node = Node::start()?;
    let (crowd, peer) = (node.peer()?, node.peer()?);
    let mut busy = Pod::new("busy")?.ingress("60M");
    node.add(&Conflist::chained(), &mut busy)?;
    let pod = limited(&node, Pod::new("web")?)?;
    let watch = Windows::watch(crowd.to(&busy))?;
    let running = Tcp::lasting(secs(150)).flows(CROWD).start(crowd.to(&busy))?;
    ensure_steered(&node, &pod, tcp().flows(2), peer.to(&pod))?;
    running.wait_for_more(30_000_000)?;
    let (report, windows) = (running.stop()?, watch.stop()?);
    ensure!(windows.retreats == 0, "{windows:?}");
    ensure!(windows.largest > SMALL_WINDOW, "the table held all of them: {windows:?}");
    let served = report.flow_bytes.iter().filter(|&&bytes| bytes > 0).count();
    ensure!(served >= CROWD * 9 / 10, "only {served} connections got any data");
    Ok(())
}

fn a_connection_outlives_whatever_steered_it() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    // Without the limit, it must not take the whole machine.
    peer.tc("qdisc add dev eth0 root tbf rate 40mbit burst 40k latency 20ms")?;
    let list = Conflist::chained();
    type Way<'a> = &'a dyn Fn(&Pod) -> Result<()>;
    let ways: [Way<'_>; 4] = [
        &|pod| {
            node.weirctl(&format!("set {} --ingress unlimited", pod.full_name()))?;
            Ok(())
        },
        &|_| node.weirctl("bypass on").map(drop),
        &|pod| {
            let config = weir_tests::cni::plugin_config(&list, &list.plugins[1], pod, None);
            Ok(node.call("DEL", &config, pod).run().map(drop)?)
        },
        &|_| node.uninstall(),
    ];
    for (way, end_it) in ways.into_iter().enumerate() {
        let mut pod = Pod::numbered()?.ingress(LIMIT);
        node.add(&list, &mut pod)?;
        let watch = Windows::watch(peer.to(&pod))?;
        let running = Tcp::lasting(secs(150)).start(peer.to(&pod))?;
        running.wait_for_more(100_000)?;
        ensure!(ingress(&node, &pod)?.steered_packets > 0, "way {way}");
        end_it(&pod)?;
        eventually("the connection passes its old limit", || {
            let (before, started) = (running.received(), Instant::now());
            running.wait_for_more(500_000)?;
            let bits = (running.received() - before) as f64 * 8.0;
            ensure!(bits / started.elapsed().as_secs_f64() > 2.0 * BITS, "way {way}");
            Ok(())
        })?;
        // A window that has gone out whole must not be taken back when the limit returns.
        match way {
            0 => drop(node.weirctl(&format!("unset {}", pod.full_name()))?),
            1 => drop(node.weirctl("bypass off")?),
            _ => {}
        }
        running.wait_for_more(300_000)?;
        running.stop()?;
        let windows = watch.stop()?;
        ensure!(windows.retreats == 0 && windows.largest > SMALL_WINDOW, "way {way}: {windows:?}");
    }
    Ok(())
}

fn the_node_or_the_pod_turns_it_off() -> Result<()> {
    let node = Node::new()?;
    node.write_config("steerWindows: false")?;
    node.start_agent()?;
    let peer = node.peer()?;
    let pod = limited(&node, Pod::new("web")?)?;
    let refusing = limited(&node, Pod::new("other")?.annotation("weir/steer-windows", "false"))?;
    ensure_not_steered(&node, &pod, Tcp::lasting(secs(2)), peer.to(&pod))?;

    node.write_config("{}")?;
    eventually("the change applies", || {
        Tcp::lasting(millis(50)).run(peer.to(&pod))?;
        ensure!(ingress(&node, &pod)?.steered_packets > 0);
        Ok(())
    })?;
    ensure_steered(&node, &pod, tcp(), peer.to(&pod))?;
    ensure_not_steered(&node, &refusing, Tcp::lasting(secs(2)), peer.to(&refusing))
}
