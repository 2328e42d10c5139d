use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::json;

use super::*;
use crate::cluster::PodInfo;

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

    fn plan(&self) -> Plan {
        plan(&self.record, self.chosen, &self.config, &self.cluster)
    }

    /// Such as `10M annotation`.
    fn egress(&self) -> String {
        let Decision { limit, source, .. } = self.plan().directions.egress;
        let source = source.map_or("none".into(), |source| source.to_string());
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
    setting.chosen.egress = Some(Limit::Limited(bandwidth("7M")));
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
    let exempt = |setting: &Setting| format!("{:?}", setting.plan().unshaped);
    assert_eq!(exempt(&setting), "[0.0.0.0/0, 10.1.0.0/16]");
    setting.annotate_namespace(&[
        ("weir/max-ingress-bandwidth", "9M"),
        ("weir/unshaped-subnets", "fd00::1/8, 10.1.0.0/16"),
    ]);
    assert_eq!(exempt(&setting), "[10.1.0.0/16, fd00::/8]");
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
    assert!(!Setting::new("eth0", "").plan().steers_windows, "there is no limit");
}
