//! Others can still put on a pod's links what they need, and a limit holds beside it.

use std::thread;

use aya::programs::TcAttachType;
use weir_api::{
    condition::Reason,
    rate::{Direction, Rate},
};
use weir_dataplane::maps::class;
use weir_net::{
    link,
    packet_socket::PacketSocket,
    tc::{
        pacer::{self, PacerSpec, Root},
        qdisc,
    },
};
use weir_tests::{
    bpf::{Foreign, Placement, Verdict},
    harness::is_emulated,
    prelude::*,
};

use super::{
    call_weir,
    consumer::Consumer,
    resync,
    traces::{self, Settings},
    wiring::{Kind, Wired},
};
use crate::shaping::ensure_held;

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_pod_with_no_limit_has_bare_links_and_is_counted).host_and_oldest(),
        case!(the_same_without_tcx).host_only(),
        case!(tcp_gets_its_limit_beside_another_root_qdisc),
        case!(a_root_qdisc_that_comes_while_weir_changes_its_own_stays),
        case!(a_vm_is_queued_on_its_tap_with_no_word_from_its_runtime).host_only(),
        case!(netfilter_still_denies_what_is_queued_in_the_pod).host_only(),
        case!(a_clsact_that_weir_has_only_joined_stays).host_only(),
        case!(a_filter_that_moves_charges_nothing_twice).host_only().exclusive(),
    ]
}

fn a_pod_with_no_limit_has_bare_links_and_is_counted() -> Result<()> {
    bare_and_counted(Agent::default)
}

fn the_same_without_tcx() -> Result<()> {
    bare_and_counted(|| Agent::default().without_tcx())
}

fn bare_and_counted(agent: fn() -> Agent) -> Result<()> {
    let node = Node::new()?;
    node.start_agent_with(agent())?;
    // Without tcx, steering would keep its hook on the host end for as long as the ingress limit.
    let pod = Pod::new("web")?.annotation("weir/steer-windows", "false");
    let Wired { pod, far, outer, .. } = Wired::new(&node, pod, Kind::Veth, 1)?;
    far.sysctl(&format!("ipv6/conf/{outer}/disable_ipv6"), "1")?;
    // As `ptp` leaves them.
    node.ip(&format!("link set {outer} txqueuelen 0"))?;
    pod.ip("link set eth0 txqueuelen 0")?;
    far.to(&pod).reach()?;
    let settings = || anyhow::Ok([Settings::of(&pod, "eth0")?, Settings::of(&node, &outer)?]);
    let bare = settings()?;
    call_weir(&node, "ADD", &pod, &["eth0"])?;
    ensure!(settings()? == bare, "{:?}", settings()?);

    // The count goes on across a limit that comes and goes, and a restart.
    let mut sent = 0;
    let mut count = |when: &str| {
        for route in [far.to(&pod), pod.to(&far)] {
            ensure!(Numbered::every(millis(2)).count(50).grace(secs(10)).run(route)?.is_complete());
        }
        sent += 50;
        let status = node.attachment(&pod)?;
        // ARP adds a few.
        let counted = Direction::BOTH.map(|it| status.direction(it).traffic.packets);
        ensure!(
            counted.iter().all(|it| (sent..sent + 20).contains(it)),
            "{when}: {counted:?} of {sent}"
        );
        Ok(())
    };
    count("with no limit")?;
    node.weirctl("set default/web --ingress 10M --egress 10M")?;
    count("with limits")?;
    ensure!(Settings::of(&pod, "eth0")?.ingress_qdisc.is_none(), "a VM's runtime would fail");
    node.tc(&format!("qdisc replace dev {outer} clsact"))?;
    let classic =
        "protocol ip prio 1 u32 match u8 255 0xff at 0 action mirred egress mirror dev lo";
    node.tc(&format!("filter add dev {outer} ingress {classic}"))?;
    node.tc(&format!("qdisc delete dev {outer} clsact"))?;

    node.weirctl("set default/web --egress unlimited")?;
    // As Calico does for its own egress limit.
    eventually("the host end's ingress is free", || {
        node.tc(&format!("qdisc add dev {outer} ingress"))
    })?;
    node.tc(&format!("qdisc delete dev {outer} ingress"))?;
    node.weirctl("unset default/web")?;
    eventually("the links are bare again", || {
        ensure!(settings()? == bare, "{:?}", settings()?);
        Ok(())
    })?;
    count("with the limits lifted")?;
    if !is_emulated() {
        node.kill_agent();
        node.start_agent_with(agent())?;
        count("after a restart")?;
    }
    Ok(())
}

/// On a veth both queues move to the other end. A macvlan's egress can only be policed.
fn tcp_gets_its_limit_beside_another_root_qdisc() -> Result<()> {
    const LIMIT: f64 = 2e6;
    let node = Node::start()?;
    let wire = |name, kind, n| {
        let wired = Wired::new(&node, Pod::new(name)?.ingress("2M").egress("2M"), kind, n)?;
        call_weir(&node, "ADD", &wired.pod, &["eth0"])?;
        wired.pod.tc("qdisc replace dev eth0 root handle 1: pfifo limit 1000")?;
        anyhow::Ok(wired)
    };
    let (veth, macvlan) = (wire("veth", Kind::Veth, 1)?, wire("macvlan", Kind::Macvlan, 2)?);
    // As Calico does for a tenant's own, higher limit.
    let tbf = "root handle 1: tbf rate 200mbit burst 256k latency 25ms";
    node.tc(&format!("qdisc replace dev {} {tbf}", veth.outer))?;
    let reasons = |pod| {
        anyhow::Ok(node.attachment(pod)?.conditions.iter().map(|it| it.reason).collect::<Vec<_>>())
    };
    eventually("the agent has made way", || {
        let found = [reasons(&veth.pod)?, reasons(&macvlan.pod)?];
        ensure!(found == [vec![Reason::QueueMoved; 2], vec![Reason::NoEgressQueue]], "{found:?}");
        Ok(())
    })?;
    for route in [veth.pod.to(&veth.far), veth.far.to(&veth.pod), macvlan.pod.to(&macvlan.far)] {
        let load = Tcp::lasting(secs(3)).run(route)?.received.mean() / LIMIT;
        println!("from {}: {load:.2}", route.from.name());
        ensure!((least_load()..1.1).contains(&load), "from {}: {load:.2}", route.from.name());
    }
    let doctor = node.weirctl("doctor").unwrap_or_else(|error| error.to_string());
    ensure!(doctor.contains("root qdisc, tbf") && doctor.contains("root qdisc, pfifo"), "{doctor}");

    node.tc(&format!("qdisc delete dev {} root", veth.outer))?;
    eventually("ingress is queued at the host end again", || {
        ensure!(
            reasons(&veth.pod)? == [Reason::QueueMoved] && veth.pod.link_names()? == ["lo", "eth0"]
        );
        Ok(())
    })?;
    ensure_held(veth.far.to(&veth.pod), LIMIT)?;
    // The ifb on the host must not outlast a pod that ends with no DEL.
    ensure!(node.link_names()?.iter().any(|name| name.starts_with("weirq")));
    veth.pod.remove()?;
    eventually("the host is clean", || traces::ensure_none_in(&node))
}

fn a_vm_is_queued_on_its_tap_with_no_word_from_its_runtime() -> Result<()> {
    let node = Node::new()?;
    for (n, agent) in (1..).zip([Agent::default(), Agent::default().without_tcx()]) {
        node.start_agent_with(agent)?;
        let wired = Wired::new(&node, Pod::new("vm")?.ingress("10M"), Kind::Macvlan, n)?;
        call_weir(&node, "ADD", &wired.pod, &["eth0"])?;
        let guest = Consumer::MirroredTap.start(&wired)?;
        eventually("the tap has the queue", || {
            ensure!(Settings::of(&wired.pod, "tap0")?.root_qdisc.is_some());
            Ok(())
        })?;
        let load = Tcp::lasting(secs(2)).run(wired.far.to(&guest.ns))?.received.mean() / 10e6;
        let ingress = resync(&node, &wired.pod)?.ingress;
        ensure!((least_load()..1.05).contains(&load), "{load:.2}: {ingress:?}");
        ensure!(ingress.enforced && ingress.degraded.is_none(), "{ingress:?}");
        call_weir(&node, "DEL", &wired.pod, &["eth0"])?;
        traces::ensure_none_in(&wired.pod)?;
        node.stop_agent()?;
    }
    Ok(())
}

fn netfilter_still_denies_what_is_queued_in_the_pod() -> Result<()> {
    let node = Node::start()?;
    let Wired { pod, far, .. } =
        Wired::new(&node, Pod::new("web")?.ingress("2M"), Kind::Macvlan, 1)?;
    call_weir(&node, "ADD", &pod, &["eth0"])?;
    ensure_held(far.to(&pod), 2e6)?;
    // The agent puts its rule back, and does not take the pod's for its own.
    pod.nft("flush ruleset")?;
    let hook = "type filter hook ingress device eth0 priority 100";
    pod.nft(&format!("table netdev own {{ chain in {{ {hook}; ip protocol udp drop; }}; }}"))?;
    eventually("the rule is back", || {
        ensure!(pod.run("nft", "list ruleset")?.contains("fwd to"));
        Ok(())
    })?;
    let report =
        Numbered::every(millis(1)).count(20).size(1400).grace(millis(300)).run(far.to(&pod))?;
    ensure!(report.lost == 20, "{report:?}");
    Ok(())
}

fn a_clsact_that_weir_has_only_joined_stays() -> Result<()> {
    let node = Node::new()?;
    node.start_agent_with(Agent::default().without_tcx())?;
    let Wired { pod, outer, .. } =
        Wired::new(&node, Pod::new("web")?.ingress("2M").egress("2M"), Kind::Veth, 1)?;
    node.tc(&format!("qdisc add dev {outer} clsact"))?;
    pod.tc("qdisc add dev eth0 ingress")?;
    let settings = || anyhow::Ok([Settings::of(&pod, "eth0")?, Settings::of(&node, &outer)?]);
    let before = settings()?;
    call_weir(&node, "ADD", &pod, &["eth0"])?;
    ensure!(settings()?.iter().all(|it| !it.filters.is_empty()), "{:?}", settings()?);
    call_weir(&node, "DEL", &pod, &["eth0"])?;
    ensure!(settings()? == before, "{:?}", settings()?);
    Ok(())
}

/// While `pod_in` moves it runs twice. A frame that is not IP has its tag in the hash, as every
/// packet has that release 0.1.0 has queued, and the second run must still find it.
fn a_filter_that_moves_charges_nothing_twice() -> Result<()> {
    let node = Node::new()?;
    node.start_agent_with(Agent::default().without_tcx())?;
    let Wired { pod, outer, .. } =
        Wired::new(&node, Pod::new("web")?.ingress("1G"), Kind::Veth, 1)?;
    pod.tc("qdisc add dev eth0 clsact")?;
    call_weir(&node, "ADD", &pod, &["eth0"])?;
    let host = node.open()?;
    let host_end = link::by_name(&host.netlink()?, &outer)?.context("no host end")?.index;
    let socket = PacketSocket::open(&host)?;
    let mut frame = [0xff; 60];
    // The type that IEEE 802 keeps for experiments.
    frame[12..14].copy_from_slice(&[0x88, 0xb5]);

    let moves_to = |priority: &str| {
        resync(&node, &pod)?;
        let filters = pod.tc("filter show dev eth0 ingress")?;
        let is_there = |line: &str| line.contains("weir_pod_in") && line.contains(priority);
        ensure!(filters.lines().any(is_there), "{filters}");
        Ok(())
    };
    let moves = || {
        for _ in 0..40 {
            let program = Foreign::new(Verdict::Next)?;
            let neighbour =
                program.attach(&pod, "eth0", TcAttachType::Ingress, Placement::Filter)?;
            moves_to("pref 1 ")?;
            pod.enter(|| {
                drop(neighbour);
                Ok(())
            })?;
            moves_to("pref 22341 ")?;
        }
        anyhow::Ok(())
    };
    thread::scope(|scope| {
        let moving = scope.spawn(moves);
        for _ in (0..2_000_000).take_while(|_| !moving.is_finished()) {
            socket.send(host_end, &frame);
        }
        moving.join().expect("the moves do not panic")
    })?;
    let ingress = resync(&node, &pod)?.ingress;
    ensure!(ingress.traffic.packets > 1000, "{ingress:?}");
    // A few packets with no tag would have got the pod a queue of its own.
    let links = pod.link_names()?;
    ensure!(!links.iter().any(|it| it.starts_with("weirq")), "{links:?}");
    ensure!(
        ingress.degraded.is_none() && ingress.traffic.dropped_packets.policed == 0,
        "{ingress:?}"
    );
    Ok(())
}

/// It comes between Weir's look at the link and its change.
fn a_root_qdisc_that_comes_while_weir_changes_its_own_stays() -> Result<()> {
    let ns = Ns::new("pod")?;
    ns.ip("link add eth0 up type veth")?;
    let netlink = ns.open()?.netlink()?;
    let link = link::by_name(&netlink, "eth0")?.context("no link")?.index;
    let spec = PacerSpec::Htb { rate: Rate::clamped(1_000_000), burst: millis(10), share: None };
    pacer::set(&netlink, link, &Root::Default, class::QDISC, spec)?;
    let Root::Ours(ours) = pacer::root(&netlink, link)? else { bail!("no pacer") };

    ns.tc("qdisc replace dev eth0 root handle 1: pfifo")?;
    let theirs = pacer::root(&netlink, link)?;
    qdisc::delete(&netlink, link, qdisc::ROOT, &ours)?;
    for seen in [Root::Default, Root::Ours(ours)] {
        for handle in [class::QDISC, class::SIDE_QDISC] {
            let outcome = pacer::set(&netlink, link, &seen, handle, spec);
            let now = pacer::root(&netlink, link)?;
            ensure!(outcome.is_err() && now == theirs, "after {seen:?}: {outcome:?}, {now:?}");
        }
    }
    Ok(())
}
