//! `bench sharing`: pods on one slow link, under Weir, under one `htb`, and under nothing.

mod cost;
mod handover;
mod lab;
mod load;
mod scenes;
mod targets;

use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;
use serde_json::json;
use weir_api::rate::{Direction, Rate};
use weir_tests::harness::is_emulated;

use self::{
    lab::{Lab, Scheme},
    scenes::{Figures, Scene},
};
use crate::{
    options::{self, or},
    report::{Report, Target},
    table::{Table, figure},
};

const RUNS: Table = Table(&[
    ("link", 5),
    ("way", -7),
    ("scene", -15),
    ("scheme", -6),
    ("use", 6),
    ("error", 6),
    ("reach", 6),
    ("retake", 6),
    ("median", 6),
    ("p99", 6),
    ("resent", 6),
    ("local", 6),
]);

#[derive(clap::Args)]
pub struct Args {
    /// The link's speeds [default: 50M and 200M; on the host also 1G and 5G]
    #[arg(long, value_delimiter = ',')]
    rates: Vec<Rate>,
    /// [default: both]
    #[arg(long, value_delimiter = ',', value_parser = options::direction)]
    directions: Vec<Direction>,
    /// [default: all]
    #[arg(long, value_delimiter = ',')]
    scenes: Vec<Scene>,
    /// [default: all; htb is for egress alone]
    #[arg(long, value_delimiter = ',')]
    schemes: Vec<Scheme>,
    /// [default: all]
    #[arg(long, value_delimiter = ',')]
    parts: Vec<Part>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    /// Rates and latency over time while a high pod comes and goes, for the plot
    Handover,
    Scenes,
    /// The time that a packet and a count take
    Cost,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Run {
    link_bits_per_second: Rate,
    direction: Direction,
    scene: Scene,
    scheme: Scheme,
    #[serde(flatten)]
    figures: Figures,
}

impl Run {
    fn print(&self) {
        let Self { link_bits_per_second: link, direction, scene, scheme, figures: it } = self;
        let names =
            [link.to_string(), direction.to_string(), scene.to_string(), scheme.to_string()];
        let times = [it.reach_ms, it.retake_ms, it.median_ms, it.p99_ms];
        let values = [it.used, it.share_error].into_iter().chain(times);
        let values = values.chain([it.retransmitted, it.same_node / 1e9]);
        RUNS.row(names.into_iter().chain(values.map(figure)));
    }
}

pub fn run(args: &Args) -> Result<Report> {
    let (mut lab, parts) = (Lab::start()?, or(&args.parts, Part::value_variants()));
    let pacer = lab.node.status()?.pacer;
    println!("Weir paces with {pacer}. The scheme htb has {} in its classes.", lab.leaf);
    let mut results = json!({"pacer": pacer, "htbLeaf": lab.leaf});
    let mut targets = Vec::new();
    if parts.contains(&Part::Handover) {
        results["handover"] = json!(handover::run(&mut lab)?);
    }
    if parts.contains(&Part::Scenes) {
        let runs = run_scenes(args, &mut lab, &mut targets)?;
        targets.extend(runs.iter().flat_map(|run| targets::of(run, pacer)));
        results["scenes"] = json!(runs);
    }
    if parts.contains(&Part::Cost) {
        results["cost"] = json!(cost::run(&mut lab)?);
    }
    Ok(Report { name: "sharing", results, targets })
}

/// The scenes with many pods come last, since pods stay.
fn run_scenes(args: &Args, lab: &mut Lab, failed: &mut Vec<Target>) -> Result<Vec<Run>> {
    let usual = options::rates(if is_emulated() { "50M 200M" } else { "50M 200M 1G 5G" })?;
    let (few, many): (Vec<_>, Vec<_>) = (or(&args.scenes, Scene::value_variants()).iter())
        .partition(|scene| !matches!(scene, Scene::Pods32 | Scene::Crowd | Scene::Pods100));
    println!("\nTimes are in ms, and same-node traffic (local) is in Gbit/s.");
    RUNS.header();
    let mut runs = Vec::new();
    for scenes in [few, many] {
        for &direction in or(&args.directions, &[Direction::Egress, Direction::Ingress]) {
            for &rate in or(&args.rates, &usual) {
                lab.set_speed(rate.bits_per_second() as f64)?;
                lab.direction = direction;
                for &scheme in or(&args.schemes, Scheme::value_variants()) {
                    if (scheme, direction) == (Scheme::Htb, Direction::Ingress) {
                        continue;
                    }
                    lab.set_scheme(scheme)?;
                    for &scene in scenes.iter().filter(|scene: &&Scene| scene.applies_to(direction))
                    {
                        match scene.run(lab) {
                            Ok(figures) => {
                                let link_bits_per_second = rate;
                                runs.push(Run {
                                    link_bits_per_second,
                                    direction,
                                    scene,
                                    scheme,
                                    figures,
                                });
                                runs.last().inspect(|run| run.print());
                            }
                            Err(error) => {
                                let name = format!("{rate} {direction} {scene} {scheme}");
                                failed.push(Target::failed_run(&name, &error));
                            }
                        }
                    }
                }
            }
        }
    }
    Ok(runs)
}
