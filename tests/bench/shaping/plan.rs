//! Which runs to make, and in what order.

use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;
use weir_api::rate::{Direction, Rate};
use weir_tests::{
    harness::is_emulated,
    needs::Need,
    shaper::Shaper::{self, Cake, Edt, Stock, Tuned, Weir},
    traffic::{
        Congestion::{self, Bbr, Cubic},
        Throughput,
    },
};

use super::{Args, distinct};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Load {
    /// Bulk TCP flows, with requests beside them
    Tcp,
    /// The same with ECN
    Ecn,
    /// The same over a path of 20 ms
    Far,
    /// UDP at 5 times the limit
    Flood,
    /// One TCP flow beside UDP at twice the limit
    Contest,
    /// 512 thin UDP flows that add up to twice the limit
    SmallFlows,
    /// UDP at 5 times the limit, from a sender on each core
    AllCores,
}

impl Load {
    pub fn is_tcp(self) -> bool {
        matches!(self, Self::Tcp | Self::Ecn | Self::Far)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Case {
    #[serde(rename = "limitBitsPerSecond")]
    pub rate: Rate,
    pub direction: Direction,
    pub load: Load,
    pub congestion: Congestion,
    pub flows: u16,
}

impl Case {
    pub fn name(self) -> String {
        let tcp = format!("{} x {}", self.flows, self.congestion.name());
        let load = match self.load {
            Load::Tcp => &tcp,
            Load::Ecn => &format!("{tcp} ECN"),
            Load::Far => &format!("{tcp} 20 ms"),
            Load::Flood => "flood",
            Load::Contest => "TCP and flood",
            Load::SmallFlows => "small flows",
            Load::AllCores => "all cores",
        };
        format!("{} {} {load}", self.rate, self.direction)
    }

    pub fn bits(self) -> f64 {
        self.rate.bits_per_second() as f64
    }

    /// Each second's payload over the limit.
    pub fn shares(self, received: &Throughput) -> Vec<f64> {
        received.seconds.iter().map(|bits| bits / self.bits()).collect()
    }
}

/// Rates, load, congestion controls, numbers of flows, and shapers.
type Line = (&'static str, Load, &'static [Congestion], &'static [u16], &'static [Shaper]);

const ON_HARDWARE: &[Line] = &[
    ("1M 10M 100M 1G 5G", Load::Tcp, &[Cubic, Bbr], &[1, 4, 128], &[Weir]),
    ("100M", Load::Tcp, &[Cubic], &[4, 128], &[Tuned, Cake]),
    ("10M 100M 1G", Load::Tcp, &[Cubic, Bbr], &[4], &[Tuned]),
    ("10M 100M", Load::Tcp, &[Cubic], &[4], &[Stock, Edt]),
    ("100M", Load::Tcp, &[Cubic], &[8], &[Weir]),
    ("100M", Load::Ecn, &[Cubic], &[4], &[Weir, Cake]),
    ("100M", Load::Far, &[Cubic], &[4], &[Weir]),
    ("1M 10M 100M 1G", Load::Flood, &[Cubic], &[1], &[Weir]),
    ("100M", Load::Contest, &[Cubic], &[1], &[Weir]),
    ("10M", Load::SmallFlows, &[Cubic], &[1], &[Weir]),
    ("1G", Load::AllCores, &[Cubic], &[1], &[Weir]),
];

/// Emulation carries about half a gigabit.
const EMULATED: &[Line] = &[
    ("1M 10M 100M", Load::Tcp, &[Cubic, Bbr], &[1, 4, 128], &[Weir]),
    ("100M", Load::Tcp, &[Cubic], &[4, 128], &[Cake]),
    ("100M", Load::Tcp, &[Bbr], &[4], &[Cake]),
    ("10M 100M", Load::Tcp, &[Cubic, Bbr], &[4], &[Tuned]),
    ("100M", Load::Tcp, &[Cubic], &[4], &[Edt]),
    ("100M", Load::Tcp, &[Cubic], &[8], &[Weir]),
    ("100M", Load::Ecn, &[Cubic], &[4], &[Weir, Cake]),
    ("100M", Load::Far, &[Cubic], &[4], &[Weir]),
    ("1M 10M 100M", Load::Flood, &[Cubic], &[1], &[Weir]),
    ("10M", Load::Contest, &[Cubic], &[1], &[Weir]),
    ("10M", Load::SmallFlows, &[Cubic], &[1], &[Weir]),
    ("10M", Load::AllCores, &[Cubic], &[1], &[Weir]),
];

type Entry = (Case, Shaper);

/// Each repeat goes through all cases, and the shapers take turns at each, so
/// that noise hits them alike.
pub fn runs(args: &Args) -> Result<Vec<Entry>> {
    let is_full =
        args.full || !(args.rates.is_empty() && args.cc.is_empty() && args.flows.is_empty());
    let mut entries = if is_full { combinations(args)? } else { for_the_targets(args)? };
    // What was asked for by name must be there; the rest is left out if it is not.
    for shaper in distinct(entries.iter().map(|entry| entry.1)) {
        match shaper.need().map_or(Ok(()), Need::probe) {
            Err(error) if args.shaper.contains(&shaper) => return Err(error),
            Err(_) => entries.retain(|entry| entry.1 != shaper),
            Ok(()) => {}
        }
    }
    match Need::Netem.probe() {
        Err(error) if args.load.contains(&Load::Far) => return Err(error),
        Err(_) => entries.retain(|entry| entry.0.load != Load::Far),
        Ok(()) => {}
    }
    let cases = distinct(entries.iter().map(|entry| entry.0));
    entries.sort_by_key(|entry| cases.iter().position(|case| *case == entry.0));
    Ok(entries.repeat(args.repeats.into()))
}

fn for_the_targets(args: &Args) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for &(rates, load, cc, flows, shapers) in if is_emulated() { EMULATED } else { ON_HARDWARE } {
        for case in cases(args, &parse(rates)?, load, cc, flows) {
            entries.extend(shapers.iter().map(|&shaper| (case, shaper)));
        }
    }
    entries.retain(|(case, shaper)| {
        // Egress loses no packet even without ECN.
        (case.load != Load::Ecn || case.direction == Direction::Ingress)
            && or(&args.load, &[case.load]).contains(&case.load)
            && or(&args.shaper, &[*shaper]).contains(shaper)
    });
    Ok(distinct(entries))
}

fn combinations(args: &Args) -> Result<Vec<Entry>> {
    let usual = parse(if is_emulated() { "1M 10M 100M" } else { "1M 10M 100M 1G 5G" })?;
    let mut entries = Vec::new();
    for &load in or(&args.load, &[Load::Tcp, Load::Flood]) {
        let (cc, flows): (&[_], &[_]) = if load.is_tcp() {
            (or(&args.cc, &[Cubic, Bbr]), or(&args.flows, &[1, 4, 128]))
        } else {
            (&[Cubic], &[1])
        };
        for case in cases(args, or(&args.rates, &usual), load, cc, flows) {
            entries.extend(or(&args.shaper, &[Weir]).iter().map(|&shaper| (case, shaper)));
        }
    }
    Ok(entries)
}

fn cases(args: &Args, rates: &[Rate], load: Load, cc: &[Congestion], flows: &[u16]) -> Vec<Case> {
    let mut cases = Vec::new();
    for &rate in rates {
        for &direction in &args.direction {
            for &congestion in cc {
                let case = |&flows| Case { rate, direction, load, congestion, flows };
                cases.extend(flows.iter().map(case));
            }
        }
    }
    cases
}

fn parse(rates: &str) -> Result<Vec<Rate>> {
    Ok(rates.split(' ').map(str::parse).collect::<Result<_, _>>()?)
}

fn or<'a, T>(chosen: &'a [T], usual: &'a [T]) -> &'a [T] {
    if chosen.is_empty() { usual } else { chosen }
}
