//! The frames that the agent sends: announcements, multicast queries and probes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use weir_api::names::Mac;
use weir_dataplane::bond::PROBE_PREFIX;

use super::facts::Tag;

const BROADCAST: [u8; 6] = [0xff; 6];
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
/// Of two MLD queriers the lower address wins, so this one never does.
const QUERIER: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0xffff, 0xffff, 0xffff, 0xffff);
/// The standard robustness and query interval, which a host takes from a query.
const QUERY_DEFAULTS: [u8; 4] = [2, 125, 0, 0];
const MIN_FRAME: usize = 60;
const ICMPV6: u8 = 58;

/// `None` for 0, which stands for untagged.
pub fn vlan_tag(vlan: u16) -> Option<Tag> {
    let [high, low] = vlan.to_be_bytes();
    (vlan != 0).then_some([0x81, 0, high, low])
}

/// Who sends, and on which VLAN.
#[derive(Debug, Clone, Copy)]
pub struct Sender<'a> {
    pub mac: Mac,
    /// The outermost first.
    pub tags: &'a [Tag],
}

impl Sender<'_> {
    /// Tells neighbours that `address` is at the sender's MAC.
    pub fn announcement(self, address: IpAddr, is_router: bool) -> Vec<u8> {
        match address {
            IpAddr::V4(address) => self.arp(address, address),
            IpAddr::V6(address) => {
                // A neighbour would drop a default route to a router that denies being one.
                let flags = if is_router { 0xa0 } else { 0x20 };
                let head = [136, 0, 0, 0, flags, 0, 0, 0];
                let message = [&head[..], &address.octets(), &[2, 1], &self.mac.0].concat();
                self.icmpv6(address, ALL_NODES, &[], message)
            }
        }
    }

    /// A reverse ARP request: it teaches switches the way, and hosts ignore it.
    pub fn beacon(self) -> Vec<u8> {
        let station = [&self.mac.0[..], &[0; 4]].concat();
        self.frame(BROADCAST, 0x8035, &[&[0, 1, 8, 0, 6, 4, 0, 3], &station, &station])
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
                let group = 0xff02 << 112 | 0x1_ff00_0000 | target.to_bits() & 0xff_ffff;
                let head = [135, 0, 0, 0, 0, 0, 0, 0];
                let message = [&head[..], &target.octets(), &[1, 1], &self.mac.0].concat();
                self.icmpv6(source.into(), Ipv6Addr::from_bits(group), &[], message)
            }
        }
    }

    /// General queries of IGMPv3 and MLDv2, to be answered at once. The pod's
    /// own stack then repeats its reports, in the version that the network
    /// speaks and with its source filters.
    pub fn queries(self) -> [Vec<u8>; 2] {
        let mut igmp = [&[0x11, 1, 0, 0, 0, 0, 0, 0][..], &QUERY_DEFAULTS].concat();
        set_checksum(&mut igmp, 2, &[]);
        let (from_nobody_to_all, router_alert) = ([0, 0, 0, 0, 224, 0, 0, 1], [0x94, 4, 0, 0]);
        let head = [0x46, 0xc0, 0, 36, 0, 0, 0, 0, 1, 2, 0, 0];
        let mut ipv4 = [&head[..], &from_nobody_to_all, &router_alert].concat();
        set_checksum(&mut ipv4, 10, &[]);

        let mld = [&[130, 0, 0, 0, 0, 1, 0, 0][..], &[0; 16], &QUERY_DEFAULTS].concat();
        let hop_by_hop = [ICMPV6, 0, 5, 2, 0, 0, 1, 0];
        [
            self.frame([1, 0, 0x5e, 0, 0, 1], 0x0800, &[&ipv4, &igmp]),
            self.icmpv6(QUERIER, ALL_NODES, &hop_by_hop, mld),
        ]
    }

    fn arp(self, sender: Ipv4Addr, target: Ipv4Addr) -> Vec<u8> {
        let request = [0, 1, 8, 0, 6, 4, 0, 1];
        let parts = [&request[..], &self.mac.0, &sender.octets(), &[0; 6], &target.octets()];
        self.frame(BROADCAST, 0x0806, &parts)
    }

    /// To a group. MLD has options and goes one hop; neighbour discovery has
    /// none, and must come with all 255.
    fn icmpv6(self, from: Ipv6Addr, to: Ipv6Addr, options: &[u8], mut message: Vec<u8>) -> Vec<u8> {
        let addresses = [from.octets(), to.octets()].concat();
        let pseudo_header = [&addresses[..], &[0, message.len() as u8, 0, ICMPV6]].concat();
        set_checksum(&mut message, 2, &pseudo_header);
        let (next, hops) = if options.is_empty() { (ICMPV6, 255) } else { (0, 1) };
        let head = [0x60, 0, 0, 0, 0, (options.len() + message.len()) as u8, next, hops];
        let [.., a, b, c, d] = to.octets();
        self.frame([0x33, 0x33, a, b, c, d], 0x86dd, &[&head, &addresses, options, &message])
    }

    fn frame(self, to: [u8; 6], kind: u16, parts: &[&[u8]]) -> Vec<u8> {
        let mut frame = [&to, &self.mac.0, self.tags.as_flattened(), &kind.to_be_bytes()].concat();
        parts.iter().for_each(|part| frame.extend_from_slice(part));
        frame.resize(frame.len().max(MIN_FRAME), 0);
        frame
    }
}

/// The Internet checksum of `prefix` and `bytes`, both of even length.
fn set_checksum(bytes: &mut [u8], at: usize, prefix: &[u8]) {
    let words = prefix.as_chunks().0.iter().chain(bytes.as_chunks().0);
    let sum: u32 = words.map(|word| u32::from(u16::from_be_bytes(*word))).sum();
    let sum = (sum & 0xffff) + (sum >> 16);
    bytes[at..at + 2].copy_from_slice(&(!((sum + (sum >> 16)) as u16)).to_be_bytes());
}
