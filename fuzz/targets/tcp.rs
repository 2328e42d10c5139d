//! TCP headers: no panic, and whatever segments come and go, no window is raised.

#![no_main]

use weir_dataplane::{
    Direction,
    shaper::{Pacer, ShaperConfig, State},
    steering::{Queue, Windows},
    tcp::{Flags, Segment, SynOptions},
    time::Instant,
    wire::Network,
};

/// A record is a byte that gives the direction and the pause, and then a packet's headers.
const RECORD: usize = 1 + 80;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let config = ShaperConfig::new(Direction::Ingress, 10_000_000, None, 1500, Pacer::FQ);
    let (state, windows, mut nanos) = (State::default(), Box::<Windows>::default(), 1 << 40);
    for record in input.chunks(RECORD) {
        let [control, packet @ ..] = record else { return };
        let is_v6 = packet.first().is_some_and(|byte| byte >> 4 == 6);
        let network = if is_v6 { Network::Ipv6 } else { Network::Ipv4 };
        let Some(segment) = Segment::parse(network, packet) else { continue };
        let options = SynOptions::parse(&segment, packet);
        assert!(options.is_none_or(|it| it.scale <= 14 && it.mss >= 524));

        nanos += 1 << (control >> 3);
        let queue = Queue { config: &config, state: &state, now: Instant::from_nanos(nanos) };
        if control & 1 == 0 {
            windows.receive(&segment, &queue, || options);
        } else if !segment.flags.contains(Flags::SYN) {
            assert!(windows.steer(&segment, &queue, || control & 2 != 0) <= segment.window);
        } else if let Some(options) = options {
            assert!(windows.offer(&segment, options, &queue) <= segment.window);
        }
    }
});
