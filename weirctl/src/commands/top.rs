//! `weirctl top`

use std::{
    cmp::Reverse,
    io::{self, IsTerminal},
    thread,
    time::Duration,
};

use anyhow::Result;
use weir_api::{rate::Direction, text::Quoted};

use super::list;
use crate::{
    Context,
    live::{self, Live, LiveAttachment, PerSecond},
    output::{self, Format, Reader},
    table::Table,
};

/// Puts the cursor at the top left, and clears the screen from there.
const CLEAR: &str = "\x1b[H\x1b[J";

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    filter: list::Filter,
    /// What comes first
    #[arg(short, long, value_enum, ignore_case = true, default_value_t)]
    sort_by: Order,
    /// The time between updates
    #[arg(short, long, default_value = "1", value_parser = interval, value_name = "SECONDS")]
    interval: Duration,
    /// Stop after this many updates [default: run until Ctrl-C]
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

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let mut before = args.filter.listing(&context.agent)?;
    for _ in 0..args.count.unwrap_or(u64::MAX) {
        thread::sleep(args.interval);
        let after = match args.filter.listing(&context.agent) {
            // Someone who is watching may well be watching an upgrade.
            Err(error) if args.count.is_none() && io::stdout().is_terminal() => {
                output::write(CLEAR)?;
                context.out.note(&format!("{error:#}"));
                continue;
            }
            other => other?,
        };
        let mut live = Live::between(&before, &after);
        live.attachments.sort_by_key(|attachment| {
            Reverse((args.sort_by.weigh(attachment), Order::Rate.weigh(attachment)))
        });
        if output::write(&frame(context.out.0, args, &live)?)? == Reader::Gone {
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
            Self::Use => (share(attachment, direction).unwrap_or(0.0) * 1e6) as u64,
            Self::Drops => attachment.rates[direction].drops.0,
            Self::Delay => (delay_seconds(attachment, direction) * 1e9) as u64,
        });
        match self {
            Self::Rate | Self::Drops => ingress + egress,
            Self::Use | Self::Delay => ingress.max(egress),
        }
    }
}

/// The rate over the limit.
fn share(attachment: &LiveAttachment, direction: Direction) -> Option<f64> {
    let limit = attachment.status.direction(direction).limit_bits_per_second?;
    Some(attachment.rates[direction].bits.0 as f64 / limit.bits_per_second() as f64)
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
    let mut table = Table::new([
        "POD",
        "INTERFACE",
        "INGRESS",
        "LIMIT",
        "USE",
        "EGRESS",
        "LIMIT",
        "USE",
        "DROPS/s",
        "DELAY",
    ]);
    for attachment in &live.attachments {
        let LiveAttachment { status, rates } = attachment;
        let percent = |direction| {
            share(attachment, direction).map_or(String::new(), |it| format!("{:.0}%", it * 100.0))
        };
        table.row([
            status.pod_name().to_string(),
            status.interface.to_string(),
            rates.ingress.bits.to_string(),
            live::limit_cell(&status.ingress),
            percent(Direction::Ingress),
            rates.egress.bits.to_string(),
            live::limit_cell(&status.egress),
            percent(Direction::Egress),
            PerSecond(Order::Drops.weigh(attachment)).to_string(),
            format!("{:.1}ms", Order::Delay.weigh(attachment) as f64 / 1e6),
        ]);
    }
    let [ingress, egress] = Direction::BOTH.map(|direction| {
        PerSecond(live.attachments.iter().map(|each| each.rates[direction].bits.0).sum())
    });
    let count = live.attachments.len();
    let summary = format!("Interfaces: {count}. In bit/s: ingress {ingress}, egress {egress}.");
    [summary].into_iter().chain(table.lines()).collect()
}
