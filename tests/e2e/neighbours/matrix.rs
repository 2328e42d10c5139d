//! Every kind of link, by every kind of consumer: alone, beside a neighbour's programs, and
//! beside its qdiscs.

use std::{
    sync::{Mutex, PoisonError},
    thread,
    time::Instant,
};

use aya::programs::TcAttachType::{self, Egress, Ingress};
use weir_api::{rate::Direction, status::AttachMethod};
use weir_net::{link, tc::qdisc};
use weir_tests::{
    bpf::{Foreign, Placement, Verdict},
    harness::is_emulated,
    prelude::*,
    traffic::Route,
};

use super::{
    call_weir,
    consumer::{Consumer, Guest},
    resync,
    traces::{self, Settings},
    wiring::{Kind, Wired},
};

/// Low, so that an emulated machine can flood several pods at once.
const LIMIT: f64 = 500e3;
/// More at once than the burst, and less than any queue holds.
const BURST: usize = 3;
/// It fits WireGuard's MTU.
const SIZE: usize = 1300;
const COMMON: [Kind; 4] = [Kind::Veth, Kind::Macvlan, Kind::Tun, Kind::Moved];

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(veth_macvlan_tun_and_a_moved_device).host_and_oldest(),
        case!(the_same_without_tcx).host_only(),
        case!(ipvlan_and_wireguard)
            .host_and_oldest()
            .needs(Need::Ipvlan)
            .needs(Need::WireGuard)
            .needs(Need::Tool("wg")),
        case!(netkit).needs(Need::Netkit),
    ];
    cases.into_iter().map(|case| case.timeout(secs(600))).collect()
}

fn veth_macvlan_tun_and_a_moved_device() -> Result<()> {
    run(&COMMON, Agent::default())
}

fn the_same_without_tcx() -> Result<()> {
    run(&COMMON, Agent::default().without_tcx())
}

fn ipvlan_and_wireguard() -> Result<()> {
    run(&[Kind::IpvlanL2, Kind::IpvlanL3, Kind::IpvlanL3s, Kind::WireGuard], Agent::default())
}

fn netkit() -> Result<()> {
    run(&[Kind::NetkitL2, Kind::NetkitL3], Agent::default())
}

/// Every other pod ends with DEL, and the rest with uninstall.
fn run(kinds: &[Kind], agent: Agent) -> Result<()> {
    let node = Node::new()?;
    node.start_agent_with(agent)?;
    let mut rows = Vec::new();
    for (turn, kind) in kinds.iter().enumerate() {
        for (column, consumer) in Consumer::ALL.into_iter().enumerate() {
            match consumer.obstacle(*kind) {
                Some(why) => println!("{kind:?} has no {consumer:?}: {why}"),
                None => rows.push((rows.len() as u8, *kind, consumer, (turn + column) % 2 == 0)),
            }
        }
    }
    let cells = in_parallel(rows, |(n, kind, consumer, gets_del)| {
        let steps = || {
            let cell = Cell::start(&node, kind, consumer, n)?;
            cell.ensure_held().context("alone")?;
            cell.beside_programs().context("beside programs")?;
            cell.beside_qdiscs().context("beside qdiscs")?;
            if gets_del {
                call_weir(&node, "DEL", &cell.wired.pod, &["eth0"])?;
            }
            anyhow::Ok((cell, gets_del))
        };
        steps().with_context(|| format!("{kind:?} with {consumer:?}"))
    })?;
    let (deleted, running): (Vec<_>, Vec<_>) =
        cells.into_iter().partition(|(_, gets_del)| *gets_del);
    in_parallel(deleted, |(cell, _)| cell.ensure_as_it_was().context("after DEL"))?;
    node.uninstall()?;
    in_parallel(running, |(cell, _)| cell.ensure_as_it_was().context("after uninstall"))?;
    traces::ensure_none_in(&node)
}

/// Fails with every error, so that one run shows the whole table.
fn in_parallel<T: Send, U: Send>(
    items: Vec<T>,
    work: impl Fn(T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    let items = Mutex::new(items.into_iter());
    let next = || items.lock().unwrap_or_else(PoisonError::into_inner).next();
    let outcomes: Vec<_> = thread::scope(|scope| {
        let worker = |_| scope.spawn(|| std::iter::from_fn(next).map(&work).collect::<Vec<_>>());
        let workers: Vec<_> = (0..if is_emulated() { 6 } else { 8 }).map(worker).collect();
        workers.into_iter().flat_map(|it| it.join().expect("no cell panics")).collect()
    });
    let errors: Vec<_> =
        outcomes.iter().filter_map(|it| Some(format!("{:#}", it.as_ref().err()?))).collect();
    ensure!(errors.is_empty(), "{}", errors.join("\n"));
    outcomes.into_iter().collect()
}

struct Cell<'a> {
    node: &'a Node,
    wired: Wired,
    consumer: Consumer,
    guest: Guest,
    /// Of the pod's link, before ADD.
    gso_max_segs: u32,
}

/// A neighbour's program, on one of the places that a direction passes.
struct Neighbour<'a> {
    ns: &'a Ns,
    direction: Direction,
    program: Option<Foreign>,
}

impl Drop for Neighbour<'_> {
    /// A filter is deleted in the namespace of the thread that drops it.
    fn drop(&mut self) {
        let program = self.program.take();
        let unload = || {
            drop(program);
            Ok(())
        };
        self.ns.enter(unload).ok();
    }
}

impl<'a> Cell<'a> {
    fn start(node: &'a Node, kind: Kind, consumer: Consumer, n: u8) -> Result<Self> {
        let pod = Pod::new(&format!("{kind:?}-{consumer:?}").to_lowercase())?;
        let wired =
            Wired::new(node, pod.ingress(&LIMIT.to_string()).egress(&LIMIT.to_string()), kind, n)?;
        let gso_max_segs = Settings::of(&wired.pod, "eth0")?.gso_max_segs;
        call_weir(node, "ADD", &wired.pod, &["eth0"])?;
        let guest = consumer.start(&wired).context("the runtime cannot start")?;
        let cell = Self { node, wired, consumer, guest, gso_max_segs };
        cell.route(Direction::Egress).reach()?;
        Ok(cell)
    }

    fn route(&self, direction: Direction) -> Route<'_> {
        let (guest, far) = (&self.guest.ns, &self.wired.far);
        if direction == Direction::Egress { guest.to(far) } else { far.to(guest) }
    }

    /// Whether ingress reaches its consumer ahead of every TC hook in the pod.
    fn is_ingress_past_pods_hooks(&self) -> bool {
        self.wired.kind == Kind::IpvlanL3s || self.consumer == Consumer::PacketSocket
    }

    /// Floods both ways at once. The limit must hold, or be one of the two that cannot.
    fn ensure_held(&self) -> Result<()> {
        let pod = &self.wired.pod;
        let loads = first_conclusive("the machine offers twice the limit", || {
            resync(self.node, pod)?;
            let (flood, started) = (Flood::new(3.0 * LIMIT, secs(2)).size(SIZE), Instant::now());
            let [ingress, egress] = Direction::BOTH.map(|it| flood.start(self.route(it)));
            let reports = [ingress?.wait()?, egress?.wait()?];
            let allowed = LIMIT * started.elapsed().as_secs_f64();
            let is_conclusive = reports.iter().all(|it| it.offered > 2.0 * LIMIT);
            let loads = reports
                .map(|it| (it.received.mean() / LIMIT, it.received.bytes as f64 * 8.0 / allowed));
            Ok(is_conclusive.then_some(loads))
        })?;
        let status = resync(self.node, pod)?;
        println!("{}: {loads:.2?}", pod.name);
        for (direction, (inner, outer)) in Direction::BOTH.into_iter().zip(loads) {
            let side = status.direction(direction);
            let escapes = direction == Direction::Ingress
                && self.is_ingress_past_pods_hooks()
                && !self.wired.kind.has_host_end();
            ensure!(side.enforced != escapes, "{direction} at {inner:.2} of the limit: {side:?}");
            // At this rate a few packets of grace are a tenth of two seconds.
            ensure!(
                escapes || outer <= 1.2,
                "{direction} passed {outer:.2} of the limit: {side:?}"
            );
            ensure!(inner >= least_load(), "{direction} got {inner:.2} of the limit: {side:?}");
            ensure!(
                side.traffic.bytes as f64 > LIMIT / 8.0,
                "{direction} is not counted: {side:?}"
            );
        }
        Ok(())
    }

    /// The hooks on both ends, each with the direction that passes it.
    fn places(&self) -> Vec<(&Ns, &str, TcAttachType, Direction)> {
        let (pod, link, outer) = (&self.wired.pod.ns, self.guest.link, self.wired.outer.as_str());
        let mut places = Vec::new();
        // The runtime's `ingress` qdisc has no egress side.
        if self.consumer != Consumer::MirroredTap {
            places.push((pod, link, Egress, Direction::Egress));
        }
        if !self.is_ingress_past_pods_hooks() {
            places.push((pod, link, Ingress, Direction::Ingress));
        }
        if self.wired.kind.has_host_end() {
            places.push((self.node, outer, Ingress, Direction::Egress));
            places.push((self.node, outer, Egress, Direction::Ingress));
        }
        places
    }

    fn ensure_bursts_arrive(&self) -> Result<()> {
        for direction in Direction::BOTH {
            let burst = Numbered::every(millis(1)).count(BURST).size(600).grace(secs(10));
            let report = burst.run(self.route(direction))?;
            ensure!(report.is_complete(), "{direction}: {report:?}");
        }
        Ok(())
    }

    fn beside_programs(&self) -> Result<()> {
        let mut placements = vec![Placement::Filter];
        if self.node.status()?.attach == AttachMethod::Tcx {
            placements.push(Placement::TcxLast);
        }
        let without_qdisc: Vec<_> = (self.places().into_iter())
            .filter(|(ns, link, ..)| {
                Settings::of(ns, link).is_ok_and(|it| it.ingress_qdisc.is_none())
            })
            .collect();
        let attach = |(ns, link, side, direction), verdict, placement| {
            let program = Some(Foreign::new(verdict)?.attach(ns, link, side, placement)?);
            anyhow::Ok(Neighbour { ns, direction, program })
        };
        // The agent is not told, so that nothing depends on its having seen the neighbour.
        for place @ (_, link, side, direction) in self.places() {
            let denying = attach(place, Verdict::Drop, Placement::Filter)?;
            let burst = Numbered::every(millis(1)).count(BURST).size(600).grace(millis(250));
            let report = burst.run(self.route(direction))?;
            ensure!(report.lost == BURST, "a filter on {link} {side:?} was skipped: {report:?}");
            eventually(&format!("the filter on {link} {side:?} has denied something"), || {
                ensure!(denying.program.as_ref().context("no program")?.packets()? > 0);
                Ok(())
            })?;
        }
        let mut observers = Vec::new();
        for place in self.places() {
            for placement in &placements {
                observers.push(attach(place, Verdict::Next, *placement)?);
            }
        }
        self.ensure_held()?;
        let seen = || {
            let counts = observers.iter().flat_map(|it| &it.program).map(Foreign::packets);
            counts.collect::<Result<Vec<_>>>()
        };
        // The end of a flood is answered with ICMP errors.
        let mut before = seen()?;
        eventually("the flood is over", || {
            thread::sleep(millis(1000));
            let earlier = std::mem::replace(&mut before, seen()?);
            ensure!(earlier == before, "{earlier:?}, then {before:?}");
            Ok(())
        })?;
        self.ensure_bursts_arrive()?;
        for ((observer, before), after) in observers.iter().zip(before).zip(seen()?) {
            let (direction, place) = (observer.direction, observer.ns.name());
            let fields = observer.program.as_ref().context("no program")?.fields()?;
            ensure!(
                after - before == BURST as u64,
                "{} of {BURST} seen of {direction} in {place}",
                after - before
            );
            ensure!(fields.marks == [0; 2], "{direction} in {place}: {fields:?}");
        }
        drop(observers);
        for (ns, name, ..) in without_qdisc {
            let netlink = ns.open()?.netlink()?;
            let link = link::by_name(&netlink, name)?.context("the link is gone")?;
            if let Some(added) = qdisc::get(&netlink, link.index, qdisc::INGRESS)? {
                qdisc::delete(&netlink, link.index, qdisc::INGRESS, &added)?;
            }
        }
        Ok(())
    }

    fn ends(&self) -> Vec<(&Ns, &str)> {
        let mut ends = vec![(&self.wired.pod.ns, self.guest.link)];
        if self.wired.kind.has_host_end() {
            ends.push((self.node, &self.wired.outer));
        }
        ends
    }

    fn beside_qdiscs(&self) -> Result<()> {
        for (ns, link) in self.ends() {
            ns.tc(&format!("qdisc replace dev {link} root handle 1: pfifo limit 1000"))?;
        }
        self.ensure_held()
    }

    fn ensure_as_it_was(&self) -> Result<()> {
        let check = || {
            traces::ensure_none_in(&self.wired.pod)?;
            ensure!(
                Settings::of(&self.wired.pod, self.guest.link)?.gso_max_segs == self.gso_max_segs
            );
            for (ns, link) in self.ends() {
                let settings = Settings::of(ns, link)?;
                let is_mirrored = self.consumer == Consumer::MirroredTap && link == self.guest.link;
                ensure!(
                    settings.root_qdisc.as_ref().is_some_and(|it| it.kind == "pfifo")
                        && settings.ingress_qdisc.is_some() == is_mirrored
                        && settings.filters.is_empty() != is_mirrored,
                    "{link}: {settings:?}"
                );
            }
            for direction in Direction::BOTH {
                // Far more at once than the limit would pass.
                let burst = Numbered::every(millis(1)).count(60).size(SIZE).grace(secs(10));
                let report = burst.run(self.route(direction))?;
                ensure!(report.is_complete(), "{direction}: {report:?}");
            }
            Ok(())
        };
        check().with_context(|| format!("{:?} with {:?}", self.wired.kind, self.consumer))
    }
}
