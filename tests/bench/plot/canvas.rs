//! The few SVG shapes that the plots need. There is no background, and every
//! colour is a middle tone, so that they read on a light page and a dark one.

pub const WIDTH: f64 = 760.0;

pub const INK: &str = "#737d89";
pub const GREY: &str = "#8c959f";
pub const BLUE: &str = "#2f81f7";
pub const ORANGE: &str = "#d9822b";
pub const GREEN: &str = "#2da44e";
pub const PURPLE: &str = "#a371f7";

pub type Point = (f64, f64);

pub struct Canvas(String);

impl Canvas {
    pub fn new(title: &str, caption: &str, height: f64) -> Self {
        let mut canvas = Self(format!(
            "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {height}' width='{WIDTH}' \
             height='{height}' role='img' font-family='Helvetica, Arial, sans-serif' \
             font-size='13' fill='{INK}'>\n<title>{title}</title>\n"
        ));
        canvas.text((8.0, 22.0), "font-size='18' font-weight='bold'", title);
        canvas.text((8.0, 42.0), "", caption);
        canvas
    }

    pub fn text(&mut self, (x, y): Point, style: &str, text: &str) {
        self.0 += &format!("<text x='{x:.1}' y='{y:.1}' {style}>{text}</text>\n");
    }

    pub fn line(&mut self, (x1, y1): Point, (x2, y2): Point, colour: &str, style: &str) {
        self.0 +=
            &format!("<path d='M{x1:.1} {y1:.1}L{x2:.1} {y2:.1}' stroke='{colour}' {style}/>\n");
    }

    pub fn grid_line(&mut self, from: Point, to: Point) {
        self.line(from, to, INK, "opacity='0.25'");
    }

    pub fn dot(&mut self, (x, y): Point, radius: f64, colour: &str, opacity: f64) {
        self.0 += &format!(
            "<circle cx='{x:.1}' cy='{y:.1}' r='{radius}' fill='{colour}' opacity='{opacity}'/>\n"
        );
    }

    pub fn polygon(&mut self, corners: &[Point], colour: &str) {
        let points: Vec<_> = corners.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        self.0 += &format!("<polygon points='{}' fill='{colour}'/>\n", points.join(" "));
    }

    pub fn polyline(&mut self, points: &[Point], colour: &str) {
        let points: Vec<_> = points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        let style = format!("fill='none' stroke='{colour}' stroke-width='2'");
        self.0 += &format!("<polyline points='{}' {style}/>\n", points.join(" "));
    }

    pub fn finish(self) -> String {
        self.0 + "</svg>\n"
    }
}

/// Two significant digits, or a whole number.
pub fn short(value: f64) -> String {
    let decimals = match value {
        0.0 | 10.0.. => 0,
        1.0.. => 1,
        0.1.. => 2,
        _ => 3,
    };
    format!("{value:.decimals$}")
}
