//! The custom resource `TrafficPolicy`, and its label selectors.

use std::collections::BTreeMap;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    controls::{ControlTerms, Frequency},
    json::{Object, Result, Value},
    rate::{Direction, PerDirection, Rate},
    record::MAX_UNSHAPED_SUBNETS,
    sharing::{Class, ShareTerms},
};

/// Where the API server has them.
pub const PATH: &str = "/apis/weir.cni/v1alpha1/trafficpolicies";
/// The most terms of a selector, and the most values of one term.
const MAX_TERMS: usize = 1024;

pub type Labels = BTreeMap<String, String>;

/// Kubernetes' `LabelSelector`. The default selects everything.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selector(Vec<Requirement>);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Requirement {
    key: String,
    operator: Operator,
    values: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl Selector {
    /// `label` gives the object's value for a key.
    pub fn matches<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.may_match(label, |_| true)
    }

    /// The same for an object of which only some labels are known. A term about any other passes.
    pub fn may_match<'a>(
        &self,
        label: impl Fn(&str) -> Option<&'a str>,
        is_known: impl Fn(&str) -> bool,
    ) -> bool {
        let mut terms = self.0.iter().filter(|term| is_known(&term.key));
        terms.all(|Requirement { key, operator, values }| {
            let value = label(key);
            let is_listed = value.is_some_and(|value| values.iter().any(|it| it == value));
            match operator {
                Operator::In => is_listed,
                Operator::NotIn => !is_listed,
                Operator::Exists => value.is_some(),
                Operator::DoesNotExist => value.is_none(),
            }
        })
    }

    fn read(object: &Object<'_>) -> Result<Self> {
        object.only(&[&["matchLabels", "matchExpressions"]])?;
        let operators = [
            ("In", Operator::In),
            ("NotIn", Operator::NotIn),
            ("Exists", Operator::Exists),
            ("DoesNotExist", Operator::DoesNotExist),
        ];
        let mut terms = object.list("matchExpressions", MAX_TERMS, |term| {
            let term = term.object()?;
            Ok(Requirement {
                key: term.required("key")?.text()?,
                operator: term.required("operator")?.choice(&operators)?,
                values: term.list("values", MAX_TERMS, Value::text)?,
            })
        })?;
        for (key, value) in object.object("matchLabels")?.iter() {
            let (key, values) = (key.to_owned(), vec![value.text()?]);
            terms.push(Requirement { key, operator: Operator::In, values });
        }
        Ok(Self(terms))
    }
}

/// A policy's `spec`. Its serde form is the one that the agent saves.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TrafficPolicy {
    pub pod_selector: Selector,
    pub namespace_selector: Selector,
    pub node_selector: Selector,
    /// `None` for the primary interface.
    pub network: Option<String>,
    pub precedence: i32,
    pub default: PerDirection<Option<Rate>>,
    pub max: PerDirection<Option<Rate>>,
    pub share: ShareTerms,
    pub controls: ControlTerms,
    /// An empty list outranks a lower policy's too.
    pub unshaped_subnets: Option<Vec<IpNet>>,
    pub shaped_subnets: Option<Vec<IpNet>>,
}

impl TrafficPolicy {
    /// Reads a `spec` as JSON. A key of a later release is passed over.
    pub fn parse(text: &str) -> Result<Self> {
        let spec = Value::document("spec", text)?.object()?;
        let subnet = |it: &Value<'_>| it.parse_as::<IpNet>("a subnet such as 10.0.0.0/8");
        let subnets =
            |list: &Value<'_>| list.items(MAX_UNSHAPED_SUBNETS)?.iter().map(subnet).collect();
        let mut policy = Self {
            pod_selector: Selector::read(&spec.object("podSelector")?)?,
            namespace_selector: Selector::read(&spec.object("namespaceSelector")?)?,
            node_selector: Selector::read(&spec.object("nodeSelector")?)?,
            network: spec.read("network", Value::text)?,
            precedence: spec.read("precedence", |it| it.parse_as("a whole number"))?.unwrap_or(0),
            unshaped_subnets: spec.read("unshapedSubnets", subnets)?,
            shaped_subnets: spec.read("shapedSubnets", subnets)?,
            ..Self::default()
        };
        policy.share.class = spec.read("class", Value::parse::<Class>)?;
        policy.controls.dscp = spec.object("egress")?.read("dscp", Value::parse_scalar)?;
        for direction in Direction::BOTH {
            let side = spec.object(direction.as_str())?;
            let frequency = |key| side.read(key, Value::parse_scalar::<Frequency>);
            policy.default[direction] = side.read("default", Value::parse_scalar)?;
            policy.max[direction] = side.read("max", Value::parse_scalar)?;
            policy.share.guarantee[direction] = side.read("guarantee", Value::parse_scalar)?;
            policy.controls.packet_rate[direction] = frequency("packetRate")?;
            policy.controls.connection_rate[direction] = frequency("connectionRate")?;
        }
        Ok(policy)
    }
}
