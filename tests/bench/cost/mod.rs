//! `bench cost`: what Weir adds to a packet, and to the start of a pod.

mod add;
mod packets;
pub mod programs;

use anyhow::Result;
use clap::{ValueEnum, value_parser};
use serde_json::json;
use weir_tests::{harness::is_emulated, node::Node};

use crate::report::Report;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    /// The time of a 64-byte packet from socket to socket
    Packets,
    /// The time of the plugin's ADD
    Add,
    /// Each program's verified instructions and run time
    Programs,
}

#[derive(clap::Args)]
pub struct Args {
    /// [default: all; under emulation, add,programs]
    #[arg(long, value_delimiter = ',')]
    part: Vec<Part>,
    /// Sets of new pods to time packets with
    #[arg(long, default_value_t = 7, value_parser = value_parser!(u16).range(1..))]
    repeats: u16,
    /// Turns that each pod of a set takes
    #[arg(long, default_value_t = 800, value_parser = value_parser!(u16).range(1..))]
    rounds: u16,
    /// ADDs of each plugin [default: 41; under emulation, 21]
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    adds: Option<u16>,
}

pub fn run(args: &Args) -> Result<Report> {
    let wants = |part| match args.part[..] {
        [] => part != Part::Packets || !is_emulated(),
        _ => args.part.contains(&part),
    };
    let node = Node::start()?;
    let status = node.status()?;
    let mut results = json!({"pacer": status.pacer, "attach": status.attach});
    let mut targets = Vec::new();
    println!("Weir paces with {} and attaches by {}.", results["pacer"], results["attach"]);
    if wants(Part::Packets) {
        results["packets"] = packets::measure(&node, args, &mut targets)?;
    }
    if wants(Part::Add) {
        let count = args.adds.unwrap_or(if is_emulated() { 21 } else { 41 });
        results["add"] = add::measure(&node, count, &mut targets)?;
    }
    if wants(Part::Programs) {
        results["programs"] = programs::measure(&node, &mut targets)?;
    }
    Ok(Report { name: "cost", results, targets })
}
