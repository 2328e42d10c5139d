//! Each program's size to the verifier, and the time that it takes for a small
//! UDP packet under `BPF_PROG_TEST_RUN`, with warm caches.

use std::fs;

use anyhow::{Context, Result, ensure};
use aya::{
    maps::MapInfo,
    programs::{ProgramInfo, SchedClassifier, TestRun, TestRunOptions, loaded_programs},
};
use serde_json::{Value, json};
use weir_dataplane::maps::{self, Hook};
use weir_tests::{conflist::Conflist, cores, node::Node, pod::Pod, stats};

use crate::table::{Table, figure, spread};

/// Above what a program can be fed in a loop.
const LIMIT: &str = "100G";
const ROUNDS: usize = 21;
const RUNS_IN_A_ROUND: u32 = 10_000;
const TC_ACT_SHOT: u32 = 2;

/// A made-up packet has not passed the host end, so under a limit `PodIn` takes
/// its long path, and shapes. That changes the attachment, so it goes last.
const TIMED: [Hook; 4] = [Hook::PodOut, Hook::HostIn, Hook::HostOut, Hook::PodIn];

const TABLE: Table = Table(&[
    ("program", -16),
    ("verified", 8),
    ("no limit ns", 11),
    ("min-max", 11),
    ("limited ns", 10),
    ("min-max", 11),
]);

pub fn measure(node: &Node) -> Result<Value> {
    let free = time_hooks(node, Pod::new("free")?)?;
    let limited = time_hooks(node, Pod::new("web")?.egress(LIMIT).ingress(LIMIT))?;
    TABLE.header();
    let mut all = Vec::new();
    for program in Loaded::find(node)?.programs {
        let name = program.name_as_str().unwrap_or_default();
        let verified = program.verified_instruction_count().context("the kernel gives no count")?;
        let place = TIMED.iter().position(|hook| hook.program() == name);
        let times = [&free, &limited].map(|times| place.map_or(&[][..], |place| &times[place]));
        let cells = times.map(|times| [figure(stats::median(times)), spread(times)]);
        TABLE.row([[name.to_owned(), verified.to_string()]].into_iter().chain(cells).flatten());
        all.push(json!({
            "name": name,
            "verifiedInstructions": verified,
            "noLimitNanos": times[0],
            "limitedNanos": times[1],
        }));
    }
    Ok(json!(all))
}

/// What uses this node's maps, oldest first.
struct Loaded {
    programs: Vec<ProgramInfo>,
    /// They use nothing but the program array.
    stubs: Vec<ProgramInfo>,
}

impl Loaded {
    fn find(node: &Node) -> Result<Self> {
        let hooks = MapInfo::from_pin(node.bpf_dir().map(maps::HOOKS))?.id();
        let pins = fs::read_dir(node.bpf_dir().maps())?;
        let ours = pins.map(|pin| Ok(MapInfo::from_pin(pin?.path())?.id()));
        let ours = ours.collect::<Result<Vec<_>>>()?;
        let used = |program: &ProgramInfo| program.map_ids().ok().flatten().unwrap_or_default();
        let (stubs, programs) = (loaded_programs().filter_map(Result::ok))
            .filter(|program| used(program).iter().any(|id| ours.contains(id)))
            .partition(|program| used(program) == [hooks]);
        Ok(Self { programs, stubs })
    }
}

/// For each of [`TIMED`], the nanoseconds of a run in each round; none if the
/// pod does without that hook. Runs start at the pod's stub, as packets do.
fn time_hooks(node: &Node, mut pod: Pod) -> Result<Vec<Vec<f64>>> {
    let newest = Loaded::find(node)?.stubs.last().map_or(0, ProgramInfo::id);
    node.add(&Conflist::chained(), &mut pod)?;
    let mut stubs = Loaded::find(node)?.stubs;
    stubs.retain(|stub| stub.id() > newest);
    let core = *cores::allowed()?.last().context("no CPU to run on")?;
    let time = |hook: Hook| {
        let place = stubs.iter().position(|stub| stub.name_as_str() == Some(hook.program()));
        let Some(place) = place else { return Ok(Vec::new()) };
        let stub = SchedClassifier::from_program_info(stubs.remove(place), hook.program().into())?;
        cores::on(core, || (0..ROUNDS).map(|_| round(&stub)).collect())
    };
    let times = TIMED.into_iter().map(time).collect();
    node.del(&Conflist::chained(), &mut pod)?;
    times
}

fn round(program: &SchedClassifier) -> Result<f64> {
    let ipv4 = [0x45, 0, 0, 92, 0, 0, 0, 0, 64, 17, 0, 0, 198, 18, 0, 2, 198, 19, 0, 2];
    let frame = [&[2; 12][..], &[8, 0], &ipv4, &[1, 1, 1, 1, 0, 72, 0, 0], &[0; 64]].concat();
    let result = program.test_run(TestRunOptions {
        data_in: Some(&frame),
        repeat: RUNS_IN_A_ROUND,
        ..TestRunOptions::new()
    })?;
    ensure!(result.return_value != TC_ACT_SHOT, "a packet under the limit was dropped");
    Ok(result.duration.as_nanos() as f64)
}
