//! Which policies select an attachment, and which of them has the say on a field.

use std::cmp::Reverse;

use weir_api::{
    rate::{Direction, Rate},
    record::Record,
    traffic_policy::{Labels, TrafficPolicy},
};

use crate::cluster::{Cluster, NAMESPACE_NAME_LABEL};

/// By name, from the highest precedence.
pub struct Selected<'a>(Vec<(&'a str, &'a TrafficPolicy)>);

fn label<'a>(labels: Option<&'a Labels>, key: &str) -> Option<&'a str> {
    labels?.get(key).map(String::as_str)
}

impl<'a> Selected<'a> {
    /// A pod that the API server has not shown has no labels. What is no pod has no policy.
    pub fn new(record: &Record, cluster: &'a Cluster) -> Self {
        let Some(pod) = &record.pod else { return Self(Vec::new()) };
        let known = cluster.pod_of(record);
        // Nothing can hold for it, and a policy for all pods would flag every system DaemonSet.
        if known.is_some_and(|pod| pod.host_network) {
            return Self(Vec::new());
        }
        let of_pod = known.map(|pod| &pod.labels);
        let of_namespace = |key: &str| match key {
            NAMESPACE_NAME_LABEL => Some(pod.namespace.as_str()),
            _ => label(cluster.namespace_labels.get(&pod.namespace), key),
        };
        let mut selected = Vec::new();
        for (name, policy) in &cluster.policies {
            let is_its_network = match &policy.network {
                Some(network) => network == record.network.as_str(),
                None => record.is_primary(),
            };
            if is_its_network
                && policy.pod_selector.matches(|key| label(of_pod, key))
                && policy.namespace_selector.matches(of_namespace)
                && policy.node_selector.matches(|key| label(Some(&cluster.node_labels), key))
            {
                selected.push((name.as_str(), policy.as_ref()));
            }
        }
        selected.sort_by_key(|(name, policy)| (Reverse(policy.precedence), *name));
        Self(selected)
    }

    pub fn names(&self) -> Vec<String> {
        self.0.iter().map(|(name, _)| (*name).to_owned()).collect()
    }

    /// The field of the highest policy that sets it, and that policy's name.
    pub fn first<T>(&self, field: impl Fn(&'a TrafficPolicy) -> Option<T>) -> Option<(T, &'a str)> {
        self.0.iter().find_map(|(name, policy)| Some((field(policy)?, *name)))
    }

    /// The lowest, whatever its policy's precedence.
    pub fn max(&self, direction: Direction) -> Option<(Rate, &'a str)> {
        self.0.iter().filter_map(|(name, policy)| Some((policy.max[direction]?, *name))).min()
    }
}
