//! The uplinks that the node should have. Pure: it touches no link.

use std::collections::BTreeMap;

use weir_api::{
    annotations::Annotations, bond::BondOptions, names::UplinkName, node_config::NodeConfig,
};

use super::resolve;

/// What one uplink should be.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Wish {
    /// With an error, it keeps the links that it has.
    pub(super) selectors: Result<Vec<String>, String>,
    pub(super) options: Option<BondOptions>,
    pub(super) probe_vlan: u16,
}

pub type Wishes = BTreeMap<UplinkName, Wish>;

/// The uplinks of the node config, and those that pods are `using` without it.
pub fn wishes<'a>(
    config: &NodeConfig,
    node: &Annotations,
    using: impl Iterator<Item = &'a UplinkName>,
) -> Wishes {
    let mut wishes = Wishes::new();
    for (name, uplink) in &config.uplinks {
        let wish = Wish {
            selectors: resolve::selectors(name, uplink, node),
            options: Some(uplink.options.clone()),
            probe_vlan: uplink.vlans.iter().flatten().next().copied().unwrap_or(0),
        };
        wishes.insert(name.clone(), wish);
    }
    for name in using {
        if !wishes.contains_key(name) {
            let gone = "it has left the node config, and keeps its links until its pods end";
            let wish = Wish { selectors: Err(gone.to_owned()), options: None, probe_vlan: 0 };
            wishes.insert(name.clone(), wish);
        }
    }
    wishes
}
