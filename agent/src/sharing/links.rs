//! From what the node config says of a shared link to the host's links, and their capacity.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use weir_api::{
    names::UplinkName,
    rate::{Direction, PerDirection, Rate},
    text::Quoted,
};
use weir_dataplane::sharing::MAX_POOL_LINKS;
use weir_net::{
    link::{self, IfIndex, Link},
    route,
    sysfs::Sysfs,
};
use weir_policy::sharing::{Capacities, NodeLink, SharedLinks};
use weir_wiring::endpoint::{Endpoint, Host};

/// How long a bridge's ports are taken to stay as they are. Listing them lists every pod's link.
const BRIDGE_MEMORY: Duration = Duration::from_secs(30);

/// All that the links' pools depend on, beside the links themselves.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct LinkSpecs {
    pub shared: SharedLinks,
    /// Every uplink that runs, shared or not.
    pub uplinks: BTreeMap<UplinkName, UplinkLinks>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct UplinkLinks {
    pub all: Vec<IfIndex>,
    /// Of the active one.
    pub speed: Option<Rate>,
}

/// The node's link or an uplink, as it was found.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SharedLink {
    pub name: String,
    /// The node's link itself.
    pub device: Option<IfIndex>,
    /// The links on which its load is measured.
    pub metered: Vec<IfIndex>,
    pub speed: Option<Rate>,
    pub capacities: PerDirection<Option<Rate>>,
}

impl SharedLink {
    /// Works out the capacities. One that cannot be had stays as it was `before`. `key` is the
    /// link's place in the node config.
    pub fn set_capacities(
        &mut self,
        key: &str,
        wanted: Capacities,
        before: PerDirection<Option<Rate>>,
        problems: &mut Vec<String>,
    ) {
        for direction in Direction::BOTH {
            let Some(wanted) = wanted[direction] else { continue };
            let found = wanted.resolve(self.speed);
            self.capacities[direction] = found.or(before[direction]);
            if found.is_none() {
                let outcome = match before[direction] {
                    Some(rate) => format!("{rate} stays in force"),
                    None => "it is not shared".to_owned(),
                };
                problems.push(format!(
                    "{key}.{direction} is auto, but {} reports no speed, so {outcome}; give a rate \
                     such as 9.5G",
                    self.name
                ));
            }
        }
    }
}

/// The host's bridges, each with those of its ports that lead off the node.
#[derive(Default)]
pub struct Bridges(Option<(Instant, BTreeMap<IfIndex, Vec<Link>>)>);

impl Bridges {
    fn outer_ports(&mut self, host: &Host, bridge: IfIndex) -> Result<&[Link]> {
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

    /// Whether nothing but pods is on the bridge.
    pub fn has_only_pods(
        &mut self,
        host: &Host,
        bridge: IfIndex,
        node: &SharedLink,
    ) -> Result<bool> {
        let mut is_shared = node.device == Some(bridge);
        for index in &node.metered {
            let link = link::by_index(&host.netlink, *index)?;
            is_shared |= link.is_some_and(|link| link.controller == Some(bridge));
        }
        Ok(!is_shared && self.outer_ports(host, bridge)?.is_empty())
    }

    /// Whether the interface's traffic leaves the node by its link.
    pub fn leads_to(
        &mut self,
        node: &SharedLink,
        endpoint: &Endpoint<'_>,
        is_primary: bool,
    ) -> Result<bool> {
        let is_ours = |index| node.device == Some(index) || node.metered.contains(&index);
        let host = endpoint.host;
        if let Some(end) = endpoint.host_end() {
            let Some(bridge) = end.link.controller.filter(|_| !is_primary) else {
                return Ok(end.is_on_host);
            };
            let ports = self.outer_ports(host, bridge)?;
            return Ok(end.is_on_host
                && (ports.is_empty() || ports.iter().any(|port| is_ours(port.index))));
        }
        // A macvlan, an ipvlan or a VLAN, on the link or on a VLAN of it.
        let link = &endpoint.link;
        let Some(parent) = link.peer.filter(|_| link.peer_netns.is_some() && !link.is_pair())
        else {
            return Ok(false);
        };
        let beneath = link::by_index(&host.netlink, parent)?.and_then(|link| link.parent());
        Ok(is_ours(parent) || beneath.is_some_and(is_ours))
    }

    /// The node's link, with no capacity yet.
    pub fn find_node_link(&mut self, host: &Host, spec: &NodeLink) -> Result<SharedLink> {
        let device = match &spec.device {
            Some(name) => (link::by_name(&host.netlink, name).ok().flatten())
                .with_context(|| format!("link.device: this node has no link {}", Quoted(name)))?,
            None => (route::default_link(&host.netlink))
                .and_then(|index| link::by_index(&host.netlink, index).ok()?)
                .context("link.device is not set, and this node has no default route")?,
        };
        // What a bridge forwards passes none of its own hooks.
        let metered = match device.is_kind("bridge") {
            true => self.outer_ports(host, device.index)?.to_vec(),
            false => vec![device.clone()],
        };
        ensure!(
            (1..=MAX_POOL_LINKS).contains(&metered.len()),
            "{} is a bridge with {} ports that lead off the node; name one in link.device",
            device.name,
            metered.len()
        );
        let sysfs = Sysfs::mount(&host.netns)?;
        let speed = |link: &Link| sysfs.link(&link.name).ok()?.speed()?.rate();
        Ok(SharedLink {
            speed: metered.iter().filter_map(speed).max(),
            metered: metered.iter().map(|link| link.index).collect(),
            device: Some(device.index),
            name: device.name,
            capacities: PerDirection::default(),
        })
    }
}
