//! Times in rows: a small dot for each, a line across them, and their median.

use weir_tests::stats;

use super::canvas::{Canvas, WIDTH};

const LEFT: f64 = 160.0;
const RIGHT: f64 = WIDTH - 210.0;
const TOP: f64 = 60.0;
const ROW: f64 = 21.0;
/// In rows.
const HEADING: f64 = 1.4;

pub struct Row {
    pub label: String,
    pub colour: &'static str,
    /// In ms. One that is infinite is drawn at the end of the axis.
    pub values: Vec<f64>,
    pub note: String,
}

#[derive(Clone, Copy)]
pub enum Scale {
    Linear,
    Log,
}

impl Scale {
    /// At least two, evenly spaced on the axis, that span the values.
    fn ticks(self, values: &[f64]) -> Vec<f64> {
        let most = stats::max(values).max(1.0);
        match self {
            Self::Linear => {
                let steps =
                    (-1..).flat_map(|power| [1.0, 2.0, 5.0].map(|it| it * 10f64.powi(power)));
                let step = { steps }.find(|step| step * 6.0 >= most).unwrap_or(most);
                (0..=(most / step).ceil() as u32)
                    .map(|n| (f64::from(n) * step * 10.0).round() / 10.0)
                    .collect()
            }
            Self::Log => {
                let least = stats::min(values).min(0.1).log10().max(-3.0);
                (least.floor() as i32..=most.log10().ceil() as i32).map(|n| 10f64.powi(n)).collect()
            }
        }
    }

    fn place(self, value: f64) -> f64 {
        match self {
            Self::Linear => value,
            Self::Log => value.log10(),
        }
    }
}

pub fn draw(title: &str, caption: &str, groups: &[(String, Vec<Row>)], scale: Scale) -> String {
    let rows = || groups.iter().flat_map(|(_, rows)| rows);
    let values = rows().flat_map(|row| row.values.iter().copied());
    let ticks = scale.ticks(&values.filter(|value| value.is_finite()).collect::<Vec<_>>());
    let (low, high) = (scale.place(stats::min(&ticks)), scale.place(stats::max(&ticks)));
    let x =
        |value| LEFT + (RIGHT - LEFT) * ((scale.place(value) - low) / (high - low)).clamp(0.0, 1.0);

    let bottom =
        (TOP + ROW * (rows().count() as f64 + HEADING * groups.len() as f64)).round() + 6.0;
    let mut canvas = Canvas::new(title, caption, bottom + 26.0);
    for &tick in &ticks {
        canvas.grid_line((x(tick), TOP + 8.0), (x(tick), bottom));
        canvas.text((x(tick), bottom + 17.0), "text-anchor='middle'", &format!("{tick} ms"));
    }
    let mut y = TOP - 8.0;
    for (heading, rows) in groups {
        y += ROW * HEADING;
        canvas.text((8.0, y + 4.5), "font-weight='bold'", heading);
        for Row { label, colour, values, note } in rows {
            y += ROW;
            let [least, most] = [stats::min(values), stats::max(values)].map(|end| (x(end), y));
            canvas.text((20.0, y + 4.5), "", label);
            canvas.line(least, most, colour, "stroke-width='2' opacity='0.6'");
            for &value in values {
                canvas.dot((x(value), y), 3.0, colour, 0.6);
            }
            canvas.dot((x(stats::median(values)), y), 6.0, colour, 1.0);
            canvas.text(
                (RIGHT + 16.0, y + 4.5),
                &format!("fill='{colour}' font-weight='bold'"),
                note,
            );
        }
    }
    canvas.finish()
}
