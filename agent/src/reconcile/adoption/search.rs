//! Finding a pod's network namespace by its address, which works with every
//! runtime and needs no access to the runtime's socket.

use std::{fs, net::IpAddr, path::PathBuf};

use anyhow::Result;
use tracing::debug;
use weir_api::{names::IfName, record::NetnsRef};
use weir_net::netns::Netns;

/// Where containerd, CRI-O and Docker mount them. `/var/run` is mostly `/run`.
const FOLDERS: [&str; 4] =
    ["/run/netns", "/var/run/netns", "/run/docker/netns", "/var/run/docker/netns"];

/// The addresses in every namespace that no pod has claimed.
pub struct Search(Vec<(IpAddr, NetnsRef, IfName)>);

impl Search {
    pub fn run(host: &Netns, claimed: Vec<&NetnsRef>) -> Self {
        let mut skipped: Vec<_> =
            claimed.iter().map(|netns| netns.cookie).chain(host.cookie().ok()).collect();
        let mut search = Self(Vec::new());
        let entries = FOLDERS.iter().flat_map(fs::read_dir).flatten().flatten();
        for path in entries.map(|entry| entry.path()) {
            let mut visit = |path: PathBuf| {
                let netns = Netns::open(&path)?;
                let cookie = netns.cookie()?;
                if skipped.contains(&cookie) {
                    return Ok(());
                }
                skipped.push(cookie);
                search.add(&netns, &NetnsRef { path, cookie })
            };
            // Namespaces come and go, and leave plain files behind.
            visit(path).unwrap_or_else(|error| debug!("{error:#}"));
        }
        search
    }

    fn add(&mut self, netns: &Netns, reference: &NetnsRef) -> Result<()> {
        let netlink = netns.netlink()?;
        let links = netlink.links()?;
        for address in netlink.addresses()? {
            let link = links.iter().find(|link| link.index == address.link && link.name != "lo");
            if let Some(name) = link.and_then(|link| link.name.parse().ok()) {
                self.0.push((address.net.addr(), reference.clone(), name));
            }
        }
        Ok(())
    }

    /// The one interface with a pod's first address, or why there is none.
    pub fn find(&self, addresses: &[IpAddr]) -> Result<(&NetnsRef, &IfName), String> {
        let wanted = addresses.first().ok_or("it has no address")?;
        let mut found: Vec<_> = (self.0.iter().filter(|(address, ..)| address == wanted))
            .map(|(_, netns, interface)| (netns, interface))
            .collect();
        // A sidecar may copy the address to a link of its own.
        found.sort_by_key(|(netns, interface)| (netns.cookie.0, interface.as_str() != "eth0"));
        found.dedup_by_key(|(netns, _)| netns.cookie);
        match found[..] {
            [only] => Ok(only),
            [] => Err(format!("no namespace in /run/netns or /run/docker/netns has {wanted}")),
            _ => Err(format!("{} namespaces have {wanted}", found.len())),
        }
    }
}
