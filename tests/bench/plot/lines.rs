//! Values over time, in panels that share the time axis.

use super::canvas::{Canvas, WIDTH, short};

const LEFT: f64 = 44.0;
const RIGHT: f64 = WIDTH - 16.0;
const TOP: f64 = 84.0;
const HEIGHT: f64 = 110.0;
const GAP: f64 = 46.0;

pub struct Line {
    pub label: &'static str,
    pub colour: &'static str,
    pub values: Vec<f64>,
}

pub struct Panel {
    pub title: &'static str,
    /// The top of its axis. A higher value is drawn there.
    pub most: f64,
    pub lines: Vec<Line>,
}

/// Each value stands for `step` seconds.
pub fn draw(title: &str, caption: &str, panels: &[Panel], step: f64) -> String {
    let bottom = |panel: usize| TOP + HEIGHT + (HEIGHT + GAP) * panel as f64;
    let mut canvas = Canvas::new(title, caption, bottom(panels.len() - 1) + 28.0);
    let steps = panels.iter().flat_map(|it| &it.lines).map(|it| it.values.len()).max().unwrap_or(1);
    let x = |step: f64| LEFT + (RIGHT - LEFT) * step / steps as f64;
    for (index, Panel { title, most, lines }) in panels.iter().enumerate() {
        let y = |value: f64| bottom(index) - HEIGHT * (value / most).min(1.0);
        canvas.text((LEFT, y(*most) - 10.0), "font-weight='bold'", title);
        for tick in [0.0, most / 2.0, *most] {
            canvas.grid_line((LEFT, y(tick)), (RIGHT, y(tick)));
            canvas.text((LEFT - 8.0, y(tick) + 4.0), "text-anchor='end'", &short(tick));
        }
        for (place, Line { label, colour, values }) in lines.iter().enumerate() {
            let legend = RIGHT - 130.0 * (lines.len() - place) as f64;
            canvas.dot((legend, y(*most) - 14.5), 5.0, colour, 1.0);
            canvas.text((legend + 10.0, y(*most) - 10.0), "", label);
            let points = (0..).zip(values).map(|(at, value)| (x(f64::from(at) + 0.5), y(*value)));
            canvas.polyline(&points.collect::<Vec<_>>(), colour);
        }
    }
    for second in 0..(steps as f64 * step).ceil() as u32 {
        let at = (x(f64::from(second) / step), bottom(panels.len() - 1) + 20.0);
        canvas.text(at, "text-anchor='middle'", &format!("{second} s"));
    }
    canvas.finish()
}
