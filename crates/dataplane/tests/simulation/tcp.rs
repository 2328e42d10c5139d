//! TCP senders, their paths, and a pod that acknowledges what it gets. A sender has slow
//! start, and backs off as CUBIC does. Loss is repaired for free, which flatters the bucket.

use std::{cmp::Reverse, collections::BinaryHeap};

use weir_dataplane::{
    Direction,
    steering::Windows,
    tcp::{Flags, Segment, Seq, SynOptions},
};

use crate::{
    FRAME, MILLI, MSS, Nanos,
    bottleneck::{TokenBucket, Weir, hash},
};

const HEADERS: u32 = FRAME - MSS;
const DELAYED_ACK: Nanos = 40 * MILLI;
/// So that every long transfer wraps its sequence numbers.
const FIRST: Seq = Seq(u32::MAX - 100_000);

#[derive(Debug, Clone, Copy)]
pub struct Sender {
    pub start: Nanos,
    pub bytes: u32,
    pub round_trip: Nanos,
    /// The most that a packet takes longer, with no reordering.
    pub jitter: Nanos,
    /// From this time, the round trip is this much longer.
    pub detour: (Nanos, Nanos),
    /// The most segments in one packet.
    pub gso: u32,
    pub scale: u8,
    /// False for one that is older than the limit, or is not TCP.
    pub is_steered: bool,
}

impl Default for Sender {
    fn default() -> Self {
        Self {
            start: 0,
            bytes: u32::MAX >> 1,
            round_trip: MILLI / 10,
            jitter: 0,
            detour: (0, 0),
            gso: 2,
            scale: 7,
            is_steered: true,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shaper {
    Weir,
    TokenBucket,
}

#[derive(Debug, Clone, Default)]
pub struct Outcome {
    pub lost_segments: u32,
    pub finished: Option<Nanos>,
    /// These two leave out the warm-up.
    pub steady_bytes: u32,
    pub waits: Vec<Nanos>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Open,
    Established,
    /// Offsets in the stream, as are all the numbers below.
    AtShaper {
        from: u32,
        to: u32,
    },
    AtPod {
        to: u32,
        is_lost: bool,
    },
    AckTimer {
        to: u32,
    },
    AtSender {
        acked: u32,
        edge: u32,
        is_loss: bool,
    },
}

#[derive(Default)]
struct Connection {
    sender: Sender,
    outcome: Outcome,
    sent: u32,
    acked: u32,
    edge: u32,
    cwnd: f64,
    /// Set once slow start is over: no more backing off until this is acknowledged.
    recovery: Option<u32>,
    last_at_shaper: Nanos,
    last_at_pod: Nanos,
    received: u32,
    pod_acked: u32,
    pod_edge: u32,
    has_lost: bool,
}

struct Simulation {
    shaper: Shaper,
    weir: Weir,
    windows: Box<Windows>,
    bucket: TokenBucket,
    connections: Vec<Connection>,
    /// The second number keeps events of one time in order.
    events: BinaryHeap<Reverse<(Nanos, u64, usize, Event)>>,
    count: u64,
    now: Nanos,
    warm_up: Nanos,
}

/// Panics if a window's right edge moves back, or if one is under two segments.
pub fn run(
    shaper: Shaper,
    rate: u64,
    senders: &[Sender],
    (warm_up, end): (Nanos, Nanos),
) -> Vec<Outcome> {
    let connection = |&sender| Connection { sender, cwnd: 10.0, ..Connection::default() };
    let mut simulation = Simulation {
        shaper,
        weir: Weir::new(Direction::Ingress, rate),
        windows: Box::default(),
        bucket: TokenBucket::new(rate),
        connections: senders.iter().map(connection).collect(),
        events: BinaryHeap::new(),
        count: 0,
        now: 0,
        warm_up,
    };
    for (flow, sender) in senders.iter().enumerate() {
        simulation.at(sender.start, flow, Event::Open);
    }
    while let Some(Reverse((now, _, flow, event))) = simulation.events.pop()
        && now < end
    {
        simulation.now = now;
        simulation.handle(flow, event);
    }
    simulation.connections.into_iter().map(|connection| connection.outcome).collect()
}

fn segment(flow: usize, flags: Flags, seq: u32, payload: u32) -> Segment {
    let (connection, number) = (hash(flow as u32), FIRST + seq);
    let (offset, header_len, window) = (20, 32, u16::MAX);
    Segment { connection, seq: number, ack: number, payload, offset, header_len, window, flags }
}

impl Simulation {
    fn at(&mut self, time: Nanos, flow: usize, event: Event) {
        self.count += 1;
        self.events.push(Reverse((time, self.count, flow, event)));
    }

    fn steers(&self, flow: usize) -> bool {
        self.shaper == Shaper::Weir && self.connections[flow].sender.is_steered
    }

    fn handle(&mut self, flow: usize, event: Event) {
        match event {
            Event::Open => self.open(flow),
            Event::Established => {
                let last_ack = segment(flow, Flags::ACK, 0, 0);
                self.windows.receive(&last_ack, &self.weir.queue(self.now), || None);
            }
            Event::AtShaper { from, to } => self.shape(flow, from, to),
            Event::AtPod { to, is_lost } => self.deliver(flow, to, is_lost),
            Event::AckTimer { to } if self.connections[flow].pod_acked < to => self.ack(flow),
            Event::AckTimer { .. } => {}
            Event::AtSender { acked, edge, is_loss } => self.send(flow, acked, edge, is_loss),
        }
    }

    /// The pod answers a SYN.
    fn open(&mut self, flow: usize) {
        let Sender { round_trip, scale, .. } = self.connections[flow].sender;
        let syn_ack = segment(flow, Flags::SYN | Flags::ACK, 0, 0);
        let options = SynOptions { mss: MSS as u16, has_scale: true, scale };
        let mut window = syn_ack.window;
        if self.steers(flow) {
            window = self.windows.offer(&syn_ack, options, &self.weir.queue(self.now));
        }
        self.at(self.now + round_trip, flow, Event::Established);
        self.advertise(flow, window.into());
    }

    fn shape(&mut self, flow: usize, from: u32, to: u32) {
        let (now, segments) = (self.now, (to - from).div_ceil(MSS));
        let bytes = to - from + segments * HEADERS;
        let departure = if self.shaper == Shaper::Weir {
            let data = segment(flow, Flags::ACK, from, to - from);
            let kind = self.windows.receive(&data, &self.weir.queue(now), || None);
            self.weir.offer(flow as u32, bytes, kind, now)
        } else {
            self.bucket.offer(bytes, now)
        };
        let connection = &mut self.connections[flow];
        match departure {
            None => connection.outcome.lost_segments += segments,
            Some(departure) if now >= self.warm_up => {
                connection.outcome.waits.push(departure - now)
            }
            Some(_) => {}
        }
        connection.last_at_pod = connection.last_at_pod.max(departure.unwrap_or(now + MILLI));
        let time = connection.last_at_pod;
        self.at(time, flow, Event::AtPod { to, is_lost: departure.is_none() });
    }

    fn deliver(&mut self, flow: usize, to: u32, is_lost: bool) {
        let connection = &mut self.connections[flow];
        if self.now >= self.warm_up && !is_lost {
            connection.outcome.steady_bytes += to - connection.received;
        }
        connection.received = to;
        connection.has_lost |= is_lost;
        if to == connection.sender.bytes {
            connection.outcome.finished = Some(self.now - connection.sender.start);
        }
        if to - connection.pod_acked > MSS {
            self.ack(flow);
        } else {
            self.at(self.now + DELAYED_ACK, flow, Event::AckTimer { to });
        }
    }

    fn ack(&mut self, flow: usize) {
        let connection = &mut self.connections[flow];
        connection.pod_acked = connection.received;
        let (ack, scale) =
            (segment(flow, Flags::ACK, connection.received, 0), connection.sender.scale);
        let window = self.windows.steer(&ack, &self.weir.queue(self.now), || false);
        self.advertise(flow, u32::from(window) << scale);
    }

    fn advertise(&mut self, flow: usize, window: u32) {
        let connection = &mut self.connections[flow];
        let (acked, edge) = (connection.received, connection.received + window);
        assert!(edge >= connection.pod_edge, "flow {flow}'s edge moved back at {}", self.now);
        assert!(window >= 2 * MSS, "flow {flow} has a window of {window}");
        connection.pod_edge = edge;
        let is_loss = std::mem::take(&mut connection.has_lost);
        let time = self.now + connection.sender.round_trip / 2;
        self.at(time, flow, Event::AtSender { acked, edge, is_loss });
    }

    fn send(&mut self, flow: usize, acked: u32, edge: u32, is_loss: bool) {
        let it = &mut self.connections[flow];
        let segments = f64::from(acked - it.acked) / f64::from(MSS);
        // As in Linux, a window that is not used does not grow.
        let in_flight = f64::from(it.sent - it.acked) / f64::from(MSS);
        match it.recovery {
            recovery if is_loss && recovery.is_none_or(|until| acked > until) => {
                (it.cwnd, it.recovery) = ((it.cwnd * 0.7).max(2.0), Some(it.sent));
            }
            None if it.cwnd < 2.0 * in_flight => it.cwnd += segments,
            Some(_) if it.cwnd < in_flight + 2.0 => it.cwnd += segments / it.cwnd,
            _ => {}
        }
        (it.acked, it.edge) = (acked, edge);

        let Sender { bytes, round_trip, jitter, detour, gso, .. } = it.sender;
        let end = bytes.min(acked + it.cwnd as u32 * MSS).min(edge);
        let trip = round_trip / 2 + if self.now >= detour.0 { detour.1 } else { 0 };
        loop {
            let it = &mut self.connections[flow];
            let (from, to) = (it.sent, end.min(it.sent + gso * MSS));
            // A short segment waits, unless it is the last or nothing is in flight.
            if to <= from || (to - from < MSS && to != bytes && from != acked) {
                return;
            }
            let extra = (u64::from(hash(hash(from) ^ flow as u32)) * jitter) >> 32;
            it.sent = to;
            it.last_at_shaper = it.last_at_shaper.max(self.now + trip + extra);
            let time = it.last_at_shaper.max(it.sender.start + round_trip);
            self.at(time, flow, Event::AtShaper { from, to });
        }
    }
}
