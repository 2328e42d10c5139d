//! A switch with a peer on it, and cables that can be cut: what a bond is
//! plugged into.

pub(crate) mod hub;
pub mod raw;

use std::{
    fs,
    process::Command,
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use weir_net::{
    link::{self, IfIndex},
    netlink::Netlink,
};

use self::raw::RawSocket;
use crate::relay::{Layer, Relay};
use crate::{conflist, ns::Ns, process::CommandExt};

/// The peer has the gateway's addresses of [`conflist::dual_stack_ipam`].
pub const PEER_V4: &str = "198.18.0.1";
pub const PEER_V6: &str = "fd00:18::1";

pub struct Lan {
    /// Holds the bridge `br0`, and each cable's far end.
    pub switch: Ns,
    pub peer: Ns,
}

/// What kind of link a cable ends in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Nic {
    /// The kernel reports its carrier at once.
    Veth,
    /// The kernel may report its carrier a second late, as a real NIC's.
    Tap,
    /// It filters addresses, as a real NIC does.
    Macvlan,
}

pub struct Cable {
    /// The link on the node.
    pub name: String,
    /// The switch's port.
    pub port: String,
    index: IfIndex,
    bridge: IfIndex,
    switch: Netlink,
    relay: Option<Relay>,
}

impl Lan {
    pub fn new() -> Result<Self> {
        let (switch, mut peer) = (Ns::new("switch")?, Ns::new("peer")?);
        switch.sysctl("ipv6/conf/default/disable_ipv6", "1")?;
        peer.sysctl("ipv6/conf/default/accept_dad", "0")?;
        switch.ip_batch(&format!(
            "link add br0 up type bridge
             link add peer up master br0 type veth peer name eth0 netns {}",
            peer.name()
        ))?;
        peer.ip_batch(&format!(
            "link set eth0 up
             address add {PEER_V4}/21 dev eth0
             address add {PEER_V6}/64 dev eth0 nodad
             route add 224.0.0.0/4 dev eth0"
        ))?;
        peer.addresses = vec![PEER_V4.parse()?, PEER_V6.parse()?];
        Ok(Self { switch, peer })
    }

    /// Gives `node` a link that leads to the switch, and is down.
    pub fn cable(&self, node: &Ns, nic: Nic) -> Result<Cable> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        self.named_cable(node, nic, &format!("nic{}", NEXT.fetch_add(1, Ordering::Relaxed)))
    }

    pub fn cables(&self, node: &Ns, nic: Nic) -> Result<[Cable; 2]> {
        Ok([self.cable(node, nic)?, self.cable(node, nic)?])
    }

    pub fn named_cable(&self, node: &Ns, nic: Nic, name: &str) -> Result<Cable> {
        let port = format!("to-{name}");
        let veth = |near: &str| {
            let far = format!("link add {port} up master br0 type veth");
            self.switch.ip(&format!("{far} peer name {near} netns {}", node.name()))
        };
        let mut relay = None;
        match nic {
            Nic::Veth => drop(veth(name)?),
            Nic::Macvlan => {
                veth(&format!("pf-{name}"))?;
                node.ip_batch(&format!(
                    "link set pf-{name} up
                     link add {name} link pf-{name} type macvlan mode bridge"
                ))?;
            }
            Nic::Tap => {
                relay = Some(Relay::between((node, name), (&self.switch, &port), Layer::Ethernet)?);
                self.switch.ip(&format!("link set {port} up master br0"))?;
            }
        }
        self.plugged(name, port, relay)
    }

    fn plugged(&self, name: &str, port: String, relay: Option<Relay>) -> Result<Cable> {
        let switch = self.switch.open()?.netlink()?;
        let index = |name| anyhow::Ok(link::by_name(&switch, name)?.context("no such port")?.index);
        let (index, bridge) = (index(&port)?, index("br0")?);
        Ok(Cable { name: name.to_owned(), port, index, bridge, switch, relay })
    }

    /// Holds back what `send` has the peer send to a veth's cable, and then hands it all to `node`
    /// at once, as a NIC does whose CPU was busy.
    pub fn in_one_poll(
        &self,
        node: &Ns,
        cable: &Cable,
        send: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        // With these a veth has a receive ring, and is polled.
        node.run("ethtool", &format!("-K {} gro on", cable.name))?;
        self.switch.run("ethtool", &format!("-K {} tso off", cable.port))?;
        let set_rate = |rate| {
            self.switch.tc(&format!("qdisc replace dev {} root tbf {rate} limit 1m", cable.port))
        };
        let wire = RawSocket::open(&self.peer, "eth0")?;
        // For nobody, so the switch sends it everywhere.
        let filler = |len| {
            [&[2, 0, 0, 0, 0, 0xee, 2, 0, 0, 0, 0, 0xef, 0x88, 0xb5][..], &vec![0; len]].concat()
        };
        set_rate("rate 80bit burst 1514")?;
        wire.send(&filler(1490))?;
        send()?;
        set_rate("rate 10gbit burst 1m")?;
        wire.send(&filler(46))
    }

    /// Gives `node` the machine's two links, so it works once. Each is polled by
    /// a thread of its own, for [`Cable::poll_time`].
    pub fn hub_cables(&self, node: &Ns) -> Result<[Cable; 2]> {
        Ok([self.hub_cable(node, "hub0")?, self.hub_cable(node, "hub1")?])
    }

    fn hub_cable(&self, node: &Ns, name: &str) -> Result<Cable> {
        let port = format!("to-{name}");
        for (link, ns) in [(name, node), (&port, &self.switch)] {
            let mut ip = Command::new("nsenter");
            ip.arg(format!("--net={}", hub::SPARES));
            ip.args(["ip", "link", "set", link, "netns", ns.name()]).text()?;
        }
        self.switch.ip(&format!("link set {port} up master br0"))?;
        let interval = hub::POLL_INTERVAL.as_nanos();
        for (key, value) in
            [("threaded", 1), ("napi_defer_hard_irqs", 2), ("gro_flush_timeout", interval)]
        {
            fs::write(format!("/sys/class/net/{name}/{key}"), value.to_string())
                .with_context(|| format!("set {key} of {name}"))?;
        }
        self.plugged(name, port, None)
    }
}

impl Cable {
    /// The link loses carrier.
    pub fn cut(&self) -> Result<()> {
        self.set_carrier(false)
    }

    pub fn mend(&self) -> Result<()> {
        self.set_carrier(true)
    }

    fn set_carrier(&self, on: bool) -> Result<()> {
        if let Some(relay) = &self.relay {
            return relay.set_carrier(on);
        }
        let change = link::change(self.index);
        let change = if on { change.up() } else { change.down() };
        Ok(link::set(&self.switch, "change a cable", change.build())?)
    }

    /// The link keeps its carrier, and leads nowhere.
    pub fn silence(&self) -> Result<()> {
        Ok(link::set(
            &self.switch,
            "silence a port",
            link::change(self.index).nocontroller().build(),
        )?)
    }

    pub fn unsilence(&self) -> Result<()> {
        let change = link::change(self.index).controller(self.bridge.0);
        Ok(link::set(&self.switch, "restore a port", change.build())?)
    }

    /// For a link of [`Lan::hub_cables`]: how long its threads have run. They do
    /// the driver's work, and all that the stack does with a frame on arrival.
    pub fn poll_time(&self) -> Result<Duration> {
        let prefix = format!("napi/{}-", self.name);
        let mut times = Vec::new();
        for task in fs::read_dir(hub::PROC)? {
            let task = task?.path();
            if fs::read_to_string(task.join("comm")).is_ok_and(|name| name.starts_with(&prefix)) {
                let stats = fs::read_to_string(task.join("schedstat"))?;
                let nanos = stats.split(' ').next().unwrap_or_default().parse()?;
                times.push(Duration::from_nanos(nanos));
            }
        }
        ensure!(!times.is_empty(), "no thread polls {}", self.name);
        Ok(times.into_iter().sum())
    }
}

/// A node config with one uplink, `lan`. `keys` go in it too.
pub fn uplink_config(cables: &[Cable], keys: Value) -> String {
    let links: Vec<_> = cables.iter().map(|cable| &cable.name).collect();
    json!({"uplinks": {"lan": conflist::with(json!({"links": links}), keys)}}).to_string()
}
