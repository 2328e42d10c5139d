//! The loaded programs, given made-up frames by `BPF_PROG_TEST_RUN`.

use std::time::Duration;

use aya::{
    maps::MapInfo,
    programs::{ProgramInfo, SchedClassifier, TestRun, TestRunOptions, loaded_programs},
};
use nix::time::{ClockId, clock_gettime};
use weir_api::status::Pacer;
use weir_dataplane::maps::{self, Hook, Slot, class};
use weir_tests::prelude::*;

const NEXT: i32 = -1;
const DROP: i32 = 2;
/// The first pod of a new node.
const SLOT: Slot = Slot(1);
/// At the 1M that the pod is given.
const NANOS_PER_BYTE: u64 = 8000;
/// A fifth of what the verifier allows.
const MAX_VERIFIED_INSTRUCTIONS: u32 = 200_000;

pub fn cases() -> Vec<Case> {
    vec![
        case!(every_kind_of_frame_pays_its_wire_length),
        case!(a_packets_own_timestamp_and_priority_change_nothing),
        case!(programs_stay_well_under_the_verifiers_limit),
    ]
}

/// The programs that use this node's maps, newest first.
fn all_loaded(node: &Node) -> Result<Vec<ProgramInfo>> {
    let pins = std::fs::read_dir(node.bpf_dir().maps())?
        .map(|pin| Ok(MapInfo::from_pin(pin?.path())?.id()));
    let hooks = MapInfo::from_pin(node.bpf_dir().map(maps::HOOKS))?.id();
    let maps = pins.collect::<Result<Vec<_>>>()?;
    let is_ours = |program: &ProgramInfo| {
        let used = program.map_ids().ok().flatten().unwrap_or_default();
        // Stubs use nothing but the program array.
        used.iter().any(|id| *id != hooks && maps.contains(id))
    };
    let mut programs: Vec<_> = loaded_programs().filter_map(Result::ok).filter(is_ours).collect();
    programs.reverse();
    Ok(programs)
}

pub fn loaded(node: &Node, name: &str) -> Result<ProgramInfo> {
    let found = all_loaded(node)?.into_iter().find(|program| program.name_as_str() == Some(name));
    found.with_context(|| format!("{name} is not loaded"))
}

fn program(node: &Node, hook: Hook) -> Result<SchedClassifier> {
    Ok(SchedClassifier::from_program_info(loaded(node, hook.program())?, hook.program().into())?)
}

/// The fields of `struct __sk_buff` that matter here.
#[derive(Debug, Default, Clone, Copy)]
struct Skb {
    priority: u32,
    tstamp: u64,
    gso_size: u32,
}

impl Skb {
    const PRIORITY: usize = 8;
    const CB: usize = 12;
    const TSTAMP: usize = 38;
    const GSO_SIZE: usize = 44;

    /// Returns the verdict, and the context as the program left it.
    fn run_on(self, program: &SchedClassifier, frame: &[u8]) -> Result<(i32, Self)> {
        let (mut words, mut out) = ([0u32; 48], [0u32; 64]);
        words[Self::PRIORITY] = self.priority;
        words[Self::CB + Slot::CB_INDEX] = SLOT.0;
        words[Self::TSTAMP..][..2].copy_from_slice(&bytemuck::cast::<_, [u32; 2]>(self.tstamp));
        words[Self::GSO_SIZE] = self.gso_size;
        let result = program.test_run(TestRunOptions {
            data_in: Some(frame),
            ctx_in: Some(bytemuck::cast_slice(&words)),
            ctx_out: Some(bytemuck::cast_slice_mut(&mut out)),
            ..TestRunOptions::new()
        })?;
        let tstamp = bytemuck::cast([out[Self::TSTAMP], out[Self::TSTAMP + 1]]);
        Ok((result.return_value as i32, Self { priority: out[Self::PRIORITY], tstamp, ..self }))
    }
}

fn monotonic_nanos() -> Result<u64> {
    Ok(Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC)?).as_nanos() as u64)
}

fn frame(ether_type: u16, headers: &[&[u8]], payload: usize) -> Vec<u8> {
    [&[2; 12][..], &ether_type.to_be_bytes(), &headers.concat(), &vec![0; payload]].concat()
}

fn ipv4(protocol: u8, fragment: u16) -> Vec<u8> {
    let [high, low] = fragment.to_be_bytes();
    vec![0x45, 0, 0, 0, 0, 0, high, low, 64, protocol, 0, 0, 198, 18, 0, 2, 198, 19, 0, 2]
}

fn ipv6(next: u8) -> Vec<u8> {
    [&[0x60, 0, 0, 0, 0, 0, next, 64][..], &[0xfd; 32]].concat()
}

/// With 12 bytes of options.
fn tcp() -> Vec<u8> {
    [&[1; 12][..], &[8 << 4], &[0; 19]].concat()
}

/// A limited pod that says nothing by itself.
fn quiet_pod(node: &Node) -> Result<Pod> {
    let mut pod = Pod::new("web")?.egress("1M");
    node.add(&Conflist::chained(), &mut pod)?;
    pod.ip("link set eth0 down")?;
    Ok(pod)
}

fn every_kind_of_frame_pays_its_wire_length() -> Result<()> {
    let node = Node::start()?;
    let pod = quiet_pod(&node)?;
    let options = [6, 0, 0, 0, 0, 0, 0, 0];
    // Name, frame, GSO size, and the bytes and packets that it is on the wire.
    let frames = [
        ("TCP GSO", frame(0x0800, &[&ipv4(6, 0), &tcp()], 2500), 1000, 2500 + 3 * 66, 3),
        ("UDP GSO", frame(0x0800, &[&ipv4(17, 0), &[1; 8]], 2000), 500, 2000 + 4 * 42, 4),
        ("IPv6 GSO", frame(0x86dd, &[&ipv6(60), &options, &tcp()], 2001), 1000, 2001 + 3 * 94, 3),
        ("first fragment", frame(0x0800, &[&ipv4(17, 0x2000), &[1; 8]], 1472), 0, 1514, 1),
        ("later fragment", frame(0x0800, &[&ipv4(17, 185)], 1480), 0, 1514, 1),
        ("not IP", frame(0x88b5, &[], 1400), 0, 1414, 1),
        ("cut off in TCP", frame(0x0800, &[&ipv4(6, 0), &[1; 4]], 0), 1000, 38, 1),
        ("cut off in options", frame(0x86dd, &[&ipv6(60), &[60]], 0), 1000, 55, 1),
        ("nothing but Ethernet", frame(0x88b5, &[], 0), 0, 14, 1),
    ];
    let shaper = program(&node, Hook::PodOut)?;
    let counter = program(&node, Hook::HostIn)?;
    let filler = frame(0x0800, &[&ipv4(1, 0)], 3000);
    for (name, frame, gso_size, bytes, packets) in frames {
        let context = Skb { gso_size, ..Skb::default() };
        let before = node.attachment(&pod)?.egress.traffic;
        ensure!(context.run_on(&counter, &frame)?.0 == NEXT, "{name}");
        let after = node.attachment(&pod)?.egress.traffic;
        ensure!(
            (after.bytes - before.bytes, after.packets - before.packets) == (bytes, packets),
            "{name}: {after:?}"
        );

        // Between two bulk packets, it must delay the second by exactly its cost.
        let filler_cost = filler.len() as u64 * NANOS_PER_BYTE;
        let gap = first_conclusive("the machine runs five packets without a stall", || {
            // With the queue empty again, none of the five is to be dropped.
            std::thread::sleep(Duration::from_nanos(8 * filler_cost));
            let bulk = || Skb::default().run_on(&shaper, &filler);
            let started = monotonic_nanos()?;
            // The first two use up the burst.
            let runs = [bulk()?, bulk()?, bulk()?, context.run_on(&shaper, &frame)?, bulk()?];
            // Any longer, and the clock may have run out between two of them.
            if monotonic_nanos()? - started > filler_cost / 2 {
                return Ok(None);
            }
            ensure!(runs.iter().all(|(verdict, _)| *verdict == NEXT), "{name}: {runs:?}");
            Ok(Some(runs[4].1.tstamp.wrapping_sub(runs[2].1.tstamp)))
        })?;
        ensure!(gap == filler_cost + bytes * NANOS_PER_BYTE, "{name}: the gap is {gap} ns");
    }
    Ok(())
}

fn a_packets_own_timestamp_and_priority_change_nothing() -> Result<()> {
    let node = Node::start()?;
    let pod = quiet_pod(&node)?;
    let shaper = program(&node, Hook::PodOut)?;
    let pacer = node.status()?.pacer;
    let wall_clock = std::time::UNIX_EPOCH.elapsed()?.as_nanos() as u64;
    let frames = [
        frame(0x0800, &[&ipv4(17, 0), &[1; 8]], 3000),
        frame(0x88b5, &[], 3000),
        frame(0x88b6, &[], 50),
    ];
    let (started, mut passed, mut dropped) = (monotonic_nanos()?, 0, 0);
    for round in 0..600 {
        let tstamp = [wall_clock, u64::MAX, 1, 0][round % 4];
        let priority = [7, class::QDISC, class::QDISC | class::SPARSE, 0, 23][round % 5];
        let frame = &frames[round % 3];
        let (verdict, out) = Skb { tstamp, priority, gso_size: 0 }.run_on(&shaper, frame)?;
        // As a filter of the pacer, the hook leaves the dropping to `fq`, by a time an hour away.
        let far_off = monotonic_nanos()? + 3_000_000_000_000;
        if verdict == DROP || (far_off..far_off + 1_000_000_000_000).contains(&out.tstamp) {
            dropped += 1;
            continue;
        }
        passed += frame.len() as u64;
        let is_queued = (started..monotonic_nanos()? + 2_000_000_000).contains(&out.tstamp);
        ensure!(is_queued || out.tstamp == 0, "round {round}: {out:?}");
        match pacer {
            Pacer::Fq => ensure!(out.priority & 0xf != 7, "an old fq would not pace {out:?}"),
            Pacer::Htb => ensure!(
                out.priority == class::QDISC | if is_queued { class::BULK } else { class::SPARSE },
                "{out:?}"
            ),
        }
    }
    let most = (monotonic_nanos()? - started + 1_300_000_000) / NANOS_PER_BYTE;
    ensure!((20_000..most).contains(&passed), "{passed} bytes passed, of at most {most}");
    ensure!(node.attachment(&pod)?.egress.traffic.dropped_packets.total() == dropped);
    Ok(())
}

fn programs_stay_well_under_the_verifiers_limit() -> Result<()> {
    let node = Node::start()?;
    let programs = all_loaded(&node)?;
    ensure!(programs.len() >= Hook::ALL.len(), "only {} programs were found", programs.len());
    for program in programs {
        let name = program.name_as_str().unwrap_or_default();
        let count = program.verified_instruction_count().context("the kernel gives no count")?;
        println!("{name}: {count} instructions verified");
        ensure!(count < MAX_VERIFIED_INSTRUCTIONS, "{name} took {count}");
    }
    Ok(())
}
