//! Broadcasts and multicasts among many pods on an uplink.

use std::net::{IpAddr, Ipv4Addr};

use weir_api::names::Mac;
use weir_tests::{
    harness::is_emulated,
    lan::{
        Lan, Nic,
        raw::{ARP, RawSocket, arp_request},
        uplink_config,
    },
    prelude::*,
};

use super::tools::{BROADCAST, OneWay, add_pod, mac};

const STRANGER: Mac = Mac([2, 0, 0, 0, 0, 9]);

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_question_reaches_only_the_pod_that_can_answer).host_and_oldest(),
        case!(a_burst_loses_no_unicast_and_no_announcement)
            .host_and_newest()
            .exclusive()
            .needs(Need::Tool("ethtool")),
        case!(a_pod_pays_for_its_own_copies).host_only(),
    ]
}

struct Segment {
    node: Node,
    lan: Lan,
    cable: weir_tests::lan::Cable,
    pods: Vec<Pod>,
}

impl Segment {
    fn new(pods: usize) -> Result<Self> {
        let (node, lan) = (Node::new()?, Lan::new()?);
        let cable = lan.cable(&node, Nic::Veth)?;
        node.write_config(&uplink_config(std::slice::from_ref(&cable), json!({})))?;
        node.start_agent()?;
        let add = |n| add_pod(&node, &Conflist::on_uplink("lan", 0), &format!("p{n}"));
        let pods: Vec<_> = (0..pods).map(add).collect::<Result<_>>()?;
        Ok(Self { node, lan, cable, pods })
    }
}

fn host(n: u8) -> Ipv4Addr {
    Ipv4Addr::new(198, 18, 6, n)
}

/// How many of the frames are ARP or neighbour solicitations that ask for `address`.
fn questions(frames: &[Vec<u8>], address: IpAddr) -> usize {
    let asks = |frame: &&Vec<u8>| match address {
        IpAddr::V4(it) => {
            frame[12..14] == ARP
                && frame[21] == 1
                && frame[28..32] != it.octets()
                && frame[38..42] == it.octets()
        }
        IpAddr::V6(it) => frame.get(54) == Some(&135) && frame.get(62..78) == Some(&it.octets()),
    };
    frames.iter().filter(asks).count()
}

fn a_question_reaches_only_the_pod_that_can_answer() -> Result<()> {
    let Segment { node, lan, pods, .. } = &Segment::new(3)?;
    let [owner, asker, bystander] = &pods[..] else { bail!("three pods") };
    owner.ip_batch(
        "address add 198.18.5.1/21 dev eth0\naddress add fd00:18::5:1/64 dev eth0 nodad",
    )?;
    let later: [IpAddr; 2] = ["198.18.5.1".parse()?, "fd00:18::5:1".parse()?];
    eventually("the agent knows the new addresses", || {
        let listed = node.weirctl("bonds")?;
        ensure!(later.iter().all(|it| listed.contains(&format!("{it}/"))), "{listed}");
        Ok(())
    })?;
    let (heard, overheard) = (RawSocket::open(owner, "eth0")?, RawSocket::open(bystander, "eth0")?);
    for address in [owner.v4(), owner.v6(), later[0], later[1]] {
        for from in [&lan.peer, &asker.ns] {
            from.ip("neighbour flush dev eth0")?;
            let path = OneWay::new(from, owner, address)?;
            ensure!(path.copies()? == 1 && questions(&heard.take(), address) > 0, "{address}");
        }
        ensure!(
            questions(&overheard.take(), address) == 0,
            "the bystander was asked for {address}"
        );
    }

    // An address that is on no link, as with proxy ARP or a stack in user space.
    owner.ip("route add local 198.18.5.2 dev lo")?;
    ensure!(OneWay::new(&lan.peer, owner, "198.18.5.2".parse()?)?.copies()? == 1);

    // Duplicate address detection, by a pod and by another host.
    for (ns, address) in [(&asker.ns, later[1]), (&lan.peer, owner.v6())] {
        ns.sysctl("ipv6/conf/eth0/accept_dad", "1")?;
        ns.ip(&format!("address add {address}/64 dev eth0"))?;
        eventually("the duplicate is found", || {
            ensure!(ns.ip("address show dev eth0")?.contains("dadfailed"));
            Ok(())
        })?;
    }
    for group in ["239.1.2.3", "ff15::1234"] {
        let path = OneWay::new(&lan.peer, bystander, group.parse()?)?;
        path.wait_until_open()?;
        ensure!(path.copies()? == 1);
    }

    // An address moves, with nobody to tell the programs.
    node.kill_agent();
    owner.ip("address delete 198.18.5.1/21 dev eth0")?;
    bystander.ip("address add 198.18.5.1/21 dev eth0")?;
    lan.peer.ip("neighbour flush dev eth0")?;
    lan.peer.to_address(bystander, later[0]).reach()
}

fn a_burst_loses_no_unicast_and_no_announcement() -> Result<()> {
    const DATAGRAMS: usize = 10;
    // Over a backlog's 1,000 copies, within one poll's 64 frames.
    const BROADCASTS: u8 = 52;
    let Segment { node, lan, cable, pods } = &Segment::new(21)?;
    let (first, last) = (&pods[0], &pods[20]);
    let wire = RawSocket::open(&lan.peer, "eth0")?;
    let (sender, receiver, target) = lan.peer.to(first).udp()?;
    lan.peer.to(first).reach()?;
    // Returns how many of the datagrams behind the broadcasts arrive.
    let burst = |broadcast: &dyn Fn(u8) -> Result<()>| {
        lan.in_one_poll(node, cable, || {
            (0..BROADCASTS).try_for_each(broadcast)?;
            (0..DATAGRAMS).try_for_each(|_| Ok(sender.send_to(b"x", target).map(drop)?))
        })?;
        let ticks = if is_emulated() { 500 } else { 100 };
        anyhow::Ok(
            (0..ticks).filter(|_| receiver.recv(&mut [0; 8]).is_ok()).take(DATAGRAMS).count(),
        )
    };
    let announce = |mac| move |n| arp_request(mac, host(n), host(n));
    let wait_for_entry = |pod: &Pod, address: Ipv4Addr, mac: Mac| {
        eventually(&format!("{} has {mac} for {address}", pod.name), || {
            ensure!(pod.ip(&format!("neighbour show {address}"))?.contains(&mac.to_string()));
            Ok(())
        })
    };

    // The programs have seen one of these pods answer its neighbour, and know nothing of the other's.
    let cached = host(BROADCASTS - 1);
    let IpAddr::V4(own) = first.v4() else { bail!("IPv4") };
    wire.send(&arp_request(mac(&lan.peer, "eth0")?, cached, own))?;
    wait_for_entry(first, cached, mac(&lan.peer, "eth0")?)?;
    last.ip(&format!("neighbour add {cached} lladdr 02:00:00:00:00:01 nud stale dev eth0"))?;
    ensure!(burst(&|n| wire.send(&announce(STRANGER)(n)))? == DATAGRAMS);
    wait_for_entry(first, cached, STRANGER)?;
    wait_for_entry(last, cached, STRANGER)?;

    // Each of these arrives whole and once, whether the programs copied it or the agent.
    let (shouter, listener, everyone) = lan.peer.to_address(last, BROADCAST.parse()?).udp()?;
    shouter.set_broadcast(true)?;
    ensure!(burst(&|n| Ok(shouter.send_to(&[n], everyone).map(drop)?))? == DATAGRAMS);
    let mut numbers = Vec::new();
    eventually("every broadcast arrives", || {
        let mut number = [0];
        while listener.recv(&mut number).is_ok() {
            numbers.push(number[0]);
        }
        ensure!(numbers.len() >= BROADCASTS.into(), "{numbers:?}");
        Ok(())
    })?;
    numbers.sort_unstable();
    ensure!(numbers.iter().copied().eq(0..BROADCASTS), "{numbers:?}");
    let counted = |name| node.metrics()?.get(name, &[("uplink", "lan")]);
    ensure!(counted("weir_uplink_flood_copies_total")? >= 2.0 * 21.0 * f64::from(BROADCASTS));
    ensure!(counted("weir_uplink_flood_dropped_packets_total")? == 0.0);

    // With no agent, what does not fit is dropped and counted, but not for a pod that needs it.
    node.kill_agent();
    std::thread::sleep(secs(2));
    let moved = Mac([2, 0, 0, 0, 0, 10]);
    ensure!(burst(&|n| wire.send(&announce(moved)(n)))? == DATAGRAMS);
    wait_for_entry(first, cached, moved)?;
    node.start_agent()?;
    ensure!(counted("weir_uplink_flood_dropped_packets_total")? > 0.0);
    Ok(())
}

fn a_pod_pays_for_its_own_copies() -> Result<()> {
    const LIMIT: f64 = 200e3;
    const SENT: usize = 400;
    let Segment { node, lan, pods, .. } = &Segment::new(14)?;
    let noisy = add_pod(
        node,
        &Conflist::on_uplink("lan", 0).with(json!({"egressRate": LIMIT as u64})),
        "noisy",
    )?;
    let of_noisy = |name, labels: &[(&str, &str)]| node.metrics()?.of(&noisy, name, labels);
    let (before, start) =
        (of_noisy("weir_bond_flood_copies_total", &[])?, std::time::Instant::now());
    let (sender, on_wire, everyone) = noisy.to_address(&lan.peer, BROADCAST.parse()?).udp()?;
    sender.set_broadcast(true)?;
    // Within its limit, and each reaches the wire before the next is sent.
    for _ in 0..SENT {
        sender.send_to(&[0; 58], everyone)?;
        eventually("it reaches the wire", || Ok(on_wire.recv(&mut [0; 8])?))?;
    }
    let copies = of_noisy("weir_bond_flood_copies_total", &[])? - before;
    // Ten of each frame's fourteen copies are charged, at 800 bits each, with a burst of 2 s.
    let most = (start.elapsed().as_secs_f64() + 2.1) * LIMIT / 800.0 * 1.4;
    ensure!((400.0..most).contains(&copies), "{copies} copies, and at most {most}");
    ensure!(of_noisy("weir_bond_dropped_packets_total", &[("reason", "flood")])? > 0.0);
    // Its neighbours' broadcasts, and its own unicast, are as they were.
    ensure!(OneWay::new(&pods[0], &pods[1], BROADCAST.parse()?)?.copies()? == 1);
    ensure!(OneWay::new(&noisy, &pods[1], pods[1].v4())?.copies()? == 1);
    Ok(())
}
