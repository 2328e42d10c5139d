//! The packet's fields that other programs read are as Weir found them.

use aya::programs::TcAttachType::{self, Egress, Ingress};
use weir_tests::{
    bpf::{Foreign, Placement, Verdict},
    lan::{Lan, Nic, uplink_config},
    prelude::*,
    traffic::Route,
};

const FLOWS: usize = 64;

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_limited_veth_leaves_them_alone),
        case!(the_queue_in_a_pod_leaves_them_alone).needs(Need::Tcx),
        case!(an_uplink_leaves_them_alone),
    ]
}

/// Attaches a program behind Weir's. Under clsact it has to be there first.
fn observer(ns: &Ns, link: &str, side: TcAttachType) -> Result<Foreign> {
    let placement = if Need::Tcx.probe().is_ok() { Placement::TcxLast } else { Placement::Filter };
    Foreign::new(Verdict::Accept)?.attach(ns, link, side, placement)
}

/// Runs the first plugin of `list`, then `between`, and then Weir.
fn add_around<T>(
    node: &Node,
    list: &Conflist,
    pod: &mut Pod,
    between: impl FnOnce(&Pod) -> Result<T>,
) -> Result<T> {
    let result = node.add(&Conflist::new([list.plugins[0].clone()]), pod)?;
    let made = between(pod)?;
    let config = weir_tests::cni::plugin_config(list, &list.plugins[1], pod, Some(&result));
    node.call("ADD", &config, pod).run()?;
    Ok(made)
}

/// Over the pods' limit, so that packets take every way through the shaper.
fn flood(route: Route<'_>) -> Result<()> {
    route.reach()?;
    Flood::new(6e6, secs(1)).size(500).flows(FLOWS).run(route).map(drop)
}

fn ensure_untouched(place: &str, observer: &Foreign) -> Result<()> {
    let (packets, fields) = (observer.packets()?, observer.fields()?);
    ensure!(packets > FLOWS as u64 && fields.marks == [0; 2], "{place}: of {packets}, {fields:?}");
    ensure!(fields.by_hash.iter().all(|half| *half > packets / 10), "{place}: {fields:?}");
    Ok(())
}

fn a_limited_veth_leaves_them_alone() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    let mut pod = Pod::new("web")?.ingress("2M").egress("2M");
    let (observers, without_weir) = add_around(&node, &Conflist::chained(), &mut pod, |pod| {
        let host_end = pod.host_end().context("no host end")?;
        let observers = [
            ("out of the host end", observer(&node, host_end, Egress)?),
            ("out of the pod", observer(pod, "eth0", Egress)?),
            ("into the host end", observer(&node, host_end, Ingress)?),
            ("into the pod", observer(pod, "eth0", Ingress)?),
        ];
        peer.to(pod).reach()?;
        let cb = [observers[0].1.fields()?.cb, observers[1].1.fields()?.cb];
        Ok((observers, cb))
    })?;
    flood(peer.to(&pod))?;
    flood(pod.to(&peer))?;
    // Without tcx the first two run ahead of the pacer's filter, where nothing has a hash yet.
    let has_tcx = Need::Tcx.probe().is_ok();
    for (place, observer) in &observers[if has_tcx { 0 } else { 2 }..] {
        ensure_untouched(place, observer)?;
    }
    // Any qdisc uses `cb` for itself, so only the hooks ahead of one can tell.
    for ((place, observer), cb) in observers.iter().zip(without_weir) {
        ensure!(observer.fields()?.cb == cb, "{place}: {:?}, from {cb:?}", observer.fields()?);
    }
    // The pod's end has known each packet that the host end had charged.
    let traffic = node.attachment(&pod)?.ingress.traffic;
    ensure!(traffic.dropped_packets.policed == 0 && traffic.throttled_packets > 0, "{traffic:?}");
    ensure!(pod.link_names()? == ["lo", "eth0"], "a veth got an ifb");
    Ok(())
}

fn the_queue_in_a_pod_leaves_them_alone() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    let range = json!({"subnet": "198.19.0.0/24", "rangeStart": "198.19.0.9"});
    let ipam = json!({"type": "host-local", "ranges": [[range]]});
    let list = Conflist::new([conflist::macvlan("peer0", ipam), conflist::weir()]);
    let mut pod = Pod::new("web")?.ingress("2M");
    node.add(&list, &mut pod)?;
    let ifb = pod.link_names()?.into_iter().find(|name| name.starts_with("weirq"));
    let on_ifb = observer(&pod, &ifb.context("no ifb")?, Egress)?;
    flood(peer.to(&pod))?;
    ensure_untouched("into the queue", &on_ifb)?;

    // The agent polices once it has seen this one, and a policer works out no hash.
    let behind = observer(&pod, "eth0", Ingress)?;
    flood(peer.to(&pod))?;
    let (packets, fields) = (behind.packets()?, behind.fields()?);
    ensure!(packets > FLOWS as u64 && fields.marks == [0; 2], "of {packets}, {fields:?}");
    Ok(())
}

fn an_uplink_leaves_them_alone() -> Result<()> {
    let (node, lan) = (Node::new()?, Lan::new()?);
    let cable = lan.cable(&node, Nic::Veth)?;
    node.ip(&format!("link set {} up", cable.name))?;
    let behind = observer(&node, &cable.name, Ingress)?;
    let broadcast = |to: &Ns| {
        let (sender, receiver, target) = lan.peer.to_address(to, "198.18.7.255".parse()?).udp()?;
        sender.set_broadcast(true)?;
        let before = behind.packets()?;
        eventually("a broadcast comes in", || {
            sender.send_to(b"to all", target)?;
            ensure!(behind.packets()? > before);
            Ok(())
        })?;
        anyhow::Ok((behind.fields()?, receiver))
    };
    let (without_weir, _) = broadcast(&node)?;

    node.write_config(&uplink_config(&[cable], json!({})))?;
    node.start_agent()?;
    let mut pod = Pod::new("web")?;
    node.add(&Conflist::on_uplink("lan", 0), &mut pod)?;
    lan.peer.to(&pod).reach()?;
    let (fields, receiver) = broadcast(&pod)?;
    eventually("the pod has its copy", || Ok(receiver.recv(&mut [0; 8])?))?;
    ensure!(
        (fields.marks, fields.cb[3]) == ([0; 2], without_weir.cb[3]),
        "{fields:?}, from {without_weir:?}"
    );
    Ok(())
}
