//! The `weir/interfaces` annotation: from its text and the node config to the
//! interfaces that ADD is to make.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    annotations::INTERFACES,
    bond::VlanId,
    json::{Result, Value},
    names::{IfName, NetworkName, UplinkName},
    networks::{NetworkConfig, RESERVED_TABLES, Routes, read_routes},
    node_config::NodeConfig,
    rate::{PerDirection, Rate},
    text::Quoted,
};

/// The most entries in the annotation.
pub const MAX_INTERFACES: usize = 32;
/// The most bytes in the annotation.
pub const MAX_BYTES: usize = 64 << 10;
/// The most `ips` in one entry.
pub const MAX_IPS: usize = 16;

const BANDWIDTH: PerDirection<&str> =
    PerDirection { ingress: "ingressBandwidth", egress: "egressBandwidth" };

/// One entry, allowed and resolved.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ExtraInterface {
    pub name: IfName,
    pub network: NetworkName,
    pub uplink: UplinkName,
    pub vlan: Option<VlanId>,
    pub mtu: Option<u32>,
    pub ipam: Option<serde_json::Value>,
    /// Each with a prefix length if there is no `ipam`.
    pub ips: Vec<WantedIp>,
    pub routes: Routes,
    pub policy: Option<Policy>,
    pub bandwidth: PerDirection<Option<Rate>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum WantedIp {
    Bare(IpAddr),
    WithPrefix(IpNet),
}

impl WantedIp {
    pub fn addr(self) -> IpAddr {
        match self {
            Self::Bare(ip) => ip,
            Self::WithPrefix(net) => net.addr(),
        }
    }
}

/// Routes for the traffic from one interface's addresses.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    pub table: u32,
    pub routes: Routes,
}

/// The interfaces that a pod of `namespace` asks for, if it may have them all.
pub fn plan(annotation: &str, namespace: &str, config: &NodeConfig) -> Result<Vec<ExtraInterface>> {
    if annotation.len() > MAX_BYTES {
        let problem = format!("{INTERFACES}: {} bytes; the most is {MAX_BYTES}", annotation.len());
        return Err(crate::json::Error(problem));
    }
    if annotation.trim().is_empty() {
        return Ok(Vec::new());
    }
    let mut planner = Planner { namespace, config, planned: Vec::new() };
    for entry in Value::document(INTERFACES, annotation)?.items(MAX_INTERFACES)? {
        let interface = planner.entry(&entry)?;
        planner.planned.push(interface);
    }
    Ok(planner.planned)
}

struct Planner<'a> {
    namespace: &'a str,
    config: &'a NodeConfig,
    planned: Vec<ExtraInterface>,
}

impl Planner<'_> {
    fn entry(&self, entry: &Value<'_>) -> Result<ExtraInterface> {
        let object = entry.object()?;
        object.only(&[&["network", "ips", "policyRoutes", BANDWIDTH.ingress, BANDWIDTH.egress]])?;
        let (name, network) = self.network(&object.required("network")?)?;
        let ip = |value: &Value<'_>| match (value.parse_as("an IP address"), &network.ipam) {
            (Ok(ip), Some(_)) => Ok(WantedIp::Bare(ip)),
            _ => value.parse_as("an address with a prefix length").map(WantedIp::WithPrefix),
        };
        let rate = |key| object.read(key, Value::parse_scalar);
        Ok(ExtraInterface {
            name: self.name(network).map_err(|problem| entry.error(problem))?,
            network: name,
            uplink: network.uplink.clone(),
            vlan: network.vlan,
            mtu: network.mtu,
            ipam: network.ipam.clone(),
            ips: object.list("ips", MAX_IPS, ip)?,
            routes: network.routes.clone(),
            policy: object.read("policyRoutes", |value| self.policy(value, network))?.flatten(),
            bandwidth: PerDirection {
                ingress: rate(BANDWIDTH.ingress)?,
                egress: rate(BANDWIDTH.egress)?,
            },
        })
    }

    fn network(&self, value: &Value<'_>) -> Result<(NetworkName, &NetworkConfig)> {
        let name: NetworkName = value.parse()?;
        let network = self.config.networks.get(&name).ok_or_else(|| {
            let open = self.config.networks.iter();
            let open = open.filter(|(_, network)| network.namespaces.allow(self.namespace));
            let open = crate::networks::listed(open.map(|(name, _)| name));
            value.is_not(format_args!("a network of this node; the namespace may use {open}"))
        })?;
        if !network.namespaces.allow(self.namespace) {
            return Err(value.error(format_args!(
                "the namespace {} may not use \"{name}\"; see networks.{name}.namespaces",
                Quoted(self.namespace)
            )));
        }
        (self.config.uplink_for(&network.uplink, self.namespace, network.vlan))
            .map_err(|problem| value.error(problem))?;
        Ok((name, network))
    }

    /// The prefix and the position, where `eth0` has position 0.
    fn name(&self, network: &NetworkConfig) -> std::result::Result<IfName, String> {
        let name = format!("{}{}", network.container_prefix, self.planned.len() + 1);
        let name = name.parse::<IfName>().map_err(|error| format!("containerPrefix: {error}"))?;
        match self.planned.iter().position(|earlier| earlier.name == name) {
            Some(index) => Err(format!("its name, {name}, is also that of entry {index}")),
            None => Ok(name),
        }
    }

    /// Two interfaces with one table would send each other's traffic, so the
    /// second takes the next table that no network has.
    fn policy(&self, value: &Value<'_>, network: &NetworkConfig) -> Result<Option<Policy>> {
        let routes = read_routes(value)?;
        if routes.is_empty() {
            return Ok(None);
        }
        let first =
            network.route_table.ok_or_else(|| value.error("the network has no routeTable"))?;
        let used: BTreeSet<_> =
            self.planned.iter().filter_map(|it| Some(it.policy.as_ref()?.table)).collect();
        let configured: BTreeSet<_> =
            self.config.networks.values().filter_map(|network| network.route_table).collect();
        let is_free = |table: &u32| {
            !used.contains(table)
                && (*table == first || !configured.contains(table))
                && !RESERVED_TABLES.contains(table)
        };
        Ok((first..).find(is_free).map(|table| Policy { table, routes }))
    }
}
