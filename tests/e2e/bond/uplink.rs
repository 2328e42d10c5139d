//! Many pods on the host's links.

use weir_api::bond_status::LinkState;
use weir_tests::{
    lan::{Lan, Nic, uplink_config},
    prelude::*,
};

use super::tools::{
    BROADCAST, Bonded, OneWay, add_pod, count_at_switch, link, mac, send_frame, wait_for_carrier,
};

pub fn cases() -> Vec<Case> {
    vec![
        case!(pods_stay_on_their_vlan_and_under_their_address)
            .host_and_oldest()
            .needs(Need::Tool("nft")),
        case!(the_host_keeps_its_traffic_and_gets_its_links_back).host_and_oldest(),
        case!(the_hosts_own_vlan_still_hears_broadcasts).host_and_oldest().needs(Need::Vlan),
    ]
}

fn pods_stay_on_their_vlan_and_under_their_address() -> Result<()> {
    let (node, lan) = (Node::new()?, Lan::new()?);
    let ([a, b], single) = (lan.cables(&node, Nic::Veth)?, lan.cable(&node, Nic::Veth)?);
    node.ip(&format!("link property add dev {} altname a-name-longer-than-ifnamsiz", a.name))?;
    let links = json!(["a-name-longer-than-ifnamsiz", mac(&node, &b.name)?]);
    let uplinks =
        json!({"lan": {"links": links, "primary": a.name}, "far": {"links": [single.name]}});
    node.write_config(&json!({"uplinks": uplinks}).to_string())?;
    node.start_agent()?;
    let add = |name, uplink, vlan| add_pod(&node, &Conflist::on_uplink(uplink, vlan), name);
    let (red, near, far) =
        (add("red", "lan", 10)?, add("near", "lan", 10)?, add("far", "far", 10)?);
    let (blue, plain) = (add("blue", "lan", 20)?, add("plain", "lan", 0)?);
    node.wait_until_active(&red, &a)?;

    let tagged =
        count_at_switch(&lan, "tagged", &format!("ether saddr {} vlan id 10", mac(&red, "eth0")?))?;
    red.to(&near).reach()?;
    red.to_v6(&far).reach()?;
    plain.to(&lan.peer).reach()?;
    tagged.reaches(1)?;
    for (from, to) in [(&red, &near), (&red, &far), (&far, &red), (&far, &near)] {
        ensure!(OneWay::new(from, to, BROADCAST.parse()?)?.copies()? == 1);
    }
    // Not even a pod that knows the other's MAC gets across.
    for (from, to) in [(&red, &blue), (&far, &blue), (&red, &plain), (&plain, &red)] {
        from.ip(&format!("neighbour replace {} lladdr {} dev eth0", to.v4(), mac(to, "eth0")?))?;
        for address in [to.v4(), BROADCAST.parse()?] {
            let path = OneWay::new(from, to, address)?;
            path.send()?;
            ensure!(!path.has_arrived(), "{} reached {} at {address}", from.name, to.name);
        }
    }

    let (own, other, experimental) = (mac(&plain, "eth0")?.0, mac(&red, "eth0")?.0, [0x88, 0xb5]);
    let (everyone, switch) = ([0xff; 6], [1, 0x80, 0xc2, 0, 0, 0]);
    let escaped =
        count_at_switch(&lan, "escaped", "ether daddr { 01:00:5e:00:00:77, 01:80:c2:00:00:00 }")?;
    let group = [1, 0, 0x5e, 0, 0, 0x77];
    send_frame(&plain, &[&group, &own, &[0x81, 0, 0, 10], &experimental])?;
    send_frame(&plain, &[&group, &own, &[0x88, 0xa8, 0, 10], &experimental])?;
    send_frame(&plain, &[&everyone, &own, &[0x81, 0, 0, 0, 0x81, 0, 0, 10], &experimental])?;
    send_frame(&plain, &[&group, &other, &experimental])?;
    send_frame(&plain, &[&switch, &own, &experimental])?;
    send_frame(&plain, &[&group, &own, &experimental])?;
    escaped.reaches(1)?;
    let metrics = node.metrics()?;
    for (reason, count) in [("tagged", 3.0), ("spoofed", 1.0), ("control", 1.0)] {
        ensure!(
            metrics.of(&plain, "weir_bond_dropped_packets_total", &[("reason", reason)])? == count,
            "{reason}"
        );
    }
    ensure!(escaped.count()? == 1, "only the honest frame may get out");

    let mut twin = Pod::new("twin")?.capability("mac", json!(mac(&red, "eth0")?));
    let list = Conflist::on_uplink("lan", 10).with(json!({"capabilities": {"mac": true}}));
    let refusal = node.add(&list, &mut twin).err().context("two pods have one MAC")?;
    ensure!(refusal.to_string().contains("another pod has the MAC"), "{refusal}");

    // One switch moves every pod, and none has to speak first.
    let refusal = node.weirctl("failover default/red").err().context("one pod moved")?;
    ensure!(format!("{refusal:#}").contains("--uplink lan"), "{refusal:#}");
    node.wait_for_link(&red, &b, LinkState::Up)?;
    let announced = [("red", &red), ("blue", &blue)].map(|(table, pod)| {
        count_at_switch(
            &lan,
            table,
            &format!("iifname {} ether saddr {} ether type vlan", b.port, mac(pod, "eth0")?),
        )
    });
    node.weirctl("failover --uplink lan")?;
    announced.into_iter().try_for_each(|tally| tally?.reaches(1))?;
    ensure!(OneWay::new(&far, &red, red.v6())?.copies()? == 1);
    ensure!(node.metrics()?.get("weir_uplink_link_active", &[("link", &b.name)])? == 1.0);
    Ok(())
}

fn the_host_keeps_its_traffic_and_gets_its_links_back() -> Result<()> {
    let (node, lan) = (Node::new()?, Lan::new()?);
    let Bonded { mut pod, cables, list } = Bonded::on_uplink(&node, &lan, json!({}))?;
    let [a, b] = &cables;
    for cable in &cables {
        let mut host = Ns::clone(&node);
        host.addresses = vec!["198.18.1.1".parse()?];
        node.ip(&format!("address add 198.18.1.1/21 dev {}", cable.name))?;
        node.sysctl("ipv4/conf/all/arp_ignore", "1")?;
        node.sysctl("ipv4/conf/all/rp_filter", "1")?;
        lan.peer.ip("neighbour flush dev eth0")?;
        lan.peer.to(&host).reach()?;
        ensure!(OneWay::new(&lan.peer, &host, BROADCAST.parse()?)?.copies()? == 1);
        node.ip(&format!("address flush dev {}", cable.name))?;
    }

    cables.iter().try_for_each(|cable| cable.cut())?;
    wait_for_carrier(&pod, false)?;
    b.mend()?;
    wait_for_carrier(&pod, true)?;
    a.mend()?;

    // Taking a link off the list, and then the uplink off the config, while a pod is on it.
    let is_given_back = |name: &str| {
        eventually(&format!("{name} is given back"), || {
            ensure!(link(&node, name)?["promiscuity"] == 0);
            ensure!(!node.tc(&format!("qdisc show dev {name}"))?.contains("clsact"));
            Ok(())
        })
    };
    node.write_config(&uplink_config(&cables[..1], json!({})))?;
    is_given_back(&b.name)?;
    node.wait_until_active(&pod, a)?;
    node.write_config("{}")?;
    eventually("the agent says what is left", || {
        ensure!(node.status()?.problems.concat().contains("keeps its links until its pods end"));
        Ok(())
    })?;
    lan.peer.to(&pod).reach()?;
    node.del(&list, &mut pod)?;
    is_given_back(&a.name)?;
    eventually("no pin is left", || {
        ensure!(std::fs::read_dir(node.bpf_dir().all_links())?.count() == 0);
        Ok(())
    })
}

fn the_hosts_own_vlan_still_hears_broadcasts() -> Result<()> {
    let (node, lan) = (Node::new()?, Lan::new()?);
    let Bonded { cables: [a, _], .. } = Bonded::on_uplink(&node, &lan, json!({}))?;
    let pod = add_pod(&node, &Conflist::on_uplink("lan", 7), "tagged")?;
    lan.peer.ip_batch(
        "address flush dev eth0
         link add v7 link eth0 up type vlan id 7
         address add 198.18.0.1/21 dev v7",
    )?;
    node.ip_batch(&format!(
        "link add v7 link {} up type vlan id 7\naddress add 198.18.1.1/21 dev v7",
        a.name
    ))?;
    for listener in [&pod.ns, &node] {
        ensure!(OneWay::new(&lan.peer, listener, BROADCAST.parse()?)?.copies()? == 1);
    }
    lan.peer.to_address(&node, "198.18.1.1".parse()?).reach()?;
    let tcp = Tcp::lasting(secs(60)).start(pod.to(&lan.peer))?;
    tcp.wait_for_more(1 << 20)?;
    tcp.stop().map(drop)
}
