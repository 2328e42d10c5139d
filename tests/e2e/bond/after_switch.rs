//! What the network sees of a bond: addresses, announcements, groups, and each
//! frame once.

use std::{net::IpAddr, thread, time::Duration};

use weir_dataplane::bond::GRACE_NANOS;
use weir_tests::{
    harness::is_emulated,
    lan::{Lan, Nic},
    prelude::*,
};

use super::tools::{BROADCAST, Bonded, OneWay, count_at_switch, link, mac};

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(no_frame_reaches_the_pod_twice),
        case!(a_planned_switch_loses_nothing_under_any_mac_policy).needs(Need::Tool("nft")),
        case!(a_silent_pod_keeps_its_neighbours_and_groups).needs(Need::Tool("nft")),
        case!(vlans_on_a_bond_are_announced_with_their_tag).needs(Need::Vlan),
    ];
    cases.map(Case::host_and_oldest).into()
}

fn no_frame_reaches_the_pod_twice() -> Result<()> {
    let (node, lan) = (Node::new()?, Lan::new()?);
    // A switch that forgets at once sends every frame to every port.
    lan.switch.ip("link set br0 type bridge ageing_time 0")?;
    let bonds = [
        (Bonded::on_uplink(&node, &lan, json!({}))?, 1),
        (Bonded::add(&node, &lan, Nic::Veth, json!({}))?, 1),
        (Bonded::add(&node, &lan, Nic::Veth, json!({"xdp": "on"}))?, 1),
        (Bonded::add(&node, &lan, Nic::Veth, json!({"allSlavesActive": 1, "xdp": "on"}))?, 2),
    ];
    // For so long after a switch, the old link still takes unicast.
    thread::sleep(Duration::from_nanos(GRACE_NANOS));
    for (Bonded { pod, .. }, expected) in &bonds {
        // A frame that came during ADD may have been dropped already.
        let dropped =
            || node.metrics()?.of(pod, "weir_bond_dropped_packets_total", &[("reason", "standby")]);
        let before = dropped()?;
        for address in [pod.v4(), pod.v6(), BROADCAST.parse()?] {
            let path = OneWay::new(&lan.peer, pod, address)?;
            for _ in 0..2 {
                let copies = path.copies()?;
                ensure!(copies == *expected, "{} got {copies} copies at {address}", pod.name);
            }
        }
        // Its own stack loops a broadcast back once; the standby must not again.
        ensure!(OneWay::new(pod, pod, BROADCAST.parse()?)?.copies()? == 1);
        let standby = dropped()? - before;
        ensure!((standby > 0.0) == (*expected == 1), "{standby} dropped");
    }
    for ((Bonded { pod, cables, .. }, _), has_xdp) in bonds[1..3].iter().zip([false, true]) {
        ensure!(link(pod, &cables[1].name)?.get("xdp").is_some() == has_xdp);
        ensure!(node.bond(pod)?.links[1].xdp == has_xdp);
    }
    Ok(())
}

fn a_planned_switch_loses_nothing_under_any_mac_policy() -> Result<()> {
    let (node, lan) = (Node::start()?, Lan::new()?);
    for policy in 0..3 {
        let Bonded { pod, cables: [a, b], .. } =
            Bonded::add(&node, &lan, Nic::Veth, json!({"failOverMac": policy}))?;
        let macs = || anyhow::Ok([mac(&pod, "eth0")?, mac(&pod, &a.name)?, mac(&pod, &b.name)?]);
        let [own, of_a, of_b] = macs()?;
        if policy == 1 {
            // As an SR-IOV NIC that checks for spoofing.
            let rules = [(&a.port, of_a), (&b.port, of_b)].map(|(port, mac)| {
                format!(
                    "iifname {port} ether saddr != {mac} drop;
                     oifname {port} ether daddr & 01:00:00:00:00:00 == 00:00:00:00:00:00 ether daddr != {mac} drop;"
                )
            });
            let chain = format!("type filter hook forward priority 0; {}", rules.concat());
            lan.switch.nft(&format!("table bridge vf {{ chain c {{ {chain} }}; }}"))?;
        }
        let packets = Numbered::every(millis(if is_emulated() { 10 } else { 1 }));
        let streams = [packets.start(pod.to(&lan.peer))?, packets.start(lan.peer.to(&pod))?];
        for _ in 0..3 {
            streams.iter().try_for_each(|stream| stream.wait_for_more(20))?;
            node.weirctl(&format!("failover {}", pod.full_name()))?;
        }
        let expected = [[own, own, own], [of_b, of_a, of_b], [own, of_b, own]][policy];
        ensure!(macs()? == expected, "failOverMac {policy}: {:?}", macs()?);
        for stream in streams {
            stream.wait_for_more(20)?;
            let report = stream.stop()?;
            ensure!(report.is_complete(), "failOverMac {policy}: {report:?}");
        }
        b.cut()?;
        node.wait_until_active(&pod, &a)?;
        OneWay::new(&lan.peer, &pod, pod.v4())?.wait_until_open()?;
        pod.to_v6(&lan.peer).reach()?;
    }
    Ok(())
}

/// Waits until the peer's entry for `address`, which it does not renew by
/// itself while it sends nothing, holds the MAC of the pod's `interface`.
fn wait_until_known(lan: &Lan, pod: &Pod, interface: &str, address: IpAddr) -> Result<()> {
    eventually(&format!("the peer knows where {address} is"), || {
        let entry = lan.peer.ip(&format!("neighbour show {address}"))?;
        ensure!(entry.contains(&mac(pod, interface)?.to_string()), "{entry}");
        Ok(())
    })
}

fn a_silent_pod_keeps_its_neighbours_and_groups() -> Result<()> {
    let (node, lan) = (Node::start()?, Lan::new()?);
    let keys = json!({"failOverMac": 1, "numGratArp": 3});
    let Bonded { pod, cables: [a, b], .. } = Bonded::add(&node, &lan, Nic::Macvlan, keys)?;
    pod.ip_batch("address add 198.18.1.9/21 dev eth0\naddress add fd00:18::109/64 dev eth0 nodad")?;
    let addresses = [pod.v4(), pod.v6(), "198.18.1.9".parse()?, "fd00:18::109".parse()?];
    let groups =
        ["239.1.2.3", "ff15::1234"].map(|group| OneWay::new(&lan.peer, &pod, group.parse()?));
    let groups = groups.into_iter().collect::<Result<Vec<_>>>()?;
    for address in addresses {
        OneWay::new(&lan.peer, &pod, address)?.wait_until_open()?;
    }
    let on_b = |table, rule| count_at_switch(&lan, table, &format!("iifname {} {rule}", b.port));
    let announced = on_b("announcements", "arp saddr ip 198.18.1.9 arp daddr ip 198.18.1.9")?;
    let reports =
        [on_b("igmp_reports", "ip protocol igmp")?, on_b("mld_reports", "ip6 daddr ff02::16")?];

    a.cut()?;
    node.wait_until_active(&pod, &b)?;
    eventually("the bond has its member's address", || {
        ensure!(mac(&pod, "eth0")? == mac(&pod, &b.name)?);
        Ok(())
    })?;
    addresses.into_iter().try_for_each(|address| wait_until_known(&lan, &pod, "eth0", address))?;
    announced.reaches(3)?;
    reports.iter().try_for_each(|tally| tally.reaches(1))?;
    for group in &groups {
        group.wait_until_open()?;
        ensure!(group.copies()? == 1);
    }
    lan.peer.ip("neighbour flush dev eth0")?;
    ensure!(OneWay::new(&lan.peer, &pod, addresses[3])?.copies()? == 1);
    Ok(())
}

fn vlans_on_a_bond_are_announced_with_their_tag() -> Result<()> {
    let (node, lan) = (Node::start()?, Lan::new()?);
    let Bonded { pod, cables: [a, b], .. } =
        Bonded::add(&node, &lan, Nic::Veth, json!({"failOverMac": 1}))?;
    for (ns, host) in [(&lan.peer, 1), (&pod.ns, 2)] {
        ns.ip_batch(&format!(
            "link add v7 link eth0 up type vlan id 7
             address add 198.19.7.{host}/24 dev v7
             address add fd00:19:7::{host}/64 dev v7 nodad"
        ))?;
    }
    let addresses: [IpAddr; 2] = ["198.19.7.2".parse()?, "fd00:19:7::2".parse()?];
    addresses.iter().try_for_each(|address| lan.peer.to_address(&pod, *address).reach())?;
    eventually("the standby takes the VLAN's frames", || {
        ensure!(link(&pod, &b.name)?["promiscuity"] == 1);
        Ok(())
    })?;
    a.cut()?;
    node.wait_until_active(&pod, &b)?;
    for address in addresses {
        wait_until_known(&lan, &pod, &b.name, address)?;
        lan.peer.to_address(&pod, address).reach()?;
    }
    Ok(())
}
