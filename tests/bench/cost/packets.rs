//! The time of a small UDP packet from one socket to another.
//!
//! One thread on one CPU sends and receives, so it pays for all that the kernel
//! does on the way. The pods take short turns, and each turn is compared with
//! the bare pod's of the same round, which cancels slow drifts of the machine.

use std::{
    net::{SocketAddr, UdpSocket},
    time::Instant,
};

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::{Value, json};
use weir_api::rate::Direction;
use weir_tests::{
    conflist, cores,
    node::Node,
    ns::Ns,
    pod::Pod,
    shaper::{LimitedPod, Shaper},
    stats,
    wait::secs,
};

use super::Args;
use crate::{
    report::{Bound, Target},
    table::{Table, figure, spread},
};

/// Far above what one core sends in small packets.
const LIMIT: &str = "10G";
const PAYLOAD: usize = 64;
const BATCH: usize = 16;
/// A turn is short enough that most go by without a preemption.
const BATCHES_IN_A_TURN: usize = 8;

const TABLE: Table = Table(&[
    ("64-byte packet", -14),
    ("pod", -14),
    ("ns", 6),
    ("min-max", 11),
    ("added ns", 8),
    ("min-max", 11),
]);

/// In the order of [`Flow::all`].
const SUBJECTS: [&str; 4] = ["no shaper", "stock", "weir", "weir, no limit"];

/// One figure for each repeat: the median of its rounds.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Series {
    direction: Direction,
    subject: &'static str,
    nanos: Vec<f64>,
    added_nanos: Vec<f64>,
}

struct Flow {
    pod: LimitedPod,
    sender: UdpSocket,
    receiver: UdpSocket,
    target: SocketAddr,
}

impl Flow {
    fn all(node: &Node, peer: &Ns, direction: Direction) -> Result<Vec<Self>> {
        let unlimited = |plugin| LimitedPod::add(node, Pod::new("free")?, plugin, direction);
        let pods = [
            unlimited(None)?,
            Shaper::Stock.add_pod(node, direction, LIMIT.parse()?)?,
            Shaper::Weir.add_pod(node, direction, LIMIT.parse()?)?,
            unlimited(Some(conflist::weir()))?,
        ];
        let open = |pod: LimitedPod| {
            pod.route(peer).reach()?;
            let (sender, receiver, target) = pod.route(peer).udp()?;
            // Connected, it does not look up its route for each packet.
            sender.connect(target)?;
            receiver.set_read_timeout(Some(secs(5)))?;
            Ok(Self { pod, sender, receiver, target })
        };
        pods.into_iter().map(open).collect()
    }

    /// Nanoseconds for each packet.
    fn turn(&self) -> Result<f64> {
        let mut payload = [0; PAYLOAD];
        let start = Instant::now();
        for _ in 0..BATCHES_IN_A_TURN {
            for _ in 0..BATCH {
                self.sender.send(&payload)?;
            }
            for _ in 0..BATCH {
                (self.receiver.recv(&mut payload))
                    .with_context(|| format!("a packet to {} was lost", self.target))?;
            }
        }
        Ok(start.elapsed().as_nanos() as f64 / (BATCH * BATCHES_IN_A_TURN) as f64)
    }
}

/// For each subject, its time in each round.
fn take_turns(flows: &[Flow], rounds: u16) -> Result<Vec<Vec<f64>>> {
    let core = *cores::allowed()?.last().context("no CPU to run on")?;
    cores::on(core, || {
        let mut times = vec![Vec::new(); flows.len()];
        for round in 0..usize::from(rounds) {
            for place in 0..flows.len() {
                let subject = (round + place) % flows.len();
                times[subject].push(flows[subject].turn()?);
            }
        }
        Ok(times)
    })
}

pub fn measure(node: &Node, args: &Args, targets: &mut Vec<Target>) -> Result<Value> {
    let (peer, mut all) = (node.peer()?, Vec::new());
    TABLE.header();
    for direction in [Direction::Egress, Direction::Ingress] {
        let mut series = SUBJECTS.map(|subject| Series {
            direction,
            subject,
            nanos: vec![],
            added_nanos: vec![],
        });
        // New pods each time, since where they lie in memory shifts their times.
        for _ in 0..args.repeats {
            let flows = Flow::all(node, &peer, direction)?;
            let times = take_turns(&flows, args.rounds)?;
            for (series, own) in series.iter_mut().zip(&times) {
                let added: Vec<_> = own.iter().zip(&times[0]).map(|(a, bare)| a - bare).collect();
                series.nanos.push(stats::median(own));
                series.added_nanos.push(stats::median(&added));
            }
            flows.into_iter().try_for_each(|flow| flow.pod.remove(node))?;
        }
        for Series { subject, nanos, added_nanos, .. } in &series {
            let cells = [nanos, added_nanos].map(|all| [figure(stats::median(all)), spread(all)]);
            TABLE.row(
                [[direction.to_string(), (*subject).to_owned()]].into_iter().chain(cells).flatten(),
            );
        }
        targets.extend(judge(direction, &series));
        all.extend(series);
    }
    Ok(json!(all))
}

fn judge(direction: Direction, [bare, stock, weir, free]: &[Series; 4]) -> [Target; 2] {
    let each =
        |figure: &dyn Fn(usize) -> f64| (0..bare.nanos.len()).map(figure).collect::<Vec<_>>();
    // If noise hides the stock plugin's cost, the ratio must not pass by its sign.
    let share = each(&|n| weir.added_nanos[n] / stock.added_nanos[n].max(1.0));
    let fewer = each(&|n| 100.0 * free.added_nanos[n] / (bare.nanos[n] + free.added_nanos[n]));
    let most = Bound::AtMost(if direction == Direction::Egress { 0.5 } else { 1.3 });
    let case = direction.as_str();
    [
        Target::median("time added to a packet, over stock's", case, &share, most),
        Target::median("fewer packets a second with no limit, %", case, &fewer, Bound::AtMost(3.0)),
    ]
}
