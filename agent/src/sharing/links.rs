//! From what the node config says of a shared link to the host's links, and their capacity.

use std::collections::BTreeMap;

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

use super::bridges::Bridges;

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
    /// Of the links in use, together.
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

    /// Whether nothing but pods is on the bridge, so that its traffic never takes this link.
    pub fn is_apart_from(
        &self,
        bridges: &mut Bridges,
        host: &Host,
        bridge: IfIndex,
    ) -> Result<bool> {
        let mut is_shared = self.device == Some(bridge);
        for index in &self.metered {
            let link = link::by_index(&host.netlink, *index)?;
            is_shared |= link.is_some_and(|link| link.controller == Some(bridge));
        }
        Ok(!is_shared && bridges.outer_ports(host, bridge)?.is_empty())
    }

    /// Whether the interface's traffic leaves the node by this link.
    pub fn carries(
        &self,
        bridges: &mut Bridges,
        endpoint: &Endpoint<'_>,
        is_primary: bool,
    ) -> Result<bool> {
        let is_ours = |index| self.device == Some(index) || self.metered.contains(&index);
        let host = endpoint.host;
        if let Some(end) = endpoint.host_end() {
            let Some(bridge) = end.link.controller.filter(|_| !is_primary) else {
                return Ok(end.is_on_host);
            };
            let ports = bridges.outer_ports(host, bridge)?;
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
    pub fn of_node(host: &Host, spec: &NodeLink, bridges: &mut Bridges) -> Result<Self> {
        let device = match &spec.device {
            Some(name) => (link::by_name(&host.netlink, name).ok().flatten())
                .with_context(|| format!("link.device: this node has no link {}", Quoted(name)))?,
            None => (route::default_link(&host.netlink))
                .and_then(|index| link::by_index(&host.netlink, index).ok()?)
                .context("link.device is not set, and this node has no default route")?,
        };
        // What a bridge forwards passes none of its own hooks.
        let metered = match device.is_kind("bridge") {
            true => bridges.outer_ports(host, device.index)?.to_vec(),
            false => vec![device.clone()],
        };
        ensure!(
            (1..=MAX_POOL_LINKS).contains(&metered.len()),
            "{} is a bridge with {} ports that lead off the node; name one in link.device",
            device.name,
            metered.len()
        );
        // Only `auto` needs the speed, and it reports that there is none.
        let sysfs = Sysfs::mount(&host.netns).ok();
        let speed = |link: &Link| sysfs.as_ref()?.link(&link.name).ok()?.speed()?.rate();
        Ok(Self {
            speed: metered.iter().filter_map(speed).max(),
            metered: metered.iter().map(|link| link.index).collect(),
            device: Some(device.index),
            name: device.name,
            capacities: PerDirection::default(),
        })
    }
}
