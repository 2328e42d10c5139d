//! Knowing a flow by its other direction.

use etherparse::PacketBuilder;
use weir_dataplane::{
    Direction::{self, Egress, Ingress},
    sharing::{LocalFlows, Peer},
    wire::Network,
};

const SECOND: u64 = 1_000_000_000;
const NOW: u64 = 5000 * SECOND;

/// Between a pod's `port` and port 80 of a Service.
fn peer(network: Network, direction: Direction, port: u16) -> Peer {
    let mut ends = [(2, port), (9, 80)];
    if direction == Ingress {
        ends.reverse();
    }
    let [(from, from_port), (to, to_port)] = ends;
    let ip = match network {
        Network::Ipv4 => PacketBuilder::ipv4([from; 4], [to; 4], 64),
        _ => PacketBuilder::ipv6([from; 16], [to; 16], 64),
    };
    let mut packet = Vec::new();
    ip.udp(from_port, to_port).write(&mut packet, &[]).unwrap();
    Peer::parse(network, direction, &packet[..]).unwrap()
}

#[test]
fn a_flow_is_local_while_its_last_reply_was() {
    for network in [Network::Ipv4, Network::Ipv6] {
        let flows = LocalFlows::new(7);
        let is_local = |port, nanos| flows.contains(&peer(network, Egress, port), || nanos);
        assert!(!is_local(1000, NOW));
        flows.learn(&peer(network, Ingress, 1000), true, NOW);
        assert!(is_local(1000, NOW + 15 * SECOND) && !is_local(1001, NOW));
        assert!(!is_local(1000, NOW + 25 * SECOND), "connection tracking may have forgotten it");
        flows.learn(&peer(network, Ingress, 1000), false, 0);
        assert!(!is_local(1000, NOW));
    }
}

#[test]
fn old_flows_make_room_and_no_other_passes_for_local() {
    let flows = LocalFlows::new(7);
    let learn = |port, nanos| flows.learn(&peer(Network::Ipv4, Ingress, port), true, nanos);
    let is_local = |port: &u16| flows.contains(&peer(Network::Ipv4, Egress, *port), || NOW);
    (1000..6000).for_each(|port| learn(port, NOW - 5 * SECOND));
    (0..50).for_each(|port| learn(port, NOW));
    assert_eq!((0..50).filter(is_local).count(), 50);
    assert_eq!((6000..u16::MAX).filter(is_local).count(), 0);
}

#[test]
fn a_fragment_from_a_service_makes_no_other_local() {
    let fragment = |direction| {
        let mut header = [9; 20];
        (header[0], header[6], header[9]) = (0x45, 0x20, 17);
        Peer::parse(Network::Ipv4, direction, &header[..]).unwrap()
    };
    let flows = LocalFlows::new(7);
    assert_eq!(fragment(Ingress), fragment(Egress));
    flows.learn(&fragment(Ingress), true, NOW);
    assert!(!flows.contains(&fragment(Egress), || NOW));
}
