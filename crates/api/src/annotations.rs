//! The annotations that Weir reads.

use std::collections::BTreeMap;

use crate::rate::PerDirection;

pub type Annotations = BTreeMap<String, String>;

const fn keys(ingress: &'static str, egress: &'static str) -> PerDirection<&'static str> {
    PerDirection { ingress, egress }
}

/// On a pod: its limit. Outranks [`STANDARD_BANDWIDTH`].
pub const BANDWIDTH: PerDirection<&str> = keys("weir/ingress-bandwidth", "weir/egress-bandwidth");
/// On a pod: its limit, as every shaper spells it.
pub const STANDARD_BANDWIDTH: PerDirection<&str> =
    keys("kubernetes.io/ingress-bandwidth", "kubernetes.io/egress-bandwidth");
/// On a pod: its burst, in bits.
pub const BURST: PerDirection<&str> = keys("weir/ingress-burst", "weir/egress-burst");
/// On a pod: `false` keeps Weir from slowing its ingress by TCP's receive window.
pub const STEER_WINDOWS: &str = "weir/steer-windows";
/// On a pod: its class in every pool.
pub const CLASS: &str = "weir/class";
/// On a pod: the most packets a second.
pub const PACKET_RATE: PerDirection<&str> =
    keys("weir/ingress-packet-rate", "weir/egress-packet-rate");
/// On a pod: the most new TCP connections a second.
pub const CONNECTION_RATE: PerDirection<&str> =
    keys("weir/ingress-connection-rate", "weir/egress-connection-rate");
/// On a pod: the DSCP of its egress.
pub const DSCP: &str = "weir/dscp";
/// On a pod: its extra interfaces.
pub const INTERFACES: &str = "weir/interfaces";

/// On a namespace: the limit of pods that have none.
pub const DEFAULT_BANDWIDTH: PerDirection<&str> =
    keys("weir/default-ingress-bandwidth", "weir/default-egress-bandwidth");
/// On a namespace: the cap.
pub const MAX_BANDWIDTH: PerDirection<&str> =
    keys("weir/max-ingress-bandwidth", "weir/max-egress-bandwidth");
/// On a namespace: the budget of all its pods on one node together.
pub const PER_NODE_BANDWIDTH: PerDirection<&str> =
    keys("weir/per-node-ingress-bandwidth", "weir/per-node-egress-bandwidth");
/// On a namespace: the highest class that its pods can ask for.
pub const MAX_CLASS: &str = "weir/max-class";
/// On a namespace: peers whose traffic is not limited, as comma-separated CIDRs.
pub const UNSHAPED_SUBNETS: &str = "weir/unshaped-subnets";

/// On a node: `enforce` or `observe`.
pub const MODE: &str = "weir/mode";
/// On a node: how much of its link is shared.
pub const LINK_BANDWIDTH: PerDirection<&str> =
    keys("weir/link-ingress-bandwidth", "weir/link-egress-bandwidth");
/// On a node: the links that bonds use only if they have no other, comma-separated.
pub const DRAINED_LINKS: &str = "weir/drained-links";
/// On a node, followed by an uplink's name: its links, comma-separated.
pub const UPLINK_PREFIX: &str = "weir/uplink.";

/// Whether Weir reads this key. Others are neither stored nor kept in memory.
pub fn is_ours(key: &str) -> bool {
    key.starts_with("weir/")
        || key == STANDARD_BANDWIDTH.ingress
        || key == STANDARD_BANDWIDTH.egress
}
