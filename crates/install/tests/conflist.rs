//! Edits of a config's text.

use proptest::prelude::*;
use serde_json::{Value, json};
use weir_install::conflist::{Stock, with_weir, without_weir, wrap, wrapped};

const CALICO: &str = r#"{
	"name": "k8s-pod-network", "cniVersion": "0.3.1",
	"plugins": [
		{ "type": "calico", "mtu": 1.440e3, "note": "\u00e9 ]}, \"type\": \"weir\"" },
		{
			"Type": "bandwidth", "capabilities": {"bandwidth": true, "other": true},
			"ingressRate": 1000000, "ingressBurst": "80000"
		},
		{"type": "portmap", "snat": true}
	]
}
"#;

fn plugins(text: &str) -> Vec<Value> {
    let list: Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).unwrap();
    list["plugins"].as_array().unwrap().clone()
}

fn added(text: &str, stock: Stock) -> String {
    with_weir(text, stock).unwrap().expect("a change")
}

fn list_of(plugins: &str) -> String {
    format!(r#"{{"cniVersion": "1.0.0", "name": "n", "plugins": [{plugins}]}}"#)
}

#[test]
fn a_stock_entry_hands_over_its_place_and_its_limits() {
    let text = added(CALICO, Stock::Replace);
    let mut entry = plugins(&text).remove(1);
    entry.as_object_mut().unwrap().remove("installer");
    let capabilities =
        json!({"bandwidth": true, "other": true, "io.kubernetes.cri.pod-annotations": true});
    assert_eq!(
        entry,
        json!({"type": "weir", "capabilities": capabilities,
               "ingressRate": 1000000, "ingressBurst": "80000"})
    );
    let (before, rest) = CALICO.split_once("{\n\t\t\t\"Type\"").unwrap();
    let (_, after) = rest.split_once("\n\t\t}").unwrap();
    assert!(text.starts_with(before) && text.ends_with(after), "{text}");
}

#[test]
fn the_mode_can_change_either_way() {
    let (enforcing, observing) = (added(CALICO, Stock::Replace), added(CALICO, Stock::Keep));
    assert_eq!(plugins(&observing)[..3], plugins(CALICO));
    assert_eq!(plugins(&observing)[3].get("ingressRate"), None);
    assert_eq!(added(&enforcing, Stock::Keep), observing);
    assert_eq!(added(&observing, Stock::Replace), enforcing);
    assert_eq!(added(CALICO, Stock::Undecided), observing);
    assert_eq!(with_weir(&enforcing, Stock::Undecided).unwrap(), None);
}

#[test]
fn a_stock_entry_that_shapes_only_some_subnets_hands_them_over() {
    let text = list_of(r#"{"type":"ptp"},{"type":"bandwidth","shapedSubnets":["10.0.0.0/8"]}"#);
    let text = added(&text, Stock::Replace);
    assert_eq!(plugins(&text)[1]["type"], "weir");
    assert_eq!(plugins(&text)[1]["shapedSubnets"], json!(["10.0.0.0/8"]));
    assert_eq!(with_weir(&text, Stock::Replace).unwrap(), None);
}

#[test]
fn a_later_installer_is_neither_fought_nor_undone() {
    let mut list: Value = serde_json::from_str(&added(CALICO, Stock::Keep)).unwrap();
    list["plugins"].as_array_mut().unwrap().push(json!({"type": "istio-cni"}));
    list.sort_all_objects();
    let text = serde_json::to_string_pretty(&list).unwrap();
    assert_eq!(with_weir(&text, Stock::Keep).unwrap(), None);

    let restored = without_weir(&text).unwrap().unwrap();
    assert_eq!(plugins(&restored), [plugins(CALICO), vec![json!({"type": "istio-cni"})]].concat());
}

#[test]
fn the_entry_moves_behind_a_stock_plugin_that_stays() {
    let mut list: Value =
        serde_json::from_str(&added(&list_of(r#"{"type":"ptp"}"#), Stock::Keep)).unwrap();
    list["plugins"].as_array_mut().unwrap().push(json!({"type": "bandwidth"}));
    for stock in [Stock::Keep, Stock::Undecided] {
        let text = added(&list.to_string(), stock);
        let kinds: Vec<_> = plugins(&text).iter().map(|plugin| plugin["type"].clone()).collect();
        assert_eq!(kinds, ["ptp", "bandwidth", "weir"]);
        assert_eq!(with_weir(&text, stock).unwrap(), None);
    }
}

#[test]
fn an_entry_written_by_hand_is_left_alone() {
    let text = list_of(r#"{"type":"ptp"},{"type":"bandwidth"},{"type":"weir","runDir":"/x"}"#);
    assert_eq!(with_weir(&text, Stock::Replace).unwrap(), None);
    assert_eq!(without_weir(&text).unwrap(), None);
    assert_eq!(wrap(r#"{"name":"n","type":"weir"}"#, "a.conf").unwrap(), None);
}

#[test]
fn a_config_that_cannot_take_the_entry_is_refused_with_the_reason() {
    let later = r#"{"type":"ptp"},{"type":"weir","installer":{"version":2}}"#;
    for (text, reason) in [
        (CALICO[..90].to_owned(), "EOF"),
        ("[]".into(), "not a JSON object"),
        (list_of(""), r#"no "plugins""#),
        (list_of("7"), "not a JSON object"),
        (list_of(later), "format version 2"),
        (CALICO.replace("0.3.1", "0.2.0"), r#"cniVersion is "0.2.0""#),
        (CALICO.replace("cniVersion", "x"), r#"no "cniVersion""#),
    ] {
        let error = with_weir(&text, Stock::Replace).unwrap_err().to_string();
        assert!(error.contains(reason), "{text}: {error}");
    }
}

const SPACE: &str = "[ \t\r\n]{0,3}";

fn plugin(kind: impl Strategy<Value = &'static str>) -> impl Strategy<Value = String> {
    (kind, SPACE, "\\PC{0,8}").prop_map(|(kind, s, note)| {
        format!(r#"{{{s}"type"{s}:"{kind}",{s}"egressRate":1e6,"note":{}{s}}}"#, json!(note))
    })
}

fn conflist() -> impl Strategy<Value = String> {
    let kinds = prop::sample::select(vec!["portmap", "bandwidth", "tuning"]);
    let rest = prop::collection::vec((SPACE, SPACE, plugin(kinds)), 0..4);
    ("\u{feff}?", SPACE, plugin(Just("ptp")), rest).prop_map(|(bom, s, first, rest)| {
        let rest: String = rest.iter().map(|(a, b, plugin)| format!("{a},{b}{plugin}")).collect();
        format!(r#"{bom}{s}{{"plugins":{s}[{s}{first}{rest}{s}],"cniVersion":"1.0.0"}}{s}"#)
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_run_of_modes_is_undone_to_the_byte(
        original in conflist(),
        modes in prop::collection::vec(
            prop::sample::select(vec![Stock::Replace, Stock::Keep, Stock::Undecided]), 1..5),
    ) {
        let mut text = original.clone();
        for stock in modes {
            text = with_weir(&text, stock).unwrap().unwrap_or(text);
            prop_assert_eq!(plugins(&text).iter().filter(|p| p["type"] == "weir").count(), 1);
            prop_assert_eq!(with_weir(&text, stock).unwrap(), None);
        }
        prop_assert_eq!(without_weir(&text).unwrap(), Some(original));
    }

    #[test]
    fn a_lone_config_comes_back_to_the_byte(bom in "\u{feff}?", a in SPACE, b in SPACE) {
        let text = format!(r#"{bom}{a}{{"name":{b}"n","cniVersion":"0.3.1","type":"ptp"}}{b}"#);
        let list = wrap(&text, "10-a.conf").unwrap().unwrap();
        prop_assert_eq!(plugins(&list).len(), 2);
        prop_assert_eq!(with_weir(&list, Stock::Replace).unwrap(), None);
        let file = "10-a.conf".to_owned();
        prop_assert_eq!(wrapped(&list).unwrap(), Some((file, text)));
    }
}
