//! Who on an uplink gets a broadcast, and how many copies are made.

use std::{collections::BTreeSet, convert::Infallible};

use proptest::{prelude::*, test_runner::RngSeed};
use weir_dataplane::bond::{
    Ethernet, Filtering, Interest, Listener, MAX_LISTEN_KEYS, MacAddr,
    flood::{
        Admission, Audience, Backlog, Broadcast, COPY_NANOS, FREE_COPIES, FloodClock,
        POD_BURST_NANOS,
    },
    topic::{ListenKey, Topic, TopicKind, neighbour_of},
};

fn key(host: u8) -> ListenKey {
    ListenKey::ipv4([10, 0, 0, host])
}

fn arp(operation: u8, sender: u8, target: u8) -> Vec<u8> {
    let start = [8, 6, 0, 1, 8, 0, 6, 4, 0, operation];
    [&[0xff; 6][..], &[2; 6], &start, &[2; 6], &[10, 0, 0, sender], &[0; 6], &[10, 0, 0, target]]
        .concat()
}

/// ICMPv6 of this type about the address that ends in 1:0203.
fn icmpv6(to: [u8; 6], kind: u8) -> Vec<u8> {
    let ip = [0x86, 0xdd, 0x60, 0, 0, 0, 0, 24, 58, 255];
    [&to[..], &[2; 6], &ip, &[0; 32], &[kind], &[0; 20], &[1, 2, 3]].concat()
}

fn topic(frame: &[u8]) -> Topic {
    Topic::of(&Ethernet::of(frame).unwrap(), frame)
}

fn update(listener: &Listener, filtering: Filtering, keys: &[ListenKey]) {
    let Ok(()) = listener.update(|| Ok::<_, Infallible>((filtering, keys)));
}

#[test]
fn frames_have_their_topics() {
    let (solicited, all_nodes, mdns) =
        ([0x33, 0x33, 0xff, 1, 2, 3], [0x33, 0x33, 0, 0, 0, 1], [0x33, 0x33, 0, 0, 0, 0xfb]);
    let (address, group) =
        (ListenKey::ipv6([1, 2, 3]), ListenKey::group(MacAddr::new(mdns)).unwrap());
    assert_eq!(ListenKey::group(MacAddr::new(solicited)), Some(address));
    for (frame, expected) in [
        (arp(1, 1, 2), Topic::new(TopicKind::Solicitation, key(2))),
        (arp(1, 1, 1), Topic::new(TopicKind::Announcement, key(1))),
        (arp(2, 1, 2), Topic::new(TopicKind::Announcement, key(1))),
        (arp(1, 1, 2)[..40].to_vec(), Topic::GENERAL),
        (icmpv6(solicited, 135), Topic::new(TopicKind::Solicitation, address)),
        (icmpv6(all_nodes, 136), Topic::new(TopicKind::Announcement, address)),
        (icmpv6(all_nodes, 134), Topic::GENERAL),
        (icmpv6(mdns, 128), Topic::new(TopicKind::Group, group)),
    ] {
        assert_eq!(topic(&frame), expected, "{frame:x?}");
    }
    assert_eq!(topic(&icmpv6([0x33, 0x33, 0, 0, 0, 0x16], 143)).kind(), TopicKind::Switches);
}

#[test]
fn a_pod_wants_news_of_its_neighbours_and_every_group_after_a_report() {
    let (listener, request) = (Listener::default(), arp(1, 1, 7));
    let (announcement, group) = (topic(&arp(1, 7, 7)), topic(&icmpv6([0x33; 6], 128)));
    let interests = || [announcement, group].map(|topic| listener.interest(topic));
    assert_eq!(interests(), [Interest::Wants; 2], "nothing is known of it yet");
    update(&listener, Filtering::On, &[key(1)]);
    assert_eq!(interests(), [Interest::None; 2]);
    listener.note_neighbour(neighbour_of(&Ethernet::of(&*request).unwrap(), &*request).unwrap());
    listener.note_report();
    assert_eq!(interests(), [Interest::Wants; 2]);
    update(&listener, Filtering::On, &[key(1)]);
    assert_eq!(interests(), [Interest::Wants, Interest::None]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_pod_hears_the_questions_for_its_addresses_and_no_others(
        lists in prop::collection::vec(prop::collection::btree_set(0u8..60, 0..32), 1..8),
    ) {
        let listener = Listener::default();
        for hosts in &lists {
            update(&listener, Filtering::On, &hosts.iter().copied().map(key).collect::<Vec<_>>());
            let hears = |host: &u8| listener.interest(Topic::new(TopicKind::Solicitation, key(*host))) != Interest::None;
            let heard: BTreeSet<_> = (0..60).filter(hears).collect();
            prop_assert_eq!(heard, if hosts.len() <= MAX_LISTEN_KEYS { hosts.clone() } else { (0..60).collect() });
        }
    }

    #[test]
    fn a_sender_gets_its_rate_of_copies_and_no_more(
        others in FREE_COPIES + 1..1000,
        limit_nanos in prop_oneof![Just(0), 1u64..1_000_000],
    ) {
        const NANOS: u64 = 20_000_000_000;
        let broadcast = Broadcast {
            topic: Topic::GENERAL, interested: 0, others, is_answered: false, limit_nanos, burst_nanos: POD_BURST_NANOS,
        };
        let (clock, cost) = (FloodClock::default(), u64::from(others - FREE_COPIES) * limit_nanos.max(COPY_NANOS));
        let times = (1..NANOS).step_by(cost as usize / 2).take(20_000);
        let last = times.clone().last().unwrap();
        let granted = times.filter(|now| broadcast.admit(Audience::Others, &clock, *now) == Admission::Granted).count();
        prop_assert!((last..=last + POD_BURST_NANOS + 2 * cost).contains(&(granted as u64 * cost + 1)));
        // Its announcements still reach the pods that need them, but not without end.
        let announcement = Broadcast { topic: topic(&arp(1, 1, 1)), interested: others, ..broadcast };
        let admit = |broadcast: Broadcast| broadcast.admit(Audience::Interested, &clock, last);
        prop_assert_eq!(admit(announcement), Admission::Granted);
        prop_assert!((0..=2 * POD_BURST_NANOS / cost).any(|_| admit(announcement) == Admission::Refused));
        prop_assert_eq!(admit(Broadcast { interested: FREE_COPIES, ..announcement }), Admission::Granted);
    }

    /// One poll of a NIC hands over 64 frames, with no turn for the backlog in between.
    #[test]
    fn one_poll_leaves_room_in_the_backlog_on_a_machine_of_any_speed(copies in 5u32..500, each in 100u64..200_000) {
        let (mut backlog, mut now, mut made) = (Backlog::default(), 1 << 40, 0);
        for _ in 0..64 {
            now += 5 * each;
            if backlog.has_room(Audience::Interested, copies, now) {
                backlog.add(copies, now, now + u64::from(copies) * each);
                (now, made) = (now + u64::from(copies) * each, made + copies);
            }
        }
        prop_assert!((256..=640).contains(&made), "{made}");
        prop_assert!(backlog.has_room(Audience::Others, 1000, now + 3 * 512 * each));
    }
}
