//! Which policies select an attachment, and which of them has the say on a field.

use std::cmp::Reverse;

use weir_api::{
    rate::{Direction, Rate},
    record::Record,
    traffic_policy::{Labels, TrafficPolicy},
};

use crate::cluster::{Cluster, MAX_POD_LABELS, NAMESPACE_NAME_LABEL};

/// Policies with their names.
#[derive(Default)]
pub struct Selected<'a> {
    /// From the highest precedence.
    policies: Vec<(&'a str, &'a TrafficPolicy)>,
    /// For a pod with too many labels, those that select it as far as its labels are known.
    /// Only their caps count, since a pod must gain nothing by hiding a label.
    possible: Vec<(&'a str, &'a TrafficPolicy)>,
}

fn label<'a>(labels: Option<&'a Labels>, key: &str) -> Option<&'a str> {
    labels?.get(key).map(String::as_str)
}

impl<'a> Selected<'a> {
    /// A pod that the API server has not shown has no labels. What is no pod has no policy.
    pub fn new(record: &Record, cluster: &'a Cluster) -> Self {
        let Some(pod) = &record.pod else { return Self::default() };
        let known = cluster.pod_of(record);
        // Nothing can hold for it, and a policy for all pods would flag every system DaemonSet.
        if known.is_some_and(|pod| pod.host_network) {
            return Self::default();
        }
        let of_pod = known.map(|pod| &pod.labels);
        let of_namespace = |key: &str| match key {
            NAMESPACE_NAME_LABEL => Some(pod.namespace.as_str()),
            _ => label(cluster.namespace_labels.get(&pod.namespace), key),
        };
        let cut_labels = of_pod.filter(|labels| labels.len() > MAX_POD_LABELS);
        let last_known = cut_labels.and_then(|labels| labels.keys().next_back());
        let is_known = |key: &str| last_known.is_none_or(|last| key <= last.as_str());
        let (mut policies, mut possible) = (Vec::new(), Vec::new());
        for (name, policy) in &cluster.policies {
            let is_its_network = match &policy.network {
                Some(network) => network == record.network.as_str(),
                None => record.is_primary(),
            };
            let selector = &policy.pod_selector;
            if is_its_network
                && selector.may_match(|key| label(of_pod, key), is_known)
                && policy.namespace_selector.matches(of_namespace)
                && policy.node_selector.matches(|key| label(Some(&cluster.node_labels), key))
            {
                let is_sure = last_known.is_none() || selector.matches(|key| label(of_pod, key));
                let list = if is_sure { &mut policies } else { &mut possible };
                list.push((name.as_str(), policy.as_ref()));
            }
        }
        policies.sort_by_key(|(name, policy)| (Reverse(policy.precedence), *name));
        Self { policies, possible }
    }

    /// Why it is not known which policies select the pod, if it is not.
    pub fn doubt(&self) -> Option<String> {
        (!self.possible.is_empty()).then(|| {
            format!(
                "the pod has more than {MAX_POD_LABELS} labels, so it gets the cap of every policy \
                 that may select it"
            )
        })
    }

    pub fn names(&self) -> Vec<String> {
        self.policies.iter().map(|(name, _)| (*name).to_owned()).collect()
    }

    /// The field of the highest policy that sets it, and that policy's name.
    pub fn first<T>(&self, field: impl Fn(&'a TrafficPolicy) -> Option<T>) -> Option<(T, &'a str)> {
        self.policies.iter().find_map(|(name, policy)| Some((field(policy)?, *name)))
    }

    /// The lowest, whatever its policy's precedence.
    pub fn max(&self, direction: Direction) -> Option<(Rate, &'a str)> {
        let all = self.policies.iter().chain(&self.possible);
        all.filter_map(|(name, policy)| Some((policy.max[direction]?, *name))).min()
    }
}
