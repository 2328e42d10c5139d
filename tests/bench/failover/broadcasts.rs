//! Broadcasts among many pods on one uplink: a neighbouring node's failover, and one noisy pod.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr},
    slice, thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use weir_api::names::Mac;
use weir_net::{link, neighbour};
use weir_tests::{
    conflist::Conflist,
    lan::{
        Cable, Nic,
        raw::{RawSocket, arp_request},
        uplink_config,
    },
    pod::Pod,
    stats,
    wait::{eventually, millis, secs},
};

use super::Bench;
use crate::report::{Bound, Target};

const PODS: u8 = 200;
const REPEATS: u8 = 5;
/// A unicast datagram follows every so many announcements.
const SPACING: u8 = 4;
const NOISE_BITS_PER_SECOND: f64 = 1e6;

pub fn broadcasts(bench: &mut Bench<'_>) -> Result<Value> {
    println!("\nBroadcasts among {PODS} pods");
    let cable = bench.lan.cable(&bench.node, Nic::Veth)?;
    let config = uplink_config(slice::from_ref(&cable), json!({})).replace("\"lan\"", "\"busy\"");
    bench.node.write_config(&config)?;
    let list = Conflist::on_uplink("busy", 0);
    let add = |n| {
        let mut pod = Pod::new(&format!("b{n}"))?;
        // Their neighbour entries would fill the kernel's table, which all namespaces share.
        pod.sysctl("ipv6/conf/default/router_solicitations", "0")?;
        eventually("the uplink takes a pod", || Ok(bench.node.add(&list, &mut pod)?))?;
        anyhow::Ok(pod)
    };
    let mut pods: Vec<_> = (0..PODS).map(add).collect::<Result<_>>()?;

    let (mut lost, mut times) = (Vec::new(), [Vec::new(), Vec::new()]);
    for round in 0..REPEATS {
        for (cache, times) in [Cache::Learnt, Cache::Written].into_iter().zip(&mut times) {
            let (missing, time) = burst(bench, &cable, &pods, cache, round)?;
            lost.push(missing as f64);
            times.push(time.as_secs_f64() * 1e3);
        }
    }
    let case = format!("{PODS} pods");
    bench.targets.push(Target::new(
        "Unicast lost to a burst of ARP",
        &case,
        stats::max(&lost),
        Bound::AtMost(0.0),
    ));
    for (how, times) in ["learnt by ARP", "written by hand"].into_iter().zip(&times) {
        println!("Entries {how} were new after {:.0} ms in the median", stats::median(times));
        bench.targets.push(Target::new(
            "Worst time to renew every entry, ms",
            how,
            stats::max(times),
            Bound::AtMost(1000.0),
        ));
    }
    let mut cores = Vec::new();
    for (case, limit) in [("no limit", "unlimited"), ("limit of 1M", "1M")] {
        bench.node.weirctl(&format!("set {} --egress {limit}", pods[0].full_name()))?;
        let used = noise(bench, &pods[0])?;
        bench.targets.push(Target::new(
            "Cores for 1 Mbit/s of broadcasts",
            case,
            used,
            Bound::AtMost(0.25),
        ));
        cores.push(used);
    }
    pods.iter_mut().try_for_each(|pod| anyhow::Ok(bench.node.del(&list, pod)?))?;
    Ok(json!({"pods": PODS, "lostUnicast": lost, "renewedMs": times, "cores": cores}))
}

/// How each pod came by its entry for one of the addresses. The programs see only the first kind.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cache {
    Learnt,
    Written,
}

/// Returns the unicast datagrams lost, and the time until the last pod had the new MAC.
fn burst(
    bench: &Bench<'_>,
    cable: &Cable,
    pods: &[Pod],
    cache: Cache,
    round: u8,
) -> Result<(usize, Duration)> {
    let host = |n| Ipv4Addr::new(198, 18, 5 + cache as u8, n);
    let (old, new) = (Mac([2, 0, 0, 0, round, 1]), Mac([2, 0, 0, 0, round, 2]));
    let (wire, mut tables) = (RawSocket::open(&bench.lan.peer, "eth0")?, Vec::new());
    for (n, pod) in (0..PODS).zip(pods) {
        pod.ip("neighbour flush dev eth0")?;
        let IpAddr::V4(own) = pod.v4() else { bail!("the pod has no IPv4 address") };
        match cache {
            Cache::Learnt => wire.send(&arp_request(old, host(n), own))?,
            Cache::Written => {
                drop(pod.ip(&format!("neighbour add {} lladdr {old} nud stale dev eth0", host(n)))?)
            }
        }
        let netlink = pod.open()?.netlink()?;
        let index = link::by_name(&netlink, "eth0")?.context("no eth0")?.index;
        tables.push(move || neighbour::mac(&netlink, index, host(n).into()));
    }
    let (sender, receiver, target) = bench.lan.peer.to(&pods[0]).udp()?;
    bench.lan.peer.to(&pods[0]).reach()?;
    // Until the VLAN's clock has run down from the last burst.
    thread::sleep(secs(2));
    anyhow::ensure!(tables.iter().all(|mac| mac() == Some(old)), "a pod has no entry to renew");

    let mut start = Instant::now();
    bench.lan.in_one_poll(&bench.node, cable, || {
        for n in 0..PODS {
            wire.send(&arp_request(new, host(n), host(n)))?;
            if n % SPACING == 0 {
                sender.send_to(b"x", target)?;
            }
        }
        start = Instant::now();
        Ok(())
    })?;
    while !tables.is_empty() && start.elapsed() < secs(10) {
        tables.retain(|mac| mac() != Some(new));
        thread::sleep(millis(2));
    }
    let time = start.elapsed();
    let arrived = std::iter::from_fn(|| receiver.recv(&mut [0; 8]).ok()).count();
    Ok((usize::from(PODS / SPACING).saturating_sub(arrived), time))
}

/// All that the machine spends more while a pod sends small broadcasts, the sender and the agent included.
fn noise(bench: &Bench<'_>, pod: &Pod) -> Result<f64> {
    const LENGTH: Duration = secs(6);
    const FRAME_BITS: f64 = 43.0 * 8.0;
    let (sender, _receiver, everyone) =
        pod.to_address(&bench.lan.peer, "198.18.7.255".parse()?).udp()?;
    sender.set_broadcast(true)?;
    let before = idle_seconds()?;
    thread::sleep(LENGTH);
    let (between, start, mut sent) = (idle_seconds()?, Instant::now(), 0.0);
    while start.elapsed() < LENGTH {
        if sent * FRAME_BITS < start.elapsed().as_secs_f64() * NOISE_BITS_PER_SECOND {
            sender.send_to(b"x", everyone)?;
            sent += 1.0;
        } else {
            thread::sleep(millis(1));
        }
    }
    let spent = (between - before) - (idle_seconds()? - between);
    Ok(spent / (sent * FRAME_BITS / NOISE_BITS_PER_SECOND))
}

/// Of all CPUs together.
fn idle_seconds() -> Result<f64> {
    Ok(fs::read_to_string("/proc/uptime")?
        .split_whitespace()
        .nth(1)
        .context("no idle time")?
        .parse()?)
}
