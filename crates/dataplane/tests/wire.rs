//! Packet sizes from their headers.

use proptest::{prelude::*, test_runner::RngSeed};
use weir_dataplane::wire::{ETHERNET, Network, Size, TCP, UDP};

fn size(len: u32, gso_size: u32, network: Network, headers: &[u8]) -> Size {
    Size::of(len, gso_size, network, |offset| headers.get(offset as usize).copied())
}

/// Network and transport headers, with options and extension headers.
fn headers() -> impl Strategy<Value = (Network, Vec<u8>)> {
    let transport = prop_oneof![
        Just((UDP, vec![0; 8])),
        (5u8..16).prop_map(|words| {
            let mut header = vec![0; usize::from(words) * 4];
            header[12] = words << 4;
            (TCP, header)
        }),
    ];
    let extensions = prop::collection::vec(0u8..4, 0..=4);
    (transport, prop::option::of(5u8..16), extensions).prop_map(
        |((mut next, mut bytes), ipv4_words, extensions)| {
            if let Some(words) = ipv4_words {
                let mut header = vec![0; usize::from(words) * 4];
                (header[0], header[9]) = (0x40 | words, next);
                return (Network::Ipv4, [header, bytes].concat());
            }
            for units in extensions {
                let mut extension = vec![0; (usize::from(units) + 1) * 8];
                (extension[0], extension[1]) = (next, units);
                (next, bytes) = (60, [extension, bytes].concat());
            }
            let mut header = vec![0; 40];
            header[6] = next;
            (Network::Ipv6, [header, bytes].concat())
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_gso_packet_costs_what_its_segments_would(
        (network, headers) in headers(), payload in 1usize..200_000, gso_size in 48usize..9000,
    ) {
        let header_len = ETHERNET as usize + headers.len();
        let frames: Vec<_> = vec![(); payload].chunks(gso_size).map(|chunk| header_len + chunk.len()).collect();
        let expected = Size { bytes: frames.iter().sum::<usize>() as u32, segments: frames.len() as u32 };
        prop_assert_eq!(size((header_len + payload) as u32, gso_size as u32, network, &headers), expected);
    }

    #[test]
    fn no_headers_make_a_packet_cheaper_than_its_length(
        bytes in prop::collection::vec(prop_oneof![any::<u8>(), Just(0), Just(TCP)], 0..120),
        ether_type in prop::sample::select(vec![0x0800, 0x86dd, 0x0806]),
        len in any::<u32>(), gso_size in any::<u16>(),
    ) {
        let size = size(len, gso_size.into(), Network::of(ether_type), &bytes);
        prop_assert!(size.bytes >= len && size.segments >= 1);
    }
}
