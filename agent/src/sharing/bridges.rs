//! Which ports of the host's bridges lead off the node.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use weir_net::link::{self, IfIndex, Link};
use weir_wiring::endpoint::Host;

/// How long a bridge's ports are taken to stay as they are. Listing them lists every pod's link.
const BRIDGE_MEMORY: Duration = Duration::from_secs(30);

/// The host's bridges, each with those of its ports that lead off the node.
#[derive(Default)]
pub struct Bridges(Option<(Instant, BTreeMap<IfIndex, Vec<Link>>)>);

impl Bridges {
    pub fn outer_ports(&mut self, host: &Host, bridge: IfIndex) -> Result<&[Link]> {
        let is_known = |(read, ports): &(Instant, BTreeMap<_, _>)| {
            read.elapsed() < BRIDGE_MEMORY && ports.contains_key(&bridge)
        };
        if !self.0.as_ref().is_some_and(is_known) {
            let mut ports = BTreeMap::from([(bridge, Vec::new())]);
            for link in link::list(&host.netlink)? {
                let Some(controller) = link.controller else { continue };
                let is_outer = !link.is_pair() && !link.is_kind("tun");
                ports.entry(controller).or_default().extend(is_outer.then_some(link));
            }
            self.0 = Some((Instant::now(), ports));
        }
        Ok(self.0.as_ref().map_or(&[], |(_, ports)| &ports[&bridge]))
    }
}
