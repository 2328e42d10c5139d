//! The uplinks that the node should have.

use std::collections::BTreeMap;

use weir_api::{
    annotations::{Annotations, DRAINED_LINKS, UPLINK_PREFIX},
    bond::{BondOptions, MAX_MEMBERS},
    names::UplinkName,
    networks::UplinkConfig,
    node_config::NodeConfig,
};

/// The most links that the Node's annotation drains.
pub const MAX_DRAINED_LINKS: usize = 256;

/// What one uplink should be.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct UplinkSpec {
    /// With an error, it keeps the links that it has.
    pub selectors: Result<Vec<String>, String>,
    pub options: Option<BondOptions>,
    pub probe_vlan: u16,
    /// The most that a pod may set.
    pub mtu: Option<u32>,
}

pub type UplinkSpecs = BTreeMap<UplinkName, UplinkSpec>;

/// The uplinks of the node config, and those that pods are `using` without it.
pub fn desired_uplinks<'a>(
    config: &NodeConfig,
    node: &Annotations,
    using: impl Iterator<Item = &'a UplinkName>,
) -> UplinkSpecs {
    let mut uplinks = UplinkSpecs::new();
    for (name, uplink) in &config.uplinks {
        let desired = UplinkSpec {
            selectors: selectors(name, uplink, node),
            options: Some(uplink.options.clone()),
            probe_vlan: uplink.vlans.iter().flatten().next().copied().unwrap_or(0),
            mtu: uplink.mtu,
        };
        uplinks.insert(name.clone(), desired);
    }
    for name in using {
        if !uplinks.contains_key(name) {
            let gone = "it has left the node config, and keeps its links until its pods end";
            let desired = UplinkSpec {
                selectors: Err(gone.to_owned()),
                options: None,
                probe_vlan: 0,
                mtu: None,
            };
            uplinks.insert(name.clone(), desired);
        }
    }
    uplinks
}

/// The names, altnames, MACs and PCI addresses in the Node's annotation: at most one more than
/// [`MAX_DRAINED_LINKS`].
pub fn drained_links(node: &Annotations) -> Vec<String> {
    let list = node.get(DRAINED_LINKS).map_or("", String::as_str);
    let items = list.split(|it: char| it == ',' || it.is_whitespace()).filter(|it| !it.is_empty());
    items.take(MAX_DRAINED_LINKS + 1).map(str::to_owned).collect()
}

/// The Node's annotation, or else the config's list.
fn selectors(
    name: &UplinkName,
    config: &UplinkConfig,
    node: &Annotations,
) -> Result<Vec<String>, String> {
    let key = format!("{UPLINK_PREFIX}{name}");
    let annotated = node.get(&key).map(|list| {
        let items = list.split(',').map(str::trim).filter(|item| !item.is_empty());
        items.take(MAX_MEMBERS + 1).map(str::to_owned).collect::<Vec<_>>()
    });
    match annotated.filter(|items| !items.is_empty()).unwrap_or_else(|| config.links.clone()) {
        items if items.is_empty() => {
            Err(format!("it has no links in the node config, and the Node has no annotation {key}"))
        }
        items if items.len() > MAX_MEMBERS => {
            Err(format!("the Node's annotation {key} names more than {MAX_MEMBERS} links"))
        }
        items => Ok(items),
    }
}
