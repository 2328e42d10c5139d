//! What `host_in` takes for a download's ACK, without steering and with it. Two pods take turns.

use anyhow::{Context, Result, ensure};
use aya::sys::{Stats, enable_stats};
use etherparse::{PacketBuilder, PacketBuilderStep, TcpHeader, TcpOptionElement};
use weir_api::annotations;
use weir_dataplane::maps::Hook;
use weir_tests::{
    conflist::Conflist, cores, harness::is_emulated, needs::Need, node::Node, ns::Ns, pod::Pod,
    traffic::Tcp, wait::millis,
};

use super::{
    Method, ROUNDS, Timing,
    live::mean_during,
    loaded::{Loaded, Stubs},
    test_run::Classifier,
};
use crate::report::{Bound, Target};

const PROGRAM: &str = Hook::HostIn.program();
const CONNECTIONS_IN_A_ROUND: u16 = 100;
/// So many connections at once start with the least window, and so one or two of these ACKs
/// have the next window worked out.
const ACKS_IN_A_CONNECTION: u32 = 5;
const MSS: u16 = 1460;
/// All of the least window.
const BYTES_IN_AN_ACK: u32 = 2 * MSS as u32;
const POD: [u8; 4] = [198, 18, 0, 2];
const PEER: [u8; 4] = [198, 19, 0, 2];

struct Receiver {
    case: &'static str,
    pod: Pod,
    stubs: Stubs,
}

pub fn measure(node: &Node, targets: &mut Vec<Target>) -> Result<Vec<Timing>> {
    if let Err(why) = Need::Tcx.probe() {
        println!("Skipped the ACKs, since a pod that is not steered has no hook for them: {why}");
        return Ok(Vec::new());
    }
    let peer = node.peer()?;
    let receivers = [
        Receiver::add(node, &peer, "an ACK", "false")?,
        Receiver::add(node, &peer, "an ACK, steered", "true")?,
    ];
    let steered =
        || anyhow::Ok(node.attachment(&receivers[1].pod)?.ingress.traffic.steered_packets);

    let before = steered()?;
    let stats = enable_stats(Stats::RunTime)?;
    let live = in_turns(&receivers, Method::Live, |it| it.time_download(&peer))?;
    drop(stats);
    let between = steered()?;
    ensure!(between > before, "nothing was steered");

    let core = *cores::allowed()?.last().context("no CPU to run on")?;
    let warm = cores::on(core, || in_turns(&receivers, Method::TestRun, Receiver::time_made_up))?;
    let timed = ROUNDS as u64 * u64::from(CONNECTIONS_IN_A_ROUND) * u64::from(ACKS_IN_A_CONNECTION);
    ensure!(steered()? - between >= timed, "some made-up ACKs were not rewritten");

    for (case, [plain, steered]) in [("an ACK, warm caches", &warm), ("an ACK, live", &live)] {
        let added: Vec<_> = steered.nanos.iter().zip(&plain.nanos).map(|(a, b)| a - b).collect();
        if !is_emulated() {
            targets.push(Target::median(
                "ns that steering adds",
                case,
                &added,
                Bound::AtMost(200.0),
            ));
        }
    }
    for mut receiver in receivers {
        node.del(&Conflist::chained(), &mut receiver.pod)?;
    }
    Ok(warm.into_iter().chain(live).collect())
}

fn in_turns(
    receivers: &[Receiver; 2],
    method: Method,
    round: impl Fn(&Receiver) -> Result<f64>,
) -> Result<[Timing; 2]> {
    let mut timings = (receivers.each_ref()).map(|it| Timing {
        program: PROGRAM,
        case: it.case,
        method,
        nanos: Vec::new(),
    });
    for _ in 0..ROUNDS {
        for (receiver, timing) in receivers.iter().zip(&mut timings) {
            timing.nanos.push(round(receiver)?);
        }
    }
    Ok(timings)
}

impl Receiver {
    fn add(node: &Node, peer: &Ns, case: &'static str, steers: &str) -> Result<Self> {
        let mut pod =
            Pod::numbered()?.ingress("100M").annotation(annotations::STEER_WINDOWS, steers);
        let stubs = Loaded::stubs_of(node, || {
            node.add(&Conflist::chained(), &mut pod)?;
            // Some hooks follow the ADD.
            Tcp::lasting(millis(300)).run(peer.to(&pod)).map(drop)
        })?;
        Ok(Self { case, pod, stubs })
    }

    /// At the limit, where the CPU is idle between packets.
    fn time_download(&self, peer: &Ns) -> Result<f64> {
        let download = || Tcp::lasting(millis(300)).flows(4).run(peer.to(&self.pod)).map(drop);
        mean_during(self.stubs.nth(PROGRAM, 0)?.info.id(), download)
    }

    /// Each ACK runs once, since a repeat would find its window lowered already. So the figure
    /// includes a reading of the clock.
    fn time_made_up(&self) -> Result<f64> {
        let from_pod = Classifier::of(self.stubs.nth(PROGRAM, 0)?)?;
        let to_pod = Classifier::of(self.stubs.nth(Hook::HostOut.program(), 0)?)?;
        let options = [TcpOptionElement::MaximumSegmentSize(MSS), TcpOptionElement::WindowScale(7)];
        let mut nanos = Vec::new();
        for port in (1..=CONNECTIONS_IN_A_ROUND).map(|n| 1000 + n) {
            let sent = || segment(POD, PEER, 80, port);
            from_pod.pass(&frame(sent().syn().ack(1).options(&options)?)?)?;
            to_pod.pass(&frame(segment(PEER, POD, port, 80).ack(1))?)?;
            for n in 1..=ACKS_IN_A_CONNECTION {
                nanos.push(from_pod.pass(&frame(sent().ack(1 + n * BYTES_IN_AN_ACK))?)?);
            }
        }
        Ok(weir_tests::stats::mean(&nanos))
    }
}

fn segment(
    from: [u8; 4],
    to: [u8; 4],
    from_port: u16,
    to_port: u16,
) -> PacketBuilderStep<TcpHeader> {
    PacketBuilder::ethernet2([6; 6], [2; 6]).ipv4(from, to, 64).tcp(from_port, to_port, 1, u16::MAX)
}

fn frame(segment: PacketBuilderStep<TcpHeader>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    segment.write(&mut bytes, &[])?;
    Ok(bytes)
}
