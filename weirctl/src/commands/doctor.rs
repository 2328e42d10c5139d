//! `weirctl doctor`

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::Serialize;

use crate::{
    Context,
    doctor::{Check, Evidence, Finding, State},
};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Checks to leave out, separated by commas
    #[arg(long, value_enum, ignore_case = true, value_delimiter = ',', value_name = "CHECK")]
    skip: Vec<Check>,
    /// A folder in which the runtime looks for plugins [default: those that `install` used]
    #[arg(long, value_name = "DIR")]
    cni_bin_dir: Vec<PathBuf>,
    /// The runtime's folder of network configs [default: the one that `install` used]
    #[arg(long, value_name = "DIR")]
    cni_conf_dir: Option<PathBuf>,
}

#[derive(Serialize)]
struct Report {
    healthy: bool,
    findings: Vec<Line>,
}

#[derive(Serialize)]
struct Line {
    check: Check,
    #[serde(flatten)]
    finding: Finding,
}

pub fn run(context: &Context, args: Args) -> Result<ExitCode> {
    ensure!(nix::unistd::geteuid().is_root(), "only root can see what doctor checks, so try sudo");
    let evidence = Evidence::gather(&context.agent, args.cni_bin_dir, args.cni_conf_dir);
    let mut findings = Vec::new();
    for &check in Check::value_variants() {
        let found = match args.skip.contains(&check) {
            true => vec![Finding::skipped("left out by --skip")],
            false => check.run(&evidence),
        };
        findings.extend(found.into_iter().map(|finding| Line { check, finding }));
    }
    let healthy = findings.iter().all(|line| line.finding.state != State::Failed);
    let report = Report { healthy, findings };
    context.out.show(&report, || lines(&report))?;
    Ok(if healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn lines(report: &Report) -> Vec<String> {
    let mut lines = Vec::new();
    for Line { check, finding } in &report.findings {
        let state = match finding.state {
            State::Ok => "ok",
            State::Skipped => "skipped",
            State::Warning => "WARNING",
            State::Failed => "FAILED",
        };
        let name = check.to_possible_value().unwrap_or_default();
        lines.push(format!("{state:9}{:12}{}", name.get_name(), finding.detail));
        lines.extend(finding.remedy.iter().map(|remedy| format!("{:21}Remedy: {remedy}", "")));
    }
    let count = |state| report.findings.iter().filter(|line| line.finding.state == state).count();
    let (failed, warnings) = (count(State::Failed), count(State::Warning));
    lines.extend([String::new(), format!("Failures: {failed}. Warnings: {warnings}.")]);
    lines
}
