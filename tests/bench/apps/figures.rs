//! What a run found.

use serde::Serialize;
use weir_tests::{shaper::Shaper, stats};

use super::plan::Row;
use crate::table::{Table, figure};

pub const TABLE: Table = Table(&[
    ("row", -44),
    ("limit", 6),
    ("shaper", -6),
    ("goodput", 7),
    ("p50", 7),
    ("p99", 7),
    ("whole", 9),
    ("lost", 6),
]);

#[derive(Debug, Serialize)]
pub struct Run<'a> {
    #[serde(flatten)]
    pub row: &'a Row,
    pub shaper: Shaper,
    pub parts: Vec<Part>,
}

/// Traffic of a row that is judged on its own, such as one direction.
#[derive(Debug, Default, Serialize)]
pub struct Part {
    /// Empty for the row as a whole.
    pub name: &'static str,
    /// Payload over the limit.
    pub goodput: Option<f64>,
    pub times: Option<Times>,
    /// Datagrams or segments.
    pub lost: Option<u64>,
}

/// In JSON, a quantile that falls on something that never arrived is null.
#[derive(Debug, Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Times {
    pub median_ms: f64,
    pub p99_ms: f64,
    pub samples: usize,
    /// The samples that arrived in full.
    pub whole: usize,
}

impl Times {
    /// What never arrived is infinitely slow.
    pub fn of(times_ms: &[f64]) -> Self {
        Self {
            median_ms: stats::median(times_ms),
            p99_ms: stats::quantile(times_ms, 0.99),
            samples: times_ms.len(),
            whole: times_ms.iter().filter(|time| time.is_finite()).count(),
        }
    }
}

impl Part {
    pub fn whole(goodput: f64, times_ms: &[f64], lost: u64) -> Self {
        Self {
            name: "",
            goodput: Some(goodput),
            times: Some(Times::of(times_ms)),
            lost: Some(lost),
        }
    }
}

impl Run<'_> {
    pub fn name_of(&self, part: &Part) -> String {
        match part.name {
            "" => self.row.name.clone(),
            name => format!("{}, {name}", self.row.name),
        }
    }

    pub fn print(&self) {
        let _together = std::io::stdout().lock();
        for part in &self.parts {
            let cells = [
                Some(self.name_of(part)),
                Some(self.row.rate.to_string()),
                Some(self.shaper.name().to_owned()),
                part.goodput.map(figure),
                part.times.map(|times| figure(times.median_ms)),
                part.times.map(|times| figure(times.p99_ms)),
                part.times.map(|times| format!("{}/{}", times.whole, times.samples)),
                part.lost.map(|lost| lost.to_string()),
            ];
            TABLE.row(cells.map(Option::unwrap_or_default));
        }
    }
}
