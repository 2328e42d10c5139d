//! Packets a second, new connections a second, and the DSCP.

use std::{
    io::{IoSliceMut, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    os::fd::AsRawFd,
    thread,
    time::Instant,
};

use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt};
use socket2::{Domain, SockRef, Socket, Type};
use weir_tests::{lan::raw::RawSocket, nft::PacketCounter, prelude::*, traffic::Route};

const DROPPED: &str = "weir_pod_dropped_packets_total";

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_flood_is_held_to_its_packet_rate_and_neighbours_still_answer)
            .host_and_oldest()
            .exclusive(),
        case!(new_connections_are_held_and_open_ones_are_not).host_and_oldest().exclusive(),
        case!(a_dscp_replaces_the_sockets_own_and_keeps_its_ecn_bits).host_and_oldest(),
        case!(a_packet_socket_hides_nothing_in_a_page_or_behind_tags).host_and_oldest(),
    ]
}

/// Calls `send` at about three times `rate` for a second or more, and checks that `passed` gives
/// the rate's worth. A stall of the machine costs what a burst cannot make up for. Returns how
/// many did not pass.
fn ensure_rate(
    rate: u32,
    mut send: impl FnMut() -> Result<()>,
    passed: impl FnOnce() -> Result<u32>,
) -> Result<f64> {
    let (start, mut stalled) = (Instant::now(), 0.0);
    let (mut last, sent) = (start, 3 * rate * 3 / 2);
    for count in 0..sent {
        thread::sleep((secs(1) * count / (3 * rate)).saturating_sub(start.elapsed()));
        send()?;
        stalled += last.elapsed().saturating_sub(millis(30)).as_secs_f64();
        last = Instant::now();
    }
    let (seconds, passed) = (start.elapsed().as_secs_f64(), f64::from(passed()?));
    let due = |seconds| seconds * f64::from(rate);
    println!("{:.3} of {rate} a second", passed / due(seconds));
    ensure!(
        (0.95 * due(seconds - stalled)..=1.05 * due(seconds)).contains(&passed),
        "{passed} in {seconds:.2} s at {rate}"
    );
    Ok(f64::from(sent) - passed)
}

fn a_flood_is_held_to_its_packet_rate_and_neighbours_still_answer() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    let list = Conflist::chained().dual_stack().with(json!({"ingressPacketRate": 100}));
    let mut pod = Pod::new("web")?.annotation("weir/egress-packet-rate", "100");
    node.add(&list, &mut pod)?;
    for (route, direction) in [(pod.to(&peer), "egress"), (peer.to_v6(&pod), "ingress")] {
        route.reach()?;
        // So that the flood has to find its neighbours again.
        pod.ip("neighbour flush all")?;
        let (sender, receiver, target) = route.udp()?;
        let send = || Ok(sender.send_to(&[0; 64], target).map(drop)?);
        let withheld = ensure_rate(100, send, || {
            Ok((0..).take_while(|_| receiver.recv(&mut [0; 64]).is_ok()).count() as u32)
        })?;
        let labels = [("reason", "packet_rate"), ("direction", direction)];
        let counted = node.metrics()?.of(&pod, DROPPED, &labels)?;
        // The receiver's socket may have lost some too.
        ensure!(counted > withheld / 2.0, "{direction}: {counted} of {withheld} are counted");
    }

    // One GSO packet puts this pod's clock many seconds ahead.
    let list = Conflist::chained().dual_stack().with(json!({"egressPacketRate": 1}));
    let mut slow = Pod::new("slow")?;
    node.add(&list, &mut slow)?;
    let (sender, _receiver, target) = slow.to(&peer).udp()?;
    setsockopt(&sender, sockopt::UdpGsoSegment, &100)?;
    sender.send_to(&[0; 6000], target)?;
    for route in [peer.to(&slow), peer.to_v6(&slow)] {
        Ns::current("node")?.ip("neighbour flush all")?;
        let (sender, receiver, target) = route.udp()?;
        eventually_within(secs(10), "the node finds the pod", || {
            sender.send_to(b"x", target)?;
            Ok(receiver.recv(&mut [0])?)
        })?;
    }

    node.weirctl("bypass on")?;
    ensure!(Numbered::every(millis(2)).count(200).run(pod.to(&peer))?.lost == 0, "bypass lifts it");
    let described = node.weirctl("describe default/web")?;
    let line = described.lines().rfind(|line| line.contains("Packets:"));
    ensure!(line.is_some_and(|line| line.contains("not enforced")), "{described}");
    Ok(())
}

fn new_connections_are_held_and_open_ones_are_not() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    let list = Conflist::chained().dual_stack().with(json!({"egressConnectionRate": "75"}));
    let mut pod = Pod::new("web")?.egress("20M").annotation("weir/ingress-connection-rate", "75");
    node.add(&list, &mut pod)?;
    for (route, direction) in [(pod.to_v6(&peer), "egress"), (peer.to(&pod), "ingress")] {
        route.reach()?;
        let listener = route.to.enter(|| Ok(TcpListener::bind((route.address, 0))?))?;
        SockRef::from(&listener).listen(4096)?;
        let address = listener.local_addr()?;
        let mut open = route.from.enter(|| Ok(TcpStream::connect(address)?))?;
        let (mut accepted, _) = listener.accept()?;
        open.set_nodelay(true)?;
        thread::sleep(millis(100));

        // A socket that is closed at once sends one SYN.
        let syns = PacketCounter::add(route.to, "inet syns", "input", "tcp flags syn")?;
        let withheld = route.from.enter(|| {
            let connect = || {
                let socket =
                    Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
                socket.connect(&address.into()).ok();
                open.write_all(b"x")?;
                Ok(accepted.read_exact(&mut [0])?)
            };
            ensure_rate(75, connect, || Ok(syns.count()?.try_into()?))
        })?;
        let drops = |reason| {
            node.metrics()?.of(&pod, DROPPED, &[("reason", reason), ("direction", direction)])
        };
        let counted = drops("connection_rate")?;
        ensure!(counted >= withheld.max(1.0), "{direction}: {counted} of {withheld} are counted");
        ensure!(drops("packet_rate")? == 0.0, "{direction}");
    }
    let status = node.attachment(&pod)?;
    ensure!(status.conditions.is_empty() && status.egress.enforced, "{status:?}");
    Ok(())
}

/// The traffic class of the next datagram, as the receiver sees it.
fn traffic_class(route: Route<'_>, sent_with: u32) -> Result<i32> {
    route.reach()?;
    let (sender, receiver, target) = route.udp()?;
    if let SocketAddr::V4(_) = target {
        SockRef::from(&sender).set_tos_v4(sent_with)?;
        setsockopt(&receiver, sockopt::IpRecvTos, &true)?;
    } else {
        SockRef::from(&sender).set_tclass_v6(sent_with)?;
        setsockopt(&receiver, sockopt::Ipv6RecvTClass, &true)?;
    }
    receiver.set_read_timeout(Some(secs(10)))?;
    sender.send_to(b"x", target)?;
    let (mut byte, mut space) = ([0], nix::cmsg_space!(i32));
    let mut buffers = [IoSliceMut::new(&mut byte)];
    let message =
        recvmsg::<()>(receiver.as_raw_fd(), &mut buffers, Some(&mut space), MsgFlags::empty())?;
    match message.cmsgs()?.next() {
        Some(ControlMessageOwned::Ipv4Tos(class)) => Ok(class.into()),
        Some(ControlMessageOwned::Ipv6TClass(class)) => Ok(class),
        other => bail!("{other:?}"),
    }
}

fn a_dscp_replaces_the_sockets_own_and_keeps_its_ecn_bits() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    for pod in [Pod::numbered()?, Pod::numbered()?.egress("10M")] {
        let mut pod = pod.annotation("weir/dscp", "af41");
        node.add(&Conflist::chained().dual_stack(), &mut pod)?;
        for route in [pod.to(&peer), pod.to_v6(&peer)] {
            for (sent, seen) in [(0, 34 << 2), (46 << 2 | 2, 34 << 2 | 2), (1, 34 << 2 | 1)] {
                ensure!(traffic_class(route, sent)? == seen, "{} with {sent}", route.address);
            }
        }
        ensure!(traffic_class(peer.to(&pod), 8)? == 8, "ingress was marked");
        // A wrong checksum would stop it.
        let marked = Tcp::lasting(secs(60)).start(pod.to(&peer))?;
        marked.wait_for_more(100_000)?;
        marked.stop()?;
    }
    Ok(())
}

fn a_packet_socket_hides_nothing_in_a_page_or_behind_tags() -> Result<()> {
    const FRAMES: u64 = 20;
    let node = Node::start()?;
    let mut pod = Pod::new("web")?.annotation("weir/dscp", "cs1");
    pod = pod.annotation("weir/egress-connection-rate", "1");
    node.add(&Conflist::chained(), &mut pod)?;
    let host_end = pod.host_end().context("no host end")?;
    pod.ip("link set eth0 mtu 9000")?;
    node.ip(&format!("link set {host_end} mtu 9000"))?;
    // Netfilter's ingress hook comes after TC's.
    let hook = format!("ingress device {host_end}");
    let all = PacketCounter::add(&node, "netdev sent", &hook, "ether saddr 02:02:02:02:02:02")?;
    let marked = PacketCounter::add(&node, "netdev marked", &hook, "@nh,8,6 8")?;

    // A frame of more than a page has only its Ethernet header in the linear part.
    let mut udp = vec![0; 5000];
    udp[..10].copy_from_slice(&[0x45, 46 << 2, 0x13, 0x88, 0, 0, 0, 0, 64, 17]);
    let socket = RawSocket::open(&pod, "eth0")?;
    let send = |tags: &[u8]| socket.send(&[&[2; 12][..], tags, &[8, 0], &udp].concat());
    for _ in 0..FRAMES {
        send(&[0x81, 0, 0, 0, 0x81, 0, 0, 0])?;
        send(&[])?;
    }
    marked.reaches(FRAMES)?;
    ensure!(all.count()? == FRAMES, "{} frames have passed", all.count()?);
    let drops = node.attachment(&pod)?.egress.traffic.dropped_packets;
    ensure!((drops.backstop, drops.total()) == (FRAMES, FRAMES), "{drops:?}");
    Ok(())
}
