//! Finding a pod's interface by its address, which works with every runtime and
//! needs no access to the runtime's socket.
//!
//! A pod can put any address on any of its links. So the host's own route to the
//! address decides where it leads to one veth, and the pods' addresses count only
//! where it does not, as behind a bridge. gVisor takes the addresses off its link, so
//! there the last resort is the MAC address that the host knows for the pod's address.

use std::{net::IpAddr, path::PathBuf, thread, time::Duration};

use anyhow::Result;
use tracing::debug;
use weir_api::{
    names::{IfName, Mac},
    record::{NetnsCookie, NetnsRef},
};
use weir_net::{
    address,
    link::{self, IfIndex},
    neighbour,
    netlink::Netlink,
    netns::Netns,
    peer::{self, HostEnd},
    route,
};
use weir_wiring::presence;

/// What KubeVirt adds to the name of the interface that the runtime made.
pub const KUBEVIRT_SUFFIX: &str = "-nic";

/// How long a sandbox gets to say that it has an address. A slower one is found next time.
const ANSWER_TIME: Duration = Duration::from_millis(20);

/// One link in a namespace that no pod has claimed.
#[derive(Debug, Clone)]
pub struct Candidate {
    pub netns: NetnsRef,
    pub name: IfName,
    pub index: IfIndex,
    pub addresses: Vec<IpAddr>,
    pub mac: Option<Mac>,
    /// Whether it can carry no traffic, like the dummy that keeps a KubeVirt VM's address.
    pub is_dummy: bool,
    /// For a veth or netkit that leads to the host.
    pub host_end: Option<IfIndex>,
    /// Whether it is a real NIC, or sits on a link outside the pod.
    pub leads_out: bool,
}

impl Candidate {
    fn has_global_address(&self) -> bool {
        self.addresses.iter().any(|ip| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()))
    }
}

pub struct Search(pub Vec<Candidate>);

impl Search {
    /// Looks in every mounted namespace but those in `skipped`.
    pub fn run(host: &Netlink, folders: &[PathBuf], mut skipped: Vec<NetnsCookie>) -> Self {
        let mut search = Self(Vec::new());
        for (path, netns, cookie) in presence::open_all(presence::mounted(folders)) {
            if !skipped.contains(&cookie) {
                skipped.push(cookie);
                let added = search.add(host, &netns, &NetnsRef { path, cookie });
                added.unwrap_or_else(|error| debug!("{error:#}"));
            }
        }
        search
    }

    fn add(&mut self, host: &Netlink, netns: &Netns, reference: &NetnsRef) -> Result<()> {
        let netlink = netns.netlink()?;
        let addresses = address::list(&netlink)?;
        for link in link::list(&netlink)? {
            let Ok(name) = link.name.parse() else { continue };
            if link.index == IfIndex(1) {
                continue;
            }
            let own = addresses.iter().filter(|address| address.link == link.index);
            self.0.push(Candidate {
                netns: reference.clone(),
                name,
                index: link.index,
                addresses: own.map(|address| address.net.addr()).collect(),
                mac: link.mac,
                is_dummy: link.is_kind("dummy") || link.is_kind("ifb"),
                host_end: match peer::host_end(host, netns, &netlink, &link)? {
                    Some(HostEnd::OnHost(end)) => Some(end.index),
                    _ => None,
                },
                leads_out: link.kind.is_none() || link.peer_netns.is_some(),
            });
        }
        Ok(())
    }

    /// The interface of the pod that has each address, or why none is known to be.
    pub fn find_all(&self, host: &Netlink, addresses: &[IpAddr]) -> Vec<Result<Candidate, String>> {
        let routes: Vec<_> =
            addresses.iter().map(|ip| (*ip, route::direct_link(host, *ip))).collect();
        let mac = |(ip, route): (_, Option<_>)| neighbour::mac(host, route?, ip);
        let has_bare_link = self.0.iter().any(|link| link.leads_out && !link.has_global_address());
        let mut has_asked = false;
        for &(ip, route) in routes.iter().filter(|_| has_bare_link) {
            if let Some(link) = route.filter(|_| self.find(ip, route, mac((ip, route))).is_err()) {
                has_asked |= neighbour::solicit(host, link, ip).is_ok();
            }
        }
        if has_asked {
            thread::sleep(ANSWER_TIME);
        }
        routes.into_iter().map(|it| self.find(it.0, it.1, mac(it)).cloned()).collect()
    }

    /// `route` is the host's link that leads straight to `address`, and `mac` who answers there.
    fn find(
        &self,
        address: IpAddr,
        route: Option<IfIndex>,
        mac: Option<Mac>,
    ) -> Result<&Candidate, String> {
        if let Some(routed) = self.0.iter().find(|link| route.is_some() && link.host_end == route) {
            return Ok(routed);
        }
        let mut holders: Vec<_> =
            self.0.iter().filter(|link| link.addresses.contains(&address)).collect();
        if holders.is_empty() && mac.is_some() {
            holders.extend(self.0.iter().filter(|link| link.leads_out && link.mac == mac));
        }
        // A sidecar may copy the address to a link of its own.
        holders.sort_by_key(|link| (link.netns.cookie.0, !link.leads_out, !link.name.is_primary()));
        holders.dedup_by_key(|link| link.netns.cookie);
        let holder = match holders[..] {
            [only] => only,
            [] => {
                return Err(format!(
                    "no namespace in /run/netns, /run/docker/netns or a --netns-dir has {address}"
                ));
            }
            _ => return Err(format!("{} namespaces have {address}", holders.len())),
        };
        if holder.leads_out { Ok(holder) } else { self.way_out(holder) }
    }

    /// A limit on a link that leads nowhere would hold nothing. KubeVirt leaves one in the
    /// place of the pod's interface, and adds `-nic` to the name of the real one.
    fn way_out<'a>(&'a self, holder: &'a Candidate) -> Result<&'a Candidate, String> {
        let ways: Vec<_> =
            self.0.iter().filter(|it| it.netns == holder.netns && it.leads_out).collect();
        let renamed = format!("{}{KUBEVIRT_SUFFIX}", holder.name);
        let to_host: Vec<_> = ways.iter().copied().filter(|it| it.host_end.is_some()).collect();
        match (ways.iter().find(|it| it.name.as_str() == renamed), &to_host[..], &ways[..]) {
            (Some(link), ..) | (None, [link], _) => Ok(link),
            (None, _, [link]) if holder.is_dummy => Ok(link),
            _ if holder.is_dummy => {
                Err(format!("{} is a dummy, and no link is known to stand behind it", holder.name))
            }
            _ => Ok(holder),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADDRESS: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(10, 0, 0, 7));

    fn link(cookie: u64, name: &str, host_end: Option<u32>, has_address: bool) -> Candidate {
        Candidate {
            netns: NetnsRef { path: "/run/netns/a".into(), cookie: NetnsCookie(cookie) },
            name: name.parse().unwrap(),
            index: IfIndex(2),
            addresses: if has_address { vec![ADDRESS] } else { Vec::new() },
            mac: Some(Mac([2, 0, 0, 0, 0, cookie as u8])),
            is_dummy: host_end.is_none(),
            host_end: host_end.map(IfIndex),
            leads_out: host_end.is_some(),
        }
    }

    #[test]
    fn the_hosts_route_outranks_an_address_that_another_pod_has_taken() {
        let search = Search(vec![link(1, "eth0", Some(11), true), link(2, "eth0", Some(12), true)]);
        assert_eq!(search.find(ADDRESS, Some(IfIndex(12)), None).unwrap().netns.cookie.0, 2);
        assert_eq!(search.find(ADDRESS, None, None).unwrap_err(), "2 namespaces have 10.0.0.7");
    }

    #[test]
    fn a_link_that_leads_nowhere_is_not_adopted_for_its_name_and_address() {
        let search = Search(vec![link(1, "eth0", None, true), link(1, "real", Some(11), false)]);
        assert_eq!(search.find(ADDRESS, None, None).unwrap().name.as_str(), "real");
    }

    #[test]
    fn a_vm_with_two_networks_is_adopted_by_its_renamed_link_and_never_by_the_dummy() {
        let vm = |real| {
            Search(vec![
                link(1, "eth0", None, true),
                link(1, "other", Some(11), false),
                link(1, real, Some(12), false),
            ])
        };
        assert_eq!(vm("eth0-nic").find(ADDRESS, None, None).unwrap().name.as_str(), "eth0-nic");
        assert!(vm("real").find(ADDRESS, None, None).unwrap_err().contains("dummy"));
    }

    #[test]
    fn a_link_with_no_address_is_found_by_the_mac_that_the_host_knows() {
        let search =
            Search(vec![link(1, "eth0", Some(11), false), link(2, "eth0", Some(12), false)]);
        let bridge = Some(IfIndex(5));
        assert_eq!(search.find(ADDRESS, bridge, search.0[1].mac).unwrap().netns.cookie.0, 2);
        assert!(search.find(ADDRESS, bridge, None).is_err());
    }
}
