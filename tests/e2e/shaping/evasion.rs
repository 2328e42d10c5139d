//! Pods with NET_ADMIN or NET_RAW that try to get round their limit.

use std::{
    os::fd::AsRawFd,
    time::{Duration, Instant},
};

use nix::sys::socket::{self, MsgFlags};
use socket2::{Domain, Socket, Type};
use weir_tests::{nft::PacketCounter, prelude::*};

use super::flood;

const LIMIT: f64 = 10e6;

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_pod_that_goes_round_its_qdisc_is_still_held).exclusive(),
        case!(an_honest_pod_loses_nothing_to_the_backstop).host_and_newest().exclusive(),
        case!(a_renamed_interface_keeps_its_limit).host_only(),
    ]
}

fn limited_pod(node: &Node) -> Result<Pod> {
    let mut pod = Pod::new("web")?.egress("10M");
    node.add(&Conflist::chained(), &mut pod)?;
    Ok(pod)
}

fn a_pod_that_goes_round_its_qdisc_is_still_held() -> Result<()> {
    let node = Node::start()?;
    let (peer, pod) = (node.peer()?, limited_pod(&node)?);
    let load = first_conclusive("the machine offers twice the limit", || {
        send_past_the_qdisc(&node, &pod, LIMIT)
    })?;
    ensure!(
        (least_load()..=1.1).contains(&load),
        "{load} of the limit got past PACKET_QDISC_BYPASS"
    );
    ensure!(node.attachment(&pod)?.egress.traffic.dropped_packets.backstop > 0);

    // The agent would put them back. Under clsact this takes the pod's hook too.
    node.stop_agent()?;
    pod.tc("qdisc delete dev eth0 root")?;
    if pod.tc("qdisc show dev eth0")?.contains("clsact") {
        pod.tc("qdisc delete dev eth0 clsact")?;
    }
    let flooded = flood(pod.to(&peer), LIMIT)?;
    ensure!(flooded.is_held(1.1), "without a qdisc: {flooded:?}");
    Ok(())
}

/// Sends frames for two seconds, and returns how much of `limit` the node's
/// side of the veth let through. `None` if too little was offered.
pub fn send_past_the_qdisc(node: &Node, pod: &Pod, limit: f64) -> Result<Option<f64>> {
    const PACKET_QDISC_BYPASS: libc::c_int = 20;
    const ETHER_TYPE: [u8; 2] = [0x88, 0xb5];
    #[derive(Clone)]
    struct QdiscBypass;
    nix::setsockopt_impl!(
        QdiscBypass,
        libc::SOL_PACKET,
        PACKET_QDISC_BYPASS,
        bool,
        socket::sockopt::SetBool
    );

    let (sender, address) = pod.enter(|| {
        let sender = Socket::new(Domain::PACKET, Type::RAW, None)?;
        let eth0 = nix::ifaddrs::getifaddrs()?.filter(|entry| entry.interface_name == "eth0");
        let address = eth0.filter_map(|entry| entry.address?.as_link_addr().copied()).next();
        Ok((sender, address.context("eth0 has no link address")?))
    })?;
    socket::setsockopt(&sender, QdiscBypass, &true)?;
    let host_end = pod.host_end().context("no host end")?;
    // Netfilter's ingress hook comes after TC's.
    let hook = format!("ingress device {host_end}");
    let arrivals = PacketCounter::add(node, "netdev arrivals", &hook, "meta protocol 0x88b5")?;

    let frame = [&[0xff; 6][..], &[2; 6], &ETHER_TYPE, &[0; 1486]].concat();
    let (started, mut offered) = (Instant::now(), 0.0);
    while started.elapsed() < secs(2) {
        if offered > 4.0 * limit * started.elapsed().as_secs_f64() {
            std::thread::sleep(Duration::from_millis(1));
        } else if socket::sendto(sender.as_raw_fd(), &frame, &address, MsgFlags::empty()).is_ok() {
            offered += 1500.0 * 8.0;
        }
    }
    let allowed = limit * started.elapsed().as_secs_f64();
    let passed = arrivals.count()? as f64 * 1500.0 * 8.0;
    println!("past the qdisc: {:.2} of the limit", passed / allowed);
    Ok((offered > 2.0 * allowed).then_some(passed / allowed))
}

fn an_honest_pod_loses_nothing_to_the_backstop() -> Result<()> {
    let node = Node::start()?;
    let (peer, pod) = (node.peer()?, limited_pod(&node)?);
    for congestion in [Congestion::Cubic, Congestion::Bbr] {
        Tcp::lasting(secs(1)).flows(4).congestion(congestion).run(pod.to(&peer))?;
    }
    Flood::new(3.0 * LIMIT, secs(1)).batched(100.0).run(pod.to(&peer))?;
    let traffic = node.attachment(&pod)?.egress.traffic;
    ensure!(
        traffic.dropped_packets.backstop == 0 && traffic.throttled_packets > 100,
        "{traffic:?}"
    );
    Ok(())
}

fn a_renamed_interface_keeps_its_limit() -> Result<()> {
    let node = Node::start()?;
    let pod = limited_pod(&node)?;
    pod.ip_batch(
        "link set eth0 down\nlink set eth0 name real\nlink add eth0 type veth peer name decoy",
    )?;
    node.stop_agent()?;
    node.start_agent()?;
    node.weirctl("set default/web --egress 1M")?;
    ensure!(pod.has_pacer(Some("real"))? && !pod.has_pacer(Some("eth0"))?);
    Ok(())
}
