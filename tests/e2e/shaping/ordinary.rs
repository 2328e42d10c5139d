//! Everyday traffic that a token bucket carries well, and so Weir must too.

use weir_api::rate::Direction;
use weir_tests::{
    harness::is_emulated,
    prelude::*,
    traffic::{Frames, Unconnected},
};

use super::{route, steering::lost};

pub fn cases() -> Vec<Case> {
    vec![
        case!(video_under_its_limit_keeps_every_frame).host_and_newest(),
        case!(replies_of_any_size_lose_nothing).host_and_newest(),
        case!(fifty_senders_that_answer_at_once_lose_nothing).host_only(),
        case!(a_download_keeps_its_rate_beside_a_full_upload).host_and_newest(),
        case!(a_distant_sender_fills_the_limit_with_and_without_ecn).host_only(),
        case!(a_very_low_limit_is_filled).host_only(),
    ]
}

fn add(node: &Node, mut pod: Pod) -> Result<Pod> {
    node.add_and_check(&Conflist::chained(), &mut pod)?;
    Ok(pod)
}

fn ensure_nothing_lost(node: &Node, pod: &Pod) -> Result<()> {
    let traffic = node.attachment(pod)?.ingress.traffic;
    ensure!(traffic.throttled_packets > 0 && lost(&traffic) == 0, "{traffic:?}");
    Ok(())
}

fn video_under_its_limit_keeps_every_frame() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    let pod = add(&node, Pod::new("web")?.ingress("5M").egress("5M"))?;
    // 72% of the limit, with a key frame that takes 80 ms of it.
    let size = |frame| if frame % 30 == 0 { 40 } else { 12 } * Frames::DATAGRAM;
    let frames = Frames { interval: millis(33), sizes: (0..45).map(size).collect() };
    for direction in Direction::BOTH {
        let route = route(direction, &pod, &peer);
        route.reach()?;
        let report = frames.run(route)?;
        let traffic = node.attachment(&pod)?.direction(direction).traffic;
        ensure!(report.lost_datagrams == 0, "{direction}: {traffic:?}");
        ensure!(traffic.throttled_packets > 0, "{direction}: nothing waited");
    }
    Ok(())
}

fn replies_of_any_size_lose_nothing() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    let pod = add(&node, Pod::new("web")?.ingress("10M"))?;
    let kept = Unconnected::new(peer.to(&pod))?.connect()?;
    for size in [1000, 14_000, 29_000, 30_000, 31_000, 64_000, 150_000, 500_000] {
        for connection in [&Unconnected::new(peer.to(&pod))?.connect()?, &kept] {
            connection.ask(size)?;
            connection.receive(size)?;
        }
    }
    ensure_nothing_lost(&node, &pod)
}

fn fifty_senders_that_answer_at_once_lose_nothing() -> Result<()> {
    const SIZE: usize = 20_000;
    let node = Node::start()?;
    let peer = node.peer()?;
    let pod = add(&node, Pod::new("web")?.ingress("100M"))?;
    let connect = |_| anyhow::Ok(Unconnected::new(peer.to(&pod))?.connect()?);
    let connections = (0..50).map(connect).collect::<Result<Vec<_>>>()?;
    for _ in 0..10 {
        connections.iter().try_for_each(|connection| connection.ask(SIZE))?;
        connections.iter().try_for_each(|connection| connection.receive(SIZE))?;
        std::thread::sleep(millis(50));
    }
    ensure_nothing_lost(&node, &pod)
}

fn a_download_keeps_its_rate_beside_a_full_upload() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    // An emulated sender makes smaller GSO packets, whose ACKs alone would fill 200k.
    let up_limit = if is_emulated() { 1e6 } else { 200e3 };
    let pod = add(&node, Pod::new("web")?.ingress("10M").egress(&up_limit.to_string()))?;
    peer.to(&pod).reach()?;
    let [down, up] =
        Tcp::lasting(secs(4)).warm_up(secs(1)).flows(2).start_both_ways(peer.to(&pod))?;
    let (down, up) = (down.wait()?.steady.goodput() / 10e6, up.stop()?.steady.goodput() / up_limit);
    ensure!(down >= least_load() && up >= 0.3, "down {down:.2}, and up {up:.2} of the limit");
    Ok(())
}

fn a_distant_sender_fills_the_limit_with_and_without_ecn() -> Result<()> {
    let node = Node::start()?;
    let mut runs = Vec::new();
    for ecn in [false, true] {
        let peer = node.distant_peer(Path { round_trip: millis(100), jitter: millis(5) })?;
        let pod = add(&node, Pod::numbered()?.ingress("10M"))?;
        peer.prepare_tcp(ecn)?;
        let running = Tcp::lasting(secs(5)).warm_up(secs(2)).start(peer.to(&pod))?;
        runs.push((running, pod, peer));
    }
    for (running, pod, _peer) in runs {
        let load = running.wait()?.steady.goodput() / 10e6;
        ensure!(load >= least_load(), "{load:.2} of the limit");
        ensure_nothing_lost(&node, &pod)?;
    }
    Ok(())
}

fn a_very_low_limit_is_filled() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    let pod = add(&node, Pod::new("web")?.ingress("50k"))?;
    let report = Tcp::lasting(secs(10)).flows(2).run(peer.to(&pod))?;
    ensure!(report.received.mean() >= 0.85 * 50e3, "{:?}", report.received);
    ensure_nothing_lost(&node, &pod)
}
