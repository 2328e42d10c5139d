//! SVG plots, drawn from the results as the JSON has them.

mod bars;
mod canvas;
mod dots;
mod lines;

use serde_json::Value;
use weir_tests::{harness::is_emulated, stats};

use self::{
    bars::Series,
    canvas::{BLUE, GREEN, GREY, ORANGE, PURPLE, short},
    dots::{Row, Scale},
    lines::{Line, Panel},
};

/// The shapers' names in the results, their labels and their colours.
const SHAPERS: [(&str, &str, &str); 5] = [
    ("stock", "Stock plugin", GREY),
    ("tuned", "Stock plugin, tuned", ORANGE),
    ("edt", "fq with plain EDT", PURPLE),
    ("cake", "cake", GREEN),
    ("weir", "Weir", BLUE),
];

/// The name and the text of each plot that the results have figures for.
pub fn all(results: &Value) -> Vec<(&'static str, String)> {
    let plots = [
        ("throughput", throughput(&results["tcp"])),
        ("latency", latency(&results["tcp"])),
        ("outage", outage(&results["carrier"])),
        ("handover", handover(&results["handover"])),
    ];
    plots.into_iter().filter_map(|(name, svg)| Some((name, svg?))).collect()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Null is a request that got no answer.
fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or(f64::INFINITY)
}

/// The runs of CUBIC flows over the plain path.
fn runs<'a>(all: &'a Value, case: (u64, &str, u64), shaper: &str) -> Vec<&'a Value> {
    let (bits, direction, flows) = case;
    items(all)
        .filter(|run| run["load"] == "tcp" && run["congestion"] == "cubic" && run["flows"] == flows)
        .filter(|run| run["limitBitsPerSecond"] == bits && run["direction"] == direction)
        .filter(|run| run["shaper"] == shaper)
        .collect()
}

fn caption(text: &str) -> String {
    format!("{text}{}", if is_emulated() { " Emulated machine." } else { "" })
}

fn throughput(all: &Value) -> Option<String> {
    let series = |(shaper, label, colour)| {
        let run = *runs(all, (10_000_000, "egress", 4), shaper).first()?;
        let values = items(&run["seconds"]).map(|share| number(share) * 10.0).collect();
        Some(Series { label, colour, values })
    };
    let series: Vec<_> = SHAPERS.into_iter().filter_map(series).collect();
    let caption =
        caption("Mbit/s of payload from 4 CUBIC flows, out of a pod with a limit of 10M.");
    (series.len() > 1).then(|| bars::draw("Throughput by second", &caption, &series, 10.0))
}

fn latency(all: &Value) -> Option<String> {
    let mut groups = Vec::new();
    for (direction, flows) in [("egress", 4), ("ingress", 4), ("egress", 128), ("ingress", 128)] {
        let row = |(shaper, label, colour): (_, &str, _)| {
            let runs = runs(all, (100_000_000, direction, flows), shaper);
            let of = |key| runs.iter().map(|run| number(&run[key])).collect::<Vec<_>>();
            let (values, p99) = (of("requestMedianMs"), stats::median(&of("requestP99Ms")));
            let note = format!("{}, p99 {}", in_ms(stats::median(&values)), in_ms(p99));
            (!runs.is_empty()).then(|| Row { label: label.to_owned(), colour, values, note })
        };
        let rows: Vec<_> = SHAPERS.into_iter().filter_map(row).collect();
        if rows.len() > 1 {
            groups.push((format!("{flows} flows, {direction}"), rows));
        }
    }
    let caption = caption(
        "Median round trip of a request beside CUBIC flows at 100M. Log scale; lines span the runs.",
    );
    (!groups.is_empty()).then(|| dots::draw("Latency under load", &caption, &groups, Scale::Log))
}

fn outage(all: &Value) -> Option<String> {
    let row = |series: &Value| {
        let (label, colour) = match series["driver"]["kernel"].as_u64() {
            Some(miimon) => {
                (format!("Bond, miimon {miimon}"), if miimon < 100 { ORANGE } else { GREY })
            }
            None => ("Weir".to_owned(), BLUE),
        };
        let values: Vec<_> = items(&series["outageMs"]).map(number).collect();
        let note =
            format!("{}, worst {}", in_ms(stats::median(&values)), in_ms(stats::max(&values)));
        Row { label, colour, values, note }
    };
    let group = |links: &str| {
        let series =
            items(all).filter(|series| series["links"] == links && series["asker"] == "pod");
        let rows: Vec<_> = series.map(row).collect();
        (!rows.is_empty()).then(|| (format!("{links} links"), rows))
    };
    let groups: Vec<_> = ["veth", "tap"].into_iter().filter_map(group).collect();
    let caption = caption(
        "Requests lost, times their spacing. A dot for each cut; the large one is the median.",
    );
    (!groups.is_empty()).then(|| dots::draw("Outage per cut", &caption, &groups, Scale::Linear))
}

fn handover(all: &Value) -> Option<String> {
    let [none, weir] = ["none", "weir"].map(|name| items(all).find(|it| it["scheme"] == name));
    let (none, weir) = (none?, weir?);
    let line = |label, colour, values: &Value, unit: f64| Line {
        label,
        colour,
        values: items(values).map(|value| number(value) / unit).collect(),
    };
    let rates = |title, series: &Value| {
        let batch = line("Three batch pods", ORANGE, &series["batchBitsPerSecond"], 1e6);
        let high = line("The high pod", BLUE, &series["highBitsPerSecond"], 1e6);
        Panel { title, most: 100.0, lines: vec![batch, high] }
    };
    let round_trips = [("Without sharing", GREY, none), ("With Weir", BLUE, weir)]
        .map(|(label, colour, series)| line(label, colour, &series["medianRoundTripMs"], 1.0));
    let panels = [
        rates("Mbit/s without sharing", none),
        rates("Mbit/s with Weir", weir),
        Panel { title: "The high pod's round trip in ms", most: 60.0, lines: round_trips.into() },
    ];
    let caption = caption("Batch pods fill a link of 100M, and a high pod sends from 1 s to 2 s.");
    Some(lines::draw("Sharing a link", &caption, &panels, number(&weir["stepMs"]) / 1e3))
}

fn in_ms(time: f64) -> String {
    if time.is_finite() { format!("{} ms", short(time)) } else { "lost".to_owned() }
}
