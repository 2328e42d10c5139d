//! The rows: which traffic, under which limits.

use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;
use weir_api::rate::{Direction, Rate};
use weir_tests::{harness::is_emulated, peer::Path, wait::millis};

use super::{Args, draw::Draw};
use crate::options::{self, or};

/// Below this, one packet takes over a second.
const LEAST_BITS: u64 = 10_000;
/// Below this, only bulk flows are tried.
const LOW_BITS: u64 = 1_000_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Kind {
    /// UDP frames, with small or large key frames
    Video,
    /// Replies of 1 KB to 3 MB, on new or kept connections, alone or beside bulk flows
    Replies,
    /// 50 senders that answer at once
    Incast,
    /// Many short connections
    Short,
    /// Both directions full, with limits from 1:1 to 1000:1
    Duplex,
    /// One download over 20, 50 or 100 ms with jitter, with or without ECN
    Path,
    /// Downloads over HTTP/3
    Quic,
    /// Bulk flows under a limit below 1M
    Low,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(tag = "workload", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Workload {
    Video {
        large_keys: bool,
    },
    Replies {
        kept: bool,
        beside_bulk: bool,
    },
    Incast,
    Short,
    /// The other direction's limit is lower by `ratio`.
    Duplex {
        ratio: u64,
    },
    Path {
        round_trip_ms: u64,
        ecn: bool,
    },
    Quic,
    Low,
}

impl Kind {
    fn workloads(self) -> Vec<Workload> {
        let both = [false, true];
        match self {
            Self::Video => both.map(|large_keys| Workload::Video { large_keys }).into(),
            Self::Replies => {
                let of = |kept| both.map(|beside_bulk| Workload::Replies { kept, beside_bulk });
                both.map(of).concat()
            }
            Self::Incast => vec![Workload::Incast],
            Self::Short => vec![Workload::Short],
            Self::Duplex => [1, 10, 100, 1000].map(|ratio| Workload::Duplex { ratio }).into(),
            Self::Path => {
                let of = |round_trip_ms| both.map(|ecn| Workload::Path { round_trip_ms, ecn });
                [20, 50, 100].map(of).concat()
            }
            Self::Quic => vec![Workload::Quic],
            Self::Low => vec![Workload::Low],
        }
    }
}

impl Workload {
    fn name(self) -> String {
        match self {
            Self::Video { large_keys } => {
                format!("video {} keys", if large_keys { "large" } else { "small" })
            }
            Self::Replies { kept, beside_bulk } => {
                let connection = if kept { "kept" } else { "new" };
                format!("replies {connection} {}", if beside_bulk { "busy" } else { "alone" })
            }
            Self::Incast => "incast".to_owned(),
            Self::Short => "short".to_owned(),
            Self::Duplex { ratio } => format!("duplex {ratio}:1"),
            Self::Path { round_trip_ms, ecn } => {
                format!("path {round_trip_ms} ms{}", if ecn { " ECN" } else { "" })
            }
            Self::Quic => "quic".to_owned(),
            Self::Low => "low".to_owned(),
        }
    }

    fn fits(self, around: Rate, direction: Direction, args: &Args) -> bool {
        let bits = around.bits_per_second();
        match self {
            Self::Low => bits < LOW_BITS,
            _ if bits < LOW_BITS => false,
            // It is the same from either side.
            Self::Duplex { ratio: 1 } => args.direction.first() == Some(&direction),
            Self::Duplex { ratio } => bits / ratio >= LEAST_BITS,
            _ => true,
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Row {
    pub name: String,
    #[serde(flatten)]
    pub workload: Workload,
    pub direction: Direction,
    #[serde(rename = "limitBitsPerSecond")]
    pub rate: Rate,
    /// Multiplies lengths and numbers of samples.
    #[serde(skip)]
    stretch: f64,
    #[serde(skip)]
    draw: Draw,
}

impl Row {
    fn new(workload: Workload, around: Rate, direction: Direction, args: &Args) -> Self {
        let name = format!("{around} {direction} {}", workload.name());
        let mut draw = Draw::new(args.seed, &name);
        let (bits, percent) = (around.bits_per_second(), draw.between(80.0..125.0) as u64);
        let rate = Rate::clamped((bits / 100 * percent).max(bits.min(LEAST_BITS)));
        // An emulator carries only two of the fast rows at once.
        let share = if is_emulated() && bits >= 50_000_000 { 0.5 } else { 1.0 };
        let stretch = share * f64::from(args.length) / 100.0;
        Self { name, workload, direction, rate, stretch, draw }
    }

    /// The same numbers for each shaper.
    pub fn draw(&self) -> Draw {
        self.draw.clone()
    }

    pub fn bits(&self) -> f64 {
        self.rate.bits_per_second() as f64
    }

    /// The limit of the other direction.
    pub fn back_rate(&self) -> Option<Rate> {
        let Workload::Duplex { ratio } = self.workload else { return None };
        Some(Rate::clamped(self.rate.bits_per_second() / ratio))
    }

    pub fn path(&self) -> Option<Path> {
        let Workload::Path { round_trip_ms, .. } = self.workload else { return None };
        Some(Path { round_trip: millis(round_trip_ms), jitter: millis(round_trip_ms) / 10 })
    }

    /// Slow rows need longer for as many samples, and leave the machine to others meanwhile.
    pub fn length(&self, seconds_at_100m: f64) -> Duration {
        let slowness = (100e6 / self.bits()).powf(0.25).max(1.0);
        Duration::from_secs_f64(seconds_at_100m * slowness * self.stretch)
    }

    pub fn samples(&self, usual: usize) -> usize {
        (usual as f64 * self.stretch).ceil() as usize
    }

    /// What a run takes of the budget, in bits a second.
    pub fn weight(&self) -> f64 {
        let load = match self.workload {
            Workload::Incast | Workload::Replies { beside_bulk: false, .. } => 0.5,
            Workload::Duplex { ratio } => 1.0 + 1.0 / ratio as f64,
            // Work for each packet in user space.
            Workload::Quic | Workload::Short => 1.5,
            _ => 1.0,
        };
        // Threads and timers cost something at any rate.
        load * self.bits() + if is_emulated() { 4e6 } else { 2e6 }
    }
}

/// The slow rows come first, since they last longest.
pub fn rows(args: &Args) -> Result<Vec<Row>> {
    let mut rates = or(&args.rates, &options::rates("10k 50k 150k 500k 1M 10M 100M")?).to_vec();
    rates.sort();
    let kinds = or(&args.workload, Kind::value_variants());
    let mut rows = Vec::new();
    for around in rates {
        for workload in kinds.iter().flat_map(|kind| kind.workloads()) {
            for &direction in &args.direction {
                if workload.fits(around, direction, args) {
                    rows.push(Row::new(workload, around, direction, args));
                }
            }
        }
    }
    if !args.only.is_empty() {
        rows.retain(|row| args.only.iter().any(|text| row.name.contains(text)));
    }
    Ok(rows)
}
