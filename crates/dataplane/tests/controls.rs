//! Packet and connection rates, and what counts as a new connection.

use proptest::{prelude::*, test_runner::RngSeed};
use weir_dataplane::{
    controls::{ControlConfig, Controls, Kind, Verdict},
    time::Instant,
    wire::Network,
};

fn controls(packets: Option<u64>, connections: Option<u64>) -> Controls {
    let mut controls = Controls::default();
    controls.config = ControlConfig::new(packets, connections, None);
    controls
}

fn at(nanos: u64) -> Instant {
    Instant::from_nanos((1 << 40) + nanos)
}

fn tcp(flags: u8) -> Vec<u8> {
    (0..20).map(|index| if index == 13 { flags } else { 0 }).collect()
}

/// With extension headers of 8 bytes, each of the kind that `chain` names, up to its last.
fn ipv6(chain: &[u8], payload: &[u8]) -> Kind {
    ipv6_to(0x20, 64, chain, payload)
}

/// `destination` is the address's first byte.
fn ipv6_to(destination: u8, hop_limit: u8, chain: &[u8], payload: &[u8]) -> Kind {
    let mut packet = vec![0; 40];
    (packet[6], packet[7], packet[24]) = (chain[0], hop_limit, destination);
    chain[1..].iter().for_each(|next| packet.extend([*next, 0, 0, 0, 0, 0, 0, 0]));
    packet.extend(payload);
    Kind::of(0x86dd, &packet[..])
}

fn ipv4(options: u8, fragment_offset: u8, payload: &[u8]) -> Kind {
    let mut packet = vec![0; 20 + 4 * usize::from(options)];
    (packet[0], packet[7], packet[9]) = (0x45 + options, fragment_offset, 6);
    packet.extend(payload);
    Kind::of(0x0800, &packet[..])
}

#[test]
fn a_syn_is_found_behind_options_and_extension_headers() {
    let (syn, syn_ack, ack) = (tcp(0xc2), tcp(0x12), tcp(0x10));
    for kind in
        [ipv4(0, 0, &syn), ipv4(10, 0, &syn), ipv6(&[6], &syn), ipv6(&[0, 43, 44, 51, 6], &syn)]
    {
        assert_eq!(kind, Kind::Opening);
    }
    for kind in [ipv4(0, 0, &syn_ack), ipv4(0, 1, &syn), ipv6(&[6], &ack), ipv6(&[17], &syn)] {
        assert_eq!(kind, Kind::Other);
    }
    for kind in [ipv4(0, 0, &syn[..8]), ipv6(&[60, 60, 60, 60, 60, 6], &syn)] {
        assert_eq!(kind, Kind::Hidden);
    }
    let opening = controls(None, Some(1));
    let passed = (0..100).filter(|_| opening.decide(Kind::Hidden, 1, at(0)) == Verdict::Pass);
    assert_eq!(passed.count(), 4, "hidden flags get past the connection rate");
}

#[test]
fn what_has_passed_a_router_is_no_neighbours() {
    let solicitation = |hop_limit| ipv6_to(0x20, hop_limit, &[58], &[135; 8]);
    let report = |destination| ipv6_to(destination, 1, &[0, 58], &[143; 8]);
    for kind in [Kind::of(0x0806, &[][..]), solicitation(255), report(0xff)] {
        assert_eq!(kind, Kind::Neighbour);
    }
    for kind in [solicitation(254), report(0x20), ipv6_to(0xff, 255, &[58], &[128; 8])] {
        assert_eq!(kind, Kind::Other);
    }
}

#[test]
fn a_flood_of_one_kind_leaves_the_others_their_own_rate() {
    let (flooded, opening) = (controls(Some(1), None), controls(None, Some(1)));
    for millis in 0..1000 {
        let now = at(millis * 1_000_000);
        flooded.decide(Kind::Other, 64, now);
        opening.decide(Kind::Opening, 1, now);
        assert_eq!(flooded.decide(Kind::Neighbour, 1, now), Verdict::Pass);
        assert_eq!(opening.decide(Kind::Other, 64, now), Verdict::Pass);
    }
    let passed =
        (0..10_000).filter(|_| flooded.decide(Kind::Neighbour, 1, at(5 << 30)) == Verdict::Pass);
    assert_eq!(passed.count(), 41);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_flood_gets_its_rate_and_a_slower_sender_loses_nothing(
        rate in prop_oneof![1..100u64, 100..1_000_000_000u64],
        segments in 1..64u32,
        is_opening in any::<bool>(),
    ) {
        let (kind, controls): (_, fn(u64) -> Controls) = match is_opening {
            true => (Kind::Opening, |rate| controls(None, Some(rate))),
            false => (Kind::Other, |rate| controls(Some(rate), None)),
        };
        let passed = |load: f64| {
            let (controls, gap) = (controls(rate), 1e9 * f64::from(segments) / rate as f64 / load);
            let passes = |n: &u32| controls.decide(kind, segments, at((f64::from(*n) * gap) as u64)) == Verdict::Pass;
            (0..3000).filter(passes).count() as f64
        };
        prop_assert_eq!(passed(0.99), 3000.0);
        let burst = (rate as f64 * 0.04).max(3.0) / f64::from(segments) + 1.0;
        let due = (1000.0 + burst).min(3000.0);
        prop_assert!((passed(3.0) - due).abs() <= 2.0 + due * 0.005, "{} of {due}", passed(3.0));
    }

    #[test]
    fn a_dscp_changes_no_other_bit(dscp in 0..64u8, first in any::<u16>()) {
        let config = ControlConfig::new(None, None, Some(dscp));
        let [v4, v6] = [Network::Ipv4, Network::Ipv6].map(|it| config.marked(it, first));
        prop_assert_eq!((v4 >> 2 & 0x3f, v4 & 0xff03), (dscp.into(), first & 0xff03));
        prop_assert_eq!((v6 >> 6 & 0x3f, v6 & 0xf03f), (dscp.into(), first & 0xf03f));
    }
}
