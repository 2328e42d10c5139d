//! A link of a set speed, by which the node reaches other machines.
//!
//! ```text
//! node ── peerN ── router ── near
//!                     └───── far, a few milliseconds away
//! ```
//!
//! Both queues are in the router, as a switch's are. So the node's own qdisc is free, and no sender
//! is held back by anything but loss.

use std::time::Duration;

use anyhow::Result;

use crate::{
    node::Node,
    ns::Ns,
    peer::{Path, Peer},
};

/// What the queue in each direction holds.
pub const FIFO: Duration = Duration::from_millis(50);
/// A payload's bits on the link, over its own: TCP with timestamps, and a flood's UDP.
pub const TCP_OVERHEAD: f64 = 1514.0 / 1448.0;
pub const UDP_OVERHEAD: f64 = 1442.0 / 1400.0;

const NEAR: u8 = 254;
const FAR: u8 = 255;

pub struct SlowLink {
    /// The node's end, which has its default route.
    pub device: String,
    /// The only machine that the way out is slow to.
    pub near: Peer,
    router: Peer,
}

impl SlowLink {
    pub fn new(node: &Node, bits_per_second: f64) -> Result<Self> {
        let router = node.distant_peer(Path::default())?;
        router.sysctl("ipv4/ip_forward", "1")?;
        router.sysctl("ipv6/conf/all/forwarding", "1")?;
        let (v4, v6) = (router.v4(), router.v6());
        node.ip_batch(&format!("route add default via {v4}\nroute add default via {v6}"))?;
        let near = Peer::new(&router, NEAR, Path::default(), 0)?;
        let link = Self { device: format!("peer{}", router.number), near, router };
        link.set_speed(bits_per_second)?;
        Ok(link)
    }

    /// A bucket of 1 ms makes up for a late timer.
    pub fn set_speed(&self, bits_per_second: f64) -> Result<()> {
        let burst = (bits_per_second / 8000.0).max(2.0 * 1514.0);
        let tbf = format!(
            "tbf rate {bits_per_second:.0}bit burst {burst:.0} latency {}ms",
            FIFO.as_millis()
        );
        self.router.tc_batch(&format!(
            "qdisc replace dev eth0 root {tbf}\nqdisc replace dev peer{NEAR} root {tbf}"
        ))
    }

    /// A machine to receive from, behind the link and `round_trip` away.
    pub fn far(&self, round_trip: Duration) -> Result<Peer> {
        Peer::new(&self.router, FAR, Path::of(round_trip), 0)
    }

    /// The node as one end of traffic over the link.
    pub fn host(&self, node: &Node) -> Result<Ns> {
        let mut host = Ns::clone(node);
        host.addresses = vec![format!("198.19.{}.1", self.router.number).parse()?];
        Ok(host)
    }
}
