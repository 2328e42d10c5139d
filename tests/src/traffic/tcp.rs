//! Bulk TCP flows, as fast as the path lets them go.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    os::fd::{AsFd, AsRawFd},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::socket::{MsgFlags, recv},
};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Protocol, Socket, Type};

use super::{
    Control, Route, Running, TICK, Throughput, join, md5, meter::Meter, ready, tcp_info::TcpInfo,
};
use crate::{
    ns::Ns,
    stats,
    wait::{PATIENCE, millis},
};

const CHUNK: usize = 128 << 10;
const RTT_SAMPLE_INTERVAL: Duration = millis(100);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Congestion {
    Cubic,
    Bbr,
}

impl Congestion {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Cubic => "cubic",
            Self::Bbr => "bbr",
        }
    }
}

/// A kind of TCP.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Plain,
    /// With TCP-MD5, over IPv4.
    Signed,
    Multipath,
}

impl Dialect {
    /// A socket in this thread's namespace, for talking to `peer`.
    pub(crate) fn socket(self, domain: Domain, peer: Ipv4Addr) -> Result<Socket> {
        let protocol = (self == Self::Multipath).then_some(Protocol::MPTCP);
        let socket = Socket::new(domain, Type::STREAM, protocol)?;
        if self == Self::Signed {
            md5::sign(&socket, peer)?;
        }
        Ok(socket)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Tcp {
    dialect: Dialect,
    /// Whether the receiver connects to the sender.
    is_fetched: bool,
    /// The address that is dialled, if a Service stands for the listener's.
    service: Option<IpAddr>,
    length: Duration,
    warm_up: Duration,
    flows: usize,
    congestion: Congestion,
}

#[derive(Debug, Clone)]
pub struct TcpReport {
    pub received: Throughput,
    /// Payload bytes received by each flow.
    pub flow_bytes: Vec<u64>,
    pub retransmitted_segments: u64,
    /// Those whose first copy arrived too.
    pub needless_retransmits: u64,
    /// How often a sender found that segments had overtaken others.
    pub reorderings: u64,
    pub data_segments: u64,
    /// The senders' smoothed round trips, read ten times a second.
    pub rtts_ms: Vec<f64>,
    pub steady: Steady,
}

/// What came after the warm-up. Flows are in the order of their routes.
#[derive(Debug, Clone)]
pub struct Steady {
    /// Payload bits a second of each flow.
    pub flow_goodputs: Vec<f64>,
    /// Each sender's smoothed round trips.
    pub flow_rtts_ms: Vec<Vec<f64>>,
}

impl Steady {
    /// Payload bits a second of all flows.
    pub fn goodput(&self) -> f64 {
        self.flow_goodputs.iter().sum()
    }

    pub fn fairness(&self) -> f64 {
        stats::jain(&self.flow_goodputs)
    }
}

/// Of one flow, in the whole run and after the warm-up.
#[derive(Clone, Default)]
struct Tally<T> {
    all: T,
    steady: T,
}

impl TcpReport {
    pub fn retransmit_share(&self) -> f64 {
        self.retransmitted_segments as f64 / self.data_segments as f64
    }

    /// Segments that were sent again because they did not arrive.
    pub fn lost_segments(&self) -> u64 {
        self.retransmitted_segments.saturating_sub(self.needless_retransmits)
    }

    pub fn fairness(&self) -> f64 {
        stats::jain(&self.flow_bytes.iter().map(|&bytes| bytes as f64).collect::<Vec<_>>())
    }
}

impl Tcp {
    /// One CUBIC flow, for `length` from its first byte. A broken connection
    /// is an error.
    pub fn lasting(length: Duration) -> Self {
        Self {
            length,
            warm_up: Duration::ZERO,
            flows: 1,
            congestion: Congestion::Cubic,
            dialect: Dialect::Plain,
            is_fetched: false,
            service: None,
        }
    }

    pub fn dialect(self, dialect: Dialect) -> Self {
        Self { dialect, ..self }
    }

    /// The receiver connects to the sender, as for a download.
    pub fn fetched(self) -> Self {
        Self { is_fetched: true, ..self }
    }

    /// Dials `service`, which something on the way must turn into the listener's address.
    pub fn through(self, service: IpAddr) -> Self {
        Self { service: Some(service), ..self }
    }

    /// The start of the run, which [`TcpReport::steady`] leaves out.
    pub fn warm_up(self, warm_up: Duration) -> Self {
        Self { warm_up, ..self }
    }

    /// On each route.
    pub fn flows(self, flows: usize) -> Self {
        Self { flows, ..self }
    }

    pub fn congestion(self, congestion: Congestion) -> Self {
        Self { congestion, ..self }
    }

    /// Returns once every flow is connected.
    pub fn start(self, route: Route<'_>) -> Result<Running<TcpReport>> {
        self.start_over(&[route])
    }

    /// The same with flows on each of `routes`, all in one report.
    pub fn start_over(self, routes: &[Route<'_>]) -> Result<Running<TcpReport>> {
        let (mut senders, mut receivers) = (Vec::new(), Vec::new());
        for &route in routes {
            let (from, to) = self.connect(route)?;
            senders.extend(from);
            receivers.extend(to);
        }
        Ok(self.spawn(senders, receivers))
    }

    /// Flows along `route`, and as many back over IPv4. All connect before any sends.
    pub fn start_both_ways(self, route: Route<'_>) -> Result<[Running<TcpReport>; 2]> {
        let ways = [self.connect(route)?, self.connect(route.to.to(route.from))?];
        Ok(ways.map(|(senders, receivers)| self.spawn(senders, receivers)))
    }

    /// Data both ways on each connection.
    pub fn start_duplex(self, route: Route<'_>) -> Result<[Running<TcpReport>; 2]> {
        let (near, far) = self.connect(route)?;
        far.iter().try_for_each(|socket| socket.set_nonblocking(true))?;
        let copies = |sockets: &[Socket]| -> std::io::Result<Vec<_>> {
            sockets.iter().map(Socket::try_clone).collect()
        };
        Ok([self.spawn(copies(&near)?, copies(&far)?), self.spawn(far, near)])
    }

    fn spawn(self, senders: Vec<Socket>, receivers: Vec<Socket>) -> Running<TcpReport> {
        Running::spawn(move |control| {
            let (rtts, (received, bytes)) = thread::scope(|scope| {
                let sending = scope.spawn(|| {
                    send(&senders, self.warm_up, control).inspect_err(|_| control.stop())
                });
                let received = receive(&receivers, self, control);
                control.stop();
                anyhow::Ok((join(sending)?, received?))
            })?;
            let infos = senders.iter().map(TcpInfo::of).collect::<Result<Vec<_>, _>>()?;
            let total = |field: fn(&TcpInfo) -> u32| infos.iter().map(field).map(u64::from).sum();
            let seconds = received.elapsed.saturating_sub(self.warm_up).as_secs_f64();
            let steady = Steady {
                flow_goodputs: bytes
                    .iter()
                    .map(|flow| flow.steady as f64 * 8.0 / seconds)
                    .collect(),
                flow_rtts_ms: rtts.iter().map(|flow| flow.steady.clone()).collect(),
            };
            Ok(TcpReport {
                received,
                flow_bytes: bytes.iter().map(|flow| flow.all).collect(),
                retransmitted_segments: total(|info| info.retransmitted_segments),
                needless_retransmits: total(|info| info.doubled_segments),
                reorderings: total(|info| info.reorderings),
                data_segments: total(|info| info.data_segments),
                rtts_ms: rtts.into_iter().flat_map(|flow| flow.all).collect(),
                steady,
            })
        })
    }

    pub fn run(self, route: Route<'_>) -> Result<TcpReport> {
        self.start(route)?.wait()
    }

    pub fn run_over(self, routes: &[Route<'_>]) -> Result<TcpReport> {
        self.start_over(routes)?.wait()
    }

    /// Returns the senders and the receivers.
    fn connect(self, route: Route<'_>) -> Result<(Vec<Socket>, Vec<Socket>)> {
        let (client, server, address) = match (self.is_fetched, route.address) {
            (false, address) => (route.from, route.to, address),
            (true, IpAddr::V4(_)) => (route.to, route.from, route.from.v4()),
            (true, IpAddr::V6(_)) => (route.to, route.from, route.from.v6()),
        };
        let address = SocketAddr::new(address, 0);
        let open = |ns: &Ns, other: &Ns| {
            let peer = match other.addresses.first() {
                Some(&IpAddr::V4(peer)) => peer,
                _ => Ipv4Addr::UNSPECIFIED,
            };
            let socket = ns.enter(|| self.dialect.socket(Domain::for_address(address), peer))?;
            // Set before connecting: a socket that began with BBR goes on pacing.
            (socket.set_tcp_congestion(self.congestion.name().as_bytes()))
                .with_context(|| format!("choose {}", self.congestion.name()))?;
            // Closing discards what is unsent, so no traffic outlives the run.
            socket.set_linger(Some(Duration::ZERO))?;
            anyhow::Ok(socket)
        };
        let listener = open(server, client)?;
        listener.bind(&address.into()).with_context(|| format!("listen on {address}"))?;
        listener.listen(16)?;
        listener.set_read_timeout(Some(PATIENCE))?;
        let port = listener.local_addr()?.as_socket().context("the listener has no port")?.port();
        let dialled = SocketAddr::new(self.service.unwrap_or(address.ip()), port);
        let pair = |_| {
            let opener = open(client, server)?;
            (opener.connect_timeout(&dialled.into(), PATIENCE))
                .with_context(|| format!("connect {} to {dialled}", client.name()))?;
            let accepted = listener.accept()?.0;
            let (sender, receiver) =
                if self.is_fetched { (accepted, opener) } else { (opener, accepted) };
            sender.set_nonblocking(true)?;
            Ok((sender, receiver))
        };
        (0..self.flows).map(pair).collect()
    }
}

/// The positions of the sockets that have `events` or an error, within a tick.
fn wait_for(sockets: &[Socket], events: PollFlags) -> Result<Vec<usize>> {
    let mut fds: Vec<_> =
        sockets.iter().map(|socket| PollFd::new(socket.as_fd(), events)).collect();
    match poll(&mut fds, PollTimeout::try_from(TICK)?) {
        Ok(_) | Err(Errno::EINTR) => {}
        Err(errno) => return Err(errno.into()),
    }
    Ok((0..fds.len()).filter(|&flow| fds[flow].any() == Some(true)).collect())
}

fn send(sockets: &[Socket], warm_up: Duration, control: &Control) -> Result<Vec<Tally<Vec<f64>>>> {
    let chunk = vec![0; CHUNK];
    let mut rtts_ms = vec![Tally::<Vec<f64>>::default(); sockets.len()];
    let (start, mut sampled) = (Instant::now(), Instant::now());
    while !control.is_stopped() {
        for flow in wait_for(sockets, PollFlags::POLLOUT)? {
            ready(sockets[flow].send(&chunk)).context("a connection broke")?;
        }
        if sampled.elapsed() >= RTT_SAMPLE_INTERVAL {
            sampled = Instant::now();
            for (socket, flow) in sockets.iter().zip(&mut rtts_ms) {
                let rtt = f64::from(TcpInfo::of(socket)?.smoothed_rtt_micros) / 1e3;
                flow.all.push(rtt);
                if start.elapsed() >= warm_up {
                    flow.steady.push(rtt);
                }
            }
        }
    }
    Ok(rtts_ms)
}

fn receive(
    sockets: &[Socket],
    tcp: Tcp,
    control: &Control,
) -> Result<(Throughput, Vec<Tally<u64>>)> {
    let (mut meter, mut flow_bytes) =
        (Meter::new(tcp.length), vec![Tally::default(); sockets.len()]);
    let mut buffer = vec![0; 32 * CHUNK];
    while !control.is_stopped() && !meter.is_over()? {
        for flow in wait_for(sockets, PollFlags::POLLIN)? {
            // With MSG_TRUNC, TCP discards the data and saves the copy.
            let bytes = recv(sockets[flow].as_raw_fd(), &mut buffer, MsgFlags::MSG_TRUNC)
                .context("a connection broke")?;
            ensure!(bytes > 0, "a connection was closed");
            if meter.record(bytes) {
                flow_bytes[flow].all += bytes as u64;
                if meter.elapsed() >= tcp.warm_up {
                    flow_bytes[flow].steady += bytes as u64;
                }
                control.advance(bytes);
            }
        }
    }
    Ok((meter.finish(), flow_bytes))
}
