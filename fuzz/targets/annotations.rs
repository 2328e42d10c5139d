//! A pod's annotations: whatever they hold, the cap stands and no forbidden
//! network is joined.

#![no_main]

use std::sync::LazyLock;

use serde_json::{from_value, json};
use weir_api::{
    annotations, interfaces,
    node_config::NodeConfig,
    rate::{Direction, Rate},
    record::Record,
    sharing::Class,
};
use weir_policy::{cluster, keys, limits};

static CONFIG: LazyLock<NodeConfig> = LazyLock::new(|| {
    let config = json!({
        "limits": {"max": {"egress": "10M"}},
        "uplinks": {"u": {"links": ["a"]}},
        "networks": {
            "open": {"namespaces": ["shop"], "uplink": "u", "routeTable": 252,
                     "ipam": {"type": "host-local"}},
            "shut": {"namespaces": ["db"], "uplink": "u"},
        },
    });
    from_value(config).unwrap()
});

static RECORD: LazyLock<Record> = LazyLock::new(|| {
    let record = json!({
        "containerId": "c1", "interface": "eth0", "network": "net", "createdMicros": 1,
        "netns": {"path": "/run/netns/web", "cookie": 1}, "phase": "ready",
        "kind": {"type": "chained"}, "pod": {"namespace": "shop", "name": "web"},
    });
    from_value(record).unwrap()
});

libfuzzer_sys::fuzz_target!(|text: &str| {
    match interfaces::plan(text, "shop", &CONFIG) {
        Ok(planned) => assert!(planned.iter().all(|it| it.network.as_str() == "open")),
        Err(error) => assert!(!error.0.contains(char::is_control), "{:?}", error.0),
    }

    let stray = keys::Object::Pod.stray_keys(&[(text.to_owned(), String::new())].into());
    assert!(!stray.concat().contains(char::is_control));

    let keys = [
        annotations::BANDWIDTH.egress,
        annotations::STANDARD_BANDWIDTH.egress,
        annotations::BURST.egress,
        annotations::UNSHAPED_SUBNETS,
        annotations::CLASS,
        annotations::PACKET_RATE.egress,
        annotations::DSCP,
        annotations::PER_NODE_BANDWIDTH.egress,
    ];
    let values = keys.iter().zip(text.split('|'));
    let mut record = RECORD.clone();
    record.limits.annotations =
        values.map(|(key, value)| (key.to_string(), value.into())).collect();
    let mut cluster = cluster::Cluster::default();
    let plan = limits::plan(&record, Default::default(), &CONFIG, &cluster);
    assert!(plan.enforced(Direction::Egress).unwrap().rate <= Rate::clamped(10_000_000));
    assert!(plan.unshaped.is_empty() && plan.terms.class <= Class::Normal);

    // The same text on the namespace, whose list of subnets is read.
    cluster.namespaces.insert("shop".into(), record.limits.annotations.clone());
    let plan = limits::plan(&record, Default::default(), &CONFIG, &cluster);
    assert!(!plan.directions.egress.invalid.concat().contains(char::is_control));
});
