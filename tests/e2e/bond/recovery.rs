//! Restarts, drift, and links and pods that vanish.

use std::fs;

use weir_api::bond_status::{BondStatus, LinkState};
use weir_tests::{
    harness::is_emulated,
    lan::{Lan, Nic},
    prelude::*,
};

use super::tools::{Bonded, OneWay, link};

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_restart_loses_no_packet_and_no_count).host_and_newest(),
        case!(what_is_removed_is_put_back),
    ]
}

fn a_restart_loses_no_packet_and_no_count() -> Result<()> {
    let (node, lan) = (Node::new()?, Lan::new()?);
    let shared = Bonded::on_uplink(&node, &lan, json!({}))?;
    let cables = lan.cables(&node, Nic::Veth)?;
    let keys = json!({"failOverMac": 2, "primary": cables[0].name, "xdp": "on"});
    let own = Bonded::join(&node, &lan, Conflist::bonded(&cables).with(keys), cables)?;
    node.weirctl("failover --uplink lan")?;
    node.weirctl(&format!("failover {}", own.pod.full_name()))?;
    let bonds = [shared, own];
    let essence = |bond: BondStatus| {
        let switch = bond.last_switch.map(|it| (it.from, it.to, it.reason));
        (bond.active, bond.failovers, switch)
    };
    let state = || anyhow::Ok([node.bond(&bonds[0].pod)?, node.bond(&bonds[1].pod)?].map(essence));
    let before = state()?;

    let packets = Numbered::every(millis(if is_emulated() { 20 } else { 1 }));
    let mut streams = Vec::new();
    for Bonded { pod, .. } in &bonds {
        streams.extend([packets.start(pod.to(&lan.peer))?, packets.start(lan.peer.to(pod))?]);
    }
    node.kill_agent();
    node.start_agent()?;
    ensure!(state()? == before, "{:?}", state()?);
    for stream in streams {
        stream.wait_for_more(10)?;
        let report = stream.stop()?;
        ensure!(report.is_complete(), "{report:?}");
    }

    node.kill_agent();
    bonds.iter().try_for_each(|bonded| bonded.cables[1].cut())?;
    node.start_agent()?;
    for (Bonded { pod, cables: [a, _], .. }, (_, failovers, _)) in bonds.iter().zip(before) {
        ensure!(node.wait_until_active(pod, a)?.failovers.carrier == failovers.carrier + 1);
        ensure!(OneWay::new(&lan.peer, pod, pod.v4())?.copies()? == 1);
    }
    Ok(())
}

fn what_is_removed_is_put_back() -> Result<()> {
    let (node, lan) = (Node::new()?, Lan::new()?);
    let Bonded { pod, cables: [a, b], .. } = Bonded::on_uplink(&node, &lan, json!({}))?;
    let repairs = |kind| node.metrics()?.get("weir_agent_repairs_total", &[("kind", kind)]);

    node.ip(&format!("link delete {}", a.name))?;
    node.wait_until_active(&pod, &b)?;
    node.wait_for_link(&pod, &a, LinkState::Missing)?;
    let a = lan.named_cable(&node, Nic::Veth, &a.name)?;
    node.wait_for_link(&pod, &a, LinkState::Up)?;
    eventually("the repair is counted", || repairs("uplink"))?;

    // The same while no agent looks, and this time the standby is down.
    node.kill_agent();
    a.cut()?;
    node.ip(&format!("link delete {}", b.name))?;
    let b = lan.named_cable(&node, Nic::Veth, &b.name)?;
    node.start_agent()?;
    node.wait_until_active(&pod, &b)?;
    lan.peer.to(&pod).reach()?;

    let own = Bonded::add(&node, &lan, Nic::Veth, json!({}))?;
    node.ip(&format!("link set {} promisc off", b.name))?;
    for (ns, name) in [(&*node, &b.name), (&own.pod.ns, &own.cables[0].name)] {
        // Under tcx there is none.
        ns.tc(&format!("qdisc delete dev {name} clsact")).ok();
    }
    for dir in fs::read_dir(node.bpf_dir().all_links())? {
        fs::read_dir(dir?.path())?.try_for_each(|pin| fs::remove_file(pin?.path()))?;
    }
    eventually("both repairs are counted", || repairs("hook").and(repairs("uplink")))?;
    ensure!(link(&node, &b.name)?["promiscuity"] == 1);
    lan.peer.to(&pod).reach()?;
    lan.peer.to(&own.pod).reach()?;

    own.pod.ip(&format!("link delete {}", own.cables[0].name))?;
    node.wait_until_active(&own.pod, &own.cables[1])?;
    // A veth ends with its namespace, which the agent's sockets must not keep.
    own.pod.remove()?;
    eventually("the dead pod's namespace ends", || {
        ensure!(!lan.switch.link_names()?.contains(&own.cables[1].port));
        Ok(())
    })
}
