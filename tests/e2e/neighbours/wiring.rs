//! A pod's `eth0` of every kind, with a machine at its far side.

use std::{fs, net::IpAddr};

use rtnetlink::{LinkNetkit, packet_route::link::NetkitMode};
use weir_net::link;
use weir_tests::{
    prelude::*,
    relay::{Layer, Relay},
    sandbox,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Veth,
    NetkitL2,
    NetkitL3,
    Macvlan,
    IpvlanL2,
    IpvlanL3,
    IpvlanL3s,
    Tun,
    WireGuard,
    /// A device that is made on the host and moved in, as a VF is.
    Moved,
}

impl Kind {
    pub const fn layer(self) -> Layer {
        if matches!(self, Self::Tun | Self::WireGuard) { Layer::Ip } else { Layer::Ethernet }
    }

    pub const fn has_host_end(self) -> bool {
        matches!(self, Self::Veth | Self::NetkitL2 | Self::NetkitL3)
    }

    pub const fn is_ipvlan(self) -> bool {
        matches!(self, Self::IpvlanL2 | Self::IpvlanL3 | Self::IpvlanL3s)
    }
}

pub struct Wired {
    pub kind: Kind,
    pub pod: Pod,
    /// The node itself, for a kind with a host end.
    pub far: Ns,
    /// The host end, or the parent.
    pub outer: String,
    _relay: Option<Relay>,
}

impl Wired {
    /// The pod gets 198.18.N.2/24, and the far side 198.18.N.1.
    pub fn new(node: &Node, mut pod: Pod, kind: Kind, n: u8) -> Result<Self> {
        let mut far = if kind.has_host_end() { Ns::clone(node) } else { Ns::new("far")? };
        let (outer, pod_ns, far_ns) =
            (format!("outer{n}"), pod.ns.name().to_owned(), far.name().to_owned());
        let (pod_ip, far_ip) = (IpAddr::from([198, 18, n, 2]), IpAddr::from([198, 18, n, 1]));
        let (mut relay, mut in_pod, mut in_far) = (None, String::new(), String::new());
        let on_parent = |child| {
            node.ip_batch(&format!(
                "link add {outer} up type veth peer name {outer} netns {far_ns}
                 link add link {outer} name eth0 netns {pod_ns} type {child}"
            ))
        };
        match kind {
            Kind::Veth => {
                drop(node.ip(&format!("link add {outer} type veth peer name eth0 netns {pod_ns}"))?)
            }
            Kind::NetkitL2 | Kind::NetkitL3 => add_netkit(node, &pod, &outer, kind)?,
            // This mode also takes the frames of a VM behind a bridge.
            Kind::Macvlan => on_parent("macvlan mode passthru")?,
            Kind::IpvlanL2 => on_parent("ipvlan mode l2")?,
            Kind::IpvlanL3 | Kind::IpvlanL3s => {
                on_parent(if kind == Kind::IpvlanL3 {
                    "ipvlan mode l3"
                } else {
                    "ipvlan mode l3s"
                })?;
                node.ip(&format!("address add 198.18.{n}.9/24 dev {outer}"))?;
                in_far = format!("route add {pod_ip} via 198.18.{n}.9");
            }
            Kind::Tun => relay = Some(Relay::between((&pod, "eth0"), (&far, &outer), Layer::Ip)?),
            Kind::WireGuard => add_wireguard(node, [(&pod, "eth0"), (&far, &outer)], n)?,
            Kind::Moved => {
                relay = Some(Relay::between((node, &outer), (&far, &outer), Layer::Ethernet)?);
                node.ip(&format!("link set {outer} netns {pod_ns}"))?;
                in_pod = format!("link set {outer} name eth0");
            }
        }
        // IPv6 would put packets of its own between those that are counted.
        pod.sysctl("ipv6/conf/all/disable_ipv6", "1")?;
        pod.ip_batch(&format!("{in_pod}\naddress add {pod_ip}/24 dev eth0\nlink set eth0 up"))?;
        far.ip_batch(&format!(
            "address add {far_ip}/24 dev {outer}\nlink set {outer} up\n{in_far}"
        ))?;
        (pod.ns.addresses, far.addresses) = (vec![pod_ip], vec![far_ip]);
        Ok(Self { kind, pod, far, outer, _relay: relay })
    }
}

/// By netlink, since Debian 12's `ip` has no options for it.
fn add_netkit(node: &Node, pod: &Pod, outer: &str, kind: Kind) -> Result<()> {
    let mode = if kind == Kind::NetkitL2 { NetkitMode::L2 } else { NetkitMode::L3 };
    let inner = format!("{outer}p");
    link::add(
        &node.open()?.netlink()?,
        "add a netkit",
        LinkNetkit::new(outer, &inner, mode).build(),
    )?;
    node.ip(&format!("link set {inner} netns {} name eth0", pod.ns.name())).map(drop)
}

/// Both ends keep their sockets on the node's loopback.
fn add_wireguard(node: &Node, ends: [(&Ns, &str); 2], n: u8) -> Result<()> {
    let key = sandbox::scratch(&format!("wireguard{n}-"));
    let (key, [a, b]) = (key.display(), [0, 1].map(|end| 51_000 + 2 * u16::from(n) + end));
    let mut script = format!("for port in {a} {b}; do wg genkey >{key}$port; done\n");
    for ((ns, name), (own, other)) in ends.into_iter().zip([(a, b), (b, a)]) {
        script.push_str(&format!(
            "ip link add wg{own} type wireguard
             wg set wg{own} listen-port {own} private-key {key}{own} peer $(wg pubkey <{key}{other}) \
                 endpoint 127.0.0.1:{other} allowed-ips 0.0.0.0/0
             ip link set wg{own} netns {} name {name}\n",
            ns.name()
        ));
    }
    node.sh(&script)?;
    Ok([a, b].iter().try_for_each(|port| fs::remove_file(format!("{key}{port}")))?)
}
