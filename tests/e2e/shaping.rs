//! Real traffic against limits. The bounds are the ones that hold on a busy
//! machine: a limit is never passed, and traffic gets through.

use weir_api::rate::Direction;
use weir_tests::{prelude::*, traffic::Route};

pub fn cases() -> Vec<Case> {
    vec![case!(tcp_is_held_and_counted_both_ways)]
}

pub fn route<'a>(direction: Direction, pod: &'a Pod, peer: &'a Ns) -> Route<'a> {
    if direction == Direction::Egress { pod.to(peer) } else { peer.to(pod) }
}

fn tcp_is_held_and_counted_both_ways() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    let mut pod = Pod::new("web")?.ingress("10M").egress("10M");
    node.add(&Conflist::chained().dual_stack(), &mut pod)?;
    for direction in Direction::BOTH {
        let tcp = Tcp::lasting(secs(3))
            .flows(4)
            .congestion(Congestion::Cubic)
            .run(route(direction, &pod, &peer))?;
        println!("{:?} {}", tcp.received, tcp.retransmit_share());
        ensure!(tcp.received.mean() < 10e6 && tcp.received.mean() > 5e6);
    }
    println!("{:#?}", node.attachment(&pod)?);
    Ok(())
}
