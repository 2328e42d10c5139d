//! What XDP saves on a flooded standby, and what it costs the active link. The
//! links are virtio-net, whose driver runs XDP before it builds a socket buffer.

use std::{
    net::{Ipv4Addr, UdpSocket},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{setsockopt, sockopt};
use serde::Serialize;
use serde_json::{Value, json};
use weir_tests::{
    lan::Cable,
    needs::Need,
    pod::Pod,
    stats,
    traffic::{Flood, Tcp},
    wait::{PATIENCE, eventually, millis},
};

use super::{Bench, Driver, Subject};
use crate::table::{Table, figure, spread};

const REPEATS: usize = 5;
const PAYLOAD: usize = 64;
/// One send makes this many frames, so that the sender keeps the link busy.
const BURST: usize = 64;
const FLOOD_FRAMES: usize = 500 * BURST;
const TRAFFIC_TIME: Duration = millis(700);
/// `XDP_ATTACHED_DRV`.
const NATIVE: u64 = 1;

const TABLE: Table = Table(&[
    ("measure", -27),
    ("bond", -7),
    ("median", 7),
    ("min-max", 13),
    ("over xdp off", 12),
    ("min-max", 11),
]);

/// Each figure's title, and its key in the results.
const MEASURES: [(&str, &str); 5] = [
    ("standby: ns a frame", "standbyNanosPerFrame"),
    ("active, 64-byte: ns a frame", "smallNanosPerFrame"),
    ("active, 64-byte: kpps", "smallKilopacketsPerSecond"),
    ("active, TCP: ns a frame", "tcpNanosPerFrame"),
    ("active, TCP: Mbit/s", "tcpMegabitsPerSecond"),
];
/// In the order of [`MEASURES`].
type Figures = [f64; MEASURES.len()];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
enum Bond {
    XdpOff,
    XdpOn,
    Kernel,
}

impl Bond {
    /// The others are compared with the first.
    const ALL: [Self; 3] = [Self::XdpOff, Self::XdpOn, Self::Kernel];

    const fn label(self) -> &'static str {
        match self {
            Self::XdpOff => "xdp off",
            Self::XdpOn => "xdp on",
            Self::Kernel => "kernel",
        }
    }

    fn config(self) -> (Driver, Value) {
        match self {
            Self::XdpOff => (Driver::Weir, json!({"xdp": "off"})),
            Self::XdpOn => (Driver::Weir, json!({"xdp": "on"})),
            Self::Kernel => (Driver::Kernel(100), json!({})),
        }
    }
}

pub fn standby(bench: &Bench<'_>) -> Result<Value> {
    if let Err(why) = Need::Hubs.probe().and_then(|()| Need::Bonding.probe()) {
        println!("\nSkipped the standby's flood: {why}");
        return Ok(json!({"skipped": why.to_string()}));
    }
    println!("\nFlooding a standby, and loading the active link, {REPEATS} times");
    let cables = bench.lan.hub_cables(&bench.node)?;
    // XDP turns this off, which costs nothing where the NIC never had it.
    let features = bench.node.run("ethtool", &format!("--show-features {}", cables[0].name))?;
    let offload = features.lines().find_map(|line| line.strip_prefix("rx-gro-hw: "));
    let offload = offload.context("ethtool does not list rx-gro-hw")?;
    println!("Without XDP, the NICs' receive offload (rx-gro-hw) is {offload}");
    let mut runs = Bond::ALL.map(|_| Vec::new());
    for _ in 0..REPEATS {
        for (bond, runs) in Bond::ALL.into_iter().zip(&mut runs) {
            let (driver, keys) = bond.config();
            runs.push(bench.with_pod_on(driver, &cables, keys, |it| figures(bench, bond, it))?);
        }
    }
    Ok(json!({"receiveOffload": offload, "bonds": report(&runs)}))
}

fn figures(bench: &Bench<'_>, bond: Bond, subject: &Subject) -> Result<Figures> {
    let Subject { pod, cables, .. } = subject;
    check_xdp(bench, bond, subject)?;
    let active = bench.settle(subject)?.context("no link is active")?;
    let standby = cables.iter().find(|it| it.name != active.name).context("no standby")?;
    let (flooded, ()) = poll_cost(pod, standby, || flood(bench, subject, standby))?;
    let route = bench.lan.peer.to(pod);
    let (small, flood) =
        poll_cost(pod, active, || Flood::new(10e9, TRAFFIC_TIME).size(PAYLOAD).run(route))?;
    let (bulk, tcp) = poll_cost(pod, active, || Tcp::lasting(TRAFFIC_TIME).run(route))?;
    let packets = flood.received.mean() / 8.0 / PAYLOAD as f64;
    Ok([flooded, small, packets / 1e3, bulk, tcp.received.mean() / 1e6])
}

/// The agent says whether it runs, and only the kernel whether in the driver.
fn check_xdp(bench: &Bench<'_>, bond: Bond, Subject { pod, cables, .. }: &Subject) -> Result<()> {
    let is_on = bond == Bond::XdpOn;
    if bond != Bond::Kernel {
        let status = bench.node.bond(pod)?;
        ensure!(status.links.iter().all(|link| link.xdp == is_on), "{bond:?}: {status:?}");
    }
    for cable in *cables {
        let mode = link(pod, cable)?["xdp"]["mode"].as_u64();
        ensure!(mode == is_on.then_some(NATIVE), "{bond:?}: the XDP mode is {mode:?}");
    }
    Ok(())
}

/// Broadcasts out of the switch's one port, until the standby has had them all.
fn flood(bench: &Bench<'_>, Subject { driver, pod, .. }: &Subject, standby: &Cable) -> Result<()> {
    // The kernel's bond has no count of its own.
    let dropped = || match driver {
        Driver::Weir => Ok(bench.node.bond(pod)?.attachments[0].dropped_packets.standby),
        Driver::Kernel(_) => frames(pod, standby),
    };
    let goal = dropped()? + FLOOD_FRAMES as u64;
    let socket = bench.lan.switch.enter(|| Ok(UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?))?;
    setsockopt(&socket, sockopt::BindToDevice, &standby.port.clone().into())?;
    setsockopt(&socket, sockopt::UdpGsoSegment, &PAYLOAD.try_into()?)?;
    // Less than the port's queue holds, so that the sender waits and none is lost.
    setsockopt(&socket, sockopt::SndBuf, &(16 << 10))?;
    socket.set_broadcast(true)?;
    socket.set_write_timeout(Some(PATIENCE))?;
    for _ in 0..FLOOD_FRAMES / BURST {
        socket.send_to(&[0; BURST * PAYLOAD], (Ipv4Addr::BROADCAST, 9))?;
    }
    eventually("the standby has dropped the flood", || {
        let dropped = dropped()?;
        ensure!(dropped >= goal, "{dropped} of {goal}");
        Ok(())
    })
}

/// The nanoseconds that the link's threads run for each frame that it receives
/// during `work`.
fn poll_cost<T>(pod: &Pod, cable: &Cable, work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    let (count, time) = (frames(pod, cable)?, cable.poll_time()?);
    let outcome = work()?;
    let (count, time) = (frames(pod, cable)? - count, cable.poll_time()? - time);
    Ok((time.as_nanos() as f64 / count as f64, outcome))
}

fn frames(pod: &Pod, cable: &Cable) -> Result<u64> {
    link(pod, cable)?["stats64"]["rx"]["packets"].as_u64().context("the link has no counters")
}

fn link(pod: &Pod, cable: &Cable) -> Result<Value> {
    Ok(pod.ip_json(&format!("-stats link show {}", cable.name))?[0].take())
}

/// Ratios are taken within a repeat, since the machine's speed drifts.
fn report(runs: &[Vec<Figures>; Bond::ALL.len()]) -> Value {
    let mut results = Bond::ALL.map(|bond| json!({"bond": bond}));
    TABLE.header();
    for (index, (title, key)) in MEASURES.into_iter().enumerate() {
        for ((bond, own), result) in Bond::ALL.into_iter().zip(runs).zip(&mut results) {
            let values: Vec<_> = own.iter().map(|run| run[index]).collect();
            let ratios = values.iter().zip(&runs[0]).map(|(value, base)| value / base[index]);
            let ratios: Vec<_> = ratios.filter(|_| bond != Bond::ALL[0]).collect();
            let cells = [&values, &ratios].map(|it| [figure(stats::median(it)), spread(it)]);
            TABLE
                .row([[title, bond.label()].map(str::to_owned)].into_iter().chain(cells).flatten());
            result[key] = json!(values);
        }
    }
    json!(results)
}
