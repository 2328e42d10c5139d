//! One cut under many pods on a shared uplink.

use std::{
    net::{SocketAddr, UdpSocket},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::anyhow;
use serde::Serialize;
use weir_api::bond_status::LinkState;
use weir_tests::{
    lan::{Cable, Lan, Nic, uplink_config},
    prelude::*,
    stats,
};

use super::fleet::{Fleet, in_parallel};
use crate::report::{Bound, Target};

const CUTS: usize = 5;
/// How long the pods are watched before a cut, and after it.
const WATCH: Duration = millis(200);

/// For each cut, the longest that any pod went without a round trip, in
/// milliseconds.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Cuts {
    quiet: Vec<f64>,
    during_adds: Vec<f64>,
}

impl Cuts {
    pub fn targets(&self, pods: u8) -> [Target; 2] {
        [("quiet", &self.quiet), ("during ADDs", &self.during_adds)].map(|(when, gaps)| {
            let case = format!("{pods} pods, {when}");
            Target::new("longest outage in a cut, ms", &case, stats::max(gaps), Bound::AtMost(50.0))
        })
    }
}

/// Round trips from the peer to one pod. One thread plays both ends of all.
struct Echo {
    peer: UdpSocket,
    pod: UdpSocket,
    target: SocketAddr,
}

impl Echo {
    fn new(peer: &Ns, pod: &Pod) -> Result<Self> {
        peer.to(pod).reach()?;
        let (peer, pod, target) = peer.to(pod).udp()?;
        [&peer, &pod].iter().try_for_each(|socket| socket.set_nonblocking(true))?;
        Ok(Self { peer, pod, target })
    }

    /// Whether an answer has come. A refused send is a lost packet.
    fn poll(&self) -> bool {
        self.peer.send_to(&[0], self.target).ok();
        while let Ok((_, from)) = self.pod.recv_from(&mut [0]) {
            self.pod.send_to(&[0], from).ok();
        }
        std::iter::from_fn(|| self.peer.recv(&mut [0]).ok()).count() > 0
    }
}

fn longest_gap(echoes: &[Echo], is_done: impl Fn() -> bool) -> Duration {
    let (mut answered, mut longest) = (vec![Instant::now(); echoes.len()], Duration::ZERO);
    while !is_done() {
        for (echo, answered) in echoes.iter().zip(&mut answered) {
            longest = longest.max(answered.elapsed());
            if echo.poll() {
                *answered = Instant::now();
            }
        }
        thread::sleep(millis(2));
    }
    longest
}

fn cut_once(node: &Node, pod: &Pod, cables: &[Cable; 2], echoes: &[Echo]) -> Result<f64> {
    let [a, b] = cables;
    cables.iter().try_for_each(|it| node.wait_for_link(pod, it, LinkState::Up).map(drop))?;
    let (active, standby) =
        if node.bond(pod)?.active.as_ref() == Some(&a.name) { (a, b) } else { (b, a) };
    let done = AtomicBool::new(false);
    let gap = thread::scope(|scope| {
        let watcher = scope.spawn(|| longest_gap(echoes, || done.load(Ordering::Relaxed)));
        thread::sleep(WATCH);
        let cut = active.cut();
        thread::sleep(WATCH);
        done.store(true, Ordering::Relaxed);
        cut.and(watcher.join().map_err(|_| anyhow!("the watcher panicked")))
    })?;
    node.wait_until_active(pod, standby)?;
    active.mend()?;
    Ok(gap.as_secs_f64() * 1e3)
}

pub fn measure(fleet: &Fleet<'_>, count: u8) -> Result<Cuts> {
    println!("{CUTS} cuts under {count} pods, then {CUTS} more during ADDs");
    let (node, lan) = (fleet.node, Lan::new()?);
    let cables = lan.cables(node, Nic::Veth)?;
    node.write_config(&uplink_config(&cables, json!({})))?;
    node.stop_agent()?;
    node.start_agent()?;
    let add = |subnet: u8, host: usize| {
        let address = format!("198.18.{subnet}.{host}/21");
        let ipam = json!({"type": "static", "addresses": [{"address": address}]});
        let list = Conflist::on_uplink("lan", 0).with(json!({"ipam": ipam}));
        let mut pod = Pod::new(&format!("bonded-{subnet}-{host}"))?;
        node.add(&list, &mut pod)?;
        anyhow::Ok((pod, list))
    };
    let pods = in_parallel(8, |job| job < count.into(), |_, job| Ok(add(1, job)?.0))?;
    let echoes: Vec<_> = pods.iter().map(|pod| Echo::new(&lan.peer, pod)).collect::<Result<_>>()?;
    let cuts = || (0..CUTS).map(|_| cut_once(node, &pods[0], &cables, &echoes)).collect();

    let quiet: Result<Vec<_>> = cuts();
    let done = AtomicBool::new(false);
    let visit = |thread, _| {
        let (mut pod, list) = add(2, thread)?;
        node.del(&list, &mut pod)?;
        pod.remove()
    };
    let during_adds = thread::scope(|scope| {
        let adding = scope.spawn(|| in_parallel(4, |_| !done.load(Ordering::Relaxed), visit));
        let gaps = cuts();
        done.store(true, Ordering::Relaxed);
        adding.join().map_err(|_| anyhow!("adding pods panicked"))?.and(gaps)
    })?;
    Ok(Cuts { quiet: quiet?, during_adds })
}
