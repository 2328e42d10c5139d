//! Aligned columns.

use weir_api::text::Printable;

/// A longer cell pushes its own row to the right, and leaves the others be.
const MAX_WIDTH: usize = 72;

pub struct Table<const COLUMNS: usize>(Vec<[String; COLUMNS]>);

impl<const COLUMNS: usize> Table<COLUMNS> {
    pub fn new(header: [&str; COLUMNS]) -> Self {
        Self(vec![header.map(str::to_owned)])
    }

    /// An empty cell shows as `-`, so that `awk` counts the same columns.
    pub fn row(&mut self, cells: [String; COLUMNS]) {
        self.0.push(cells.map(|cell| match cell.as_str() {
            "" => "-".to_owned(),
            text => Printable(text).to_string(),
        }));
    }

    pub fn lines(&self) -> Vec<String> {
        let widths: [usize; COLUMNS] = std::array::from_fn(|column| {
            let widths = self.0.iter().map(|row| row[column].chars().count());
            widths.max().unwrap_or_default().min(MAX_WIDTH)
        });
        let line = |row: &[String; COLUMNS]| {
            let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
            cells.collect::<String>().trim_end().to_owned()
        };
        self.0.iter().map(line).collect()
    }
}
