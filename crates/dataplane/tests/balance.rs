//! Which member `balance-xor` gives a flow.

use etherparse::{IpHeaders, IpNumber, Ipv4Header, PacketBuilder};
use proptest::{prelude::*, test_runner::RngSeed};
use weir_dataplane::bond::{BondFlags, Ethernet, MemberIndex, MemberMask, MemberOrder, flow_hash};

const POLICIES: [BondFlags; 3] =
    [BondFlags::empty(), BondFlags::HASH_ADDRESSES, BondFlags::HASH_PORTS];

fn hash(flags: BondFlags, frame: &[u8]) -> u32 {
    flow_hash(flags, &Ethernet::of(frame).unwrap(), frame)
}

fn udp(is_ipv6: bool, mac: u8, host: u8, ports: [u16; 2], payload: &[u8]) -> Vec<u8> {
    let link = PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, mac]);
    let mut far = [0xfd; 16];
    far[15] = host;
    let ip = if is_ipv6 {
        link.ipv6([0xfd; 16], far, 64)
    } else {
        link.ipv4([10, 0, 0, 1], [10, 0, 1, host], 64)
    };
    let mut frame = Vec::new();
    ip.udp(ports[0], ports[1]).write(&mut frame, payload).unwrap();
    frame
}

fn first(count: u8) -> (MemberOrder, MemberMask) {
    let members = || (0..count).map(MemberIndex::wrapping);
    (members().collect(), members().collect())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_member_that_leaves_moves_only_its_own_flows(configured in 1u8.., up: u8, lost in 0u8..8, hash: u32) {
        let order: MemberOrder = MemberIndex::all().filter(|it| MemberMask(configured).has(*it)).collect();
        let (before, lost) = (MemberMask(configured & up), MemberIndex::wrapping(lost));
        let after = before.without(MemberMask::only(lost));
        let (old, new) = (order.choose(hash, before), order.choose(hash, after));
        prop_assert!(new.map_or(after == MemberMask::NONE, |member| after.has(member)));
        prop_assert!(old == new || old == Some(lost));
    }

    #[test]
    fn each_policy_reads_its_own_fields_and_no_payload(
        is_ipv6: bool, mac: u8, host: u8, ports: [u16; 2], payload: Vec<u8>,
    ) {
        let frame = udp(is_ipv6, mac, host, ports, &[]);
        let differs = |other: Vec<u8>| POLICIES.map(|flags| hash(flags, &frame) != hash(flags, &other));
        prop_assert_eq!(differs(udp(is_ipv6, mac, host, ports, &payload)), [false; 3]);
        prop_assert_eq!(differs(udp(is_ipv6, mac ^ 1, host, ports, &[])), [true, true, false]);
        prop_assert_eq!(differs(udp(is_ipv6, mac, host ^ 1, ports, &[])), [false, true, true]);
        prop_assert_eq!(differs(udp(is_ipv6, mac, host, [ports[0] ^ 1, ports[1]], &[])), [false, false, true]);
    }

    #[test]
    fn a_datagrams_fragments_stay_together(offset in 1u16..8000, start: [u8; 8], later: [u8; 8]) {
        let fragment = |offset: u16, more_fragments, payload: &[u8]| {
            let header = Ipv4Header {
                more_fragments,
                fragment_offset: offset.try_into().unwrap(),
                dont_fragment: false,
                ..Ipv4Header::default()
            };
            let mut frame = Vec::new();
            let builder = PacketBuilder::ethernet2([2; 6], [4; 6]).ip(IpHeaders::Ipv4(header, Default::default()));
            builder.write(&mut frame, IpNumber::UDP, payload).unwrap();
            hash(BondFlags::HASH_PORTS, &frame)
        };
        prop_assert_eq!(fragment(0, true, &start), fragment(offset, false, &later));
    }
}

/// Linux gives `connect` even ports, and test tools count both ports up together.
#[test]
fn flows_spread_evenly_whatever_their_ports_and_whichever_member_is_lost() {
    const FLOWS: u16 = 4000;
    for count in 2..=8 {
        let (order, all) = first(count);
        for in_use in [all, all.without(MemberMask(1))] {
            for ports in [|n: u16| [40_000 + 2 * n, 443], |n| [5000 + n, 5000 + n]] {
                let mut flows = [0.0; 8];
                for n in 0..FLOWS {
                    let hash = hash(BondFlags::HASH_PORTS, &udp(false, 2, 2, ports(n), &[]));
                    flows[order.choose(hash, in_use).unwrap().get()] += 1.0;
                }
                let even = f64::from(FLOWS) / f64::from(in_use.0.count_ones());
                let is_even =
                    |it: MemberIndex| !in_use.has(it) || (flows[it.get()] / even - 1.0).abs() < 0.2;
                assert!(MemberIndex::all().all(is_even), "{in_use:?}: {flows:?}");
            }
        }
    }
}
