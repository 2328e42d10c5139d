//! The rig's own instruments, checked against the stock plugins.

use weir_tests::{prelude::*, stats};

pub fn cases() -> Vec<Case> {
    vec![
        case!(generators_measure_the_stock_shaper).host_only(),
        case!(requests_measure_a_known_delay),
        case!(a_long_path_keeps_every_packet_in_order),
        case!(flows_take_their_own_routes).host_only(),
    ]
}

fn requests_measure_a_known_delay() -> Result<()> {
    let node = Node::new()?;
    let peer = node.distant_peer(Path::of(millis(50)))?;
    let requests = Requests::every(millis(10)).count(10).grace(secs(20)).run(node.to(&peer))?;
    ensure!(requests.lost() == 0 && requests.quantile_ms(0.0) >= 50.0, "{requests:?}");
    Ok(())
}

fn a_long_path_keeps_every_packet_in_order() -> Result<()> {
    let node = Node::new()?;
    let path = Path { round_trip: millis(100), jitter: millis(20) };
    node.remove_peer(node.distant_peer(path)?)?;
    let peer = node.distant_peer(path)?;
    let burst = Numbered::every(millis(0)).size(1400).count(3000).grace(secs(20));
    for route in [node.to(&peer), node.to_v6(&peer)] {
        route.reach()?;
        let report = burst.run(route)?;
        ensure!(report.is_complete() && report.reordered == 0, "{report:?}");
    }
    Ok(())
}

fn flows_take_their_own_routes() -> Result<()> {
    let node = Node::new()?;
    let limit = json!({"ingressRate": 100_000_000, "ingressBurst": 1_000_000});
    let list = Conflist::new([conflist::ptp(conflist::ipam()), conflist::bandwidth()]).with(limit);
    let mut pod = Pod::new("web")?;
    node.add(&list, &mut pod)?;
    let far = node.distant_peer(Path::of(millis(100)))?;
    let near = node.distant_peer(Path::of(millis(20)))?;
    let tcp = Tcp::lasting(secs(2)).warm_up(secs(1)).run_over(&[far.to(&pod), near.to(&pod)])?;
    ensure!((least_load() * 100e6..110e6).contains(&tcp.steady.goodput()), "{tcp:?}");
    let least: Vec<_> = tcp.steady.flow_rtts_ms.iter().map(|rtts| stats::min(rtts)).collect();
    ensure!(least[0] >= 100.0 && (20.0..least[0]).contains(&least[1]), "{least:?}");
    Ok(())
}

fn generators_measure_the_stock_shaper() -> Result<()> {
    let node = Node::new()?;
    let peer = node.peer()?;
    let limit = json!({"egressRate": 10_000_000, "egressBurst": 100_000});
    let list = Conflist::new([conflist::ptp(conflist::ipam()), conflist::bandwidth()]);
    let list = list.dual_stack().with(limit);
    let mut pod = Pod::new("web")?;
    node.add(&list, &mut pod)?;
    pod.to(&peer).reach()?;
    peer.to_v6(&pod).reach()?;

    let numbered = Numbered::every(millis(1)).count(100).run(peer.to_v6(&pod))?;
    ensure!(numbered.is_complete() && numbered.sent == 100, "{numbered:?}");

    let tcp = Tcp::lasting(secs(2)).flows(2).congestion(Congestion::Bbr).run(pod.to(&peer))?;
    ensure!((least_load() * 10e6..11e6).contains(&tcp.received.mean()), "{tcp:?}");
    let segments = tcp.data_segments - tcp.retransmitted_segments;
    ensure!(segments >= tcp.received.bytes / 1448 && !tcp.rtts_ms.is_empty(), "{tcp:?}");

    let flood = Flood::new(30e6, secs(1)).run(pod.to(&peer))?;
    ensure!((least_load() * 10e6..11e6).contains(&flood.received.mean()), "{flood:?}");

    node.del(&list, &mut pod)?;
    let requests = Requests::every(millis(1)).count(3).grace(millis(50)).run(pod.to(&peer))?;
    ensure!(requests.gaps() == [3], "a deleted pod was answered: {requests:?}");
    Ok(())
}
