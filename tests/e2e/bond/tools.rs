//! What the bond cases share.

use std::{
    net::{IpAddr, SocketAddr, UdpSocket},
    time::{Duration, Instant},
};

use weir_api::{bond_status::LinkState, names::Mac};
use weir_tests::{
    harness::is_emulated,
    lan::{Cable, Lan, Nic, raw::RawSocket, uplink_config},
    nft::PacketCounter,
    prelude::*,
};

pub const BROADCAST: &str = "198.18.7.255";
/// The longest outage from a lost carrier. Netlink alone would take up to a second.
pub const CARRIER_OUTAGE: Duration = millis(250);

/// A pod on two links, of which the first is active.
pub struct Bonded {
    pub pod: Pod,
    pub cables: [Cable; 2],
    pub list: Conflist,
}

impl Bonded {
    pub fn add(node: &Node, lan: &Lan, nic: Nic, keys: Value) -> Result<Self> {
        let cables = lan.cables(node, nic)?;
        Self::join(node, lan, Conflist::bonded(&cables).with(keys), cables)
    }

    /// Starts the agent with the uplink `lan`.
    pub fn on_uplink(node: &Node, lan: &Lan, keys: Value) -> Result<Self> {
        let cables = lan.cables(node, Nic::Veth)?;
        node.write_config(&uplink_config(&cables, keys))?;
        node.start_agent()?;
        Self::join(node, lan, Conflist::on_uplink("lan", 0), cables)
    }

    pub fn join(node: &Node, lan: &Lan, list: Conflist, cables: [Cable; 2]) -> Result<Self> {
        let pod = add_pod(node, &list, &format!("on-{}", cables[0].name))?;
        for cable in &cables {
            node.wait_for_link(&pod, cable, LinkState::Up)?;
        }
        // The second link may have had carrier first.
        let target =
            if node.bond(&pod)?.uplink.is_some() { "--uplink lan" } else { &pod.full_name() };
        node.weirctl(&format!("failover {target} --to {}", cables[0].name))?;
        pod.to(&lan.peer).reach()?;
        Ok(Self { pod, cables, list })
    }

    /// Makes `fault` under a stream of requests, and fails if it costs more than `most` of them.
    ///
    /// The outage is counted in requests, since a machine that stalls sends none. The agent is not
    /// asked meanwhile: looking at a link can make the kernel report its carrier early.
    pub fn ensure_outage_within(
        &self,
        most: Duration,
        lan: &Lan,
        fault: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let interval = millis(if is_emulated() { 10 } else { 5 });
        let requests =
            Requests::every(interval).grace(millis(200)).start(self.pod.to(&lan.peer))?;
        requests.wait_for_more(3)?;
        fault()?;
        // More than can have been on their way.
        requests.wait_for_more(10)?;
        let lost = requests.stop()?.lost();
        println!("{} lost {lost} requests, {interval:?} apart", self.pod.name);
        ensure!(interval * lost as u32 <= most, "{} lost {lost} requests", self.pod.name);
        Ok(())
    }
}

/// The pod says nothing of its own accord, so that only the agent can have
/// told a switch where it is.
pub fn add_pod(node: &Node, list: &Conflist, name: &str) -> Result<Pod> {
    let mut pod = Pod::new(name)?;
    for (key, value) in [
        ("ipv6/conf/default/accept_dad", "0"),
        ("ipv6/conf/default/router_solicitations", "0"),
        ("ipv6/conf/default/mldv2_unsolicited_report_interval", "1"),
        ("ipv4/conf/default/igmpv3_unsolicited_report_interval", "1"),
    ] {
        pod.sysctl(key, value)?;
    }
    node.add(list, &mut pod)?;
    Ok(pod)
}

pub fn link(ns: &Ns, name: &str) -> Result<Value> {
    Ok(ns.ip_json(&format!("link show {name}"))?[0].take())
}

pub fn mac(ns: &Ns, name: &str) -> Result<Mac> {
    Ok(link(ns, name)?["address"].as_str().context("no address")?.parse()?)
}

pub fn wait_for_carrier(pod: &Pod, wanted: bool) -> Result<()> {
    eventually(&format!("the pod's carrier is {wanted}"), || {
        let flags = link(pod, "eth0")?["flags"].to_string();
        ensure!(flags.contains("LOWER_UP") == wanted, "{flags}");
        Ok(())
    })
}

/// Datagrams that go one way only, to an address that may be a group's.
pub struct OneWay {
    sender: UdpSocket,
    receiver: UdpSocket,
    target: SocketAddr,
}

impl OneWay {
    /// The receiver joins the group, if it is one.
    pub fn new(from: &Ns, to: &Ns, address: IpAddr) -> Result<Self> {
        let (sender, receiver, target) = from.to_address(to, address).udp()?;
        sender.set_broadcast(true)?;
        match address {
            _ if !address.is_multicast() => {}
            IpAddr::V4(group) => receiver.join_multicast_v4(&group, &0.into())?,
            IpAddr::V6(group) => receiver.join_multicast_v6(&group, 0)?,
        }
        Ok(Self { sender, receiver, target })
    }

    /// Sends one datagram, and says how many copies of it arrive.
    pub fn copies(&self) -> Result<usize> {
        let nonce = format!("{:?}", Instant::now());
        self.sender.send_to(nonce.as_bytes(), self.target)?;
        let (mut buffer, mut copies) = ([0; 128], 0);
        // The first copy may wait for a neighbour, and another for a busy CPU.
        let mut deadline = Instant::now() + secs(5);
        loop {
            match self.receiver.recv(&mut buffer) {
                Ok(len) if buffer[..len] == *nonce.as_bytes() => {
                    copies += 1;
                    deadline = Instant::now() + millis(if is_emulated() { 200 } else { 50 });
                }
                Err(_) if Instant::now() > deadline => return Ok(copies),
                _ => {}
            }
        }
    }

    /// For a path that the agent has yet to open. It gives up long before a neighbour's or a
    /// switch's entry would expire, and open the path without the agent.
    pub fn wait_until_open(&self) -> Result<()> {
        for _ in 0..150 {
            self.send()?;
            if self.has_arrived() {
                return Ok(());
            }
        }
        bail!("no datagram to {} arrives", self.target)
    }

    pub fn send(&self) -> Result<()> {
        Ok(self.sender.send_to(b"stray", self.target).map(drop)?)
    }

    pub fn has_arrived(&self) -> bool {
        self.receiver.recv(&mut [0; 8]).is_ok()
    }
}

/// Counts the frames that enter the switch and match an nftables rule.
pub fn count_at_switch<'a>(lan: &'a Lan, name: &str, rule: &str) -> Result<PacketCounter<'a>> {
    PacketCounter::add(&lan.switch, &format!("bridge {name}"), "prerouting", rule)
}

/// Sends a frame out of the pod's interface, as it is.
pub fn send_frame(pod: &Pod, parts: &[&[u8]]) -> Result<()> {
    RawSocket::open(pod, &pod.interface)?.send(&[&parts.concat()[..], &[0; 46]].concat())
}
