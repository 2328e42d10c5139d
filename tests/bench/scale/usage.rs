//! What the agent and its maps take from the node.

use std::{
    fs,
    os::fd::{AsFd, AsRawFd},
    thread,
    time::Instant,
};

use aya::maps::MapData;
use nix::time::ClockId;
use serde::Serialize;
use weir_tests::prelude::*;

const MIB: f64 = (1 << 20) as f64;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    pub resident_mib: f64,
    /// The part of it that can leak: not pages of the binary, or of mapped maps.
    pub anonymous_mib: f64,
    pub maps_mib: f64,
    pub descriptors: usize,
}

/// The number after `key` in a file of `/proc`.
fn field(path: &str, key: &str) -> Result<f64> {
    let text = fs::read_to_string(path)?;
    let rest = text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next());
    Ok(rest.with_context(|| format!("{path} has no {key}"))?.parse()?)
}

/// The agent's least count over most of a second, since an audit holds a few for a moment.
fn descriptors(node: &Node) -> Result<usize> {
    let (dir, mut least) = (format!("/proc/{}/fd", node.agent_pid()?), usize::MAX);
    for _ in 0..20 {
        least = least.min(fs::read_dir(&dir)?.count());
        thread::sleep(millis(37));
    }
    Ok(least)
}

impl Usage {
    /// Waits until the agent has stopped closing descriptors. It keeps the hooks of deleted pods
    /// open until DELs have stopped coming, and then detaches them one at a time.
    pub fn at_rest(node: &Node) -> Result<Self> {
        let mut before = descriptors(node)?;
        loop {
            let usage = Self::of(node)?;
            if usage.descriptors >= before {
                return Ok(usage);
            }
            before = usage.descriptors;
        }
    }

    pub fn of(node: &Node) -> Result<Self> {
        let pid = node.agent_pid()?;
        let mut map_bytes = 0.0;
        for pin in fs::read_dir(node.bpf_dir().maps())? {
            let map = MapData::from_pin(pin?.path())?;
            let fd = map.fd().as_fd().as_raw_fd();
            map_bytes += field(&format!("/proc/self/fdinfo/{fd}"), "memlock:")?;
        }
        let mib = |key| anyhow::Ok(field(&format!("/proc/{pid}/status"), key)? / 1024.0);
        Ok(Self {
            resident_mib: mib("VmRSS:")?,
            anonymous_mib: mib("RssAnon:")?,
            maps_mib: map_bytes / MIB,
            descriptors: descriptors(node)?,
        })
    }
}

/// The agent's share of one core, over one whole round of audits.
pub fn idle_percent(node: &Node, pods: usize) -> Result<f64> {
    let clock = ClockId::pid_cpu_clock_id(node.agent_pid()?)?;
    let used = || anyhow::Ok(std::time::Duration::from(clock.now()?).as_secs_f64());
    let (start, before) = (Instant::now(), used()?);
    thread::sleep(millis(100 * pods as u64) + secs(1));
    Ok(100.0 * (used()? - before) / start.elapsed().as_secs_f64())
}
