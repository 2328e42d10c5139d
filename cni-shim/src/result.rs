//! CNI results: reading IPAM's, and writing ours in each version's shape.

use std::{net::IpAddr, path::Path};

use ipnet::IpNet;
use serde_json::{Map, Value as Json, json};
use weir_api::json::{Object, Result, Value};
use weir_net::{link::Link, route::Route};
use weir_wiring::addressing::{Addressing, Ip};

use crate::version::Version;

pub const MAX_ADDRESSES: usize = 256;
pub const MAX_ROUTES: usize = 4096;

/// What an IPAM plugin answered.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Allocation {
    pub addressing: Addressing,
    pub dns: Option<Json>,
}

impl Allocation {
    /// Reads any version's shape.
    pub fn parse(text: &str) -> Result<Self> {
        let root = Object::parse(text)?;
        let mut ips = root.list("ips", MAX_ADDRESSES, |ip| parse_ip(&ip.object()?, "address"))?;
        let mut routes = root.list("routes", MAX_ROUTES, parse_route)?;
        for family in ["ip4", "ip6"] {
            if let Some(family) = root.read(family, Value::object)? {
                ips.push(parse_ip(&family, "ip")?);
                routes.extend(family.list("routes", MAX_ROUTES, parse_route)?);
            }
        }
        Ok(Self { addressing: Addressing { ips, routes }, dns: dns(&root) })
    }
}

/// The object's `dns`, unless that is empty.
pub fn dns(object: &Object<'_>) -> Option<Json> {
    let dns: Map<_, _> = serde_json::from_str(object.get("dns")?.raw().get()).ok()?;
    (!dns.is_empty()).then_some(Json::Object(dns))
}

fn gateway(object: &Object<'_>, key: &str, net: IpNet) -> Result<Option<IpAddr>> {
    let Some(value) = object.get(key).filter(|value| !value.scalar().is_empty()) else {
        return Ok(None);
    };
    match value.parse_as::<IpAddr>("an IP address")? {
        ip if ip.is_ipv4() == net.addr().is_ipv4() => Ok(Some(ip)),
        _ => Err(value.is_not(format_args!("of the same IP family as {net}"))),
    }
}

fn parse_ip(object: &Object<'_>, key: &str) -> Result<Ip> {
    let address = object.required(key)?.parse_as("an address with a prefix length")?;
    Ok(Ip { address, gateway: gateway(object, "gateway", address)? })
}

fn parse_route(value: &Value<'_>) -> Result<Route> {
    let object = value.object()?;
    let destination = object.required("dst")?.parse_as("a subnet")?;
    let number = |key| object.read(key, |value| value.number(0..=u32::MAX));
    Ok(Route {
        destination,
        gateway: gateway(&object, "gw", destination)?,
        source: None,
        table: number("table")?,
        priority: number("priority")?,
        scope: object.read("scope", |value| value.number(0..=u8::MAX))?,
        mtu: number("mtu")?,
        advmss: number("advmss")?,
    })
}

/// What ADD made.
#[derive(Debug, Clone)]
pub struct Outcome<'a> {
    pub host_end: Option<Link>,
    pub interface: Link,
    pub sandbox: &'a Path,
    pub allocation: Allocation,
}

impl Outcome<'_> {
    pub fn render(&self, version: Version) -> String {
        let mut result =
            if version < Version::V0_3_0 { self.by_family(version) } else { self.lists(version) };
        result["cniVersion"] = version.as_str().into();
        result["dns"] = self.allocation.dns.clone().unwrap_or_else(|| json!({}));
        without_nulls(result).to_string()
    }

    fn lists(&self, version: Version) -> Json {
        let interface = |link: &Link, sandbox: Option<&Path>| {
            let mtu = (version >= Version::V1_1_0).then_some(link.mtu);
            json!({"name": link.name, "mac": link.mac, "mtu": mtu, "sandbox": sandbox})
        };
        let interfaces: Vec<_> = (self.host_end.iter().map(|link| interface(link, None)))
            .chain([interface(&self.interface, Some(self.sandbox))])
            .collect();
        let ip = |ip: &Ip| {
            let family = if ip.address.addr().is_ipv4() { "4" } else { "6" };
            json!({
                "version": (version < Version::V1_0_0).then_some(family),
                "interface": interfaces.len() - 1,
                "address": ip.address,
                "gateway": ip.gateway,
            })
        };
        let Addressing { ips, routes } = &self.allocation.addressing;
        let ips = list(ips.iter().map(ip));
        let routes = list(routes.iter().map(|route| render_route(route, version)));
        json!({"interfaces": interfaces, "ips": ips, "routes": routes})
    }

    /// Before 0.3.0 a result has at most one address of each family, and no interfaces.
    fn by_family(&self, version: Version) -> Json {
        let Addressing { ips, routes } = &self.allocation.addressing;
        let family = |v4: bool| {
            let ip = ips.iter().find(|ip| ip.address.addr().is_ipv4() == v4)?;
            let routes = routes.iter().filter(|route| route.destination.addr().is_ipv4() == v4);
            let routes = list(routes.map(|route| render_route(route, version)));
            Some(json!({"ip": ip.address, "gateway": ip.gateway, "routes": routes}))
        };
        json!({"ip4": family(true), "ip6": family(false)})
    }
}

fn render_route(route: &Route, version: Version) -> Json {
    let Route { destination, gateway, table, priority, scope, mtu, advmss, .. } = route;
    if version < Version::V1_1_0 {
        return json!({"dst": destination, "gw": gateway});
    }
    json!({
        "dst": destination, "gw": gateway, "mtu": mtu, "advmss": advmss,
        "priority": priority, "table": table, "scope": scope,
    })
}

/// An empty list is left out.
fn list(items: impl Iterator<Item = Json>) -> Option<Vec<Json>> {
    Some(items.collect::<Vec<_>>()).filter(|items| !items.is_empty())
}

fn without_nulls(value: Json) -> Json {
    match value {
        Json::Array(items) => items.into_iter().map(without_nulls).collect(),
        Json::Object(entries) => (entries.into_iter())
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key, without_nulls(value)))
            .collect(),
        other => other,
    }
}
