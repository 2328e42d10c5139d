//! Which links are shared, and on what terms an attachment takes part.

#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, net::IpAddr};

use sha2::{Digest, Sha256};
use weir_api::{
    annotations,
    names::UplinkName,
    node_config::{Mode, NodeConfig},
    pool_status::PoolType,
    rate::{Direction, PerDirection, Rate},
    record::Record,
    sharing::{Capacity, Class, GUARANTEE_RESOURCES, Guarantee, LinkConfig, ShareTerms},
};
use weir_dataplane::sharing::{PoolId, PoolKind};

use crate::{cluster::Cluster, limits, selection::Selected};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum PoolName {
    /// The node's own link, whatever device that is.
    Node,
    Uplink(UplinkName),
    Namespace(String),
}

impl PoolName {
    pub const fn r#type(&self) -> PoolType {
        match self {
            Self::Node => PoolType::Link,
            Self::Uplink(_) => PoolType::Uplink,
            Self::Namespace(_) => PoolType::Namespace,
        }
    }

    /// Its key in the pinned maps, which later releases must find again.
    pub fn id(&self, direction: Direction) -> PoolId {
        let name = match self {
            Self::Node => "",
            Self::Uplink(name) => name.as_str(),
            Self::Namespace(name) => name,
        };
        let digest = Sha256::digest(format!("{}/{direction}/{name}", self.r#type()));
        PoolId(u64::from_be_bytes(std::array::from_fn(|index| digest[index])))
    }
}

/// The pools that an attachment is in. The default is none.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Pooling {
    pub link: Option<PoolName>,
    /// By [`PoolKind`].
    pub capacities: PerDirection<[Option<Rate>; 2]>,
}

impl Pooling {
    /// The pool of this kind that an attachment of `namespace` would be in.
    pub fn name(&self, kind: PoolKind, namespace: &str) -> Option<PoolName> {
        match kind {
            PoolKind::Link => self.link.clone(),
            PoolKind::Budget => Some(PoolName::Namespace(namespace.to_owned())),
        }
    }

    pub fn has(&self, direction: Direction, kind: PoolKind) -> bool {
        self.capacities[direction][kind as usize].is_some()
    }

    /// The most that the direction can get of its pools, if it is in any.
    pub fn least_capacity(&self, direction: Direction) -> Option<Rate> {
        self.capacities[direction].into_iter().flatten().min()
    }
}

pub type Capacities = PerDirection<Option<Capacity>>;

/// The links that the node should share. Each has a capacity in some direction.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SharedLinks {
    pub node: Option<NodeLink>,
    pub uplinks: BTreeMap<UplinkName, Capacities>,
    /// What is wrong with the Node's annotations.
    pub invalid: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeLink {
    /// `None` for the default route's.
    pub device: Option<String>,
    pub capacities: Capacities,
}

pub fn shared_links(config: &NodeConfig, cluster: &Cluster) -> SharedLinks {
    let mut links = SharedLinks::default();
    let capacities = PerDirection::from_fn(|direction| {
        let key = annotations::LINK_BANDWIDTH[direction];
        let annotated = cluster.of_node().read(key, &mut links.invalid);
        if annotated.is_some() && config.link.is_none() {
            links.invalid.push(format!("the node's {key} needs the key link in the node config"));
        }
        annotated.or(config.link.as_ref()?.capacity(direction))
    });
    if limits::mode(config, cluster).0 == Mode::Observe {
        return links;
    }
    let is_shared = |capacities: &Capacities| *capacities != Capacities::default();
    if let Some(link) = config.link.as_ref().filter(|_| is_shared(&capacities)) {
        let device = link.device.as_deref().map(str::trim).filter(|name| !name.is_empty());
        links.node = Some(NodeLink { device: device.map(str::to_owned), capacities });
    }
    for (name, uplink) in config.uplinks.iter().filter(|(_, it)| is_shared(&it.capacities)) {
        links.uplinks.insert(name.clone(), uplink.capacities);
    }
    links
}

/// An attachment's terms in whatever pools it turns out to be in.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Terms {
    pub class: Class,
    pub guarantees: PerDirection<Guarantee>,
    /// Of its namespace, on this node.
    pub budgets: PerDirection<Option<Rate>>,
    /// Its own, as Kubernetes has them, while the node's link may be shared.
    pub addresses: Vec<IpAddr>,
    /// What it has asked for and does not get, each with the reason.
    pub overruled: Vec<String>,
}

/// The budget of the record's namespace.
pub(crate) fn budget(
    record: &Record,
    direction: Direction,
    config: &NodeConfig,
    cluster: &Cluster,
    invalid: &mut Vec<String>,
) -> Option<Rate> {
    let namespace = &record.pod.as_ref()?.namespace;
    let is_excluded = config.limits.exclude_namespaces.contains(namespace);
    (cluster.of_namespace(record).read(annotations::PER_NODE_BANDWIDTH[direction], invalid))
        .or(config.limits.per_namespace[direction].filter(|_| !is_excluded))
}

/// `chosen` is from `weirctl set`, and outranks all. The budgets are left to the caller.
pub(crate) fn terms(
    record: &Record,
    chosen: ShareTerms,
    config: &NodeConfig,
    cluster: &Cluster,
    policies: &Selected<'_>,
    invalid: &mut Vec<String>,
) -> Terms {
    let unconfigured = LinkConfig::default();
    let link = config.link.as_ref().unwrap_or(&unconfigured);
    let (sources, mut overruled) = (Sources { record, link, cluster, policies }, Vec::new());
    let class = chosen.class.unwrap_or_else(|| sources.class(invalid, &mut overruled));
    let guarantees = PerDirection::from_fn(|direction| {
        let of_policy = policies.first(|it| it.share.guarantee[direction]).unwrap_or_default().0;
        let asked = || sources.guarantee(direction, &mut overruled).max(of_policy);
        chosen.guarantee[direction].unwrap_or_else(asked)
    });
    let pod = cluster.live_pod_of(record).filter(|_| config.link.is_some() && record.is_primary());
    let addresses = pod.map(|pod| pod.addresses.clone()).unwrap_or_default();
    Terms { class, guarantees, budgets: PerDirection::default(), addresses, overruled }
}

struct Sources<'a> {
    record: &'a Record,
    link: &'a LinkConfig,
    cluster: &'a Cluster,
    policies: &'a Selected<'a>,
}

impl Sources<'_> {
    fn namespace(&self) -> &str {
        self.record.pod.as_ref().map_or("", |pod| &pod.namespace)
    }

    /// A pod that names no class must not rise past the highest either.
    fn class(&self, invalid: &mut Vec<String>, overruled: &mut Vec<String>) -> Class {
        let asked = (self.record.limits.share.class)
            .or_else(|| self.cluster.of_pod(self.record).read(annotations::CLASS, invalid));
        if let Some((class, policy)) = self.policies.first(|it| it.share.class) {
            if let Some(asked) = asked.filter(|asked| *asked > class) {
                overruled.push(format!(
                    "the class is {class}, not {asked}: the policy {policy} sets it"
                ));
            }
            return asked.unwrap_or(class).min(class);
        }
        let namespace = self.cluster.of_namespace(self.record);
        let (most, source) = match namespace.read(annotations::MAX_CLASS, invalid) {
            Some(most) => (most, "the namespace's weir/max-class"),
            None => (self.link.max_class, "link.maxClass in the node config"),
        };
        if let Some(asked) = asked.filter(|asked| *asked > most) {
            overruled.push(format!("the class is {most}, not {asked}: {source} allows no more"));
        }
        asked.unwrap_or_default().min(most)
    }

    /// A guarantee takes from others, so only what an operator has allowed counts.
    fn guarantee(&self, direction: Direction, overruled: &mut Vec<String>) -> Guarantee {
        let resource = GUARANTEE_RESOURCES[direction];
        let configured = self.record.limits.share.guarantee[direction].unwrap_or_default();
        if configured != Guarantee::NONE {
            if self.link.trusts(self.namespace()) {
                return configured;
            }
            overruled.push(format!(
                "the CNI config's {direction}Guarantee does not count: the namespace is not in \
                 link.trustedNamespaces"
            ));
        }
        let pod = self.cluster.pod_of(self.record).filter(|_| self.record.is_primary());
        let requested = pod.map(|pod| pod.guarantees[direction]).unwrap_or_default();
        if requested != Guarantee::NONE && !self.link.advertise {
            overruled.push(format!("the request for {resource} counts only with link.advertise"));
            return Guarantee::NONE;
        }
        requested
    }
}
