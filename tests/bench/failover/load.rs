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
    wait::secs,
};

use super::{Bench, Driver, Subject, outage::probing};
use crate::{
    report::{Bound, Target},
    table::{Table, figure},
};

const PACKETS: usize = 10_000;
const SWITCHES: u64 = 10;
const REPEATS: usize = 3;
const TABLE: Table = Table(&[("bond", -10), ("TCP Gbit/s", 10), ("64-byte kpps", 12)]);

impl Bench<'_> {
    pub(super) fn busy(&mut self) -> Result<Value> {
        println!("\nProbing for {} s with every core busy", self.args.busy);
        let switches =
            self.with_pod((Driver::Weir, Nic::Veth), probing(), |Subject { pod, .. }| {
                let before = self.node.bond(pod)?.failovers.probe;
                let (end, cores) = (
                    Instant::now() + secs(self.args.busy.into()),
                    thread::available_parallelism()?,
                );
                thread::scope(|scope| {
                    for _ in 0..cores.get() {
                        scope.spawn(|| while Instant::now() < end {});
                    }
                });
                Ok(self.node.bond(pod)?.failovers.probe - before)
            })?;
        let case = format!("{} s", self.args.busy);
        let what = "False switches with every core busy";
        self.targets.push(Target::new(what, &case, switches as f64, Bound::AtMost(0.0)));
        Ok(json!({"seconds": self.args.busy, "switches": switches}))
    }

    pub(super) fn manual(&mut self) -> Result<Value> {
        println!("\nSwitching {SWITCHES} times during {PACKETS} packets each way");
        let mut runs = Vec::new();
        for policy in 0..3 {
            let keys = json!({"failOverMac": policy});
            let faults =
                self.with_pod((Driver::Weir, Nic::Veth), keys, |it| self.switch_often(it))?;
            let (what, case) =
                ("Lost or doubled by weirctl failover", format!("failOverMac {policy}"));
            self.targets.push(Target::new(what, &case, faults as f64, Bound::AtMost(0.0)));
            runs.push(json!({"failOverMac": policy, "lostOrDoubled": faults}));
        }
        Ok(json!(runs))
    }

    /// Both streams outlast the switches, and carry at least [`PACKETS`].
    fn switch_often(&self, Subject { pod, .. }: &Subject) -> Result<usize> {
        let packets =
            Numbered::every(Duration::from_micros(if is_emulated() { 1000 } else { 200 }));
        let peer = &self.lan.peer;
        let streams = [packets.start(pod.to(peer))?, packets.start(peer.to(pod))?];
        for _ in 0..SWITCHES {
            self.node.weirctl(&format!("failover {}", pod.full_name()))?;
            streams[0].wait_for_more(PACKETS as u64 / SWITCHES)?;
        }
        streams[1].wait_for_more((PACKETS as u64).saturating_sub(streams[1].received()))?;
        let faults = streams.map(|stream| stream.stop().map(|it| it.lost + it.duplicates));
        faults.into_iter().sum()
    }

    pub(super) fn throughput(&mut self) -> Result<Value> {
        let drivers = [Driver::Weir, Driver::Kernel(100)];
        let drivers = &drivers[..1 + usize::from(self.has_driver)];
        let mut runs = vec![[Vec::new(), Vec::new()]; drivers.len()];
        TABLE.header();
        for _ in 0..REPEATS {
            for (driver, [bulk, small]) in drivers.iter().zip(&mut runs) {
                let [bits, packets] =
                    self.with_pod((*driver, Nic::Veth), json!({}), |it| self.rates(it))?;
                TABLE.row([driver.label(), figure(bits / 1e9), figure(packets / 1e3)]);
                bulk.push(bits);
                small.push(packets);
            }
        }
        if let [weir, kernel] = &runs[..] {
            for (index, case) in ["bulk TCP", "64-byte packets"].into_iter().enumerate() {
                let ratio = stats::median(&weir[index]) / stats::median(&kernel[index]);
                let what = "Throughput over the kernel bond's";
                self.targets.push(Target::new(what, case, ratio, Bound::AtLeast(0.9)));
            }
        }
        let describe = |(driver, [bulk, small]): (_, [Vec<f64>; 2])| json!({"driver": driver, "tcpBitsPerSecond": bulk, "smallPacketsPerSecond": small});
        Ok(drivers.iter().zip(runs).map(describe).collect())
    }

    /// TCP's bits, and small packets, per second.
    fn rates(&self, Subject { pod, .. }: &Subject) -> Result<[f64; 2]> {
        let route = pod.to(&self.lan.peer);
        let tcp = Tcp::lasting(secs(3)).run(route)?;
        let flood = Flood::new(10e9, secs(3)).size(64).run(route)?;
        Ok([tcp.received.mean_after_first(), flood.received.mean_after_first() / 8.0 / 64.0])
    }
}
