//! Tables that are printed a row at a time, as results come.

use weir_tests::stats;

/// Each column's title and width. A negative width aligns to the left.
pub struct Table(pub &'static [(&'static str, isize)]);

impl Table {
    pub fn header(&self) {
        println!();
        self.row(self.0.iter().map(|(title, _)| (*title).to_owned()));
    }

    pub fn row(&self, cells: impl IntoIterator<Item = String>) {
        let cells = self.0.iter().zip(cells).map(|((_, signed), cell)| {
            let width = signed.unsigned_abs();
            if *signed < 0 { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
        });
        println!("{}", cells.collect::<Vec<_>>().join("  ").trim_end());
    }
}

/// About three significant digits. Infinity is a request that got no answer.
pub fn figure(value: f64) -> String {
    match value {
        f64::INFINITY => "lost".to_owned(),
        _ if value.is_nan() => "-".to_owned(),
        _ if value < 0.0 => format!("-{}", figure(-value)),
        0.0 => "0".to_owned(),
        100.0.. => format!("{value:.0}"),
        10.0.. => format!("{value:.1}"),
        _ => format!("{value:.3}"),
    }
}

/// The least and the most of repeated measurements.
pub fn spread(values: &[f64]) -> String {
    match values {
        [] | [_] => String::new(),
        _ => format!("{}-{}", figure(stats::min(values)), figure(stats::max(values))),
    }
}
