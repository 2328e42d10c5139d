//! Uplinks, networks, and the interfaces that a pod gets from them.

use std::collections::BTreeSet;

use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};
use weir_api::{interfaces, node_config::NodeConfig};

fn parse(config: Value) -> Result<NodeConfig, String> {
    let config: NodeConfig = serde_json::from_value(config).map_err(|error| error.to_string())?;
    config.validate().map(|()| config)
}

fn with(uplink: Value, network: Value) -> Result<NodeConfig, String> {
    parse(json!({"uplinks": {"u": uplink}, "networks": {"n": network}}))
}

#[test]
fn spelling_changes_nothing_and_a_config_survives_storage() {
    let clean = with(
        json!({"links": ["a", "b"], "vlans": [7], "updelay": 5, "xdp": "off"}),
        json!({"namespaces": ["*"], "uplink": "u", "vlan": 7, "routes": {"10.0.0.0/8": "10.0.0.1"}}),
    );
    let loose = with(
        json!({"Links": [{"name": "a"}, "b"], "VLANs": ["7"], "upDelay": "5", "xdp": false}),
        json!({"namespaces": "*", "Uplink": "u", "vlan": "7", "routes": {"10.1.0.0/8": "10.0.0.1"}}),
    );
    assert_eq!(loose, clean);
    assert_eq!(parse(json!(clean.clone().unwrap())), clean);
}

#[test]
fn errors_name_the_key_and_the_value() {
    let network = |key: &str, value: Value| json!({"namespaces": "*", "uplink": "u", key: value});
    let plain = network("vlan", Value::Null);
    for (uplink, network, words) in [
        (json!({"link": []}), plain.clone(), "uplinks.u: unknown key \"link\""),
        (json!({"links": ["a", "a"]}), plain.clone(), "uplinks.u.links[1]: \"a\" is listed twice"),
        (json!({"arpInterval": 10}), plain.clone(), "uplinks.u.arpInterval: 10 needs"),
        (json!({"vlans": [5]}), plain.clone(), "networks.n: vlan: 0 (untagged) is not allowed"),
        (json!({}), json!({"uplink": "u"}), "networks.n.namespaces is missing"),
        (json!({}), network("uplink", json!("v")), "networks.n: uplink: \"v\" is not in"),
        (json!({}), network("routeTable", json!(254)), "networks.n.routeTable: \"254\""),
        (json!({}), network("containerPrefix", json!("a/b")), "containerPrefix: \"a/b\""),
        (json!({}), network("routes", json!({"::/0": "10.0.0.1"})), "routes.::/0: \"10.0.0.1\""),
        (json!({}), network("ipam", json!({})), "networks.n.ipam.type is missing"),
    ] {
        let error = with(uplink, network).unwrap_err();
        assert!(error.contains(words), "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn names_and_tables_never_clash(
        networks in prop::collection::vec(("e1?|[a-z]{13,14}", prop::sample::select(vec![251, 252, 256])), 3),
        picks in prop::collection::vec(0..3usize, 0..20),
    ) {
        let entries = networks.iter().enumerate().map(|(index, (prefix, table))| {
            let network = json!({
                "namespaces": "*", "uplink": "u", "containerPrefix": prefix, "routeTable": table,
            });
            (format!("n{index}"), network)
        });
        let config = parse(json!({"uplinks": {"u": {}}, "networks": Value::from_iter(entries)})).unwrap();
        let entry = |pick| json!({"network": format!("n{pick}"), "policyRoutes": {"::/0": "fd00::1"}});
        let annotation = Value::from_iter(picks.iter().map(entry)).to_string();

        let names: Vec<_> = picks.iter().zip(1..).map(|(pick, n)| format!("{}{n}", networks[*pick].0)).collect();
        let usable: BTreeSet<_> = names.iter().filter(|name| name.len() <= 15).collect();
        let planned = interfaces::plan(&annotation, "db", &config);
        prop_assert_eq!(planned.is_ok(), usable.len() == names.len());
        if let Ok(planned) = planned {
            prop_assert_eq!(Vec::from_iter(planned.iter().map(|it| it.name.to_string())), names);
            let tables: BTreeSet<_> = planned.iter().map(|it| it.policy.as_ref().unwrap().table).collect();
            prop_assert!(tables.len() == picks.len() && tables.range(253..=255).next().is_none());
        }
    }

    #[test]
    fn any_other_annotation_gets_a_short_printable_error(text in r#"(?s)(\[\{"network": ?)?[^\[\s\x{feff}].{0,200}"#) {
        let error = interfaces::plan(&text, "db", &NodeConfig::default()).unwrap_err().0;
        prop_assert!(error.starts_with("weir/interfaces") && error.len() < 1200, "{}", error);
        prop_assert!(!error.contains(char::is_control), "{:?}", error);
    }
}
