//! The node config. Every key is optional, and unknown keys are an error.

use std::collections::BTreeMap;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub use crate::networks::{NetworkConfig, UplinkConfig};
use crate::{
    any_case,
    bond::VlanId,
    names::{NetworkName, UplinkName},
    networks,
    peer_groups::PeerGroups,
    rate::{PerDirection, Rate},
    record::MAX_UNSHAPED_SUBNETS,
    sharing::LinkConfig,
    store::Versioned,
    text::Quoted,
};

pub const VERSION: u32 = 1;
/// The largest node config. A ConfigMap holds no more.
pub const MAX_BYTES: usize = 1 << 20;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct NodeConfig {
    pub version: u32,
    pub mode: Mode,
    /// False where the primary CNI enforces `kubernetes.io/*` itself.
    pub standard_annotations: bool,
    /// Whether an ingress limit slows TCP by its receive window, and not by loss.
    pub steer_windows: bool,
    #[serde(deserialize_with = "any_case::read")]
    pub limits: NodeLimits,
    /// Without it, the node's link is not shared.
    #[serde(deserialize_with = "any_case::read_optional", skip_serializing_if = "Option::is_none")]
    pub link: Option<LinkConfig>,
    pub unshaped_subnets: Vec<IpNet>,
    #[serde(skip_serializing_if = "PeerGroups::is_empty")]
    pub peer_groups: PeerGroups,
    #[serde(deserialize_with = "networks::read_uplinks")]
    pub uplinks: BTreeMap<UplinkName, UplinkConfig>,
    #[serde(deserialize_with = "networks::read_networks")]
    pub networks: BTreeMap<NetworkName, NetworkConfig>,
}

impl Default for NodeConfig {
    fn default() -> Self {
        Self {
            version: VERSION,
            mode: Mode::default(),
            standard_annotations: true,
            steer_windows: true,
            limits: NodeLimits::default(),
            link: None,
            unshaped_subnets: Vec::new(),
            peer_groups: PeerGroups::default(),
            uplinks: BTreeMap::new(),
            networks: BTreeMap::new(),
        }
    }
}

impl NodeConfig {
    /// Reads and validates YAML or JSON. Text with no keys gives the defaults.
    #[cfg(feature = "yaml")]
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.len() > MAX_BYTES {
            return Err(format!("it has {} bytes; the most is {MAX_BYTES}", text.len()));
        }
        let config: Self = crate::yaml::read(text)?;
        config.validate().map(|()| config)
    }

    /// Checks what the types cannot. The message names the key.
    pub fn validate(&self) -> Result<(), String> {
        if self.version != VERSION {
            return Err(format!(
                "version: {} is unknown; this release reads {VERSION}",
                self.version
            ));
        }
        let subnets = self.unshaped_subnets().count();
        if subnets > MAX_UNSHAPED_SUBNETS {
            return Err(format!(
                "unshapedSubnets: {subnets} subnets; the most is {MAX_UNSHAPED_SUBNETS}"
            ));
        }
        self.peer_groups.validate()?;
        self.networks.iter().try_for_each(|(name, network)| {
            let uplink = self.uplink(&network.uplink);
            (uplink.and_then(|uplink| uplink.allows_vlan(&network.uplink, network.vlan)))
                .map_err(|problem| format!("networks.{name}: {problem}"))
        })
    }

    pub fn uplink(&self, name: &UplinkName) -> Result<&UplinkConfig, String> {
        self.uplinks.get(name).ok_or_else(|| {
            let known = networks::listed(self.uplinks.keys());
            format!("uplink: \"{name}\" is not in this node's config, which has {known}")
        })
    }

    /// The uplink, if pods of `namespace` may use it on `vlan`.
    pub fn uplink_for(
        &self,
        name: &UplinkName,
        namespace: &str,
        vlan: Option<VlanId>,
    ) -> Result<&UplinkConfig, String> {
        let uplink = self.uplink(name)?;
        if !uplink.namespaces.allow(namespace) {
            return Err(format!(
                "uplink: the namespace {} may not use \"{name}\"; see uplinks.{name}.namespaces",
                Quoted(namespace)
            ));
        }
        uplink.allows_vlan(name, vlan).map(|()| uplink)
    }

    /// The exempt peers, from both places where the key is accepted.
    pub fn unshaped_subnets(&self) -> impl Iterator<Item = &IpNet> {
        self.unshaped_subnets.iter().chain(&self.limits.unshaped_subnets)
    }
}

/// The text of the last node config that the agent accepted.
#[derive(Debug, Serialize, Deserialize)]
pub struct LastGood {
    pub text: String,
}

impl Versioned for LastGood {
    const VERSION: u32 = 1;
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct NodeLimits {
    #[serde(deserialize_with = "any_case::read")]
    pub default: PerDirection<Option<Rate>>,
    #[serde(deserialize_with = "any_case::read")]
    pub max: PerDirection<Option<Rate>>,
    /// The budget of all of a namespace's pods on this node together.
    #[serde(deserialize_with = "any_case::read")]
    pub per_namespace: PerDirection<Option<Rate>>,
    /// Namespaces that `default`, `max` and `per_namespace` leave alone.
    pub exclude_namespaces: Vec<String>,
    pub unshaped_subnets: Vec<IpNet>,
}

#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
)]
#[serde(rename_all = "lowercase", try_from = "String")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[strum(parse_err_ty = String, parse_err_fn = not_a_mode)]
pub enum Mode {
    #[default]
    Enforce,
    /// Count, and enforce nothing.
    Observe,
}

fn not_a_mode(text: &str) -> String {
    format!("{} is not a mode; use enforce or observe", Quoted(text))
}

impl TryFrom<String> for Mode {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
