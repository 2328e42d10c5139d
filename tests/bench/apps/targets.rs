//! In every part of every row, Weir must do as well as the tuned plugin.

use weir_tests::shaper::Shaper;

use super::figures::{Part, Run};
use crate::report::{
    Bound::{AtLeast, AtMost},
    Target,
};

pub fn of(runs: &[Run<'_>]) -> Vec<Target> {
    let mut targets = Vec::new();
    for weir in runs.iter().filter(|run| run.shaper == Shaper::Weir) {
        let is_rival =
            |run: &&Run<'_>| run.shaper == Shaper::Tuned && run.row.name == weir.row.name;
        let Some(tuned) = runs.iter().find(is_rival) else { continue };
        for (ours, theirs) in weir.parts.iter().zip(&tuned.parts) {
            targets.extend(compare(&weir.name_of(ours), ours, theirs));
        }
    }
    targets
}

fn compare(name: &str, weir: &Part, tuned: &Part) -> Vec<Target> {
    let mut targets = Vec::new();
    if let (Some(ours), Some(theirs)) = (weir.goodput, tuned.goodput) {
        let ratio = if ours == theirs { 1.0 } else { ours / theirs };
        targets.push(Target::new("goodput over tuned's", name, ratio, AtLeast(0.95)));
    }
    if let (Some(ours), Some(theirs)) = (weir.times, tuned.times)
        && theirs.samples > 0
    {
        let bound = |ms: f64| AtMost(((ms * 1.1).max(ms + 2.0) * 100.0).round() / 100.0);
        targets.push(Target::new("median time, ms", name, ours.median_ms, bound(theirs.median_ms)));
        targets.push(Target::new("p99 time, ms", name, ours.p99_ms, bound(theirs.p99_ms)));
    }
    if let (Some(ours), Some(0)) = (weir.lost, tuned.lost) {
        targets.push(Target::new("lost where tuned loses nothing", name, ours as f64, AtMost(0.0)));
    }
    targets
}
