//! Rates, drops and delay, updated and with the busiest first.

use std::{
    cmp::Reverse,
    io::{self, IsTerminal},
    time::Duration,
};

use anyhow::Result;
use weir_api::{rate::Direction, text::Quoted};

use crate::{
    keyboard::{self, Waited},
    live::{Live, LiveAttachment, PerSecond, Sample},
    output::{self, Format, Output, Reader},
    remarks,
    table::Table,
};

/// Puts the cursor at the top left, and clears the screen from there.
const CLEAR: &str = "\x1b[H\x1b[J";

#[derive(Debug, clap::Args)]
#[group(id = "top")]
pub struct Args {
    /// What comes first
    #[arg(short, long, value_enum, ignore_case = true, default_value_t)]
    sort_by: Order,
    /// The time between updates
    #[arg(short, long, default_value = "1", value_parser = interval, value_name = "SECONDS")]
    interval: Duration,
    /// Stop after this many updates [default: run until q or Ctrl-C]
    #[arg(short, long, value_parser = clap::value_parser!(u64).range(1..), value_name = "N")]
    count: Option<u64>,
}

#[derive(Debug, Clone, Copy, Default, clap::ValueEnum)]
enum Order {
    /// The most bits, in both directions together
    #[default]
    Rate,
    /// The nearest to a limit
    Use,
    /// The most drops
    Drops,
    /// The longest queue
    Delay,
}

fn interval(text: &str) -> Result<Duration, String> {
    (text.strip_suffix('s').unwrap_or(text).parse().ok())
        .filter(|seconds| (0.1..=3600.0).contains(seconds))
        .map(Duration::from_secs_f64)
        .ok_or_else(|| format!("{} is not a number of seconds from 0.1 to 3600", Quoted(text)))
}

pub fn run(out: &Output, args: &Args, mut sample: impl FnMut() -> Result<Sample>) -> Result<()> {
    let mut before = sample()?;
    for _ in 0..args.count.unwrap_or(u64::MAX) {
        if keyboard::wait(args.interval)? == Waited::Quit {
            break;
        }
        let after = match sample() {
            // Someone who is watching may well be watching an upgrade.
            Err(error) if args.count.is_none() && io::stdout().is_terminal() => {
                output::write(CLEAR)?;
                out.note(&format!("{error:#}"));
                continue;
            }
            other => other?,
        };
        let mut live = Live::between(&before, &after);
        live.attachments.sort_by_key(|attachment| {
            Reverse((args.sort_by.weigh(attachment), Order::Rate.weigh(attachment)))
        });
        if output::write(&frame(out.0, args, &live)?)? == Reader::Gone {
            break;
        }
        before = after;
    }
    Ok(())
}

impl Order {
    fn weigh(self, attachment: &LiveAttachment) -> u64 {
        let [ingress, egress] = Direction::BOTH.map(|direction| match self {
            Self::Rate => attachment.rates[direction].bits.0,
            Self::Use => (attachment.use_of_limit(direction).unwrap_or(0.0) * 1e6) as u64,
            Self::Drops => attachment.rates[direction].drops.0,
            Self::Delay => (delay_seconds(attachment, direction) * 1e9) as u64,
        });
        match self {
            Self::Rate | Self::Drops => ingress + egress,
            Self::Use | Self::Delay => ingress.max(egress),
        }
    }
}

fn delay_seconds(attachment: &LiveAttachment, direction: Direction) -> f64 {
    attachment.status.direction(direction).traffic.queue_delay_seconds
}

fn frame(format: Format, args: &Args, live: &Live) -> Result<String> {
    if format == Format::Json {
        return Ok(serde_json::to_string(live)? + "\n");
    }
    let mut lines = lines(live);
    if args.count == Some(1) || !io::stdout().is_terminal() {
        return Ok(output::page(&lines) + if args.count == Some(1) { "" } else { "\n" });
    }
    if let Some((width, height)) = terminal_size::terminal_size() {
        // A line that wrapped or scrolled would push the busiest pods off the screen.
        lines.truncate(usize::from(height.0).saturating_sub(1).max(3));
        lines.iter_mut().for_each(|line| *line = line.chars().take(width.0.into()).collect());
    }
    Ok(CLEAR.to_owned() + &output::page(&lines))
}

fn lines(live: &Live) -> Vec<String> {
    let header = ["POD"].into_iter().chain(live.has_nodes().then_some("NODE"));
    let rest =
        ["INTERFACE", "INGRESS", "LIMIT", "USE", "EGRESS", "LIMIT", "USE", "DROPS/s", "DELAY"];
    let mut table = Table::new(header.chain(rest));
    for attachment in &live.attachments {
        let LiveAttachment { node, status, rates } = attachment;
        let percent = |direction| {
            attachment
                .use_of_limit(direction)
                .map_or(String::new(), |it| format!("{:.0}%", it * 100.0))
        };
        let names = [status.pod_name().to_string()].into_iter().chain(node.clone());
        table.row(names.chain([
            status.interface.to_string(),
            rates.ingress.bits.to_string(),
            remarks::limit_cell(&status.ingress),
            percent(Direction::Ingress),
            rates.egress.bits.to_string(),
            remarks::limit_cell(&status.egress),
            percent(Direction::Egress),
            PerSecond(Order::Drops.weigh(attachment)).to_string(),
            format!("{:.1}ms", Order::Delay.weigh(attachment) as f64 / 1e6),
        ]));
    }
    let [ingress, egress] = Direction::BOTH.map(|direction| {
        PerSecond(live.attachments.iter().map(|each| each.rates[direction].bits.0).sum())
    });
    let count = live.attachments.len();
    let summary = format!("Interfaces: {count}. In bit/s: ingress {ingress}, egress {egress}.");
    let silence =
        remarks::silence(&live.silent_nodes).into_iter().flat_map(|it| output::wrapped(&it, 2));
    [summary].into_iter().chain(silence).chain(table.lines(output::width())).collect()
}
