//! Other machines, routed through the node, near or far.

use std::{ops::Deref, process::Command, sync::OnceLock, thread, time::Duration};

use anyhow::{Result, ensure};

use crate::{
    delay_line::DelayLine, needs::Need, node::skip_duplicate_address_detection, ns::Ns,
    process::CommandExt,
};

/// The way to a peer and back. It neither loses nor reorders packets.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Path {
    /// With none, the path is a plain veth pair.
    pub round_trip: Duration,
    /// How much longer or shorter a round trip can be.
    pub jitter: Duration,
}

impl Path {
    /// Without jitter.
    pub const fn of(round_trip: Duration) -> Self {
        Self { round_trip, jitter: Duration::ZERO }
    }
}

/// Dereferences to its network namespace. Keep it for as long as the path is needed.
#[derive(Debug)]
pub struct Peer {
    pub(crate) ns: Ns,
    pub(crate) number: u8,
    _line: Option<DelayLine>,
}

impl Peer {
    /// The delay line draws its jitter from `seed`. netem draws its own, since
    /// only a recent `tc` can give it a seed.
    pub(crate) fn new(node: &Ns, number: u8, path: Path, seed: u64) -> Result<Self> {
        static HAS_NETEM: OnceLock<bool> = OnceLock::new();
        ensure!(path.jitter <= path.round_trip, "more jitter than delay: {path:?}");
        let (mut ns, link) = (Ns::new("peer")?, format!("peer{number}"));
        skip_duplicate_address_detection(&ns)?;
        let is_far = !path.round_trip.is_zero();
        let (mut line, mut make_link) = (None, format!("link set {link} up"));
        if is_far && !HAS_NETEM.get_or_init(|| Need::Netem.probe().is_ok()) {
            line = Some(DelayLine::between((node, &link), (&ns, "eth0"), path, seed)?);
        } else {
            make_link = format!("link add {link} up type veth peer name eth0 netns {}", ns.name());
        }
        let (v4, v6) = (format!("198.19.{number}."), format!("fd00:19:{number}::"));
        node.ip_batch(&format!(
            "{make_link}
             address add {v4}1/24 dev {link}
             address add {v6}1/64 dev {link} nodad"
        ))?;
        ns.ip_batch(&format!(
            "link set eth0 up
             address add {v4}2/24 dev eth0
             address add {v6}2/64 dev eth0 nodad
             route add default via {v4}1
             route add default via {v6}1"
        ))?;
        if is_far && line.is_none() {
            add_netem(node, &link, path)?;
            add_netem(&ns, "eth0", path)?;
        }
        ns.addresses = vec![format!("{v4}2").parse()?, format!("{v6}2").parse()?];
        Ok(Self { ns, number, _line: line })
    }
}

/// Half of the path. With a rate, netem lets no packet overtake another.
fn add_netem(ns: &Ns, link: &str, path: Path) -> Result<()> {
    let [delay, jitter] = [path.round_trip, path.jitter].map(|time| time.as_micros() / 2);
    let netem = format!("netem delay {delay}us {jitter}us rate 100gbit limit 100000");
    ns.tc(&format!("qdisc add dev {link} root {netem}"))?;
    // netem sends from any CPU, and a veth queues for the CPU that sent. RPS gives
    // each flow one queue, so that it stays in order.
    let cpus = if thread::available_parallelism()?.get() > 1 { 0b11 } else { 0b1 };
    let steer = format!("echo {cpus:x} > /sys/class/net/{link}/queues/rx-0/rps_cpus");
    Command::new("ip").args(["netns", "exec", ns.name(), "sh", "-c", &steer]).text().map(drop)
}

impl Deref for Peer {
    type Target = Ns;

    fn deref(&self) -> &Ns {
        &self.ns
    }
}
