//! The config parser: what configs mean, and that their spelling changes nothing.

use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};
use weir::{
    config::{self, Config, Wiring, bond::Datapath},
    error::{Code, Result},
    result::Allocation,
};
use weir_api::{
    bond::MacPolicy,
    json::MAX_DEPTH,
    rate::{Bandwidth, Burst, Limit, Rate},
    record::RecordLimits,
};

const CONTAINERD: &str = include_str!("configs/containerd.json");
const STATIC: &str = include_str!("configs/static.json");
const BOND: &str = include_str!("configs/bond.json");
const UPLINK: &str = include_str!("configs/uplink.json");
const SAMPLES: [&str; 4] = [CONTAINERD, STATIC, BOND, UPLINK];

fn parse(text: impl AsRef<[u8]>) -> Result<Config> {
    Config::parse(&config::read(text.as_ref())?)
}

fn limits(keys: Value, primary: bool) -> RecordLimits {
    let mut config = json!({"name": "n", "type": "bandwidth"});
    config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    parse(config.to_string()).unwrap().limits.for_record(primary)
}

fn bandwidth(rate: u64, burst: Option<u64>) -> Bandwidth {
    Bandwidth { rate: Rate::new(rate).unwrap(), burst: burst.map(Burst::from_bits) }
}

#[test]
fn a_runtimes_limit_has_no_burst() {
    let limits = parse(CONTAINERD).unwrap().limits.for_record(true);
    assert_eq!(limits.runtime.ingress, Some(bandwidth(3_000_000, None)));
    assert_eq!((limits.runtime.egress, limits.config), (None, Default::default()));
    assert_eq!(Vec::from_iter(limits.annotations.keys()), ["kubernetes.io/ingress-bandwidth"]);
    assert!(limits.capability && limits.unshaped_subnets.len() == 2);
}

#[test]
fn one_static_key_sets_both_directions() {
    let config = parse(STATIC).unwrap().limits.for_record(true).config;
    assert_eq!(config.egress, Some(Limit::Limited(bandwidth(8_000_000, Some(80_000)))));
    assert_eq!(config.ingress, Some(Limit::Unlimited));
    assert_eq!(limits(json!({"ingressRate": 0}), true).config.egress, Some(Limit::Unlimited));
    assert_eq!(limits(json!({"ingressRate": null}), true).config.egress, None);
}

#[test]
fn a_selections_bandwidth_belongs_to_its_interface() {
    let sent = |burst: u32| json!({"runtimeConfig": {"bandwidth": {"egressRate": 5000, "egressBurst": burst}}});
    let chosen = bandwidth(5000, Some(900));
    assert_eq!(limits(sent(900), false).config.egress, Some(Limit::Limited(chosen)));
    assert_eq!(limits(sent(900), true).runtime.egress, Some(chosen));
    let inherited = limits(sent(u32::MAX), false);
    assert_eq!(
        (inherited.config.egress, inherited.runtime.egress),
        (None, Some(bandwidth(5000, None)))
    );
}

#[test]
fn a_latin_1_byte_in_an_ignored_key_changes_nothing() {
    let commented = [b"{\"comment\": \"caf\xe9\",", &STATIC.as_bytes()[1..]].concat();
    assert_eq!(parse(commented).unwrap(), parse(STATIC).unwrap());
    let error = parse(b"{\"type\": \"weir\", \"name\": \"caf\xe9\"}").unwrap_err();
    assert!(error.message.starts_with("name: "), "{error}");
}

#[test]
fn bond_keys_are_read() {
    let Wiring::Bonded(bond, interface) = parse(BOND).unwrap().wiring else { panic!("no bond") };
    assert_eq!(Vec::from_iter(bond.links.iter().map(|link| link.as_str())), ["net1", "net2"]);
    assert_eq!((bond.mac_policy, bond.datapath), (MacPolicy::Follow, Datapath::Auto));
    assert_eq!((bond.options.updelay, bond.options.arp_interval), (200, 10));
    assert!(bond.links_in_container && interface.mtu == Some(1400));

    let other_mode = parse(BOND.replace("active-backup", "802.3ad")).unwrap().wiring;
    assert!(matches!(other_mode, Wiring::Bonded(bond, _) if bond.datapath == Datapath::Kernel));
}

#[test]
fn size_and_depth_have_exact_limits() {
    let nested = |depth: usize| {
        format!(
            r#"{{"name":"n","s":"[[\"[[","x":{}{}}}"#,
            "[".repeat(depth - 1),
            "]".repeat(depth - 1)
        )
    };
    assert!(parse(nested(MAX_DEPTH)).is_ok());
    assert_eq!(parse(nested(MAX_DEPTH + 1)).unwrap_err().code, Code::DECODE);
    let padded = |len: usize| BOND.to_owned() + &" ".repeat(len - BOND.len());
    assert!(parse(padded(config::MAX_BYTES)).is_ok());
    assert_eq!(parse(padded(config::MAX_BYTES + 1)).unwrap_err().code, Code::DECODE);
    assert_eq!(config::read(std::io::repeat(b' ')).unwrap_err().code, Code::DECODE);
}

/// Writes a config again with the same meaning, as `coin` decides.
fn respell(value: &Value, coin: &mut impl FnMut() -> bool) -> String {
    match value {
        Value::Object(entries) => {
            let mut written = Vec::new();
            for (key, value) in entries {
                let mut recase = || -> String {
                    let flip = |c: char| if coin() { c.to_ascii_uppercase() } else { c };
                    key.to_ascii_lowercase().chars().map(flip).collect()
                };
                let (early, key_again, last) = (recase(), recase(), recase());
                if coin() {
                    written.push(format!("\"{early}\": -1, \"{key_again}\": [\"overruled\"]"));
                }
                // Annotations are data, and keep their case.
                let value = match key.ends_with("pod-annotations") {
                    true => value.to_string(),
                    false => respell(value, coin),
                };
                written.push(format!("\"{last}\":{value}"));
            }
            format!("{{{}}}", written.join(if coin() { ",\r\n\t" } else { "," }))
        }
        Value::Array(items) => {
            format!("[{}]", Vec::from_iter(items.iter().map(|it| respell(it, coin))).join(" ,"))
        }
        Value::Number(_) | Value::Bool(_) if coin() => format!("\"{value}\""),
        Value::Number(_) if coin() => format!("{value}.0"),
        other => other.to_string(),
    }
}

fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        any::<i64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        any::<bool>().prop_map(Value::from),
        "(?s).{0,300}".prop_map(Value::from),
    ];
    leaf.prop_recursive(2, 8, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            ("name|type|bandwidth|mac", inner).prop_map(|(key, value)| json!({key: value})),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn spelling_changes_nothing(sample in 0..4usize, coins in any::<[bool; 31]>()) {
        let mut coins = coins.into_iter().cycle();
        let mut coin = || coins.next().unwrap();
        let bom = if coin() { "\u{feff}" } else { "" };
        let text = respell(&serde_json::from_str(SAMPLES[sample]).unwrap(), &mut coin);
        prop_assert_eq!(parse(format!("{bom}{text}\r\n")), Ok(parse(SAMPLES[sample]).unwrap()));
    }

    #[test]
    fn what_the_stock_plugin_takes_is_taken(rate in any::<u64>(), shift in 0..64u32, burst in 1..34_359_738_360u64) {
        let rate = (rate >> shift).max(1);
        let limit = limits(json!({"ingressRate": rate, "ingressBurst": burst}), true).config.ingress;
        let taken = limit.and_then(Limit::bandwidth).unwrap().rate.bits_per_second();
        prop_assert_eq!(taken, rate.clamp(1000, 1_000_000_000_000_000));
    }

    #[test]
    fn an_error_names_its_key_and_stays_short(sample in 0..4usize, at in any::<usize>(), value in any_json()) {
        let mut config: Value = serde_json::from_str(SAMPLES[sample]).unwrap();
        let entries = config.as_object_mut().unwrap();
        let key = entries.keys().nth(at % entries.len()).unwrap().clone();
        prop_assume!(key != "type");
        entries[&key] = value;
        if let Err(error) = parse(config.to_string()) {
            prop_assert!(error.message.contains(&key) && error.message.len() < 1200, "{}", error);
            prop_assert!(!error.message.contains(char::is_control), "{:?}", error);
        }
    }

    #[test]
    fn a_cut_off_config_is_refused(sample in 0..4usize, at in any::<usize>()) {
        let text = SAMPLES[sample].trim_end();
        prop_assert_eq!(parse(&text[..at % text.len()]).unwrap_err().code, Code::DECODE);
    }

    #[test]
    fn an_ipam_result_is_read_or_refused(key in "ips|routes|ip4|ip6|dns", value in any_json()) {
        if let Err(error) = Allocation::parse(&json!({&key: value}).to_string()) {
            prop_assert!(error.0.starts_with(&key), "{}", error);
        }
    }
}
