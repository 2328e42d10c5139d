//! `bench apps`: ordinary traffic through Weir, which must fare no worse than
//! through a token bucket.

mod bulk;
mod draw;
mod figures;
mod incast;
mod lab;
mod plan;
mod quic;
mod replies;
mod short;
mod tally;
mod targets;
mod video;

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::value_parser;
use serde_json::json;
use weir_api::rate::{Direction, Rate};
use weir_tests::{harness::is_emulated, shaper::Shaper};

use self::{
    figures::{Run, TABLE},
    lab::{Lab, Stage},
    plan::Kind,
};
use crate::{
    budget::Budget,
    options::{self, direction},
    report::{Report, Target, split_failures},
};

#[derive(clap::Args)]
pub struct Args {
    /// [default: all]
    #[arg(long, value_delimiter = ',')]
    workload: Vec<Kind>,
    /// Limits, around which each row draws its own. Those under 1M are for `low`.
    /// [default: 10k,50k,150k,500k,1M,10M,100M]
    #[arg(long, alias = "rate", value_delimiter = ',')]
    rates: Vec<Rate>,
    #[arg(long, value_delimiter = ',', default_value = "egress,ingress", value_parser = direction)]
    direction: Vec<Direction>,
    /// Only the rows that have one of these in their name, as --list prints it
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    /// [default: weir,tuned, and cake where the kernel has it]
    #[arg(long, value_delimiter = ',')]
    shaper: Vec<Shaper>,
    /// Draws the limits, sizes and pauses. The published figures are those of 1.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Each row's length and number of samples, in percent of the usual
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u16).range(10..=1000))]
    length: u16,
    /// The most traffic of all runs at once [default: 450M, or 230M under emulation]
    #[arg(long)]
    budget: Option<Rate>,
    /// The most runs at once
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    jobs: Option<u16>,
    /// Print the rows, and measure nothing
    #[arg(long)]
    list: bool,
}

pub fn run(args: &Args) -> Result<Report> {
    let rows = plan::rows(args)?;
    ensure!(!rows.is_empty(), "no row fits these options");
    if args.list {
        rows.iter().for_each(|row| println!("{:<40}{}", row.name, row.rate));
        std::process::exit(0);
    }
    let usual = [Shaper::Weir, Shaper::Tuned, Shaper::Cake];
    let shapers = options::available(options::or(&args.shaper, &usual), &args.shaper)?;
    let (lab, start) = (Lab::start()?, Instant::now());
    let status = lab.node.status()?;
    let mut results = json!({"pacer": status.pacer, "attach": status.attach, "seed": args.seed});
    println!("Weir paces with {} and attaches by {}.", results["pacer"], results["attach"]);
    println!("Goodput is payload over the limit. Times are in ms, and losses in packets.");
    let stages = lab.stages(&rows, &shapers)?;
    println!("{} runs, set up in {:.0?}.", stages.len(), start.elapsed());

    let usual = if is_emulated() { 230e6 } else { 450e6 };
    let weight = args.budget.map_or(usual, |rate| rate.bits_per_second() as f64);
    TABLE.header();
    let outcomes = Budget { weight, jobs: args.jobs }.run(&stages, |it| it.row.weight(), measure);
    println!("\nIt took {:.0?}.", start.elapsed());

    let mut targets = Vec::new();
    let runs = split_failures(outcomes, &mut targets);
    targets.extend(targets::of(&runs));
    results["runs"] = json!(runs);
    Ok(Report { name: "apps", results, targets })
}

fn measure<'a>(stage: &Stage<'a>) -> Result<Run<'a>, Target> {
    let Stage { row, shaper, .. } = *stage;
    match stage.measure() {
        Ok(parts) => {
            let run = Run { row, shaper, parts };
            run.print();
            Ok(run)
        }
        Err(error) => Err(Target::failed_run(&format!("{} {}", row.name, shaper.name()), &error)),
    }
}
