//! Which runs to make, and in what order.

use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;
use weir_api::rate::{Direction, Rate};
use weir_tests::{
    harness::is_emulated,
    shaper::Shaper::{self, Cake, Edt, Stock, Tuned, Weir},
    traffic::{
        Congestion::{self, Bbr, Cubic},
        Throughput,
    },
};

use super::{Args, distinct};
use crate::options::{self, or, rates as parse};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Load {
    /// Bulk TCP flows, with requests beside them
    Tcp,
    /// The same with ECN
    Ecn,
    /// The same over a path of 20 ms
    Far,
    /// The same over a path of 80 ms
    Farther,
    /// The same with the flows shared among paths of 0, 20, 40 and 80 ms
    Mixed,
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
        matches!(self, Self::Tcp | Self::Ecn) || self.is_far()
    }

    pub fn is_far(self) -> bool {
        self.paths_ms() != [0]
    }

    /// The round trips of the paths, which the flows take in turn.
    pub fn paths_ms(self) -> &'static [u64] {
        match self {
            Self::Far => &[20],
            Self::Farther => &[80],
            Self::Mixed => &[0, 20, 40, 80],
            _ => &[0],
        }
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
            Load::Farther => &format!("{tcp} 80 ms"),
            Load::Mixed => &format!("{tcp} mixed"),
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

/// On any machine, for ingress only.
const LONG_PATHS: &[Line] = &[
    ("10M", Load::Far, &[Cubic, Bbr], &[1, 4], &[Weir]),
    ("10M", Load::Farther, &[Cubic, Bbr], &[1, 4], &[Weir]),
    ("10M", Load::Mixed, &[Cubic, Bbr], &[4], &[Weir]),
    ("100M", Load::Far, &[Cubic, Bbr], &[1, 4], &[Weir]),
    ("100M", Load::Farther, &[Cubic, Bbr], &[1, 4], &[Weir]),
    ("100M", Load::Mixed, &[Cubic, Bbr], &[4], &[Weir]),
];

pub type Entry = (Case, Shaper);

/// Each repeat goes through all cases, and the shapers take turns at each, so
/// that noise hits them alike.
pub fn runs(args: &Args) -> Result<Vec<Entry>> {
    let is_full =
        args.full || !(args.rates.is_empty() && args.cc.is_empty() && args.flows.is_empty());
    let mut entries = if is_full { combinations(args)? } else { for_the_targets(args)? };
    let shapers = options::available(&distinct(entries.iter().map(|entry| entry.1)), &args.shaper)?;
    entries.retain(|entry| shapers.contains(&entry.1));
    let cases = distinct(entries.iter().map(|entry| entry.0));
    entries.sort_by_key(|entry| cases.iter().position(|case| *case == entry.0));
    Ok(entries.repeat(args.repeats.into()))
}

fn entries_of(args: &Args, lines: &[Line]) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for &(rates, load, cc, flows, shapers) in lines {
        for case in cases(args, &parse(rates)?, load, cc, flows) {
            entries.extend(shapers.iter().map(|&shaper| (case, shaper)));
        }
    }
    Ok(entries)
}

fn for_the_targets(args: &Args) -> Result<Vec<Entry>> {
    let mut entries = entries_of(args, if is_emulated() { EMULATED } else { ON_HARDWARE })?;
    let long = entries_of(args, LONG_PATHS)?.into_iter();
    entries.extend(long.filter(|(case, _)| case.direction == Direction::Ingress));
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
