//! Bonds that use all their links: `balance-xor`, and a host's own bond as an uplink.

use std::net::UdpSocket;

use weir_api::bond_status::{Datapath, LinkState};
use weir_tests::{
    lan::{Cable, Lan, Nic, PEER_V4, raw::RawSocket, uplink_config},
    prelude::*,
};

use super::tools::{BROADCAST, OneWay, add_pod, link, mac};

const FLOWS: u16 = 24;
/// Unlike any text in a header.
const PAYLOAD: &[u8] = b"flow number ";

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_lost_link_moves_only_its_own_flows).host_and_oldest(),
        case!(each_policy_hashes_its_own_fields).host_only(),
        case!(probes_and_tracing_work_behind_a_switchs_static_group)
            .needs(Need::Bonding)
            .needs(Need::Fentry)
            .host_and_newest(),
        case!(a_hosts_lacp_bond_is_an_uplink).needs(Need::Bonding).host_and_newest(),
    ]
}

fn balanced(policy: &str) -> Value {
    json!({"mode": "balance-xor", "xmitHashPolicy": policy})
}

fn over_own(cables: &[Cable], keys: Value) -> Conflist {
    Conflist::bonded(cables).with(keys).with(json!({"datapath": "ebpf"}))
}

fn join(node: &Node, lan: &Lan, list: &Conflist, cables: &[Cable]) -> Result<Pod> {
    let pod = add_pod(node, list, &format!("on-{}", cables[0].name))?;
    for cable in cables {
        node.wait_for_link(&pod, cable, LinkState::Up)?;
    }
    pod.to(&lan.peer).reach()?;
    Ok(pod)
}

/// The place among `cables` of the one on which each of the pod's flows reaches the switch.
fn paths(
    lan: &Lan,
    pod: &Pod,
    cables: &[Cable],
    target: impl Fn(u16) -> (String, u16),
) -> Result<Vec<usize>> {
    let ports: Vec<_> =
        cables.iter().map(|it| RawSocket::open(&lan.switch, &it.port)).collect::<Result<_>>()?;
    let socket = pod.enter(|| Ok(UdpSocket::bind("[::]:4000")?))?;
    for flow in 0..FLOWS {
        socket.send_to(&[PAYLOAD, &[flow as u8]].concat(), target(flow))?;
    }
    let mut found = vec![None; FLOWS.into()];
    eventually("every flow reaches the switch", || {
        for (place, port) in ports.iter().enumerate() {
            // The peer's ICMP errors quote the datagrams.
            for frame in port.take().iter().filter(|frame| frame.len() <= 62 + PAYLOAD.len() + 1) {
                if let Some((flow, _)) =
                    frame.split_last().filter(|(_, rest)| rest.ends_with(PAYLOAD))
                {
                    found[usize::from(*flow)] = Some(place);
                }
            }
        }
        found.iter().copied().collect::<Option<_>>().context("some are missing")
    })
}

fn by_port(flow: u16) -> (String, u16) {
    (PEER_V4.to_owned(), 5000 + flow)
}

fn a_lost_link_moves_only_its_own_flows() -> Result<()> {
    let (node, lan) = (Node::new()?, Lan::new()?);
    let three = || (0..3).map(|_| lan.cable(&node, Nic::Veth)).collect::<Result<Vec<_>>>();
    let (shared, own) = (three()?, three()?);
    node.write_config(&uplink_config(&shared, balanced("layer3+4")))?;
    node.start_agent()?;
    for (list, cables) in
        [(Conflist::on_uplink("lan", 0), &shared), (over_own(&own, balanced("layer3+4")), &own)]
    {
        let pod = join(&node, &lan, &list, cables)?;
        let (bond, before) = (node.bond(&pod)?, paths(&lan, &pod, cables, by_port)?);
        ensure!(
            (&*bond.mode, &bond.active) == ("balance-xor", &None)
                && bond.links.iter().all(|it| it.active),
            "{bond:?}"
        );
        ensure!((0..3).all(|place| before.contains(&place)), "{before:?}");
        let [failover, drain] = match bond.uplink {
            Some(_) => ["--uplink lan"; 2].map(str::to_owned),
            None => [pod.full_name(), format!("--pod {}", pod.full_name())],
        };
        let refusal =
            node.weirctl(&format!("failover {failover}")).err().context("it has a standby")?;
        ensure!(format!("{refusal:#}").contains("weirctl drain"), "{refusal:#}");
        let ensure_only_moved = |lost: usize| {
            let after = paths(&lan, &pod, cables, by_port)?;
            let is_right =
                |(old, new): (&usize, &usize)| *new != lost && (old == new || *old == lost);
            ensure!(
                before.iter().zip(&after).all(is_right),
                "without {lost}, {before:?} became {after:?}"
            );
            Ok(())
        };
        for (lost, cable) in cables.iter().enumerate() {
            cable.cut()?;
            node.wait_for_link(&pod, cable, LinkState::Down)?;
            ensure_only_moved(lost)?;
            lan.peer.to(&pod).reach()?;
            cable.mend()?;
            node.wait_for_link(&pod, cable, LinkState::Up)?;
            ensure!(paths(&lan, &pod, cables, by_port)? == before);
        }
        node.weirctl(&format!("drain {} {drain}", cables[1].name))?;
        ensure_only_moved(1)?;
        let failovers = node.bond(&pod)?.failovers;
        ensure!(
            failovers.carrier == bond.failovers.carrier + 3 && failovers.manual == 0,
            "{failovers:?}"
        );
    }
    Ok(())
}

fn each_policy_hashes_its_own_fields() -> Result<()> {
    let (node, lan) = (Node::start()?, Lan::new()?);
    let peer_mac = mac(&lan.peer, "eth0")?;
    let hosts = |flow: u16| [format!("198.18.6.{flow}"), format!("fd00:18::6:{flow:x}")];
    for (policy, by_address, by_ports) in
        [("layer2", false, false), ("layer2+3", true, false), ("layer3+4", true, true)]
    {
        let cables = lan.cables(&node, Nic::Veth)?;
        // With no driver, `auto` is eBPF. `failOverMac` is only for active-backup.
        let mut list =
            Conflist::bonded(&cables).with(balanced(policy)).with(json!({"failOverMac": 1}));
        if Need::Bonding.probe().is_ok() {
            list = list.with(json!({"datapath": "ebpf"}));
        }
        let pod = join(&node, &lan, &list, &cables)?;
        ensure!(node.bond(&pod)?.datapath == Datapath::Ebpf);
        ensure!(link(&pod, &cables[0].name)?["address"] == link(&pod, &cables[1].name)?["address"]);
        let entries = (0..FLOWS)
            .flat_map(hosts)
            .map(|it| format!("neighbour add {it} lladdr {peer_mac} dev eth0\n"));
        pod.ip_batch(&entries.collect::<String>())?;
        for family in 0..2 {
            let uses_both = |target: &dyn Fn(u16) -> (String, u16)| {
                paths(&lan, &pod, &cables, target)
                    .map(|paths| paths.contains(&0) && paths.contains(&1))
            };
            ensure!(uses_both(&|flow| (hosts(flow)[family].clone(), 9))? == by_address, "{policy}");
            ensure!(
                uses_both(&|flow| (hosts(0)[family].clone(), 9 + flow))? == by_ports,
                "{policy}"
            );
        }
        let report = Numbered::every(millis(1)).count(50).size(4000).run(pod.to(&lan.peer))?;
        ensure!(report.is_complete(), "{policy}: {report:?}");
    }
    Ok(())
}

/// Makes the cables' ports one bond of the switch's.
fn group_ports(lan: &Lan, cables: &[Cable; 2], name: &str, settings: &str) -> Result<()> {
    let [a, b] = cables.each_ref().map(|cable| &cable.port);
    lan.switch.ip_batch(&format!(
        "link add {name} type bond miimon 20 xmit_hash_policy layer3+4 {settings}
         link set {a} down nomaster\nlink set {b} down nomaster
         link set {a} master {name}\nlink set {b} master {name}
         link set {name} up master br0"
    ))
}

fn probes_and_tracing_work_behind_a_switchs_static_group() -> Result<()> {
    let (node, lan) = (Node::start()?, Lan::new()?);
    let cables = lan.cables(&node, Nic::Veth)?;
    group_ports(&lan, &cables, "lag", "mode balance-xor")?;
    let probing = json!({"arpInterval": 100, "arpIpTarget": [PEER_V4]});
    // A link is up only once a reply to its probe has come, which the switch sends on either.
    let pod = join(&node, &lan, &over_own(&cables, balanced("layer3+4")).with(probing), &cables)?;
    ensure!(OneWay::new(&lan.peer, &pod, BROADCAST.parse()?)?.copies()? == 1);
    let tcp = Tcp::lasting(secs(60)).flows(8).start(lan.peer.to(&pod))?;
    tcp.wait_for_more(1 << 20)?;
    tcp.stop()?;

    node.wait_for_tracing(&pod)?;
    node.kill_agent();
    cables[1].cut()?;
    ensure!(paths(&lan, &pod, &cables[..1], by_port)? == [0; FLOWS as usize]);
    Ok(())
}

fn a_hosts_lacp_bond_is_an_uplink() -> Result<()> {
    let (node, lan) = (Node::new()?, Lan::new()?);
    let (cables, lacp) = (lan.cables(&node, Nic::Veth)?, "mode 802.3ad lacp_rate fast");
    group_ports(&lan, &cables, "lag", lacp)?;
    node.ip_batch(&format!(
        "link add bond0 type bond miimon 20 {lacp}
         link set {} master bond0\nlink set {} master bond0
         link set bond0 up\naddress add 198.18.1.1/21 dev bond0",
        cables[0].name, cables[1].name
    ))?;
    node.write_config(&json!({"uplinks": {"lan": {"links": ["bond0"]}}}).to_string())?;
    node.start_agent()?;
    let pod = add_pod(&node, &Conflist::on_uplink("lan", 0), "web")?;
    let wait_for_ports = |count: u64| {
        eventually(&format!("LACP has {count} ports"), || {
            for (ns, name) in [(&*node, "bond0"), (&lan.switch, "lag")] {
                let group = link(ns, name)?["linkinfo"]["info_data"]["ad_info"].take();
                ensure!(
                    group["num_ports"] == count && group["partner_mac"] != "00:00:00:00:00:00",
                    "{group}"
                );
            }
            Ok(())
        })
    };
    wait_for_ports(2)?;
    pod.to_v6(&lan.peer).reach()?;
    ensure!(OneWay::new(&lan.peer, &pod, BROADCAST.parse()?)?.copies()? == 1);
    lan.peer.to_address(&node, "198.18.1.1".parse()?).reach()?;
    ensure!(node.status()?.warnings.is_empty(), "{:?}", node.status()?.warnings);
    cables[0].cut()?;
    lan.peer.to(&pod).reach()?;
    ensure!(node.bond(&pod)?.failovers.carrier == 0, "that was the host's bond's to make up for");
    Ok(())
}
