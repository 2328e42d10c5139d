//! Traffic through each kind of limited pod, which shows what a change of the
//! agent does to packets, limits and counters.

use std::{collections::BTreeMap, time::Instant};

use weir_api::rate::Direction;
use weir_tests::{
    harness::is_emulated,
    lan::{Cable, Lan, Nic, uplink_config},
    prelude::*,
    traffic::{NumberedReport, Running, TcpReport},
};

use crate::shaping::route;

/// The limit of every pod in each direction, in bits a second. An emulated machine must have
/// time left to start agents.
fn limit() -> f64 {
    if is_emulated() { 400e3 } else { 1e6 }
}

/// A chained pod, a bonded one and one on an uplink for each direction. Under emulation the
/// last two take one direction each.
pub struct Witness {
    pods: Vec<BusyPod>,
    /// The series of the first scrape, as they last stood.
    counters: BTreeMap<String, f64>,
    _cables: Vec<[Cable; 2]>,
}

/// TCP fills one direction, which then drops packets by design, so the numbered
/// packets take the other.
struct BusyPod {
    pod: Pod,
    filled: Direction,
    connection: Running<TcpReport>,
    stream: Running<NumberedReport>,
    started: Instant,
    /// When the connection was last looked at, and the bytes that it had carried.
    checked: (Instant, u64),
}

impl BusyPod {
    fn start(pod: Pod, peer: &Ns, filled: Direction) -> Result<Self> {
        let forth = route(filled, &pod, peer);
        let back = forth.to.to(forth.from);
        back.reach()?;
        let packets = Numbered::every(millis(if is_emulated() { 50 } else { 4 })).grace(secs(10));
        let started = Instant::now();
        let stream = packets.start(back)?;
        let connection = Tcp::lasting(secs(900)).start(forth)?;
        Ok(Self { pod, filled, connection, stream, started, checked: (started, 0) })
    }

    /// Over a long run, the headers' share of the limit would hide a moment without one.
    fn ensure_held_since_last_check(&mut self) -> Result<()> {
        // What a reader that was kept waiting had not yet counted at the last check.
        let margin_s = if is_emulated() { 3.0 } else { 1.0 };
        let (since, before) = self.checked;
        self.checked = (Instant::now(), self.connection.received());
        let bits = (self.checked.1 - before) as f64 * 8.0;
        let allowed = limit() * (since.elapsed().as_secs_f64() + margin_s);
        ensure!(bits <= allowed, "{}: {bits} bits passed, of {allowed:.0} allowed", self.pod.name);
        Ok(())
    }

    fn finish(self, node: &Node) -> Result<()> {
        let name = &self.pod.name;
        let received = self.connection.stop()?.received;
        let bits = received.bytes as f64 * 8.0;
        let allowed = limit() * (self.started.elapsed().as_secs_f64() + 0.1);
        ensure!(bits <= allowed, "{name}: {bits} bits passed, of {allowed:.0} allowed");
        let load = received.mean() / limit();
        println!("{name}: {load:.2} of the limit");
        ensure!(load >= least_load(), "{name} got only {load:.2} of its limit");

        let report = self.stream.stop()?;
        ensure!(report.is_complete(), "{name}: {report:?}");

        let traffic = node.attachment(&self.pod)?.direction(self.filled).traffic;
        ensure!(traffic.throttled_packets > 0, "{name} had no queue: {traffic:?}");
        Ok(())
    }
}

/// A node with the uplink `lan` in its config, and no agent yet.
pub fn node_on_lan() -> Result<(Node, Lan)> {
    let (node, lan) = (Node::new()?, Lan::new()?);
    // The node has the LAN peer's address too, as its own pods' gateway.
    node.sysctl("ipv4/conf/all/arp_ignore", "1")?;
    node.write_config(&uplink_config(&lan.cables(&node, Nic::Veth)?, json!({})))?;
    Ok((node, lan))
}

impl Witness {
    /// Takes what [`node_on_lan`] gave, with its agent running.
    pub fn start(node: &Node, lan: &Lan) -> Result<Self> {
        let peer = node.peer()?;
        let (mut added, mut all_cables) = (Vec::new(), Vec::new());
        for filled in Direction::BOTH {
            let cables = lan.cables(node, Nic::Veth)?;
            for (kind, list, peer) in [
                ("chained", Conflist::chained(), &peer),
                ("uplink", Conflist::on_uplink("lan", 0), &lan.peer),
                ("bonded", Conflist::bonded(&cables), &lan.peer),
            ] {
                let is_spared = matches!(
                    (kind, filled),
                    ("uplink", Direction::Egress) | ("bonded", Direction::Ingress)
                );
                if is_spared && is_emulated() {
                    continue;
                }
                let rate = limit().to_string();
                let mut pod = Pod::new(&format!("{kind}-{filled}"))?.egress(&rate).ingress(&rate);
                node.add(&list, &mut pod)?;
                added.push((pod, peer, filled));
            }
            all_cables.push(cables);
        }
        let mut pods = Vec::new();
        for (pod, peer, filled) in added {
            pods.push(BusyPod::start(pod, peer, filled)?);
        }
        let mut witness = Self { pods, counters: BTreeMap::new(), _cables: all_cables };
        witness.sees_traffic()?;
        witness.counters = counters(node)?;
        Ok(witness)
    }

    /// Every pod goes on sending and receiving, and has kept to its limit. It needs no agent.
    pub fn sees_traffic(&mut self) -> Result<()> {
        // More than an ingress queue holds, so that all of a queue has passed the
        // programs that are now in place.
        const BYTES: u64 = 12_000;
        let progress = |pod: &BusyPod| (pod.connection.received(), pod.stream.received());
        let before: Vec<_> = self.pods.iter().map(progress).collect();
        for (pod, (bytes, packets)) in self.pods.iter_mut().zip(before) {
            eventually(&format!("{} has more traffic", pod.pod.name), || {
                let now = progress(pod);
                ensure!(now.0 >= bytes + BYTES && now.1 > packets, "{now:?}");
                Ok(())
            })?;
            pod.ensure_held_since_last_check()?;
        }
        Ok(())
    }

    /// The same, and the agent reports every limit as enforced and no counter as lower.
    pub fn sees_counters_rise(&mut self, node: &Node) -> Result<()> {
        self.sees_traffic()?;
        for BusyPod { pod, .. } in &self.pods {
            let status = node.attachment(pod)?;
            ensure!(status.ingress.enforced && status.egress.enforced, "{status:?}");
        }
        let (found, mut has_risen) = (counters(node)?, false);
        for (series, before) in &mut self.counters {
            let now = *found.get(series).with_context(|| format!("{series} has gone"))?;
            ensure!(now >= *before, "{series} went from {before} to {now}");
            has_risen |= now > *before;
            *before = now;
        }
        ensure!(has_risen, "nothing is counted");
        Ok(())
    }

    /// Packets that passed the pacer, and that the next hook took for uncharged and dropped.
    /// TCP hides their loss.
    pub fn dropped_behind_queues(&self, node: &Node) -> Result<u64> {
        let mut count = 0;
        for BusyPod { pod, filled, .. } in &self.pods {
            let drops = node.attachment(pod)?.direction(*filled).traffic.dropped_packets;
            count += drops.policed + drops.backstop;
        }
        Ok(count)
    }

    /// `excused` packets are known to have been dropped behind a queue.
    pub fn finish(self, node: &Node, excused: u64) -> Result<()> {
        let dropped = self.dropped_behind_queues(node)? - excused;
        self.pods.into_iter().try_for_each(|pod| pod.finish(node))?;
        ensure!(dropped == 0, "{dropped} packets were charged twice, and dropped behind a queue");
        Ok(())
    }
}

/// All but the agent's own, which start again with it.
fn counters(node: &Node) -> Result<BTreeMap<String, f64>> {
    let mut counters = BTreeMap::new();
    for sample in node.metrics()?.samples {
        if sample.name.ends_with("_total") && !sample.name.starts_with("weir_agent_") {
            counters.insert(format!("{}{:?}", sample.name, sample.labels), sample.value);
        }
    }
    Ok(counters)
}
