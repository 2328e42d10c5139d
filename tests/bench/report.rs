//! What a benchmark found: its runs, its targets, and the machine.

use std::{fs, path::Path, process::ExitCode, thread};

use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};
use weir_tests::{
    harness::{is_emulated, stage},
    stats,
};

use crate::{
    plot,
    table::{Table, figure, spread},
};

const FORMAT_VERSION: u32 = 1;

const TARGETS: Table = Table(&[
    ("target", -44),
    ("case", -44),
    ("measured", 8),
    ("min-max", 13),
    ("bound", -9),
    ("verdict", -7),
]);

pub struct Report {
    pub name: &'static str,
    /// Whatever the benchmark records, for plots and later study.
    pub results: Value,
    pub targets: Vec<Target>,
}

#[derive(Debug, Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

#[derive(Debug, Serialize)]
pub struct Target {
    what: &'static str,
    case: String,
    measured: f64,
    /// What each repeat gave.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    repeats: Vec<f64>,
    bound: Bound,
    met: bool,
}

impl Target {
    /// A measurement that is not a number misses any bound.
    pub fn new(what: &'static str, case: &str, measured: f64, bound: Bound) -> Self {
        let met = match bound {
            Bound::AtMost(most) => measured <= most,
            Bound::AtLeast(least) => measured >= least,
        };
        Self { what, case: case.to_owned(), measured, repeats: Vec::new(), bound, met }
    }

    /// A run that fails becomes a missed target, and costs no other its figures.
    pub fn failed_run(name: &str, error: &anyhow::Error) -> Self {
        println!("{name} failed: {error:#}");
        Self::new("runs that failed", name, 1.0, Bound::AtMost(0.0))
    }

    /// Judged by the median repeat.
    pub fn median(what: &'static str, case: &str, repeats: &[f64], bound: Bound) -> Self {
        Self { repeats: repeats.to_vec(), ..Self::new(what, case, stats::median(repeats), bound) }
    }

    /// Judged by the worst repeat.
    pub fn worst(what: &'static str, case: &str, repeats: &[f64], bound: Bound) -> Self {
        let worst = match bound {
            Bound::AtMost(_) => stats::max(repeats),
            Bound::AtLeast(_) => stats::min(repeats),
        };
        Self { repeats: repeats.to_vec(), ..Self::new(what, case, worst, bound) }
    }

    fn print(&self) {
        let bound = match self.bound {
            Bound::AtMost(most) => format!("<= {most}"),
            Bound::AtLeast(least) => format!(">= {least}"),
        };
        let verdict = if self.met { "met" } else { "MISSED" };
        let (what, case) = (self.what.to_owned(), self.case.clone());
        TARGETS.row([
            what,
            case,
            figure(self.measured),
            spread(&self.repeats),
            bound,
            verdict.to_owned(),
        ]);
    }
}

/// The runs that gave figures. The targets of the others go to `failed`.
pub fn split_failures<T>(outcomes: Vec<Result<T, Target>>, failed: &mut Vec<Target>) -> Vec<T> {
    let mut runs = Vec::new();
    for outcome in outcomes {
        match outcome {
            Ok(run) => runs.push(run),
            Err(target) => failed.push(target),
        }
    }
    runs
}

impl Report {
    /// Prints the targets, and writes everything as JSON and plots into `dir`.
    pub fn publish(mut self, dir: &Path) -> Result<ExitCode> {
        self.targets.sort_by_key(|target| target.what);
        TARGETS.header();
        self.targets.iter().for_each(Target::print);
        let missed = self.targets.iter().filter(|target| !target.met).count();

        let path = dir.join(format!("{}-{}.json", self.name, place()));
        let json = json!({
            "version": FORMAT_VERSION,
            "benchmark": self.name,
            "arguments": std::env::args().skip(1).collect::<Vec<_>>(),
            "machine": machine()?,
            "results": self.results,
            "targets": self.targets,
        });
        fs::create_dir_all(dir)?;
        fs::write(&path, format!("{json:#}\n"))?;
        for (name, svg) in plot::all(&self.results) {
            fs::write(dir.join(format!("{name}-{}.svg", place())), svg)?;
        }
        let met = self.targets.len() - missed;
        println!("\n{met} met, {missed} missed; the figures are in {}", path.display());
        Ok(if missed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

/// Whether the machine's clock counts instructions, and so shows no stall of the emulator.
pub fn counts_instructions() -> bool {
    std::env::var_os("WEIR_BENCH_ICOUNT").is_some()
}

fn place() -> String {
    if counts_instructions() { format!("{}-icount", stage()) } else { stage() }
}

fn machine() -> Result<Value> {
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    Ok(json!({
        "kernel": fs::read_to_string("/proc/sys/kernel/osrelease")?.trim(),
        "cpu": model.map(|(_, name)| name),
        "cores": thread::available_parallelism()?,
        "qemu": is_emulated(),
        "icount": counts_instructions(),
        "build": if cfg!(debug_assertions) { "dev" } else { "release" },
    }))
}
