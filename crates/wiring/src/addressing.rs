//! Giving a pod's interface its addresses and routes, and routing it through
//! the host.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use weir_api::{
    interfaces::Policy,
    names::{AttachmentId, IfName},
};
use weir_net::{
    Result,
    address::{self, Subnet},
    link::{self, Link},
    netlink::Netlink,
    netns::Netns,
    route::{self, Route},
    sysctl,
};

use crate::veth::{self, InnerEnd};

/// What IPAM gave an interface.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Addressing {
    pub ips: Vec<Ip>,
    pub routes: Vec<Route>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ip {
    pub address: IpNet,
    pub gateway: Option<IpAddr>,
}

impl Ip {
    /// Where IPAM names no gateway, the host answers at a link-local one.
    fn host_address(&self) -> IpAddr {
        self.gateway.unwrap_or(match self.address {
            IpNet::V4(_) => Ipv4Addr::new(169, 254, 1, 1).into(),
            IpNet::V6(_) => Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1).into(),
        })
    }
}

impl Addressing {
    /// The addresses of `other`'s family.
    fn ips_like(&self, other: IpNet) -> impl Iterator<Item = &Ip> {
        self.ips.iter().filter(move |ip| ip.address.addr().is_ipv4() == other.addr().is_ipv4())
    }

    pub fn has_like(&self, other: IpNet) -> bool {
        self.ips_like(other).next().is_some()
    }

    fn has_ipv6(&self) -> bool {
        self.ips.iter().any(|ip| ip.address.addr().is_ipv6())
    }

    /// A route with no gateway takes the first of its family, unless its scope
    /// says that it needs none.
    fn add_routes(&self, pod: &Netlink, link: &Link, via: fn(&Ip) -> Option<IpAddr>) -> Result<()> {
        self.routes.iter().try_for_each(|route| {
            let direct = route.scope.is_some_and(|scope| scope >= libc::RT_SCOPE_LINK);
            let first = self.ips_like(route.destination).find_map(via).filter(|_| !direct);
            route::add(pod, link, &Route { gateway: route.gateway.or(first), ..*route })
        })
    }
}

/// Runtimes may start a pod with IPv6 off.
fn enable_ipv6(netns: &Netns, name: &IfName) -> Result<()> {
    netns.run(|| {
        sysctl::set(&sysctl::ipv6("lo", "disable_ipv6"), "0")?;
        [("accept_dad", "0"), ("keep_addr_on_down", "1"), ("disable_ipv6", "0")]
            .iter()
            .try_for_each(|(key, value)| sysctl::set(&sysctl::ipv6(name.as_str(), key), value))
    })?
}

/// Brings up a bond. It does not probe for duplicate addresses, since a switch
/// would send the probe back to it on a standby link.
pub fn bring_up(netns: &Netns, name: &IfName) -> Result<()> {
    netns.run(|| sysctl::set(&sysctl::ipv6(name.as_str(), "accept_dad"), "0"))??;
    let pod = netns.netlink()?;
    link::set_up(&pod, &link::existing(&pod, name)?)
}

/// Lets several of a pod's interfaces share a subnet: this one answers ARP for
/// its own addresses only, and takes packets whose replies leave by another.
pub fn set_arp_sysctls(netns: &Netns, name: &IfName) -> Result<()> {
    netns.run(|| {
        [("arp_ignore", "1"), ("arp_announce", "2"), ("rp_filter", "2")]
            .iter()
            .try_for_each(|(key, value)| sysctl::set(&sysctl::ipv4(name.as_str(), key), value))
    })?
}

/// Keeps the traffic from the link's addresses on the link, for its own subnets
/// and for the policy's routes.
pub fn add_policy(
    netns: &Netns,
    link: &Link,
    addressing: &Addressing,
    policy: &Policy,
) -> Result<()> {
    let (pod, table) = (netns.netlink()?, Some(policy.table));
    for ip in &addressing.ips {
        route::add(&pod, link, &Route { table, ..Route::to(ip.address) })?;
        route::add_rule(&pod, ip.address.addr(), policy.table)?;
    }
    policy.routes.iter().try_for_each(|(destination, gateway)| {
        route::add(&pod, link, &Route { table, gateway: Some(*gateway), ..Route::to(*destination) })
    })
}

/// Addresses an interface that is up, and has its subnets on its link.
pub fn configure(netns: &Netns, name: &IfName, addressing: &Addressing) -> Result<Link> {
    let pod = netns.netlink()?;
    let link = link::existing(&pod, name)?;
    if addressing.has_ipv6() {
        enable_ipv6(netns, name)?;
    }
    for ip in &addressing.ips {
        address::add(&pod, &link, ip.address, Subnet::OnLink)?;
    }
    addressing.add_routes(&pod, &link, |ip| ip.gateway)?;
    Ok(link)
}

/// Both ends of a routed attachment.
#[derive(Debug, Clone)]
pub struct Pair {
    pub host: Link,
    pub pod: Link,
}

/// Joins the pod to the host by a veth pair, with the host as its only
/// neighbour. Deleting the pair undoes all but the host's forwarding.
pub fn routed(id: AttachmentId, inner: InnerEnd<'_>, addressing: &Addressing) -> Result<Pair> {
    let (host, pod) = (Netlink::open()?, inner.netns.netlink()?);
    let pair = Pair { host: veth::add(&host, id, inner)?, pod: link::existing(&pod, inner.name)? };
    let host_key = |setting| sysctl::ipv6(&pair.host.name, setting);
    // A pod must not become the host's router.
    sysctl::set(&host_key("accept_ra"), "0")?;
    if addressing.has_ipv6() {
        // While its link-local address is tentative the host cannot solicit.
        sysctl::set(&host_key("accept_dad"), "0")?;
        sysctl::set(&host_key("disable_ipv6"), "0")?;
        enable_ipv6(inner.netns, inner.name)?;
    }
    link::set_up(&host, &pair.host)?;
    link::set_up(&pod, &pair.pod)?;

    for ip in &addressing.ips {
        let (address, gateway) = (ip.address.addr(), ip.host_address());
        address::add(&pod, &pair.pod, ip.address, Subnet::Elsewhere)?;
        route::add(&pod, &pair.pod, &Route::to(gateway))?;
        if ip.address.prefix_len() < ip.address.max_prefix_len() {
            let (gateway, source) = (Some(gateway), Some(address));
            route::add(&pod, &pair.pod, &Route { gateway, source, ..Route::to(ip.address) })?;
        }
        address::add(&host, &pair.host, gateway.into(), Subnet::Elsewhere)?;
        route::add(&host, &pair.host, &Route::to(address))?;
        let key = if address.is_ipv4() { "ipv4/ip_forward" } else { "ipv6/conf/all/forwarding" };
        sysctl::set(key, "1")?;
    }
    addressing.add_routes(&pod, &pair.pod, |ip| Some(ip.host_address()))?;
    Ok(pair)
}
