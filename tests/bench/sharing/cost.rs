//! How long `pod_out` takes for a packet in a pool, and for the packet that counts the pool.
//!
//! The members are entries in the maps, with no pod behind them. Each is made active by one run.

use std::{thread, time::Instant};

use anyhow::{Context, Result};
use aya::{
    maps::{Array, MapData},
    programs::{SchedClassifier, TestRun, TestRunOptions},
};
use serde::Serialize;
use weir_api::rate::Direction;
use weir_bpf::PoolMaps;
use weir_dataplane::{
    maps::{ATTACHMENTS, Attachment, Flags, Hook, MAX_ATTACHMENTS, Slot},
    shaper::{Pacer, ShaperConfig},
    sharing::{Claim, Membership, PoolConfig, PoolId, PoolKind, ShareId},
};
use weir_tests::{stats, wait::millis};

use super::lab::Lab;
use crate::{
    cost::programs::loaded::Loaded,
    table::{Table, figure},
};

const TIMES: Table = Table(&[("pod_out", -44), ("ns", 8)]);
/// So fast that every packet finds its clock idle, as most do.
const RATE: u64 = 1_000_000_000_000;
const POOL: PoolId = PoolId(1);
const ROUNDS: usize = 15;

#[derive(Serialize)]
pub struct Timing {
    case: String,
    nanos: f64,
}

struct Bench {
    program: SchedClassifier,
    attachments: Array<MapData, [u8; size_of::<Attachment>()]>,
    maps: PoolMaps,
}

impl Bench {
    fn set(&mut self, slot: Slot, flags: Flags) -> Result<()> {
        let mut entry = Attachment { flags, ..Attachment::default() };
        entry.shapers[Direction::Egress as usize] =
            ShaperConfig::new(Direction::Egress, RATE, None, 1500, Pacer::FQ);
        self.attachments.set(
            slot.0,
            bytemuck::cast::<_, [u8; size_of::<Attachment>()]>(entry),
            0,
        )?;
        let membership = Membership { pool: POOL, claim: Claim { guarantee: 0, weight: 8 } };
        self.maps
            .set_membership(ShareId::new(slot, Direction::Egress, PoolKind::Link), membership)?;
        self.maps.add_local_flows(slot, 1)
    }

    /// In nanoseconds. The program wipes its slot, so each run is a call of its own.
    fn time(&self, slot: Slot) -> Result<f64> {
        const CB: usize = 12;
        let ipv4 = [0x45, 0, 0, 92, 0, 0, 0, 0, 64, 17, 0, 0, 198, 18, 0, 2, 198, 19, 0, 2];
        let frame = [&[2; 12][..], &[8, 0], &ipv4, &[1, 1, 1, 1, 0, 72, 0, 0], &[0; 64]].concat();
        let mut context = [0u32; 48];
        context[CB + Slot::CB_INDEX] = slot.0;
        let (data_in, ctx_in) = (Some(&frame[..]), Some(bytemuck::cast_slice(&context)));
        let options = TestRunOptions { data_in, ctx_in, repeat: 1, ..TestRunOptions::new() };
        Ok(self.program.test_run(options)?.duration.as_nanos() as f64)
    }

    fn packet(&self, slot: Slot) -> Result<f64> {
        Ok(stats::median(&(0..10_000).map(|_| self.time(slot)).collect::<Result<Vec<_>>>()?))
    }

    /// The longest run in the time in which a count must fall is the one that counted.
    fn count(&self, members: u32) -> Result<f64> {
        let mut times = Vec::new();
        for _ in 0..ROUNDS {
            (0..members).try_for_each(|slot| self.time(Slot(slot)).map(drop))?;
            let (started, mut longest) = (Instant::now(), 0f64);
            while started.elapsed() < millis(2 + u64::from(members) / 256) {
                thread::sleep(millis(1));
                longest = longest.max(self.time(Slot(0))?);
            }
            times.push(longest);
        }
        Ok(stats::median(&times))
    }
}

/// It ends the lab's agent, whose maps it writes in.
pub fn run(lab: &mut Lab) -> Result<Vec<Timing>> {
    let (name, dir) = (Hook::PodOut.program(), lab.node.bpf_dir());
    lab.node.kill_agent();
    let mut programs = Loaded::find(&lab.node)?.programs.into_iter();
    let info = programs.rfind(|it| it.name_as_str() == Some(name)).context("no pod_out")?;
    let mut bench = Bench {
        program: SchedClassifier::from_program_info(info, name.into())?,
        attachments: aya::maps::Map::Array(MapData::from_pin(dir.map(ATTACHMENTS))?).try_into()?,
        maps: PoolMaps::open(&dir)?,
    };
    bench.maps.set_pool(POOL, PoolConfig { bits_per_second: RATE, ..PoolConfig::default() })?;

    TIMES.header();
    let mut timings = Vec::new();
    let mut note = |case: &str, nanos: f64| {
        TIMES.row([case.to_owned(), figure(nanos)]);
        timings.push(Timing { case: case.to_owned(), nanos });
    };
    let pooled = Flags::HOST_IN | Flags::EGRESS_LINK | Flags::EGRESS_POOLS_ONLY;
    for (case, flags) in [
        ("a packet under a limit", Flags::HOST_IN),
        ("a packet in the link's pool", pooled),
        ("a packet in that pool and under a limit", pooled - Flags::EGRESS_POOLS_ONLY),
    ] {
        bench.set(Slot(0), flags)?;
        note(case, bench.packet(Slot(0))?);
    }
    for members in [4, 250, MAX_ATTACHMENTS] {
        (0..members).try_for_each(|slot| bench.set(Slot(slot), pooled))?;
        note(&format!("a count of {members} active members"), bench.count(members)?);
    }
    Ok(timings)
}
