//! `bench failover`: what a failure costs, beside the kernel's bond where the
//! kernel has one.

mod balance;
mod broadcasts;
mod load;
mod outage;
mod standby;
mod uplink;

use anyhow::Result;
use clap::{ValueEnum, value_parser};
use serde::Serialize;
use serde_json::{Value, json};
use weir_api::bond_status::LinkState;
use weir_tests::{
    conflist::Conflist,
    harness::is_emulated,
    lan::{Cable, Lan, Nic},
    needs::Need,
    node::Node,
    pod::Pod,
    wait::eventually,
};

use crate::report::{Report, Target};

#[derive(clap::Args)]
pub struct Args {
    /// What to measure [default: all]
    #[arg(long, value_delimiter = ',')]
    parts: Vec<Part>,
    /// Failures for each kind of bond and link
    #[arg(long, default_value_t = 50, value_parser = value_parser!(u16).range(1..))]
    cuts: u16,
    /// For how long probes must not misjudge a link while every core is busy
    #[arg(long, default_value_t = 60, value_name = "SECONDS")]
    busy: u16,
    /// Pods on the shared uplink
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u16).range(1..=990))]
    pods: u16,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    /// Outage when a link loses carrier
    Carrier,
    /// Outage when a path dies with carrier up
    Probes,
    /// False switches while every core is busy
    Busy,
    /// Packets lost to `weirctl failover`
    Manual,
    /// Bulk TCP and small packets
    Throughput,
    /// What XDP saves on a flooded standby, and costs the active link. Only in a virtual machine.
    Standby,
    /// Throughput and outages of balance-xor
    Balance,
    /// Bursts of ARP, and a noisy pod, among 200 on an uplink. Not in an emulated machine.
    Broadcasts,
    /// How soon all pods of an uplink are announced. Not in an emulated machine.
    Uplink,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
enum Driver {
    Weir,
    /// The kernel's bond, with this `miimon`.
    Kernel(u32),
}

impl Driver {
    fn label(self) -> String {
        match self {
            Self::Weir => "weir".to_owned(),
            Self::Kernel(miimon) => format!("miimon {miimon}"),
        }
    }
}

struct Bench<'a> {
    args: &'a Args,
    node: Node,
    lan: Lan,
    has_driver: bool,
    targets: Vec<Target>,
}

/// A pod on two links.
struct Subject<'a> {
    driver: Driver,
    pod: Pod,
    cables: &'a [Cable; 2],
    list: Conflist,
}

pub fn run(args: &Args) -> Result<Report> {
    let node = Node::new()?;
    node.write_config("{}")?;
    node.start_agent()?;
    let has_driver = Need::Bonding.probe().is_ok();
    let mut bench = Bench { args, node, lan: Lan::new()?, has_driver, targets: Vec::new() };
    let mut results = json!({});
    for part in
        Part::value_variants().iter().filter(|it| args.parts.is_empty() || args.parts.contains(it))
    {
        results[format!("{part:?}").to_lowercase()] = match part {
            Part::Carrier => outage::carrier(&mut bench)?,
            Part::Probes => outage::probes(&mut bench)?,
            Part::Busy => load::busy(&mut bench)?,
            Part::Manual => load::manual(&mut bench)?,
            Part::Throughput => load::throughput(&mut bench)?,
            Part::Standby => standby::standby(&bench)?,
            Part::Balance => balance::balance(&mut bench)?,
            Part::Broadcasts | Part::Uplink if is_emulated() => continue,
            Part::Broadcasts => broadcasts::broadcasts(&mut bench)?,
            Part::Uplink => uplink::uplink(&mut bench)?,
        };
    }
    Ok(Report { name: "failover", results, targets: bench.targets })
}

impl Bench<'_> {
    /// Runs `measure` on a new pod, and then deletes it.
    fn with_pod<T>(
        &self,
        (driver, nic): (Driver, Nic),
        keys: Value,
        measure: impl FnOnce(&Subject) -> Result<T>,
    ) -> Result<T> {
        self.with_pod_on(driver, &self.lan.cables(&self.node, nic)?, keys, measure)
    }

    /// The same on links that the node already has.
    fn with_pod_on<T>(
        &self,
        driver: Driver,
        cables: &[Cable; 2],
        keys: Value,
        measure: impl FnOnce(&Subject) -> Result<T>,
    ) -> Result<T> {
        let list = Conflist::bonded(cables).with(keys).with(match driver {
            Driver::Weir => json!({}),
            Driver::Kernel(miimon) => json!({"datapath": "kernel", "miimon": miimon}),
        });
        let mut subject = Subject { pod: Pod::new("bonded")?, driver, cables, list };
        self.node.add(&subject.list, &mut subject.pod)?;
        self.settle(&subject)?;
        subject.pod.to(&self.lan.peer).reach()?;
        let measured = measure(&subject)?;
        self.node.del(&subject.list, &mut subject.pod)?;
        Ok(measured)
    }

    /// Waits until both links are up, and returns the active one if there is only one.
    fn settle<'a>(&self, subject: &'a Subject) -> Result<Option<&'a Cable>> {
        let Subject { pod, cables, .. } = subject;
        eventually("both links are up", || {
            let (is_up, active) = if subject.driver == Driver::Weir {
                let bond = self.node.bond(pod)?;
                (bond.links.iter().all(|link| link.state == LinkState::Up), bond.active)
            } else {
                let path = "/proc/thread-self/net/bonding/eth0";
                let text = pod.enter(|| Ok(std::fs::read_to_string(path)?))?;
                let active =
                    text.lines().find_map(|it| it.strip_prefix("Currently Active Slave: "));
                (text.matches("MII Status: up").count() == 3, active.map(str::to_owned))
            };
            anyhow::ensure!(is_up, "not yet");
            Ok(cables.iter().find(|cable| Some(&cable.name) == active.as_ref()))
        })
    }
}
