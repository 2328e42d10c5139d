use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::json;
use weir_api::{annotations::Annotations, sharing::Class, traffic_policy::TrafficPolicy};

use super::*;
use crate::cluster::{MAX_POD_LABELS, PodInfo};

/// A pod `shop/web` with one interface, and everything that can limit it.
struct Setting {
    record: Record,
    chosen: Override,
    config: NodeConfig,
    cluster: Cluster,
}

fn annotations(pairs: &[(&str, &str)]) -> Annotations {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

fn bandwidth(rate: &str) -> Bandwidth {
    rate.parse::<Rate>().unwrap().into()
}

impl Setting {
    fn new(interface: &str, config: &str) -> Self {
        let record = json!({
            "containerId": "c1", "interface": interface, "network": "net", "createdMicros": 1,
            "netns": {"path": "/run/netns/web", "cookie": 1}, "phase": "ready", "kind": {"type": "chained"},
            "pod": {"namespace": "shop", "name": "web"}, "podUid": "u1",
        });
        let (record, config) =
            (serde_json::from_value(record).unwrap(), NodeConfig::parse(config).unwrap());
        Self { record, chosen: Override::default(), config, cluster: Cluster::default() }
    }

    fn annotate_pod(&mut self, uid: &str, pairs: &[(&str, &str)]) {
        let facts =
            PodInfo { uid: uid.into(), annotations: annotations(pairs), ..PodInfo::default() };
        self.cluster.pods.insert(self.record.pod_name(), facts);
    }

    fn annotate_namespace(&mut self, pairs: &[(&str, &str)]) {
        self.cluster.namespaces.insert("shop".into(), annotations(pairs));
    }

    fn put_policy(&mut self, name: &str, spec: serde_json::Value) {
        let policy = TrafficPolicy::parse(&spec.to_string()).unwrap();
        self.cluster.policies.insert(name.into(), policy.into());
    }

    /// As the agent takes in a new view of the cluster.
    fn change(&mut self, change: impl FnOnce(&mut Self)) {
        let old = self.cluster.clone();
        change(self);
        self.cluster = self.cluster.clone().succeeding(&old, [&self.record].into_iter());
    }

    fn plan(&self) -> Plan {
        plan(&self.record, self.chosen, &self.config, &self.cluster)
    }

    /// Such as `10M annotation`.
    fn egress(&self) -> String {
        let Decision { limit, source, .. } = self.plan().directions.egress;
        let source = match source {
            None => "none".to_owned(),
            Some(Source::Plain(source)) => source.to_string(),
            Some(Source::Policy(it)) => format!("{} {}", <&str>::from(it.kind), it.name),
        };
        format!("{} {source}", limit.map_or(Limit::Unlimited, Limit::Limited))
    }
}

#[test]
fn each_source_outranks_the_ones_below() {
    let mut setting = Setting::new("eth0", "limits: {default: {egress: 1M}}");
    assert_eq!(setting.egress(), "1M node-default");
    setting.annotate_namespace(&[("weir/default-egress-bandwidth", "2M")]);
    assert_eq!(setting.egress(), "2M namespace-default");
    setting.record.limits.runtime.egress = Some(bandwidth("3M"));
    assert_eq!(setting.egress(), "3M annotation");
    setting.annotate_pod("u1", &[("kubernetes.io/egress-bandwidth", "4M")]);
    assert_eq!(setting.egress(), "4M annotation");
    setting.annotate_pod(
        "u1",
        &[("kubernetes.io/egress-bandwidth", "4M"), ("weir/egress-bandwidth", "5M")],
    );
    assert_eq!(setting.egress(), "5M annotation");
    setting.record.limits.config.egress = Some(Limit::Unlimited);
    assert_eq!(setting.egress(), "unlimited config");
    setting.chosen.limits.egress = Some(Limit::Limited(bandwidth("7M")));
    assert_eq!(setting.egress(), "7M weirctl");
    assert_eq!(setting.plan().directions.ingress, Decision::default());
}

#[test]
fn the_api_server_overrules_the_runtime_only_for_the_same_pod() {
    let mut setting = Setting::new("eth0", "");
    setting.record.limits.runtime.egress = Some(bandwidth("3M"));
    setting.annotate_pod("a later pod", &[]);
    assert_eq!(setting.egress(), "3M annotation");
    setting.annotate_pod("u1", &[]);
    assert_eq!(setting.egress(), "unlimited none");
}

#[test]
fn a_secondary_interface_gets_caps_but_no_defaults() {
    let mut setting = Setting::new("net1", "limits: {default: {egress: 1M}}");
    setting.annotate_pod("u1", &[("weir/egress-bandwidth", "5M")]);
    assert_eq!(setting.egress(), "unlimited none");
    setting.annotate_namespace(&[("weir/max-egress-bandwidth", "9M")]);
    assert_eq!(setting.egress(), "9M namespace-cap");
    setting.record.limits.capability = true;
    assert_eq!(setting.egress(), "5M annotation");
}

#[test]
fn an_invalid_value_is_named_and_means_the_cap() {
    let mut setting = Setting::new("eth0", "limits: {default: {egress: 1M}}");
    setting.annotate_pod("u1", &[("weir/egress-bandwidth", "10Mbps")]);
    assert_eq!(setting.egress(), "1M node-default");
    let invalid = setting.plan().directions.egress.invalid.concat();
    assert!(invalid.contains(r#"weir/egress-bandwidth: "10Mbps" is not"#), "{invalid}");
    setting.config.limits.max.egress = Some(bandwidth("8M").rate);
    assert_eq!(setting.egress(), "8M node-cap");
    setting.annotate_namespace(&[("weir/max-egress-bandwidth", "lots")]);
    assert_eq!(setting.egress(), "8M node-cap");
}

#[test]
fn the_node_can_stand_aside() {
    let config =
        "{standardAnnotations: false, limits: {max: {egress: 1M}, excludeNamespaces: [shop]}}";
    let mut setting = Setting::new("eth0", config);
    setting.record.limits.runtime.egress = Some(bandwidth("3M"));
    assert_eq!(setting.egress(), "unlimited none");
    setting.annotate_pod("u1", &[("weir/egress-bandwidth", "5M")]);
    assert_eq!(setting.plan().enforced(Direction::Egress), Some(bandwidth("5M")));
    setting.cluster.node = annotations(&[("weir/mode", "observe")]);
    assert_eq!(setting.egress(), "5M annotation");
    assert_eq!(setting.plan().enforced(Direction::Egress), None);
}

#[test]
fn under_a_cap_only_the_namespace_and_the_node_exempt() {
    let mut setting = Setting::new("eth0", "unshapedSubnets: [10.1.0.0/16]");
    setting.record.limits.unshaped_subnets = vec!["0.0.0.0/0".parse().unwrap()];
    setting.annotate_pod("u1", &[("weir/unshaped-subnets", "::/0")]);
    let exempt = |setting: &Setting| format!("{:?}", setting.plan().unshaped.keys());
    assert_eq!(exempt(&setting), "[0.0.0.0/0, 10.1.0.0/16]");
    setting.annotate_namespace(&[
        ("weir/max-ingress-bandwidth", "9M"),
        ("weir/unshaped-subnets", "fd00::1/8, 10.1.0.0/16"),
    ]);
    setting.record.limits.shaped_subnets = vec!["192.0.2.0/24".parse().unwrap()];
    assert_eq!(exempt(&setting), "[10.1.0.0/16, fd00::/8]");
    let overruled = setting.plan().directions.ingress.overruled.concat();
    assert!(overruled.contains("s unshapedSubnets is") && overruled.contains("s shapedSubnets is"));
}

#[test]
fn a_mistake_leaves_the_last_good_value_until_the_key_is_mended_or_removed() {
    type Annotate = fn(&mut Setting, &[(&str, &str)]);
    let (namespace, pod): (Annotate, Annotate) =
        (Setting::annotate_namespace, |setting, pairs| setting.annotate_pod("u1", pairs));
    for (annotate, key, source) in [
        (namespace, "weir/max-egress-bandwidth", "namespace-cap"),
        (namespace, "weir/default-egress-bandwidth", "namespace-default"),
        (pod, "weir/egress-bandwidth", "annotation"),
        (pod, "kubernetes.io/egress-bandwidth", "annotation"),
    ] {
        let mut setting = Setting::new("eth0", "");
        for (value, holds) in [
            (Some("10M"), Some("10M")),
            (Some("12Mbps"), Some("10M")),
            (Some(""), Some("10M")),
            (Some("12M"), Some("12M")),
            (Some("1g"), Some("12M")),
            (None, None),
            (Some("1g"), None),
        ] {
            setting.change(|it| annotate(it, value.map(|value| (key, value)).as_slice()));
            let limit = holds.map_or("unlimited none".into(), |rate| format!("{rate} {source}"));
            assert_eq!(setting.egress(), limit, "{key} is {value:?}");
            let is_reported = !setting.plan().directions.egress.invalid.is_empty();
            assert_eq!(is_reported, value != holds, "{key} is {value:?}");
        }
    }
}

#[test]
fn a_later_pod_of_the_same_name_inherits_no_value() {
    let mut setting = Setting::new("eth0", "");
    setting.annotate_pod("u0", &[("weir/egress-bandwidth", "10M")]);
    setting.change(|it| it.annotate_pod("u1", &[("weir/egress-bandwidth", "lots")]));
    assert_eq!(setting.egress(), "unlimited none");
}

#[test]
fn a_misspelt_mode_does_not_stop_enforcement() {
    let mut setting = Setting::new("eth0", "mode: observe");
    for mode in ["enforce", "enforcing"] {
        setting.change(|it| it.cluster.node = annotations(&[("weir/mode", mode)]));
        assert_eq!(setting.plan().mode, Mode::Enforce);
    }
}

#[test]
fn a_bad_subnet_drops_no_good_one() {
    let mut setting = Setting::new("eth0", "");
    for (list, exempt, is_reported) in [
        ("10.1.0.0/16, 10.2.0.0/33", "[10.1.0.0/16]", true),
        ("10.1.0.0/16, 10.2.0.0/16", "[10.1.0.0/16, 10.2.0.0/16]", false),
        ("10.1.0.0/16, 10.2.0/16, 10.3.0.0/16", "[10.1.0.0/16, 10.2.0.0/16, 10.3.0.0/16]", true),
        ("10.3.0.0/16", "[10.3.0.0/16]", false),
        ("10.3.0.0/1 6", "[10.3.0.0/16]", true),
    ] {
        setting.change(|it| it.annotate_namespace(&[("weir/unshaped-subnets", list)]));
        let plan = setting.plan();
        assert_eq!(format!("{:?}", plan.unshaped.keys()), exempt);
        assert_eq!(!plan.directions.egress.invalid.is_empty(), is_reported, "{list}");
    }
}

#[test]
fn a_bad_class_or_switch_is_reported_on_a_pod_with_no_limit() {
    let mut setting = Setting::new("eth0", "");
    setting.annotate_namespace(&[("weir/max-class", "lo")]);
    setting.annotate_pod("u1", &[("weir/class", "gold"), ("weir/steer-windows", "no")]);
    let plan = setting.plan();
    let invalid = plan.directions.ingress.invalid.join("; ");
    for key in ["weir/max-class", "weir/class", "weir/steer-windows"] {
        assert!(invalid.contains(key), "{invalid}");
    }
    assert!(plan.terms.overruled.is_empty(), "{:?}", plan.terms);
}

#[test]
fn a_pod_cannot_hide_a_label_from_a_cap_behind_others() {
    let mut setting = Setting::new("eth0", "");
    let capped = |key: &str, max| json!({"podSelector": {"matchLabels": {key: "batch"}}, "egress": {"max": max}});
    setting.put_policy("hidden", capped("tier", "5M"));
    setting.put_policy("seen", capped("app", "1M"));
    for (count, egress) in
        [(MAX_POD_LABELS, "unlimited none"), (MAX_POD_LABELS + 1, "5M policy-cap hidden")]
    {
        let labels = (0..count).map(|number| (format!("b{number}"), String::new())).collect();
        let pod = PodInfo { uid: "u1".into(), labels, ..PodInfo::default() };
        setting.cluster.pods.insert(setting.record.pod_name(), pod);
        assert_eq!(setting.egress(), egress);
        assert_eq!(setting.plan().directions.egress.overruled.len(), count - MAX_POD_LABELS);
    }
}

#[test]
fn a_cap_that_holds_a_pod_back_or_is_lifted_is_named() {
    let mut setting = Setting::new("eth0", "limits: {default: {egress: 1G}, max: {egress: 10M}}");
    assert_eq!(setting.plan().directions.egress.overruled, [""; 0]);
    setting.annotate_pod("u1", &[("weir/egress-bandwidth", "1G")]);
    let said = "the egress limit is 10M, not 1G: the node's cap allows no more";
    assert_eq!(setting.plan().directions.egress.overruled, [said]);
    for (limit, is_lifted) in [("10M", false), ("11M", true), ("unlimited", true)] {
        setting.chosen.limits.egress = limit.parse().ok();
        assert_eq!(setting.plan().directions.egress.lifted_cap.is_some(), is_lifted, "{limit}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn nothing_that_a_tenant_writes_passes_a_cap(
        values in prop::collection::vec("[0-9]{1,3}[kMGP]|unlimited|0|.{0,8}", 3),
        present in any::<[bool; 5]>(),
        burst in any::<u64>(),
    ) {
        let mut setting = Setting::new(if present[3] { "eth0" } else { "net1" }, "");
        setting.annotate_namespace(&[("weir/max-egress-bandwidth", "10M")]);
        let keys = ["weir/egress-bandwidth", "kubernetes.io/egress-bandwidth", "weir/egress-burst"];
        let pairs: Vec<_> = (0..3).filter(|i| present[*i]).map(|i| (keys[i], values[i].as_str())).collect();
        setting.annotate_pod("u1", &pairs);
        if present[4] {
            let limit = values[0].parse().ok().map(|rate| Bandwidth { rate, burst: Some(Burst::from_bits(burst)) });
            setting.record.limits.config.egress = Some(limit.map_or(Limit::Unlimited, Limit::Limited));
        }
        if burst % 2 == 0 {
            setting.annotate_namespace(&[("weir/max-egress-bandwidth", "1G")]);
            let network = (!present[3]).then_some("net");
            setting.put_policy("low", json!({"network": network, "egress": {"max": "10M"}}));
            setting.put_policy("top", json!({"network": network, "precedence": 9, "egress": {"max": "5G"}}));
        }
        let limit = setting.plan().enforced(Direction::Egress).unwrap();
        prop_assert!(limit.rate <= bandwidth("10M").rate);
        prop_assert!(limit.burst <= Some(Burst::from_bits(1_000_000)));
    }
}

#[test]
fn the_node_or_the_pod_can_turn_steering_off() {
    for (node, pod, steers, is_invalid) in [
        (true, "true", true, false),
        (true, " False\n", false, false),
        (true, "maybe", true, true),
        (false, "true", false, false),
    ] {
        let config = format!("{{steerWindows: {node}, limits: {{max: {{ingress: 1M}}}}}}");
        let mut setting = Setting::new("net1", &config);
        assert_eq!(setting.plan().steers_windows, node);
        setting.annotate_pod("u1", &[(annotations::STEER_WINDOWS, pod)]);
        let plan = setting.plan();
        assert_eq!(plan.steers_windows, steers, "{node} and {pod:?}");
        assert_eq!(!plan.directions.ingress.invalid.is_empty(), is_invalid, "{pod:?}");
    }
}

#[test]
fn each_field_comes_from_the_highest_policy_that_sets_it_and_the_lowest_cap_holds() {
    let mut setting = Setting::new("eth0", "");
    setting.annotate_namespace(&[("weir/default-egress-bandwidth", "1M")]);
    setting
        .put_policy("b", json!({"class": "low", "egress": {"default": "2M", "guarantee": "1M"}}));
    assert_eq!(setting.egress(), "2M policy-default b");
    setting.put_policy("a", json!({"egress": {"default": 3_000_000}}));
    assert_eq!(setting.egress(), "3M policy-default a");
    setting.put_policy("c", json!({"precedence": 1, "egress": {"default": "4M", "max": "9M"}}));
    assert_eq!(setting.egress(), "4M policy-default c");
    setting.annotate_pod("u1", &[("weir/egress-bandwidth", "8M")]);
    assert_eq!(setting.egress(), "8M annotation");
    setting.put_policy("d", json!({"precedence": -5, "egress": {"max": "7M"}}));
    assert_eq!(setting.egress(), "7M policy-cap d");
    setting.annotate_namespace(&[("weir/max-egress-bandwidth", "6M")]);
    assert_eq!(setting.egress(), "6M namespace-cap");
    let plan = setting.plan();
    assert_eq!((plan.terms.class, plan.guarantee(Direction::Egress)), (Class::Low, 1_000_000));
    assert_eq!(plan.policies, ["c", "a", "b", "d"]);
}

#[test]
fn selectors_mean_what_they_do_in_kubernetes() {
    let term = |key, operator, values: &[&str]| json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]});
    for (interface, spec, selects) in [
        ("eth0", json!({"podSelector": {}}), true),
        ("eth0", json!({"podSelector": {"matchLabels": {"tier": "batch"}}}), true),
        ("eth0", json!({"podSelector": {"matchLabels": {"tier": "batch", "a": ""}}}), false),
        ("eth0", json!({"podSelector": {"matchLabels": {"Tier": "batch"}}}), false),
        ("eth0", json!({"podSelector": term("tier", "In", &["web", "batch"])}), true),
        ("eth0", json!({"podSelector": term("tier", "NotIn", &["batch"])}), false),
        ("eth0", json!({"podSelector": term("absent", "NotIn", &["a"])}), true),
        ("eth0", json!({"namespaceSelector": term("team", "Exists", &[])}), true),
        (
            "eth0",
            json!({"namespaceSelector": term("kubernetes.io/metadata.name", "In", &["shop"])}),
            true,
        ),
        ("eth0", json!({"nodeSelector": term("zone", "DoesNotExist", &[])}), false),
        ("eth0", json!({"network": "storage"}), false),
        ("net1", json!({}), false),
        ("net1", json!({"network": "net"}), true),
    ] {
        let mut setting = Setting::new(interface, "");
        setting.annotate_pod("u1", &[]);
        setting
            .cluster
            .pods
            .values_mut()
            .for_each(|pod| pod.labels = annotations(&[("tier", "batch")]));
        setting.cluster.namespace_labels.insert("shop".into(), annotations(&[("team", "a")]));
        setting.cluster.node_labels = annotations(&[("zone", "a")]);
        setting.put_policy("p", spec.clone());
        assert_eq!(!setting.plan().policies.is_empty(), selects, "{interface} {spec}");
    }
}

#[test]
fn a_tenant_can_lower_what_a_policy_sets_but_not_raise_it() {
    let mut setting = Setting::new("eth0", "link: {maxClass: high}");
    let egress = json!({"max": "1G", "packetRate": "10k", "connectionRate": 500, "dscp": "CS1"});
    setting.put_policy("p", json!({"class": "normal", "egress": egress}));
    setting.record.limits.unshaped_subnets = vec!["0.0.0.0/0".parse().unwrap()];
    setting.annotate_pod(
        "u1",
        &[
            ("weir/class", "high"),
            ("weir/egress-packet-rate", "1M"),
            ("weir/egress-connection-rate", "5"),
            ("weir/dscp", "EF"),
        ],
    );
    let plan = setting.plan();
    assert_eq!(
        plan.controls(Direction::Egress),
        ControlConfig::new(Some(10_000), Some(5), Some(8))
    );
    assert!(!plan.controls(Direction::Ingress).is_set());
    assert!(plan.terms.class == Class::Normal && plan.unshaped.is_empty());
    let said = [plan.directions.egress.overruled, plan.terms.overruled].concat().concat();
    for words in
        ["packet rate is 10k, not 1M", "DSCP is 8, not 46", "normal, not high: the policy p"]
    {
        assert!(said.contains(words), "{said}");
    }
}
