//! The node config's `uplinks` and `networks`. They are read as leniently as a
//! CNI config, but an unknown key is an error.

use std::{collections::BTreeMap, fmt, net::IpAddr, str::FromStr};

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::{
    bond::{BondMode, BondOptions, VlanId, XmitHashPolicy},
    bond_keys::{read_links, read_mtu},
    json::{Object, Result, Value},
    names::{IfName, NetworkName, UplinkName},
    rate::PerDirection,
    sharing::Capacity,
    text::Quoted,
};

/// The most uplinks, and the most networks.
pub const MAX_ENTRIES: usize = 4096;
/// The most routes of one network, or policy routes of one interface.
pub const MAX_ROUTES: usize = 256;
const MAX_NAMESPACES: usize = 4096;
/// The kernel's `default`, `main` and `local`.
pub const RESERVED_TABLES: std::ops::RangeInclusive<u32> = 253..=255;

/// Destinations and their gateways.
pub type Routes = BTreeMap<IpNet, IpAddr>;

/// Kubernetes namespaces, where `*` stands for all.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Namespaces(Vec<String>);

impl Namespaces {
    pub fn allow(&self, namespace: &str) -> bool {
        self.0.iter().any(|allowed| allowed == "*" || allowed == namespace)
    }

    fn read(value: &Value<'_>) -> Result<Self> {
        match value.text() {
            Ok(one) => Ok(Self(vec![one])),
            // YAML reads a name of digits as a number.
            Err(_) => Ok(Self(value.items(MAX_NAMESPACES)?.iter().map(Value::scalar).collect())),
        }
    }
}

/// Host links that many pods share.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct UplinkConfig {
    /// Names, altnames, MACs or PCI addresses. Empty where the Node's
    /// annotation is to supply them.
    pub links: Vec<String>,
    pub namespaces: Namespaces,
    /// The VLANs that may be used, with 0 for untagged. All if absent.
    pub vlans: Option<Vec<u16>>,
    /// The most that pods get. By default, the smallest of the links'.
    pub mtu: Option<u32>,
    /// How much of it its pods share. A direction without one is not shared.
    #[serde(flatten)]
    pub capacities: PerDirection<Option<Capacity>>,
    #[serde(flatten)]
    pub options: BondOptions,
}

impl UplinkConfig {
    fn read(object: &Object<'_>) -> Result<Self> {
        let keys = ["links", "namespaces", "vlans", "mtu", "mode", "miimon", "ingress", "egress"];
        object.only(&[&keys, &["xmitHashPolicy"], BondOptions::KEYS])?;
        let mode = object.read("mode", |value| value.choice(&BondMode::NAMES))?.unwrap_or_default();
        let policy = object.read("xmitHashPolicy", |value| value.choice(&XmitHashPolicy::NAMES))?;
        let xmit_hash_policy = (mode == BondMode::BalanceXor).then(|| policy.unwrap_or_default());
        object.read("miimon", |value| value.number(0..=u32::MAX))?;
        let link = |name: &str| match name.len() {
            1..=127 => Ok(name.to_owned()),
            _ => Err(format!("{} is not a name, altname, MAC or PCI address", Quoted(name))),
        };
        let vlans = |value: &Value<'_>| {
            value.items(4095)?.iter().map(|id| id.number(0..=4094)).collect::<Result<_>>()
        };
        Ok(Self {
            capacities: PerDirection {
                ingress: object.read("ingress", Value::parse_scalar)?,
                egress: object.read("egress", Value::parse_scalar)?,
            },
            links: read_links(object, link)?,
            namespaces: (object.read("namespaces", Namespaces::read)?)
                .unwrap_or_else(|| Namespaces(vec!["*".to_owned()])),
            vlans: object.read("vlans", vlans)?,
            mtu: read_mtu(object)?,
            options: BondOptions { mode, xmit_hash_policy, ..BondOptions::read(object)? },
        })
    }

    pub(crate) fn allows_vlan(
        &self,
        name: &UplinkName,
        vlan: Option<VlanId>,
    ) -> std::result::Result<(), String> {
        let id = vlan.map_or(0, VlanId::get);
        match &self.vlans {
            Some(vlans) if !vlans.contains(&id) => Err(format!(
                "vlan: {id}{} is not allowed on the uplink \"{name}\", whose vlans are {}",
                if id == 0 { " (untagged)" } else { "" },
                listed(vlans)
            )),
            _ => Ok(()),
        }
    }
}

/// A network that pods join with `weir/interfaces`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NetworkConfig {
    pub namespaces: Namespaces,
    pub container_prefix: String,
    pub uplink: UplinkName,
    pub vlan: Option<VlanId>,
    pub mtu: Option<u32>,
    /// Handed to the IPAM plugin untouched.
    pub ipam: Option<serde_json::Value>,
    pub routes: Routes,
    /// Takes the pod's `policyRoutes`.
    pub route_table: Option<u32>,
}

impl NetworkConfig {
    fn read(object: &Object<'_>) -> Result<Self> {
        object.only(&[
            &["namespaces", "containerPrefix", "uplink", "vlan", "mtu"],
            &["ipam", "routes", "routeTable"],
        ])?;
        let prefix = |value: &Value<'_>| match value.text()? {
            prefix if !prefix.is_empty() && format!("{prefix}1").parse::<IfName>().is_ok() => {
                Ok(prefix)
            }
            _ => Err(value.is_not("1 to 14 bytes without '/', ':', '%' or white space")),
        };
        let table = |value: &Value<'_>| match value.number(1..=i32::MAX as u32)? {
            table if RESERVED_TABLES.contains(&table) => {
                Err(value.is_not("free: 253 to 255 are the kernel's"))
            }
            table => Ok(table),
        };
        let ipam = |value: &Value<'_>| {
            value.object()?.required("type")?.text()?;
            serde_json::from_str(value.raw().get()).map_err(|error| value.error(error))
        };
        Ok(Self {
            namespaces: Namespaces::read(&object.required("namespaces")?)?,
            container_prefix: object.read("containerPrefix", prefix)?.unwrap_or("eth".to_owned()),
            uplink: object.required("uplink")?.parse()?,
            vlan: object.read("vlan", VlanId::read)?.flatten(),
            mtu: read_mtu(object)?,
            ipam: object.read("ipam", ipam)?,
            routes: object.read("routes", read_routes)?.unwrap_or_default(),
            route_table: object.read("routeTable", table)?,
        })
    }
}

pub(crate) fn read_routes(value: &Value<'_>) -> Result<Routes> {
    let mut routes = Routes::new();
    for (key, gateway) in value.object()?.iter() {
        let destination: IpNet = key.trim().parse().map_err(|_| {
            value.error(format_args!("{} is not a subnet such as 10.0.0.0/8", Quoted(key)))
        })?;
        let ip: IpAddr = gateway.parse_as("a gateway's IP address")?;
        if ip.is_ipv4() != destination.addr().is_ipv4() {
            return Err(gateway.is_not("of its destination's IP family"));
        }
        if routes.insert(destination.trunc(), ip).is_some_and(|other| other != ip) {
            return Err(value.error(format_args!("{} has two gateways", destination.trunc())));
        }
        if routes.len() > MAX_ROUTES {
            return Err(value.error(format_args!("more than {MAX_ROUTES} routes")));
        }
    }
    Ok(routes)
}

/// The first few of a list, for an error message.
pub(crate) fn listed(items: impl IntoIterator<Item: fmt::Display>) -> String {
    let mut names: Vec<_> = items.into_iter().take(11).map(|item| item.to_string()).collect();
    if let Some(eleventh) = names.get_mut(10) {
        "...".clone_into(eleventh);
    }
    if names.is_empty() { "none".to_owned() } else { names.join(", ") }
}

fn read_map<'de, D: Deserializer<'de>, K: FromStr<Err: fmt::Display> + Ord, V>(
    key: &str,
    deserializer: D,
    read: fn(&Object<'_>) -> Result<V>,
) -> std::result::Result<BTreeMap<K, V>, D::Error> {
    let entries = Option::<BTreeMap<String, serde_json::Value>>::deserialize(deserializer)?;
    let entries = entries.unwrap_or_default();
    if entries.len() > MAX_ENTRIES {
        let count = entries.len();
        return Err(de::Error::custom(format!(
            "{key}: {count} entries; the most is {MAX_ENTRIES}"
        )));
    }
    let entry = |(name, value): (String, serde_json::Value)| {
        let parsed = name.parse().map_err(|error| crate::json::Error(format!("{key}: {error}")))?;
        let text = if value.is_null() { "{}".to_owned() } else { value.to_string() };
        Ok((parsed, read(&Value::document(&format!("{key}.{name}"), &text)?.object()?)?))
    };
    entries.into_iter().map(entry).collect::<Result<_>>().map_err(de::Error::custom)
}

pub(crate) fn read_uplinks<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> std::result::Result<BTreeMap<UplinkName, UplinkConfig>, D::Error> {
    read_map("uplinks", deserializer, UplinkConfig::read)
}

pub(crate) fn read_networks<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> std::result::Result<BTreeMap<NetworkName, NetworkConfig>, D::Error> {
    read_map("networks", deserializer, NetworkConfig::read)
}
