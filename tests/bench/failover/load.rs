//! A bond under load: busy cores, planned switches, and its throughput.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use serde_json::{Value, json};
use weir_tests::{
    harness::is_emulated,
    lan::Nic,
    stats,
    traffic::{Flood, Numbered, Tcp},
    wait::{millis, secs},
};

use super::{Bench, Driver, Subject, outage::probing};
use crate::{
    report::{Bound, Target},
    table::{Table, figure, spread},
};

const PACKETS: usize = 10_000;
const SWITCHES: u64 = 10;
/// Many short runs, so that both bonds of a repeat meet the machine at one speed.
const REPEATS: usize = 31;
const RUN_TIME: Duration = millis(300);
const TABLE: Table = Table(&[
    ("bond", -10),
    ("TCP Gbit/s", 10),
    ("min-max", 13),
    ("64-byte kpps", 12),
    ("min-max", 13),
]);

pub fn busy(bench: &mut Bench<'_>) -> Result<Value> {
    println!("\nProbing for {} s with every core busy", bench.args.busy);
    let switches =
        bench.with_pod((Driver::Weir, Nic::Veth), probing(), |Subject { pod, .. }| {
            let before = bench.node.bond(pod)?.failovers.probe;
            let (end, cores) =
                (Instant::now() + secs(bench.args.busy.into()), thread::available_parallelism()?);
            thread::scope(|scope| {
                for _ in 0..cores.get() {
                    scope.spawn(|| while Instant::now() < end {});
                }
            });
            Ok(bench.node.bond(pod)?.failovers.probe - before)
        })?;
    let case = format!("{} s", bench.args.busy);
    let what = "False switches with every core busy";
    bench.targets.push(Target::new(what, &case, switches as f64, Bound::AtMost(0.0)));
    Ok(json!({"seconds": bench.args.busy, "switches": switches}))
}

pub fn manual(bench: &mut Bench<'_>) -> Result<Value> {
    println!("\nSwitching {SWITCHES} times during {PACKETS} packets each way");
    let mut runs = Vec::new();
    for policy in 0..3 {
        let keys = json!({"failOverMac": policy});
        let faults =
            bench.with_pod((Driver::Weir, Nic::Veth), keys, |it| switch_often(bench, it))?;
        let (what, case) = ("Lost or doubled by weirctl failover", format!("failOverMac {policy}"));
        bench.targets.push(Target::new(what, &case, faults as f64, Bound::AtMost(0.0)));
        runs.push(json!({"failOverMac": policy, "lostOrDoubled": faults}));
    }
    Ok(json!(runs))
}

/// Both streams outlast the switches, and carry at least [`PACKETS`].
fn switch_often(bench: &Bench<'_>, Subject { pod, .. }: &Subject) -> Result<usize> {
    let packets = Numbered::every(Duration::from_micros(if is_emulated() { 1000 } else { 200 }));
    let peer = &bench.lan.peer;
    let streams = [packets.start(pod.to(peer))?, packets.start(peer.to(pod))?];
    for _ in 0..SWITCHES {
        bench.node.weirctl(&format!("failover {}", pod.full_name()))?;
        streams[0].wait_for_more(PACKETS as u64 / SWITCHES)?;
    }
    streams[1].wait_for_more((PACKETS as u64).saturating_sub(streams[1].received()))?;
    let faults = streams.map(|stream| stream.stop().map(|it| it.lost + it.duplicates));
    faults.into_iter().sum()
}

pub fn throughput(bench: &mut Bench<'_>) -> Result<Value> {
    let drivers = [Driver::Weir, Driver::Kernel(100)];
    let runs = bench.with_pod((drivers[0], Nic::Veth), json!({}), |weir| {
        if !bench.has_driver {
            return take_turns(bench, &[weir]);
        }
        bench.with_pod((drivers[1], Nic::Veth), json!({}), |it| take_turns(bench, &[weir, it]))
    })?;
    TABLE.header();
    for (driver, [bulk, small]) in drivers.iter().zip(&runs) {
        let cells = [(bulk, 1e9), (small, 1e3)].map(|(rates, unit)| {
            let rates: Vec<_> = rates.iter().map(|rate| rate / unit).collect();
            [figure(stats::median(&rates)), spread(&rates)]
        });
        TABLE.row([driver.label()].into_iter().chain(cells.into_iter().flatten()));
    }
    if let [weir, kernel] = &runs[..] {
        for (index, (case, least)) in
            [("bulk TCP", 0.9), ("64-byte packets", 1.0)].into_iter().enumerate()
        {
            let pairs = weir[index].iter().zip(&kernel[index]);
            let ratios: Vec<_> = pairs.map(|(weir, kernel)| weir / kernel).collect();
            let what = "Throughput over the kernel bond's";
            bench.targets.push(Target::median(what, case, &ratios, Bound::AtLeast(least)));
        }
    }
    let describe = |(driver, [bulk, small]): (_, [Vec<f64>; 2])| json!({"driver": driver, "tcpBitsPerSecond": bulk, "smallPacketsPerSecond": small});
    Ok(drivers.iter().zip(runs).map(describe).collect())
}

/// For each pod, TCP's bits and small packets per second in each repeat. The
/// runs that are compared are next to each other, and go first in turn.
fn take_turns(bench: &Bench<'_>, subjects: &[&Subject]) -> Result<Vec<[Vec<f64>; 2]>> {
    let mut runs = vec![[Vec::new(), Vec::new()]; subjects.len()];
    let routes = subjects.iter().map(|it| it.pod.to(&bench.lan.peer));
    let mut turns: Vec<_> = routes.zip(&mut runs).collect();
    for _ in 0..REPEATS {
        for (route, [bulk, _]) in &mut turns {
            bulk.push(Tcp::lasting(RUN_TIME).run(*route)?.received.mean());
        }
        for (route, [_, small]) in &mut turns {
            let flood = Flood::new(10e9, RUN_TIME).size(64).run(*route)?;
            small.push(flood.received.mean() / 8.0 / 64.0);
        }
        turns.reverse();
    }
    Ok(runs)
}
