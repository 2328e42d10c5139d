//! Kills, restarts and upgrades, under traffic.

use std::{collections::BTreeMap, thread, time::Instant};

use weir_dataplane::maps::{LAYOUT, LAYOUT_VERSION};
use weir_tests::{
    harness::is_emulated,
    lan::{Lan, Nic, uplink_config},
    prelude::*,
    traffic::{NumberedReport, Running, TcpReport},
};

use super::{LIMIT, add_limited, ensure_refused, programs};

const KILLS: u32 = 20;

pub fn cases() -> Vec<Case> {
    vec![
        case!(kills_and_upgrades_lose_nothing).timeout(secs(400)),
        case!(a_new_pod_inherits_no_counts).host_only(),
    ]
}

/// Traffic through a chained pod and both kinds of bonded pod, and the counters
/// as they last stood.
struct Witness {
    start: Instant,
    streams: Vec<Running<NumberedReport>>,
    connections: Vec<Running<TcpReport>>,
    counters: BTreeMap<String, f64>,
}

impl Witness {
    /// A direction that TCP fills drops packets by design, so the numbered
    /// packets take each pod's other direction.
    fn start(node: &Node, lan: &Lan) -> Result<Self> {
        let peer = node.peer()?;
        let chained = add_limited(node, &Conflist::chained(), "chained")?;
        let shared = add_limited(node, &Conflist::on_uplink("lan", 0), "shared")?;
        let own = add_limited(node, &Conflist::bonded(&lan.cables(node, Nic::Veth)?), "own")?;
        let packets = Numbered::every(millis(if is_emulated() { 40 } else { 4 })).grace(secs(10));
        let (start, mut streams, mut connections) = (Instant::now(), Vec::new(), Vec::new());
        for (from, to) in [(&*chained, &peer), (&lan.peer, &*shared), (&*own, &lan.peer)] {
            to.to(from).reach()?;
            streams.push(packets.start(to.to(from))?);
            connections.push(Tcp::lasting(secs(400)).start(from.to(to))?);
        }
        Ok(Self { start, streams, connections, counters: BTreeMap::new() })
    }

    fn sees_traffic(&self) -> Result<()> {
        self.streams.iter().try_for_each(|stream| stream.wait_for_more(1))?;
        self.connections.iter().try_for_each(|connection| connection.wait_for_more(1))
    }

    fn sees_counters_rise(&mut self, node: &Node) -> Result<()> {
        self.sees_traffic()?;
        let counters: BTreeMap<_, _> = (node.metrics()?.samples.into_iter())
            .filter(|it| it.name.ends_with("_total") && !it.name.starts_with("weir_agent_"))
            .map(|it| (format!("{}{:?}", it.name, it.labels), it.value))
            .collect();
        for (series, before) in &self.counters {
            let now = counters.get(series);
            ensure!(now >= Some(before), "{series} went from {before} to {now:?}");
        }
        ensure!(counters != self.counters, "nothing is counted");
        self.counters = counters;
        Ok(())
    }

    /// A few milliseconds with no limit would pass more than the margin.
    fn finish(self) -> Result<()> {
        for connection in self.connections {
            let bits = connection.stop()?.received.bytes as f64 * 8.0;
            let allowed = LIMIT * (self.start.elapsed().as_secs_f64() + 0.1);
            ensure!(bits <= allowed, "{bits} bits passed where the limit allows {allowed:.0}");
        }
        for stream in self.streams {
            let report = stream.stop()?;
            ensure!(report.is_complete(), "{report:?}");
        }
        Ok(())
    }
}

fn kills_and_upgrades_lose_nothing() -> Result<()> {
    let (node, lan) = (Node::new()?, Lan::new()?);
    // The node has the LAN peer's address too, as its own pods' gateway.
    node.sysctl("ipv4/conf/all/arp_ignore", "1")?;
    node.write_config(&uplink_config(&lan.cables(&node, Nic::Veth)?, json!({})))?;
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
    witness.finish()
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
