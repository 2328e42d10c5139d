//! Kills, restarts and upgrades, under traffic.

use std::{thread, time::Instant};

use weir_dataplane::maps::{LAYOUT, LAYOUT_VERSION};
use weir_tests::prelude::*;

use super::{ensure_refused, programs};
use crate::witness::{Witness, node_on_lan};

const KILLS: u32 = 20;

pub fn cases() -> Vec<Case> {
    vec![
        // The `upgrade` cases do as much on the other kernels.
        case!(kills_and_upgrades_lose_nothing).timeout(secs(400)).host_only(),
        case!(a_new_pod_inherits_no_counts).host_only(),
    ]
}

fn kills_and_upgrades_lose_nothing() -> Result<()> {
    let (node, lan) = node_on_lan()?;
    node.start_agent()?;
    let mut witness = Witness::start(&node, &lan)?;
    witness.sees_counters_rise(&node)?;
    ensure_refused(Agent::default().0.text(), "another weir-agent is already using /run/weir")?;
    let mut elsewhere = Agent::default().args("--run-dir /run/other --listen 127.0.0.1:9719");
    ensure_refused(elsewhere.0.text(), "already using /sys/fs/bpf/weir")?;
    let first = programs::running(&node)?;

    ensure!(node.stop_agent()?.success());
    let start = Instant::now();
    node.start_agent()?;
    let start_up = start.elapsed();
    witness.sees_counters_rise(&node)?;

    // Each comes later in the start than the last.
    for kill in 0..KILLS {
        node.kill_agent();
        node.spawn_agent(Agent::default())?;
        thread::sleep(start_up * kill / (KILLS - 2));
    }
    node.wait_until_ready()?;
    witness.sees_counters_rise(&node)?;

    node.stop_agent()?;
    node.start_agent_with(programs::next_release()?)?;
    let upgraded = programs::running(&node)?;
    ensure!(first.iter().zip(&upgraded).all(|(old, new)| old != new), "an old program still runs");
    witness.sees_counters_rise(&node)?;

    node.stop_agent()?;
    ensure_refused(programs::broken_release()?.0.text(), "the kernel refuses the program")?;
    let mut layout = programs::array(&node, LAYOUT)?;
    layout.set(0, 999, 0)?;
    ensure_refused(Agent::default().0.text(), "layout version 999")?;
    ensure!(layout.get(&0, 0)? == 999 && programs::running(&node)? == upgraded);
    layout.set(0, LAYOUT_VERSION, 0)?;
    witness.sees_traffic()?;

    node.start_agent()?;
    ensure!(programs::running(&node)? == first, "the rollback left a newer program");
    witness.sees_counters_rise(&node)?;
    witness.finish(&node, 0)
}

/// An agent that starts on an empty node hands out the first slot again.
fn a_new_pod_inherits_no_counts() -> Result<()> {
    const PACKETS: u64 = 200;
    let node = Node::start()?;
    let (peer, list) = (node.peer()?, Conflist::chained());
    let sent = |pod: &Pod| anyhow::Ok(node.attachment(pod)?.egress.traffic.packets);
    let (mut old, mut new) = (Pod::new("old")?, Pod::new("new")?);
    node.add(&list, &mut old)?;
    old.to(&peer).reach()?;
    Numbered::every(millis(1)).count(PACKETS as usize).run(old.to(&peer))?;
    ensure!(sent(&old)? >= PACKETS);
    node.del(&list, &mut old)?;
    node.stop_agent()?;
    node.start_agent()?;
    node.add(&list, &mut new)?;
    ensure!(sent(&new)? < PACKETS, "it starts at {}", sent(&new)?);
    Ok(())
}
