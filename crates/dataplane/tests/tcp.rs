//! Reading TCP headers that another library has written.

use etherparse::{PacketBuilder, TcpHeader, TcpOptionElement};
use proptest::{prelude::*, test_runner::RngSeed};
use weir_dataplane::{
    tcp::{Flags, Segment, Seq, SynOptions},
    wire::Network,
};

type End = ([u8; 16], u16);

fn packet(network: Network, from: End, to: End, mut header: TcpHeader, payload: usize) -> Vec<u8> {
    let v4 = |end: End| [end.0[0], end.0[1], end.0[2], end.0[3]];
    let ip = match network {
        Network::Ipv6 => PacketBuilder::ipv6(from.0, to.0, 64),
        _ => PacketBuilder::ipv4(v4(from), v4(to), 64),
    };
    (header.source_port, header.destination_port) = (from.1, to.1);
    let mut bytes = Vec::new();
    ip.tcp_header(header).write(&mut bytes, &vec![0; payload]).unwrap();
    bytes
}

fn options_of(header: TcpHeader) -> Option<SynOptions> {
    let bytes = packet(Network::Ipv4, ([1; 16], 1), ([2; 16], 2), header, 0);
    SynOptions::parse(&Segment::parse(Network::Ipv4, &bytes[..]).unwrap(), &bytes[..])
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_segment_reads_as_written_and_its_answer_has_the_same_connection(
        is_v6: bool, from: End, to: End, seq: u32, ack: u32, window: u16, payload in 0usize..3000,
    ) {
        let network = if is_v6 { Network::Ipv6 } else { Network::Ipv4 };
        let header = TcpHeader {
            acknowledgment_number: ack, ack: true, psh: true, ..TcpHeader::new(0, 0, seq, window)
        };
        let read = |from, to| {
            Segment::parse(network, &packet(network, from, to, header.clone(), payload)[..]).unwrap()
        };
        let segment = read(from, to);
        prop_assert_eq!((segment.seq, segment.ack, segment.window), (Seq(seq), Seq(ack), window));
        prop_assert_eq!((segment.payload as usize, segment.flags), (payload, Flags::ACK));
        prop_assert_eq!(segment.connection, read(to, from).connection);
        prop_assert_ne!(segment.connection, read(from, (to.0, !to.1)).connection);
    }

    #[test]
    fn options_are_found_in_any_order(
        mss in 536u16.., scale in 0u8..=14, has_scale: bool, has_timestamps: bool,
        order in Just(vec![0, 1, 2, 3, 4]).prop_shuffle(),
    ) {
        let all = [
            Some(TcpOptionElement::MaximumSegmentSize(mss)),
            has_scale.then_some(TcpOptionElement::WindowScale(scale)),
            has_timestamps.then_some(TcpOptionElement::Timestamp(0x0203_131e, 0)),
            Some(TcpOptionElement::SelectiveAcknowledgementPermitted),
            Some(TcpOptionElement::Noop),
        ];
        let mut header = TcpHeader::default();
        header.set_options(&order.iter().filter_map(|&at| all[at].clone()).collect::<Vec<_>>())?;
        let (mss, scale) = (mss - 12 * u16::from(has_timestamps), scale * u8::from(has_scale));
        prop_assert_eq!(options_of(header), Some(SynOptions { mss, has_scale, scale }));
    }
}

#[test]
fn signed_multipath_and_broken_options_are_refused() {
    for (what, options) in [
        ("MD5", &[1, 1, 19, 2][..]),
        ("TCP-AO", &[29, 4, 0, 0]),
        ("MPTCP", &[2, 4, 5, 180, 30, 4, 1, 1]),
        ("a length of 0", &[77, 0, 1, 1]),
        ("past the end", &[1, 1, 2, 4]),
        ("two scales", &[3, 3, 7, 3, 3, 2, 1, 1]),
    ] {
        let mut header = TcpHeader::default();
        header.set_options_raw(options).unwrap();
        assert_eq!(options_of(header), None, "{what}");
    }
}

#[test]
fn fragments_other_protocols_and_cut_headers_are_no_segments() {
    let whole = packet(Network::Ipv4, ([1; 16], 1), ([2; 16], 2), TcpHeader::default(), 10);
    let changed = |at: usize, byte| [&whole[..at], &[byte], &whole[at + 1..]].concat();
    assert!(Segment::parse(Network::Ipv4, &whole[..]).is_some());
    for bytes in
        [changed(6, 0x20), changed(7, 1), changed(9, 17), changed(32, 0x40), whole[..35].into()]
    {
        assert_eq!(Segment::parse(Network::Ipv4, &bytes[..]), None, "{bytes:?}");
    }
}
