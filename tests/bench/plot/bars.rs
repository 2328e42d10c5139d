//! A group of bars for each second, against a limit.

use super::canvas::{Canvas, INK, WIDTH, short};

const LEFT: f64 = 36.0;
const RIGHT: f64 = WIDTH - 44.0;
const TOP: f64 = 100.0;
const BOTTOM: f64 = 290.0;
/// The axis ends at this many times the limit. A higher bar ends in an arrow.
const REACH: f64 = 2.0;
/// More would leave no room for the figures.
const MOST_SECONDS: usize = 6;

pub struct Series {
    pub label: &'static str,
    pub colour: &'static str,
    pub values: Vec<f64>,
}

pub fn draw(title: &str, caption: &str, all: &[Series], limit: f64) -> String {
    let mut canvas = Canvas::new(title, caption, BOTTOM + 28.0);
    let y = |value: f64| BOTTOM - (BOTTOM - TOP) * (value / limit / REACH).min(1.0);
    for tick in [0.0, 0.5, 1.0, 1.5].map(|share| share * limit) {
        canvas.grid_line((LEFT, y(tick)), (RIGHT, y(tick)));
        canvas.text((LEFT - 8.0, y(tick) + 4.0), "text-anchor='end'", &tick.to_string());
    }
    canvas.line((LEFT, y(limit)), (RIGHT, y(limit)), INK, "stroke-dasharray='5 4'");
    canvas.text((RIGHT + 6.0, y(limit) + 4.0), "", "limit");

    let seconds = all.iter().map(|series| series.values.len()).max().unwrap_or(0).min(MOST_SECONDS);
    let group = (RIGHT - LEFT) / seconds as f64;
    let step = group / (all.len() + 1) as f64;
    for second in 0..seconds {
        let middle = (LEFT + group * (second as f64 + 0.5), BOTTOM + 20.0);
        canvas.text(middle, "text-anchor='middle'", &format!("second {}", second + 1));
    }
    let mut legend = 14.0;
    for (place, Series { label, colour, values }) in all.iter().enumerate() {
        canvas.dot((legend, 62.0), 6.0, colour, 1.0);
        canvas.text((legend + 12.0, 66.5), "", label);
        legend += 40.0 + 6.2 * label.len() as f64;
        for (second, &value) in values.iter().take(seconds).enumerate() {
            let x = LEFT + group * second as f64 + step * (place + 1) as f64;
            let (left, right, top) = (x - 0.44 * step, x + 0.44 * step, y(value));
            let shoulder = top + if value > REACH * limit { 14.0 } else { 0.0 };
            let corners =
                [(left, BOTTOM), (left, shoulder), (x, top), (right, shoulder), (right, BOTTOM)];
            canvas.polygon(&corners, colour);
            let style = format!("text-anchor='middle' font-weight='bold' fill='{colour}'");
            canvas.text((x, top.min(y(limit)) - 6.0), &style, &short(value));
        }
    }
    canvas.finish()
}
