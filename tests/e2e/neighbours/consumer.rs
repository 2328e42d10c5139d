//! What uses a pod's link: its own sockets, or a guest that a runtime connects to it.

use weir_net::link;
use weir_tests::{
    prelude::*,
    relay::{Layer, Relay},
};

use super::wiring::{Kind, Wired};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Consumer {
    Sockets,
    /// As Kata: TC filters redirect between the link and a tap.
    MirroredTap,
    /// As KubeVirt: the link is renamed and bridged to a tap, and a dummy takes its place.
    BridgedTap,
    /// As gVisor: a packet socket, and no address on the link.
    PacketSocket,
}

/// Where the pod's address is served.
pub struct Guest {
    pub ns: Ns,
    /// What the pod's link is called now.
    pub link: &'static str,
    _relay: Option<Relay>,
}

impl Consumer {
    pub const ALL: [Self; 4] =
        [Self::Sockets, Self::MirroredTap, Self::BridgedTap, Self::PacketSocket];

    /// Why the kernel has no such combination, with or without Weir.
    pub fn obstacle(self, kind: Kind) -> Option<&'static str> {
        match self {
            Self::Sockets => None,
            _ if kind == Kind::IpvlanL3s => Some("it delivers only to local sockets"),
            Self::BridgedTap if kind.is_ipvlan() => Some("it takes only its parent's MAC address"),
            Self::BridgedTap if kind.layer() == Layer::Ip || kind == Kind::NetkitL3 => {
                Some("a bridge's port needs a MAC address")
            }
            _ => None,
        }
    }

    /// Does what the runtime does after ADD.
    pub fn start(self, wired: &Wired) -> Result<Guest> {
        let Wired { kind, pod, .. } = wired;
        if self == Self::Sockets {
            return Ok(Guest { ns: pod.ns.clone(), link: "eth0", _relay: None });
        }
        let (mut guest, address) = (Ns::new("guest")?, pod.v4());
        let mac = link::by_name(&pod.open()?.netlink()?, "eth0")?.context("no eth0")?.mac;
        let relay = match self {
            Self::PacketSocket => Relay::from_link((pod, "eth0"), (&guest, "eth0"), kind.layer())?,
            _ => Relay::between((pod, "tap0"), (&guest, "eth0"), kind.layer())?,
        };
        match self {
            Self::MirroredTap => mirror(pod)?,
            Self::BridgedTap => bridge(pod)?,
            // An ipvlan finds its packets by the address.
            _ if kind.is_ipvlan() => {
                pod.nft(
                    "table ip t { chain c { type filter hook input priority 0; policy drop; }; }",
                )?;
            }
            _ => drop(pod.ip("address flush dev eth0")?),
        }
        guest.sysctl("ipv6/conf/all/disable_ipv6", "1")?;
        let mut commands = format!("address add {address}/24 dev eth0\nlink set eth0 up\n");
        if let Some(mac) = mac.filter(|_| *kind != Kind::NetkitL3) {
            commands.insert_str(0, &format!("link set eth0 address {mac}\n"));
        }
        // These have no ARP, and a netkit's MAC address is then all zeros.
        if matches!(kind, Kind::NetkitL3 | Kind::IpvlanL3) {
            commands.push_str(&format!(
                "neighbour add {} lladdr 00:00:00:00:00:00 dev eth0",
                wired.far.v4()
            ));
        }
        if *kind == Kind::NetkitL3 {
            let hook = "type filter hook ingress device eth0 priority 0";
            guest.nft(&format!(
                "table netdev t {{ chain c {{ {hook}; meta pkttype set host; }}; }}"
            ))?;
        }
        guest.ip_batch(&commands)?;
        guest.addresses = vec![address];
        let link = if self == Self::BridgedTap { "eth0-nic" } else { "eth0" };
        Ok(Guest { ns: guest, link, _relay: Some(relay) })
    }
}

/// It fails, as Kata does, if either link has an ingress qdisc already.
fn mirror(pod: &Pod) -> Result<()> {
    let [forth, back] = [("eth0", "tap0"), ("tap0", "eth0")].map(|(from, to)| {
        format!(
            "qdisc add dev {from} ingress
             filter add dev {from} parent ffff: protocol all u32 match u8 0 0 action mirred egress redirect dev {to}"
        )
    });
    pod.ip("link set tap0 up")?;
    pod.tc_batch(&format!("{forth}\n{back}"))
}

fn bridge(pod: &Pod) -> Result<()> {
    pod.sysctl("ipv4/conf/all/arp_ignore", "1")?;
    // An ifb stands in for the dummy, whose driver not every kernel has.
    pod.ip_batch(&format!(
        "address flush dev eth0
         link set eth0 down
         link set eth0 name eth0-nic address 02:11:22:33:44:55
         link add eth0 type ifb
         address add {}/24 dev eth0
         link add bridge0 up type bridge mcast_snooping 0
         link set eth0-nic master bridge0 up
         link set tap0 master bridge0 up",
        pod.v4()
    ))
}
