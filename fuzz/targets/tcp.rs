//! TCP headers: no panic, and whatever segments come and go, no window is raised.

#![no_main]

use weir_dataplane::{
    Direction,
    controls::Kind,
    shaper::{Pacer, ShaperConfig, State},
    sharing::{LocalFlows, Peer},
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
    let flows = LocalFlows::new(1);
    for record in input.chunks(RECORD) {
        let [control, packet @ ..] = record else { return };
        let is_v6 = packet.first().is_some_and(|byte| byte >> 4 == 6);
        let network = if is_v6 { Network::Ipv6 } else { Network::Ipv4 };
        let direction = Direction::from_index((control & 1).into());
        if let Some(peer) = Peer::parse(network, direction, packet) {
            flows.learn(&peer, control & 4 != 0, nanos);
            assert_eq!(flows.contains(&peer, || nanos), control & 4 != 0);
        }
        let kind = Kind::of(if is_v6 { 0x86dd } else { 0x0800 }, packet);
        let Some(segment) = Segment::parse(network, packet) else { continue };
        let is_opening = segment.flags & (Flags::SYN | Flags::ACK) == Flags::SYN;
        assert_eq!(kind == Kind::Opening, is_opening);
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
