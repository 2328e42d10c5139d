//! Aligned columns that fit the terminal.

use weir_api::text::Printable;

/// A longer cell pushes its own row to the right, and leaves the others be.
const MAX_WIDTH: usize = 72;
/// A name is never cut to less.
const MIN_NAME_WIDTH: usize = 8;
/// What a narrow table has in its header.
const SHORT_HEADINGS: [(&str, &str); 8] = [
    ("INTERFACE", "IFACE"),
    ("INGRESS", "IN"),
    ("INGRESS(bit/s)", "IN"),
    ("EGRESS", "OUT"),
    ("EGRESS(bit/s)", "OUT"),
    ("DROPS/s", "DROPS"),
    ("FAILURES", "FAILS"),
    ("GUARANTEE", "GUAR"),
];

/// The columns whose cells may be shortened.
const NAMES: [&str; 3] = ["POD", "NODE", "LINK"];

pub struct Table {
    /// The header comes first.
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new<'a>(header: impl IntoIterator<Item = &'a str>) -> Self {
        Self { rows: vec![header.into_iter().map(str::to_owned).collect()] }
    }

    /// An empty cell shows as `-`, so that `awk` counts the same columns.
    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        let shown = |cell: String| {
            if cell.is_empty() { "-".to_owned() } else { Printable(&cell).to_string() }
        };
        self.rows.push(cells.into_iter().map(shown).collect());
    }

    /// To fit `width`, the headings, the gaps and then the names get shorter. No column goes.
    pub fn lines(mut self, width: Option<usize>) -> Vec<String> {
        let fits = |widths: &[usize], gap| {
            width.is_none_or(|it| widths.iter().map(|cell| cell + gap).sum::<usize>() - gap <= it)
        };
        if fits(&self.widths(), 2) {
            return self.render(2);
        }
        for heading in &mut self.rows[0] {
            if let Some((_, short)) = SHORT_HEADINGS.iter().find(|(long, _)| long == heading) {
                (*short).clone_into(heading);
            }
        }
        let mut widths = self.widths();
        if fits(&widths, 2) {
            return self.render(2);
        }
        let names: Vec<_> =
            (0..widths.len()).filter(|it| NAMES.contains(&&*self.rows[0][*it])).collect();
        while !fits(&widths, 1) {
            // A pod's name needs about twice the room of a node's.
            let longer = names.iter().filter(|it| widths[**it] > MIN_NAME_WIDTH);
            let Some(&widest) = longer.max_by_key(|it| widths[**it] << usize::from(**it != 0))
            else {
                break;
            };
            widths[widest] -= 1;
        }
        for row in &mut self.rows {
            for &column in &names {
                row[column] = shortened(&row[column], widths[column].min(MAX_WIDTH));
            }
        }
        self.render(1)
    }

    fn widths(&self) -> Vec<usize> {
        let widest = |column: usize| self.rows.iter().map(|row| row[column].chars().count()).max();
        (0..self.rows[0].len()).map(|column| widest(column).unwrap_or_default()).collect()
    }

    fn render(&self, gap: usize) -> Vec<String> {
        let widths: Vec<_> = self.widths().into_iter().map(|width| width.min(MAX_WIDTH)).collect();
        let line = |row: &Vec<String>| {
            let cells =
                row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}{:gap$}", ""));
            cells.collect::<String>().trim_end().to_owned()
        };
        self.rows.iter().map(line).collect()
    }
}

/// Loses the middle, since replicas differ only at the end.
fn shortened(name: &str, width: usize) -> String {
    let chars: Vec<_> = name.chars().collect();
    if chars.len() <= width {
        return name.to_owned();
    }
    let end = (width / 3).max(5);
    let (head, tail) = (&chars[..width - 1 - end], &chars[chars.len() - end..]);
    head.iter().chain(&['~']).chain(tail).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(width: Option<usize>) -> Vec<String> {
        let mut table = Table::new(["POD", "INGRESS", "EGRESS"]);
        table.row(["shop/checkout-7d9f8-x2k4p", "1.00M", ""].map(str::to_owned));
        table.lines(width)
    }

    #[test]
    fn headings_and_then_names_give_way() {
        assert_eq!(lines(None)[0], "POD                        INGRESS  EGRESS");
        assert_eq!(lines(Some(37))[1], "shop/checkout-7d9f8-x2k4p  1.00M  -");
        assert_eq!(lines(Some(24)), ["POD            IN    OUT", "shop/che~x2k4p 1.00M -"]);
        assert_eq!(lines(Some(1))[1], "sh~x2k4p 1.00M -");
    }
}
