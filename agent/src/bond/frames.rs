//! The frames that the agent sends: announcements, multicast queries and probes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::{
    ArpEthIpv4Packet, ArpOperation, EtherType, Icmpv6Header, Icmpv6Type, IpDscp, IpNumber,
    Ipv4Header, Ipv6Header, checksum::Sum16BitWords, icmpv6::NeighborAdvertisementHeader,
};
use weir_api::names::Mac;
use weir_dataplane::bond::PROBE_PREFIX;
use weir_net::link::VlanTag;

const BROADCAST: [u8; 6] = [0xff; 6];
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
/// Of two MLD queriers the lower address wins, so this one never does.
const QUERIER: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0xffff, 0xffff, 0xffff, 0xffff);
/// The standard robustness and query interval, which a host takes from a query.
const QUERY_DEFAULTS: [u8; 4] = [2, 125, 0, 0];
const MIN_FRAME: usize = 60;
const RARP: EtherType = EtherType(0x8035);
const REVERSE_REQUEST: ArpOperation = ArpOperation(3);
/// The first two bytes of neighbour discovery's options that hold a MAC.
const SOURCE_MAC_OPTION: [u8; 2] = [1, 1];
const TARGET_MAC_OPTION: [u8; 2] = [2, 1];

/// `None` for 0, which stands for untagged.
pub fn vlan_tag(vlan: u16) -> Option<VlanTag> {
    let [high, low] = vlan.to_be_bytes();
    (vlan != 0).then_some([0x81, 0, high, low])
}

/// Who sends, and on which VLAN.
#[derive(Debug, Clone, Copy)]
pub struct FrameBuilder<'a> {
    pub mac: Mac,
    /// The outermost first.
    pub tags: &'a [VlanTag],
}

impl FrameBuilder<'_> {
    /// Tells neighbours that `address` is at the sender's MAC.
    pub fn announcement(self, address: IpAddr, is_router: bool) -> Vec<u8> {
        match address {
            IpAddr::V4(address) => self.arp(address, address),
            IpAddr::V6(address) => {
                // A neighbour would drop a default route to a router that denies being one.
                let flags = NeighborAdvertisementHeader {
                    router: is_router,
                    solicited: false,
                    r#override: true,
                };
                let body = [&address.octets()[..], &TARGET_MAC_OPTION, &self.mac.0].concat();
                self.icmpv6(
                    address,
                    ALL_NODES,
                    &[],
                    Icmpv6Type::NeighborAdvertisement(flags),
                    &body,
                )
            }
        }
    }

    /// A reverse ARP request: it teaches switches the way, and hosts ignore it.
    pub fn rarp(self) -> Vec<u8> {
        let request = ArpEthIpv4Packet {
            operation: REVERSE_REQUEST,
            sender_mac: self.mac.0,
            sender_ipv4: [0; 4],
            target_mac: self.mac.0,
            target_ipv4: [0; 4],
        };
        self.frame(BROADCAST, RARP, &[&request.to_bytes()])
    }

    /// Asks for `target` from an address that is nobody's, so that no
    /// neighbour's entry for the pod changes.
    pub fn probe(self, target: IpAddr) -> Vec<u8> {
        match target {
            IpAddr::V4(target) => self.arp(Ipv4Addr::UNSPECIFIED, target),
            // From `::` this would be duplicate address detection: the answer
            // would go to all members, and a target that is just starting
            // would give up its address.
            IpAddr::V6(target) => {
                let mut source = [0; 16];
                source.copy_from_slice(&[&PROBE_PREFIX[..], &self.mac.0].concat());
                let group: u128 = 0xff02 << 112 | 0x1_ff00_0000 | target.to_bits() & 0xff_ffff;
                let body = [&target.octets()[..], &SOURCE_MAC_OPTION, &self.mac.0].concat();
                self.icmpv6(
                    source.into(),
                    group.into(),
                    &[],
                    Icmpv6Type::NeighborSolicitation,
                    &body,
                )
            }
        }
    }

    /// General queries of IGMPv3 and MLDv2, to be answered at once. The pod's
    /// own stack then repeats its reports, in the version that the network
    /// speaks and with its source filters.
    pub fn queries(self) -> [Vec<u8>; 2] {
        // A membership query for every group, with a tenth of a second to answer.
        let mut igmp = [&[0x11, 1, 0, 0, 0, 0, 0, 0][..], &QUERY_DEFAULTS].concat();
        let checksum = Sum16BitWords::new().add_slice(&igmp).ones_complement();
        igmp[2..4].copy_from_slice(&checksum.to_ne_bytes());
        let router_alert = [0x94, 4, 0, 0];
        let mut ipv4 = Ipv4Header {
            dscp: IpDscp::CS6,
            dont_fragment: false,
            time_to_live: 1,
            protocol: IpNumber::IGMP,
            destination: [224, 0, 0, 1],
            options: router_alert.into(),
            ..Ipv4Header::default()
        };
        ipv4.total_len = (ipv4.header_len() + igmp.len()) as u16;
        ipv4.header_checksum = ipv4.calc_header_checksum();

        // The same, with a millisecond.
        let query = Icmpv6Type::Unknown { type_u8: 130, code_u8: 0, bytes5to8: [0, 1, 0, 0] };
        let router_alert = [IpNumber::IPV6_ICMP.0, 0, 5, 2, 0, 0, 1, 0];
        let body = [&[0; 16][..], &QUERY_DEFAULTS].concat();
        [
            self.frame([1, 0, 0x5e, 0, 0, 1], EtherType::IPV4, &[&ipv4.to_bytes(), &igmp]),
            self.icmpv6(QUERIER, ALL_NODES, &router_alert, query, &body),
        ]
    }

    fn arp(self, sender: Ipv4Addr, target: Ipv4Addr) -> Vec<u8> {
        let request = ArpEthIpv4Packet {
            operation: ArpOperation::REQUEST,
            sender_mac: self.mac.0,
            sender_ipv4: sender.octets(),
            target_mac: [0; 6],
            target_ipv4: target.octets(),
        };
        self.frame(BROADCAST, EtherType::ARP, &[&request.to_bytes()])
    }

    /// To a group. MLD has hop-by-hop options and goes one hop; neighbour discovery has
    /// none, and must have a hop limit of 255.
    fn icmpv6(
        self,
        from: Ipv6Addr,
        to: Ipv6Addr,
        options: &[u8],
        kind: Icmpv6Type,
        body: &[u8],
    ) -> Vec<u8> {
        let (source, destination) = (from.octets(), to.octets());
        let icmp = Icmpv6Header::with_checksum(kind, source, destination, body)
            .expect("the body is short")
            .to_bytes();
        let (next_header, hop_limit) = if options.is_empty() {
            (IpNumber::IPV6_ICMP, 255)
        } else {
            (IpNumber::IPV6_HEADER_HOP_BY_HOP, 1)
        };
        let payload_length = (options.len() + icmp.len() + body.len()) as u16;
        let ip = Ipv6Header {
            payload_length,
            next_header,
            hop_limit,
            source,
            destination,
            ..Ipv6Header::default()
        };
        let [.., a, b, c, d] = destination;
        self.frame(
            [0x33, 0x33, a, b, c, d],
            EtherType::IPV6,
            &[&ip.to_bytes(), options, &icmp, body],
        )
    }

    /// etherparse's own builder takes at most two VLAN tags.
    fn frame(self, to: [u8; 6], kind: EtherType, parts: &[&[u8]]) -> Vec<u8> {
        let header = [&to, &self.mac.0, self.tags.as_flattened(), &kind.0.to_be_bytes()].concat();
        let mut frame = [header, parts.concat()].concat();
        frame.resize(frame.len().max(MIN_FRAME), 0);
        frame
    }
}

#[cfg(test)]
mod tests {
    use etherparse::{NetSlice, SlicedPacket, TransportSlice};

    use super::*;

    const BUILDER: FrameBuilder<'_> =
        FrameBuilder { mac: Mac([2, 0, 0, 0, 0, 7]), tags: &[[0x81, 0, 0, 5]] };

    #[test]
    fn an_announcement_is_a_tagged_gratuitous_arp() {
        let frame = BUILDER.announcement([10, 0, 0, 7].into(), false);
        let packet = SlicedPacket::from_ethernet(&frame).unwrap();
        assert_eq!(packet.vlan_ids().iter().map(|id| id.value()).collect::<Vec<_>>(), [5]);
        let Some(NetSlice::Arp(arp)) = packet.net else { panic!("{packet:?}") };
        assert_eq!([arp.sender_protocol_addr(), arp.target_protocol_addr()], [[10, 0, 0, 7]; 2]);
    }

    #[test]
    fn icmpv6_has_its_type_hop_limit_and_checksum() {
        let (address, [_, mld]) = ("fd00::7".parse().unwrap(), BUILDER.queries());
        let frames = [
            (BUILDER.announcement(address, true), 136, 255),
            (BUILDER.probe(address), 135, 255),
            (mld, 130, 1),
        ];
        for (frame, kind, hops) in frames {
            let packet = SlicedPacket::from_ethernet(&frame).unwrap();
            let (Some(NetSlice::Ipv6(ip)), Some(TransportSlice::Icmpv6(icmp))) =
                (&packet.net, &packet.transport)
            else {
                panic!("{packet:?}");
            };
            assert_eq!((icmp.type_u8(), ip.header().hop_limit()), (kind, hops));
            assert!(icmp.is_checksum_valid(ip.header().source(), ip.header().destination()));
        }
    }

    #[test]
    fn the_igmp_query_is_as_rfc_3376_has_it() {
        let ip = [
            0x46, 0xc0, 0, 36, 0, 0, 0, 0, 1, 2, 0x44, 0x13, 0, 0, 0, 0, 224, 0, 0, 1, 0x94, 4, 0,
            0,
        ];
        let igmp = [0x11, 1, 0xec, 0x81, 0, 0, 0, 0, 2, 125, 0, 0];
        assert_eq!(BUILDER.queries()[0][18..54], [&ip[..], &igmp].concat());
    }
}
