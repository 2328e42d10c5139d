use serde_json::json;
use weir_api::annotations::Annotations;

use super::*;
use crate::{
    cluster::PodInfo,
    limits::{Override, Plan, plan},
};

fn record(interface: &str, limits: serde_json::Value) -> Record {
    let record = json!({
        "containerId": "c1", "interface": interface, "network": "net", "createdMicros": 1,
        "netns": {"path": "/run/netns/web", "cookie": 1}, "phase": "ready", "kind": {"type": "chained"},
        "pod": {"namespace": "shop", "name": "web"}, "limits": limits,
    });
    serde_json::from_value(record).unwrap()
}

fn annotations(pairs: &[(&str, &str)]) -> Annotations {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

fn with_namespace(pairs: &[(&str, &str)]) -> Cluster {
    Cluster { namespaces: [("shop".to_owned(), annotations(pairs))].into(), ..Cluster::default() }
}

fn plan_of(record: &Record, config: &str, cluster: &Cluster) -> Plan {
    plan(record, Override::default(), &NodeConfig::parse(config).unwrap(), cluster)
}

#[test]
fn a_class_stops_at_the_highest_unless_an_operator_sets_it() {
    let high = record("eth0", json!({"annotations": {"weir/class": " High"}}));
    let class = |record, config, cluster| plan_of(record, config, &cluster).terms.class;
    assert_eq!(class(&high, "link: {}", Cluster::default()), Class::Normal);
    assert_eq!(class(&high, "link: {maxClass: HIGH}", Cluster::default()), Class::High);
    assert_eq!(class(&high, "{}", with_namespace(&[("weir/max-class", "high")])), Class::High);
    let (silent, low) = (record("eth0", json!({})), with_namespace(&[("weir/max-class", "low")]));
    assert_eq!(class(&silent, "link: {maxClass: high}", low.clone()), Class::Low);

    let share = ShareTerms { class: Some(Class::High), ..ShareTerms::default() };
    let chosen = Override { share, ..Override::default() };
    assert_eq!(plan(&silent, chosen, &NodeConfig::default(), &low).terms.class, Class::High);
}

#[test]
fn a_request_counts_once_and_never_past_the_limit() {
    let guarantees = PerDirection { egress: Guarantee::from(8_000_000), ..Default::default() };
    let pod = PodInfo { guarantees, ..PodInfo::default() };
    let cluster =
        Cluster { pods: [("shop/web".parse().unwrap(), pod)].into(), ..Cluster::default() };
    let guarantee = |interface, config| {
        plan_of(&record(interface, json!({})), config, &cluster).guarantee(Direction::Egress)
    };
    assert_eq!(guarantee("eth0", "link: {advertise: true}"), 8_000_000);
    assert_eq!(guarantee("net1", "link: {advertise: true}"), 0);
    assert_eq!(guarantee("eth0", "link: {}"), 0);
    assert_eq!(
        guarantee("eth0", "{link: {advertise: true}, limits: {max: {egress: 5M}}}"),
        5_000_000
    );
}

#[test]
fn a_budget_comes_from_the_namespace_or_the_node_and_voids_a_configs_exemptions() {
    let record = record("net1", json!({"unshapedSubnets": ["0.0.0.0/0"]}));
    let own = with_namespace(&[("weir/per-node-egress-bandwidth", "7M")]);
    let budget = |config, cluster: &Cluster| {
        let plan = plan_of(&record, config, cluster);
        (plan.terms.budgets.egress.map(|rate| rate.to_string()), plan.unshaped.len())
    };
    let (all, but) = (
        "limits: {perNamespace: {egress: 2M}}",
        "limits: {perNamespace: {egress: 2M}, excludeNamespaces: [shop]}",
    );
    assert_eq!(budget(all, &Cluster::default()), (Some("2M".into()), 0));
    assert_eq!(budget(but, &Cluster::default()), (None, 1));
    assert_eq!(budget(but, &own), (Some("7M".into()), 0));
    assert_eq!(budget("mode: observe", &own).0, None);
}

#[test]
fn a_bad_value_keeps_the_last_good_one_until_the_key_goes() {
    const KEY: &str = "weir/per-node-egress-bandwidth";
    let record = record("eth0", json!({}));
    let mut cluster = Cluster::default();
    for (value, budget) in [
        (Some("1x"), None),
        (Some("7M"), Some("7M")),
        (Some("8Mbps"), Some("7M")),
        (Some("9Mbps"), Some("7M")),
        (None, None),
        (Some("1x"), None),
    ] {
        let pairs: Vec<_> = value.map(|value| (KEY, value)).into_iter().collect();
        cluster = with_namespace(&pairs).succeeding(&cluster, [&record].into_iter());
        let plan = plan_of(&record, "{}", &cluster);
        assert_eq!(
            plan.terms.budgets.egress,
            budget.map(|rate| rate.parse().unwrap()),
            "{value:?}"
        );
        assert_eq!(plan.directions.egress.invalid.is_empty(), value == budget);
    }
}

#[test]
fn a_nodes_annotation_wins_but_turns_nothing_on() {
    let node = annotations(&[("weir/link-egress-bandwidth", "auto")]);
    let cluster = Cluster { node, ..Cluster::default() };
    let links = |config| shared_links(&NodeConfig::parse(config).unwrap(), &cluster);
    let capacities = links("link: {egress: 1G, ingress: 2.5e9}").node.unwrap().capacities;
    assert_eq!(capacities.egress, Some(Capacity::Auto));
    assert_eq!(capacities.ingress, Some(Capacity::Fixed(Rate::clamped(2_500_000_000))));
    let off = links("{}");
    assert!(off.node.is_none() && off.invalid[0].contains("needs the key link"));
}

/// The digest is that of `printf namespace/egress/shop | sha256sum`.
#[test]
fn a_pools_key_is_the_same_in_every_build() {
    assert_eq!(
        PoolName::Namespace("shop".into()).id(Direction::Egress),
        PoolId(0xc631_7589_288e_ed03)
    );
}
