//! Noticing a failure in each of the three ways, and choosing another link.

use weir_api::bond_status::{Datapath, Detection, LinkState, SwitchReason};
use weir_dataplane::bond::topic::TIMER_ADDRESS;
use weir_tests::{
    lan::{Lan, Nic, PEER_V4, PEER_V6, raw::RawSocket, uplink_config},
    prelude::*,
};

use super::tools::{Bonded, CARRIER_OUTAGE, OneWay, count_at_switch, link, mac, wait_for_carrier};

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_connection_outlives_every_link).host_and_newest(),
        case!(a_cut_costs_few_requests),
        case!(delays_keep_a_flapping_tap_from_flapping_the_pod).host_and_oldest(),
        case!(probes_find_a_dead_path_and_ignore_a_dead_target)
            .needs(Need::Tool("nft"))
            .host_and_oldest(),
        case!(the_kernel_fails_over_without_an_agent).needs(Need::Fentry),
        case!(a_silent_pod_recovers_without_an_agent).needs(Need::Fentry),
        case!(the_drivers_bonds_are_shown_and_switched).needs(Need::Bonding),
    ]
}

fn a_connection_outlives_every_link() -> Result<()> {
    let (node, lan) = (Node::start()?, Lan::new()?);
    let keys = json!({"egressRate": 8_000_000, "egressBurst": 80_000});
    let Bonded { mut pod, cables: [a, b], list } = Bonded::add(&node, &lan, Nic::Veth, keys)?;
    let before = node.bond(&pod)?;
    let tcp = Tcp::lasting(secs(170)).start(pod.to(&lan.peer))?;
    tcp.wait_for_more(100_000)?;

    a.cut()?;
    let switch = node.wait_until_active(&pod, &b)?.last_switch.context("no switch")?;
    ensure!((&switch.from, switch.reason) == (&a.name, SwitchReason::Carrier), "{switch:?}");
    tcp.wait_for_more(100_000)?;
    let metrics = node.metrics()?;
    for (cable, value) in [(&a, 0.0), (&b, 1.0)] {
        for name in ["weir_bond_link_up", "weir_bond_link_active"] {
            ensure!(metrics.of(&pod, name, &[("link", &cable.name)])? == value, "{name}");
        }
    }
    let failovers = metrics.of(&pod, "weir_bond_failovers_total", &[("reason", "carrier")])?;
    ensure!(failovers == before.failovers.carrier as f64 + 1.0);
    ensure!(
        metrics.of(&pod, "weir_pod_throttled_packets_total", &[("direction", "egress")])? > 0.0
    );
    let text = node.weirctl("bonds")?;
    ensure!(text.contains(&format!("{} -> {} (carrier)", a.name, b.name)), "{text}");
    let refusal = node.weirctl(&format!("failover {}", pod.full_name())).err().context("moved")?;
    ensure!(format!("{refusal:#}").contains("no standby can take over"), "{refusal:#}");

    b.cut()?;
    wait_for_carrier(&pod, false)?;
    ensure!(node.status()?.problems.concat().contains("every link is down"));
    a.mend()?;
    wait_for_carrier(&pod, true)?;
    tcp.wait_for_more(100_000)?;
    tcp.stop()?;

    node.del(&list, &mut pod)?;
    let returned = link(&node, &a.name)?;
    ensure!(returned["promiscuity"] == 0 && !returned["flags"].to_string().contains("ALLMULTI"));
    ensure!(!node.ip(&format!("maddress show dev {}", a.name))?.contains("static"));
    ensure!(node.weirctl_json("bonds")?["bonds"] == json!([]));
    Ok(())
}

/// The kernel reports a tap's carrier at most once a second, so cuts that follow each other
/// closely would each wait for most of one.
fn a_cut_costs_few_requests() -> Result<()> {
    let (node, lan) = (Node::new()?, Lan::new()?);
    let cables = lan.cables(&node, Nic::Tap)?;
    node.write_config(&uplink_config(&cables, json!({})))?;
    node.start_agent()?;
    let bonds = [
        Bonded::join(&node, &lan, Conflist::on_uplink("lan", 0), cables)?,
        Bonded::add(&node, &lan, Nic::Tap, json!({}))?,
        Bonded::add(&node, &lan, Nic::Veth, json!({}))?,
    ];
    for bonded in &bonds {
        let Bonded { pod, cables: [a, b], .. } = bonded;
        for (active, standby) in [(a, b), (b, a), (a, b)] {
            bonded.ensure_outage_within(CARRIER_OUTAGE, &lan, || active.cut())?;
            node.wait_until_active(pod, standby)?;
            active.mend()?;
            node.wait_for_link(pod, active, LinkState::Up)?;
        }
    }
    Ok(())
}

fn delays_keep_a_flapping_tap_from_flapping_the_pod() -> Result<()> {
    let (node, lan) = (Node::start()?, Lan::new()?);
    let with_primary = |keys| {
        let cables = lan.cables(&node, Nic::Tap)?;
        let list = Conflist::bonded(&cables).with(json!({"primary": cables[0].name})).with(keys);
        Bonded::join(&node, &lan, list, cables)
    };
    let Bonded { pod, cables: [a, b], .. } = with_primary(json!({"updelay": 600_000}))?;
    let before = node.bond(&pod)?;
    ensure!(before.detection.iter().any(|it| matches!(it, Detection::Poll | Detection::Tracing)));
    for _ in 0..3 {
        a.cut()?;
        node.wait_until_active(&pod, &b)?;
        a.mend()?;
    }
    let bond = node.wait_for_link(&pod, &a, LinkState::Waiting)?;
    ensure!(
        bond.active == Some(b.name.clone()) && bond.failovers.primary == before.failovers.primary
    );
    // No delay is worth an outage.
    b.cut()?;
    node.wait_until_active(&pod, &a)?;
    pod.to(&lan.peer).reach()?;

    let Bonded { pod, cables: [a, b], .. } = with_primary(json!({"downdelay": 600_000}))?;
    a.cut()?;
    ensure!(node.wait_for_link(&pod, &a, LinkState::Down)?.active == Some(a.name.clone()));
    // A link that is set down is no glitch.
    pod.ip(&format!("link set {} down", a.name))?;
    node.wait_until_active(&pod, &b)?;
    a.mend()?;
    pod.ip(&format!("link set {} up", a.name))?;
    let switch = node.wait_until_active(&pod, &a)?.last_switch.context("no switch")?;
    ensure!(switch.reason == SwitchReason::Primary, "{switch:?}");
    lan.peer.to(&pod).reach()
}

fn probes_find_a_dead_path_and_ignore_a_dead_target() -> Result<()> {
    let (node, lan) = (Node::new()?, Lan::new()?);
    let probing = |keys| conflist::with(json!({"arpInterval": 50}), keys);
    let bonds = [
        Bonded::on_uplink(&node, &lan, probing(json!({"arpIpTarget": [PEER_V4], "xdp": "on"})))?,
        Bonded::add(&node, &lan, Nic::Veth, probing(json!({"arpIpTarget": [PEER_V4]})))?,
        Bonded::add(
            &node,
            &lan,
            Nic::Veth,
            probing(json!({"nsIp6Target": [PEER_V6], "failOverMac": 2, "xdp": "on"})),
        )?,
        Bonded::add(
            &node,
            &lan,
            Nic::Macvlan,
            probing(json!({"nsIp6Target": [PEER_V6], "failOverMac": 1})),
        )?,
    ];
    for bonded in &bonds {
        let Bonded { pod, cables: [a, b], .. } = bonded;
        // A few rounds of 50 ms.
        bonded.ensure_outage_within(millis(750), &lan, || a.silence())?;
        let bond = node.wait_until_active(pod, b)?;
        ensure!(bond.failovers.probe == 1 && bond.links[0].state == LinkState::Waiting, "{bond:?}");
        a.unsilence()?;
        node.wait_for_link(pod, a, LinkState::Up)?;
        // The standby's probes have not drawn the pod's traffic.
        ensure!(OneWay::new(&lan.peer, pod, pod.v4())?.copies()? == 1);
    }

    lan.peer.ip("link set eth0 down")?;
    let port = &bonds[1].cables[1].port;
    count_at_switch(&lan, "probes", &format!("iifname {port} arp saddr ip 0.0.0.0"))?.reaches(8)?;
    for Bonded { pod, cables: [_, b], .. } in &bonds {
        let bond = node.bond(pod)?;
        ensure!(bond.failovers.probe == 1 && bond.active.as_ref() == Some(&b.name), "{bond:?}");
    }
    Ok(())
}

fn the_kernel_fails_over_without_an_agent() -> Result<()> {
    let (node, lan) = (Node::new()?, Lan::new()?);
    let bonds = [
        Bonded::on_uplink(&node, &lan, json!({}))?,
        Bonded::add(&node, &lan, Nic::Tap, json!({}))?,
    ];
    let counted =
        |bonded: &Bonded| node.wait_for_tracing(&bonded.pod).map(|it| it.failovers.carrier);
    let before = [counted(&bonds[0])?, counted(&bonds[1])?];
    node.kill_agent();
    for bonded in &bonds {
        let [a, b] = &bonded.cables;
        bonded.ensure_outage_within(CARRIER_OUTAGE, &lan, || a.cut())?;
        a.mend()?;
        bonded.ensure_outage_within(CARRIER_OUTAGE, &lan, || b.cut())?;
    }
    node.start_agent()?;
    ensure!([counted(&bonds[0])?, counted(&bonds[1])?] == before.map(|count| count + 2));
    Ok(())
}

/// The switch's port to a tap stays up when the tap loses carrier, as with a second switch behind it.
fn a_silent_pod_recovers_without_an_agent() -> Result<()> {
    let (node, lan) = (Node::new()?, Lan::new()?);
    let cables = lan.cables(&node, Nic::Tap)?;
    node.write_config(&uplink_config(&cables, json!({})))?;
    node.start_agent()?;
    let limited = Conflist::on_uplink("lan", 0).with(json!({"ingressRate": 1_000_000}));
    let bonds = [
        Bonded::join(&node, &lan, limited, cables)?,
        Bonded::add(&node, &lan, Nic::Tap, json!({"failOverMac": 1}))?,
    ];
    let mut paths = Vec::new();
    for Bonded { pod, .. } in &bonds {
        node.wait_for_tracing(pod)?;
        for address in [pod.v4(), pod.v6()] {
            let path = OneWay::new(&lan.peer, pod, address)?;
            path.wait_until_open()?;
            paths.push(path);
        }
        // The pod must not renew its entry for the peer, which would teach the switch.
        pod.ip("neighbour flush dev eth0")?;
    }
    // Nor may the peer ask again.
    for family in ["ipv4", "ipv6"] {
        lan.peer.sysctl(&format!("{family}/neigh/eth0/delay_first_probe_time"), "600")?;
    }
    let heard = RawSocket::open(&bonds[0].pod, "eth0")?;
    node.kill_agent();
    // A few ticks with nothing to announce.
    std::thread::sleep(secs(1));
    bonds.iter().try_for_each(|bonded| bonded.cables[0].cut())?;
    for path in &paths {
        while path.has_arrived() {}
        path.wait_until_open()?;
    }
    ensure!(
        heard.take().iter().all(|frame| frame.get(38..42) != Some(&TIMER_ADDRESS)),
        "a tick reached the pod"
    );

    // The pod's interface still has the first link's MAC, which its answers must not give away.
    let Bonded { pod, cables: [_, b], .. } = &bonds[1];
    lan.peer.ip("neighbour flush dev eth0")?;
    for address in [pod.v4(), pod.v6()] {
        lan.peer.to_address(pod, address).reach()?;
        let entry = lan.peer.ip(&format!("neighbour show {address}"))?;
        ensure!(entry.contains(&mac(pod, &b.name)?.to_string()), "{entry}");
    }
    Ok(())
}

fn the_drivers_bonds_are_shown_and_switched() -> Result<()> {
    let (node, lan) = (Node::start()?, Lan::new()?);
    let Bonded { pod, cables: [_, b], .. } =
        Bonded::add(&node, &lan, Nic::Veth, json!({"datapath": "kernel"}))?;
    node.weirctl(&format!("failover {}", pod.full_name()))?;
    let bond = node.bond(&pod)?;
    ensure!((bond.datapath, &*bond.mode) == (Datapath::Kernel, "active-backup"), "{bond:?}");
    ensure!(bond.active == Some(b.name.clone()) && bond.links[1].active, "{bond:?}");
    ensure!(link(&pod, "eth0")?["linkinfo"]["info_data"]["active_slave"] == b.name);
    Ok(())
}
