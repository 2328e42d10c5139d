//! Keeping traffic off a link, and being told when no spare is left.

use weir_api::{
    bond_status::{BondListing, Detection, LinkState},
    condition::Reason,
    protocol::Request,
};
use weir_tests::{
    api_server::ApiServer,
    harness::is_emulated,
    lan::{Lan, Nic, uplink_config},
    prelude::*,
};

use super::tools::{Bonded, add_pod};

const KEY: &str = "weir/drained-links";

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_drain_loses_nothing_and_outlasts_bounces_and_restarts).host_only(),
        case!(the_nodes_annotation_drains_uplinks_and_pods_links).host_only(),
        case!(a_drain_finds_a_link_by_its_parent_or_after_its_absence).host_only(),
        case!(the_kernel_avoids_a_drained_link_too).needs(Need::Fentry).host_and_oldest(),
        case!(status_and_doctor_warn_of_a_weak_bond).host_and_newest(),
    ]
}

fn a_drain_loses_nothing_and_outlasts_bounces_and_restarts() -> Result<()> {
    let (node, lan) = (Node::new()?, Lan::new()?);
    let (shared, own) = (lan.cables(&node, Nic::Veth)?, lan.cables(&node, Nic::Veth)?);
    node.write_config(&uplink_config(&shared, json!({"primary": shared[0].name})))?;
    node.start_agent()?;
    let list = Conflist::bonded(&own).with(json!({"primary": own[0].name, "failOverMac": 1}));
    let (own, shared) = (
        Bonded::join(&node, &lan, list, own)?,
        Bonded::join(&node, &lan, Conflist::on_uplink("lan", 0), shared)?,
    );
    for (Bonded { pod, cables: [a, b], .. }, target) in
        [(&own, format!("--pod {}", own.pod.full_name())), (&shared, "--uplink lan".to_owned())]
    {
        let before = node.bond(pod)?;
        let packets = Numbered::every(millis(if is_emulated() { 10 } else { 1 }));
        let streams = [packets.start(pod.to(&lan.peer))?, packets.start(lan.peer.to(pod))?];
        let carries = |name: &str| {
            streams.iter().try_for_each(|stream| stream.wait_for_more(20))?;
            let bond = node.bond(pod)?;
            ensure!(bond.active.as_deref() == Some(name), "{bond:?}");
            Ok(())
        };
        let said = node.weirctl(&format!("drain {} {target}", a.name))?;
        ensure!(said.contains(&format!("traffic is on {}", b.name)), "{said}");
        carries(&b.name)?;
        a.cut()?;
        node.wait_for_link(pod, a, LinkState::Down)?;
        a.mend()?;
        node.wait_for_link(pod, a, LinkState::Up)?;
        node.kill_agent();
        node.start_agent()?;
        carries(&b.name)?;
        ensure!(node.metrics()?.of(pod, "weir_bond_link_drained", &[("link", &a.name)])? == 1.0);
        ensure!(node.weirctl("bonds")?.contains(&format!("{} -> {} (drain)", a.name, b.name)));
        node.weirctl(&format!("undrain {} {target}", a.name))?;
        carries(&a.name)?;
        for stream in streams {
            let report = stream.stop()?;
            ensure!(report.is_complete(), "{target}: {report:?}");
        }
        let after = node.bond(pod)?;
        ensure!(
            (after.failovers, after.links[0].failures)
                == (before.failovers, before.links[0].failures),
            "{after:?}"
        );

        // It is better than no link, but only for that long.
        node.weirctl(&format!("drain {} {target}", a.name))?;
        b.cut()?;
        node.wait_until_active(pod, a)?;
        pod.to(&lan.peer).reach()?;
        ensure!(node.weirctl(&format!("drain {} {target}", a.name))?.contains("STILL IN USE"));
        b.mend()?;
        node.wait_until_active(pod, b)?;
        let refusal = node.weirctl(&format!("drain nic99 {target}")).err().context("drained")?;
        ensure!(format!("{refusal:#}").contains(&format!("{} (drained)", a.name)), "{refusal:#}");
    }

    let Bonded { pod, cables: [a, b], .. } = &shared;
    let moved = node.weirctl(&format!("failover --uplink lan --to {}", a.name));
    let refusal = format!("{:#}", moved.err().context("a drained link took over")?);
    ensure!(refusal.contains("cannot take over"), "{refusal}");
    node.ip(&format!("link delete {}", a.name))?;
    node.wait_for_link(pod, a, LinkState::Missing)?;
    let a = lan.named_cable(&node, Nic::Veth, &a.name)?;
    let bond = node.wait_for_link(pod, &a, LinkState::Up)?;
    ensure!(bond.active.as_ref() == Some(&b.name) && bond.links[0].drained, "{bond:?}");

    // The next pod on the links starts with none drained.
    let Bonded { mut pod, cables, list } = own;
    node.del(&list, &mut pod)?;
    node.add(&list, &mut pod)?;
    node.wait_until_active(&pod, &cables[0]).map(drop)
}

fn the_nodes_annotation_drains_uplinks_and_pods_links() -> Result<()> {
    let (node, lan, api) = (Node::new()?, Lan::new()?, ApiServer::start()?);
    let (shared, macvlans) = (lan.cables(&node, Nic::Veth)?, lan.cables(&node, Nic::Macvlan)?);
    node.write_config(&uplink_config(&shared, json!({"primary": shared[0].name})))?;
    api.put_node(json!({}));
    node.start_agent_with(api.agent())?;
    let add = |list: &Conflist, name| {
        let mut pod = Pod::new(name)?;
        api.put_pod(&pod);
        node.add(list, &mut pod)?;
        anyhow::Ok(pod)
    };
    let on_uplink = add(&Conflist::on_uplink("lan", 0), "shared")?;
    node.wait_until_active(&on_uplink, &shared[0])?;

    // The pod's macvlan goes with the host's link beneath it, even if the pod comes later.
    api.put_node(json!({KEY: format!(" {}, pf-{} ,enp99s0,", shared[0].name, macvlans[0].name)}));
    node.wait_until_active(&on_uplink, &shared[1])?;
    node.wait_for_condition(Reason::InvalidNodeAnnotation, "enp99s0")?;
    let keys = json!({"failOverMac": 1, "primary": macvlans[0].name});
    let own = add(&Conflist::bonded(&macvlans).with(keys), "own")?;
    ensure!(node.wait_until_active(&own, &macvlans[1])?.links[0].drained);
    own.to(&lan.peer).reach()?;
    let refusal = node
        .weirctl(&format!("undrain {} --uplink lan", shared[0].name))
        .err()
        .context("undrained")?;
    ensure!(format!("{refusal:#}").contains(KEY), "{refusal:#}");

    api.put_node(json!({}));
    node.wait_until_active(&on_uplink, &shared[0])?;
    node.wait_until_active(&own, &macvlans[0])?;
    ensure!(node.status()?.problems.is_empty());
    Ok(())
}

fn a_drain_finds_a_link_by_its_parent_or_after_its_absence() -> Result<()> {
    let (node, lan, api) = (Node::new()?, Lan::new()?, ApiServer::start()?);
    let [a, b] = lan.cables(&node, Nic::Macvlan)?;
    node.write_config(&format!("uplinks: {{lan: {{links: [{}, {}, slot3]}}}}", a.name, b.name))?;
    api.put_node(json!({KEY: format!("pf-{}", a.name)}));
    node.start_agent_with(api.agent())?;
    let wait_for_drained = |wanted: &[&str]| {
        eventually(&format!("{wanted:?} are drained"), || {
            let links =
                node.ask::<BondListing>(Request::Bonds)?.bonds.pop().context("no bond")?.links;
            let drained = links.iter().filter(|it| it.drained).map(|it| it.name.as_str());
            ensure!(drained.eq(wanted.iter().copied()), "{links:?}");
            Ok(())
        })
    };
    wait_for_drained(&[&a.name])?;

    node.weirctl("drain slot3 --uplink lan")?;
    lan.named_cable(&node, Nic::Veth, "late")?;
    node.ip("link property add dev late altname slot3")?;
    wait_for_drained(&[&a.name, "late"])?;
    node.weirctl("undrain late --uplink lan")?;
    wait_for_drained(&[&a.name])
}

fn the_kernel_avoids_a_drained_link_too() -> Result<()> {
    let (node, lan) = (Node::start()?, Lan::new()?);
    let cables = (0..3).map(|_| lan.cable(&node, Nic::Veth)).collect::<Result<Vec<_>>>()?;
    let pod = add_pod(&node, &Conflist::bonded(&cables), "web")?;
    for cable in &cables {
        node.wait_for_link(&pod, cable, LinkState::Up)?;
    }
    node.weirctl(&format!("failover {} --to {}", pod.full_name(), cables[0].name))?;
    node.weirctl(&format!("drain {} --pod {}", cables[1].name, pod.full_name()))?;
    node.wait_for_tracing(&pod)?;
    node.kill_agent();
    cables[1].silence()?;
    cables[0].cut()?;
    pod.to(&lan.peer).reach()?;
    cables[1].unsilence()?;
    cables[2].cut()?;
    pod.to_v6(&lan.peer).reach()
}

fn status_and_doctor_warn_of_a_weak_bond() -> Result<()> {
    let (node, lan) = (Node::start()?, Lan::new()?);
    let warned = |reason| {
        let warnings = node.status()?.warnings.into_iter().filter(|it| it.reason == reason);
        anyhow::Ok(warnings.map(|it| it.message).collect::<String>())
    };
    ensure!(node.status()?.warnings.is_empty(), "a node with no bond needs no tracing");
    let Bonded { pod, cables: [_, b], .. } =
        Bonded::add(&node, &lan, Nic::Veth, json!({"downdelay": 50}))?;
    let cause = eventually("it needs the agent", || {
        let is_traced = node.bond(&pod)?.detection.contains(&Detection::Tracing);
        let cause = if is_traced { "downdelay" } else { "tracing programs: " };
        ensure!(warned(Reason::FailoverNeedsAgent)?.contains(cause));
        Ok(cause)
    })?;
    ensure!(warned(Reason::NoSpareLink)?.is_empty());
    b.cut()?;
    node.wait_for_link(&pod, &b, LinkState::Down)?;
    let spare = format!("no spare link: {} is down", b.name);
    let doctor = node.sh(&format!("{} doctor -o json || true", binary("weirctl").display()))?;
    for text in [node.weirctl("status")?, doctor] {
        ensure!(text.contains(&spare) && text.contains(cause), "{text}");
    }
    ensure!(node.status()?.problems.is_empty());
    let listed = node.weirctl("bonds")?;
    ensure!(pod.addresses.iter().all(|it| listed.contains(&format!("{it}/"))), "{listed}");
    Ok(())
}
