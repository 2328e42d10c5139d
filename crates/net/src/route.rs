//! Routes, each bound to a link, and the rules that pick their tables.

use std::net::IpAddr;

use ipnet::IpNet;
use nix::errno::Errno;
use rtnetlink::{
    packet_core::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_EXCL},
    packet_route::{
        AddressFamily, RouteNetlinkMessage,
        route::{RouteAttribute, RouteMessage, RouteMetric, RouteProtocol, RouteScope, RouteType},
        rule::{RuleAction, RuleAttribute, RuleMessage},
    },
};

use crate::{
    Result,
    address::family,
    error::unless,
    link::{IfIndex, Link},
    netlink::{self, Netlink},
};

/// Just before the main table's rule.
const RULE_PRIORITY: u32 = 32000;

/// A route, with the fields that a CNI result can give it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Route {
    pub destination: IpNet,
    pub gateway: Option<IpAddr>,
    pub source: Option<IpAddr>,
    pub table: Option<u32>,
    pub priority: Option<u32>,
    pub scope: Option<u8>,
    pub mtu: Option<u32>,
    pub advmss: Option<u32>,
}

impl Route {
    pub fn to(destination: impl Into<IpNet>) -> Self {
        Self { destination: destination.into(), ..Self::default() }
    }

    fn message(&self, link: &Link) -> RouteMessage {
        let mut message = RouteMessage::default();
        message.header.address_family = family(self.destination.addr());
        message.header.destination_prefix_length = self.destination.prefix_len();
        message.header.protocol = RouteProtocol::Boot;
        message.header.kind = RouteType::Unicast;
        message.header.scope = match (self.scope, self.gateway) {
            (Some(scope), _) => scope.into(),
            (None, Some(_)) => RouteScope::Universe,
            (None, None) => RouteScope::Link,
        };
        let metrics = [self.mtu.map(RouteMetric::Mtu), self.advmss.map(RouteMetric::Advmss)];
        let metrics: Vec<_> = metrics.into_iter().flatten().collect();
        let attributes = [
            Some(RouteAttribute::Destination(self.destination.network().into())),
            Some(RouteAttribute::Oif(link.index.0)),
            self.gateway.map(|gateway| RouteAttribute::Gateway(gateway.into())),
            self.source.map(|source| RouteAttribute::PrefSource(source.into())),
            self.table.map(RouteAttribute::Table),
            self.priority.map(RouteAttribute::Priority),
            (!metrics.is_empty()).then_some(RouteAttribute::Metrics(metrics)),
        ];
        message.attributes.extend(attributes.into_iter().flatten());
        message
    }
}

fn rule_message(family: AddressFamily, table: u32) -> RuleMessage {
    let mut message = RuleMessage::default();
    message.header.family = family;
    message.header.action = RuleAction::ToTable;
    message.attributes = vec![RuleAttribute::Table(table), RuleAttribute::Priority(RULE_PRIORITY)];
    message
}

/// The link by which this namespace reaches `address`, and whether a gateway is in between.
fn look_up(netlink: &Netlink, address: IpAddr) -> Option<(IfIndex, bool)> {
    const RTA_VIA: u16 = 18;
    let mut message = RouteMessage::default();
    message.header.address_family = family(address);
    message.header.destination_prefix_length = IpNet::from(address).prefix_len();
    message.attributes.push(RouteAttribute::Destination(address.into()));
    let bodies = netlink.request("find a route", RouteNetlinkMessage::GetRoute(message), 0).ok()?;
    let (mut link, mut has_gateway) = (None, false);
    for (kind, value) in bodies.first()?.attributes(12) {
        match kind {
            libc::RTA_GATEWAY | RTA_VIA => has_gateway = true,
            libc::RTA_OIF => link = netlink::number(value).map(IfIndex),
            _ => {}
        }
    }
    Some((link?, has_gateway))
}

/// The link by which this namespace reaches `address` with no gateway.
pub fn direct_link(netlink: &Netlink, address: IpAddr) -> Option<IfIndex> {
    look_up(netlink, address).filter(|(_, has_gateway)| !has_gateway).map(|(link, _)| link)
}

/// The link of the default route, for IPv4 or else IPv6. It asks for the way to an address
/// that is reserved for documentation, since listing a full routing table takes seconds.
pub fn default_link(netlink: &Netlink) -> Option<IfIndex> {
    let reserved = [IpAddr::from([203, 0, 113, 255]), [0x3fff, 0xfff, 0, 0, 0, 0, 0, 1].into()];
    reserved.into_iter().find_map(|address| Some(look_up(netlink, address)?.0))
}

/// Goes behind any other route to its destination, so that a second
/// interface may bring a default route too.
pub fn add(netlink: &Netlink, link: &Link, route: &Route) -> Result<()> {
    let via = route.gateway.map(|gateway| format!(" via {gateway}")).unwrap_or_default();
    let action = format_args!("add the route to {}{via} on {}", route.destination, link.name);
    let message = RouteNetlinkMessage::NewRoute(route.message(link));
    // When appending, only the very same route gives EEXIST.
    unless(&[Errno::EEXIST], netlink.request(action, message, NLM_F_CREATE | NLM_F_APPEND))
}

/// Has `table` route the traffic from `source`.
pub fn add_rule(netlink: &Netlink, source: IpAddr, table: u32) -> Result<()> {
    let mut message = rule_message(family(source), table);
    message.header.src_len = IpNet::from(source).prefix_len();
    message.attributes.push(RuleAttribute::Source(source));
    let action = format_args!("add the rule from {source} to table {table}");
    let message = RouteNetlinkMessage::NewRule(message);
    unless(&[Errno::EEXIST], netlink.request(action, message, NLM_F_CREATE | NLM_F_EXCL))
}

/// Deletes every rule that [`add_rule`] made for `table`.
pub fn delete_rules(netlink: &Netlink, table: u32) -> Result<()> {
    let none_left = [Errno::ENOENT, Errno::EAFNOSUPPORT, Errno::EOPNOTSUPP];
    [AddressFamily::Inet, AddressFamily::Inet6].into_iter().try_for_each(|family| {
        loop {
            let message = RouteNetlinkMessage::DelRule(rule_message(family, table));
            match netlink.request(format_args!("delete a rule to table {table}"), message, 0) {
                Ok(_) => {}
                Err(error) if none_left.iter().any(|errno| error.is(*errno)) => return Ok(()),
                Err(error) => return Err(error),
            }
        }
    })
}
