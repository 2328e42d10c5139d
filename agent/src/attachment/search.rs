//! Finding a pod's interface by its address, which works with every runtime and
//! needs no access to the runtime's socket.
//!
//! A pod can put any address on any of its links. So the host's own route to the
//! address decides where it leads to one veth, and the pods' addresses count only
//! where it does not, as behind a bridge.

use std::net::IpAddr;

use anyhow::Result;
use tracing::debug;
use weir_api::{
    names::IfName,
    record::{NetnsCookie, NetnsRef},
};
use weir_net::{
    address,
    link::{self, IfIndex},
    netlink::Netlink,
    netns::Netns,
    peer::{self, HostEnd},
};
use weir_wiring::presence;

/// One link in a namespace that no pod has claimed.
#[derive(Debug, Clone)]
pub struct Candidate {
    pub netns: NetnsRef,
    pub name: IfName,
    pub index: IfIndex,
    pub addresses: Vec<IpAddr>,
    /// For a veth that leads to the host.
    pub host_end: Option<IfIndex>,
    /// Whether it is a real NIC, or sits on a link outside the pod.
    pub leads_out: bool,
}

pub struct Search(pub Vec<Candidate>);

impl Search {
    /// Looks in every mounted namespace but those in `skipped`.
    pub fn run(host: &Netlink, mut skipped: Vec<NetnsCookie>) -> Self {
        let mut search = Self(Vec::new());
        for (path, netns, cookie) in presence::open_all(presence::mounted()) {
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
                host_end: match peer::host_end(host, netns, &netlink, &link)? {
                    Some(HostEnd::OnHost(end)) => Some(end.index),
                    _ => None,
                },
                leads_out: link.kind.is_none() || link.peer_netns.is_some(),
            });
        }
        Ok(())
    }

    /// The interface that has `address`, or why none is known to. `route` is the
    /// host's link that leads straight to it.
    pub fn find(&self, address: IpAddr, route: Option<IfIndex>) -> Result<&Candidate, String> {
        if let Some(routed) = self.0.iter().find(|link| route.is_some() && link.host_end == route) {
            return Ok(routed);
        }
        let mut holders: Vec<_> =
            self.0.iter().filter(|link| link.addresses.contains(&address)).collect();
        // A sidecar may copy the address to a link of its own.
        holders.sort_by_key(|link| (link.netns.cookie.0, !link.leads_out, !link.name.is_primary()));
        holders.dedup_by_key(|link| link.netns.cookie);
        let holder = match holders[..] {
            [only] => only,
            [] => {
                return Err(format!(
                    "no namespace in /run/netns or /run/docker/netns has {address}"
                ));
            }
            _ => return Err(format!("{} namespaces have {address}", holders.len())),
        };
        // A limit on a link that leads nowhere would hold nothing.
        let mut ways_out =
            self.0.iter().filter(|link| link.netns == holder.netns && link.host_end.is_some());
        match (ways_out.next(), ways_out.next()) {
            (Some(only), None) if !holder.leads_out => Ok(only),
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
            host_end: host_end.map(IfIndex),
            leads_out: host_end.is_some(),
        }
    }

    #[test]
    fn the_hosts_route_outranks_an_address_that_another_pod_has_taken() {
        let search = Search(vec![link(1, "eth0", Some(11), true), link(2, "eth0", Some(12), true)]);
        assert_eq!(search.find(ADDRESS, Some(IfIndex(12))).unwrap().netns.cookie.0, 2);
        assert_eq!(search.find(ADDRESS, None).unwrap_err(), "2 namespaces have 10.0.0.7");
    }

    #[test]
    fn a_link_that_leads_nowhere_is_not_adopted_for_its_name_and_address() {
        let search = Search(vec![link(1, "eth0", None, true), link(1, "real", Some(11), false)]);
        assert_eq!(search.find(ADDRESS, None).unwrap().name.as_str(), "real");
    }
}
