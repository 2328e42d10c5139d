//! The rig's own instruments, checked against the stock plugins.

use weir_tests::prelude::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(generators_measure_the_stock_shaper).host_only(),
        case!(requests_measure_a_known_delay).needs(Need::Netem),
    ]
}

fn requests_measure_a_known_delay() -> Result<()> {
    let node = Node::new()?;
    let peer = node.peer()?;
    node.tc("qdisc add dev peer0 root netem delay 50ms")?;
    let requests = Requests::every(millis(10)).count(10).grace(secs(20)).run(node.to(&peer))?;
    ensure!(requests.lost() == 0 && requests.quantile_ms(0.0) >= 50.0, "{requests:?}");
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
