//! Each program's size to the verifier, and the time that it takes for a small
//! UDP packet: under `BPF_PROG_TEST_RUN`, with warm caches, wherever a made-up
//! packet can take the real path.

mod acks;
mod bonds;
mod live;
pub mod loaded;
mod test_run;

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::{Value, json};
use weir_dataplane::maps::Hook;
use weir_tests::{conflist::Conflist, lan::Lan, node::Node, pod::Pod, stats};

use self::{
    loaded::Loaded,
    test_run::{Frame, Verdict},
};
use crate::{
    report::Target,
    table::{Table, figure, spread},
};

/// Above what a program can be fed in a loop.
const LIMIT: &str = "100G";
const ROUNDS: usize = 21;
/// The shaper's cases.
const NO_LIMIT: &str = "no limit";
const LIMITED: &str = "limited";

/// A made-up packet has not passed the host end, so under a limit `PodIn` takes
/// its long path, and shapes. That changes the attachment, so it goes last.
const SHAPER: [Hook; 4] = [Hook::PodOut, Hook::HostIn, Hook::HostOut, Hook::PodIn];

const TABLE: Table = Table(&[
    ("program", -16),
    ("verified", 8),
    ("case", -20),
    ("method", -8),
    ("ns", 6),
    ("min-max", 13),
]);

#[derive(Debug, Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
enum Method {
    TestRun,
    /// The kernel's statistics, of real events.
    Live,
}

/// One way through one program.
#[derive(Serialize)]
pub struct Timing {
    #[serde(skip)]
    program: &'static str,
    case: &'static str,
    method: Method,
    /// Of one run, in each round.
    nanos: Vec<f64>,
}

pub fn measure(node: &Node, targets: &mut Vec<Target>) -> Result<Value> {
    // An uplink needs an agent that started with a node config.
    node.stop_agent()?;
    node.write_config("{}")?;
    node.start_agent()?;
    let (lan, limited) = (Lan::new()?, Pod::new("web")?.egress(LIMIT).ingress(LIMIT));
    let acks = acks::measure(node, targets)?;
    let timings = [
        shaper(node, NO_LIMIT, Pod::new("free")?)?,
        shaper(node, LIMITED, limited)?,
        acks,
        bonds::own_links(node, &lan)?,
        live::tracers(node, &lan)?,
        bonds::uplink(node, &lan)?,
    ];
    TABLE.header();
    let mut all = Vec::new();
    for program in Loaded::find(node)?.programs {
        let name = program.name_as_str().unwrap_or_default();
        let verified = program.verified_instruction_count().context("the kernel gives no count")?;
        let own: Vec<_> = timings.iter().flatten().filter(|it| it.program == name).collect();
        let head = [name.to_owned(), verified.to_string()];
        if own.is_empty() {
            TABLE.row(head.clone());
        }
        for timing in &own {
            TABLE.row(head.clone().into_iter().chain(timing.cells()));
        }
        all.push(describe(name, verified, &own));
    }
    Ok(json!(all))
}

fn describe(name: &str, verified: u32, timings: &[&Timing]) -> Value {
    let nanos = |case| timings.iter().find(|it| it.case == case).map_or(&[][..], |it| &it.nanos);
    let others = timings.iter().filter(|it| ![NO_LIMIT, LIMITED].contains(&it.case));
    json!({
        "name": name,
        "verifiedInstructions": verified,
        "noLimitNanos": nanos(NO_LIMIT),
        "limitedNanos": nanos(LIMITED),
        "otherCases": others.collect::<Vec<_>>(),
    })
}

impl Timing {
    fn cells(&self) -> [String; 4] {
        let method = match self.method {
            Method::TestRun => "test run",
            Method::Live => "live",
        };
        let median = figure(stats::median(&self.nanos));
        [self.case.to_owned(), method.to_owned(), median, spread(&self.nanos)]
    }
}

/// Those of [`SHAPER`] that the pod has.
fn shaper(node: &Node, case: &'static str, mut pod: Pod) -> Result<Vec<Timing>> {
    let stubs =
        Loaded::stubs_of(node, || Ok(node.add(&Conflist::chained(), &mut pod).map(drop)?))?;
    let timings = (SHAPER.into_iter().filter_map(|hook| stubs.nth(hook.program(), 0).ok()))
        .map(|stub| stub.time(case, &Frame::default(), Verdict::Next))
        .collect();
    node.del(&Conflist::chained(), &mut pod)?;
    timings
}
