//! Networks that have plugins in a folder of drop-ins.

mod common;

use std::{fs, path::Path};

use common::{chain, contents, ensure, folder, restore};
use proptest::prelude::*;
use serde_json::{Value, json};
use weir_install::{
    conf_dir::{self, Ensured},
    conflist::Stock,
    restore::users,
};

const LIST: &str = r#"{"cniVersion":"1.0.0","name":"pods","plugins":[{"type":"ptp"}]}"#;
const EMPTY: &str = r#"{"cniVersion":"1.1.0","name":"pods"}"#;
const PTP: &str = r#"{"type":"ptp"}"#;
const STOCK: &str = " {\"type\": \"bandwidth\", \"egressRate\": 1000000}\r\n";
const BY_HAND: &str = r#"{"type":"weir"}"#;
const TUNING: &str = r#"{"type":"tuning"}"#;

fn json(dir: &Path, name: &str) -> Value {
    serde_json::from_slice(&fs::read(dir.join(name)).unwrap()).unwrap()
}

/// The plugins that a runtime with an earlier libcni calls.
fn inline_chain(dir: &Path) -> Vec<String> {
    let plugins = json(dir, "10-a.conflist")["plugins"].as_array().cloned().unwrap_or_default();
    plugins.iter().map(|plugin| plugin["type"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_stock_drop_in_hands_over_its_place_and_limits_or_is_followed() {
    let temp = folder(&[("10-a.conflist", LIST), ("pods/20-limit.conf", STOCK)]);
    let dir = temp.path();
    let before = contents(dir);
    for _ in 0..2 {
        ensure(dir);
        assert_eq!(chain(dir), ["ptp", "weir", "weir"]);
        assert_eq!(inline_chain(dir), ["ptp", "weir"]);
        assert_eq!(json(dir, "pods/20-limit.conf")["egressRate"], 1_000_000);
        assert!(matches!(conf_dir::ensure(dir, Stock::Undecided), Ok(Ensured::Present(_))));

        conf_dir::ensure(dir, Stock::Keep).unwrap();
        assert_eq!(chain(dir), ["ptp", "bandwidth", "weir"]);
        let mut during = contents(dir);
        during.remove(&dir.join("pods/zz-weir.conf")).unwrap();
        assert_eq!(during, before);
    }
}

#[test]
fn drop_ins_that_come_and_go_are_followed() {
    let temp = folder(&[("10-a.conflist", LIST), ("pods/30-tune.conf", TUNING)]);
    let dir = temp.path();
    ensure(dir);
    assert_eq!(chain(dir), ["ptp", "weir", "tuning"]);
    for name in ["pods/20-limit.conf", "pods/zzz.conf"] {
        fs::write(dir.join(name), STOCK).unwrap();
        conf_dir::ensure(dir, Stock::Keep).unwrap();
        let chain = chain(dir);
        assert_eq!(chain.iter().position(|kind| kind == "weir"), Some(chain.len() - 1));
    }
    for name in ["pods/20-limit.conf", "pods/zzz.conf"] {
        fs::remove_file(dir.join(name)).unwrap();
    }
    ensure(dir);
    assert_eq!(chain(dir), ["ptp", "weir", "tuning"]);
}

#[test]
fn an_entry_that_multus_still_calls_stays_behind_a_stock_drop_in() {
    let temp = folder(&[("10-a.conflist", LIST), ("pods/30-tune.conf", TUNING)]);
    let dir = temp.path();
    ensure(dir);
    let multus = json!({"cniVersion": "1.0.0", "name": "multus", "type": "multus-shim",
                        "clusterNetwork": "/host/etc/cni/net.d/10-a.conflist"});
    fs::write(dir.join("00-multus.conf"), multus.to_string()).unwrap();
    fs::write(dir.join("pods/20-limit.conf"), STOCK).unwrap();
    conf_dir::ensure(dir, Stock::Keep).unwrap();
    assert_eq!(inline_chain(dir), ["ptp"]);
    ensure(dir);
    assert_eq!(inline_chain(dir), ["ptp", "weir"]);
    assert_eq!(json(dir, "pods/20-limit.conf")["type"], "weir");
}

#[test]
fn a_conflist_without_plugins_gets_a_drop_in_while_it_has_a_primary() {
    let temp = folder(&[("10-a.conflist", EMPTY), ("pods/10-main.conf", PTP)]);
    let dir = temp.path();
    assert_eq!(ensure(dir), Ensured::Written(dir.join("pods/zz-weir.conf")));
    assert_eq!(chain(dir), ["ptp", "weir"]);
    fs::remove_file(dir.join("pods/10-main.conf")).unwrap();
    let error = conf_dir::ensure(dir, Stock::Replace).unwrap_err().to_string();
    assert!(error.contains(r#"no "plugins""#), "{error}");
    assert!(users(dir).unwrap().is_empty());
}

#[test]
fn an_entry_by_hand_stays_and_does_not_leave_an_earlier_runtime_without_weir() {
    let temp = folder(&[("10-a.conflist", LIST), ("pods/50-weir.conf", BY_HAND)]);
    let dir = temp.path();
    ensure(dir);
    assert_eq!(inline_chain(dir), ["ptp", "weir"]);
    restore(dir);
    assert_eq!(users(dir).unwrap(), [dir.join("pods/50-weir.conf")]);
}

#[test]
fn only_what_libcni_loads_is_a_drop_in() {
    let with = |key: &str, value: Value| LIST.replacen('{', &format!("{{\"{key}\":{value},"), 1);
    for (list, name, is_loaded) in [
        (with("loadOnlyInlinedPlugins", json!(true)), "pods/a.conf", false),
        (with("loadOnlyInlinedPlugins", json!("True")), "pods/a.conf", false),
        (with("loadOnlyInlinedPlugins", json!("false")), "pods/a.conf", true),
        (with("loadonlyinlinedplugins", json!(true)), "pods/a.conf", true),
        (LIST.into(), "pods/a.json", false),
        (LIST.into(), "pods/a.conf/b.conf", false),
        (LIST.into(), "10-a/a.conf", false),
        (LIST.replace("pods", "a/b"), "a/b/a.conf", false),
    ] {
        let temp = folder(&[("10-a.conflist", &list), (name, STOCK)]);
        ensure(temp.path());
        assert_eq!(json(temp.path(), name)["type"] == "weir", is_loaded, "{list} and {name}");
    }
    let temp = folder(&[("10-a.conflist", &with("loadOnlyInlinedPlugins", json!(1)))]);
    let error = conf_dir::ensure(temp.path(), Stock::Replace).unwrap_err().to_string();
    assert!(error.contains("loadOnlyInlinedPlugins is \"1\""), "{error}");
}

#[test]
fn a_broken_drop_in_is_named_and_does_not_keep_weir_from_an_earlier_runtime() {
    let temp = folder(&[("10-a.conflist", LIST), ("pods/a.conf", "{")]);
    ensure(temp.path());
    assert_eq!(inline_chain(temp.path()), ["ptp", "weir"]);
    let error = weir_install::inspect(temp.path()).unwrap_err().to_string();
    assert!(error.contains("pods/a.conf") && error.contains("EOF"), "{error}");
}

#[test]
fn weir_is_not_left_ahead_of_a_stock_drop_in_that_it_cannot_edit() {
    let temp = folder(&[("10-a.conflist", LIST), ("pods/20-limit.conf", TUNING)]);
    let (dir, limit) = (temp.path(), temp.path().join("pods/20-limit.conf"));
    ensure(dir);
    // A directory in the place of Weir's temporary file stops even root.
    fs::create_dir(dir.join("pods/.weir.draft")).unwrap();
    fs::write(&limit, STOCK).unwrap();
    let error = conf_dir::ensure(dir, Stock::Replace).unwrap_err().to_string();
    assert!(error.contains("cannot write to"), "{error}");
    assert_eq!(chain(dir), ["ptp", "bandwidth"]);

    fs::remove_dir(dir.join("pods/.weir.draft")).unwrap();
    fs::write(&limit, b"{\"type\":\"bandwidth\",\"note\":\"caf\xe9\"}").unwrap();
    ensure(dir);
    assert_eq!(chain(dir), ["ptp", "bandwidth", "weir"]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_run_of_modes_keeps_weir_behind_the_stock_plugin_and_is_undone(
        list in prop::sample::select(vec![LIST, EMPTY]),
        drop_ins in prop::collection::vec(prop::sample::select(vec![STOCK, TUNING]), 0..4),
        modes in prop::collection::vec(
            prop::sample::select(vec![Stock::Replace, Stock::Keep, Stock::Undecided]), 1..4),
    ) {
        let mut files = vec![("10-a.conflist", list)];
        if list == EMPTY {
            files.push(("pods/0.conf", PTP));
        }
        files.extend(["pods/1.conf", "pods/zz-weir.conf", "pods/zzz.conf"].into_iter().zip(drop_ins));
        let temp = folder(&files);
        let dir = temp.path();
        let before = contents(dir);
        for stock in modes {
            conf_dir::ensure(dir, stock).unwrap();
            prop_assert!(matches!(conf_dir::ensure(dir, stock), Ok(Ensured::Present(_))));
            let chain = chain(dir);
            let weir = chain.iter().position(|kind| kind == "weir");
            let last_stock = chain.iter().rposition(|kind| kind == "bandwidth");
            prop_assert!(weir > last_stock.max(Some(0)), "{chain:?}");
            if list == LIST && last_stock.is_none() {
                prop_assert_eq!(inline_chain(dir), ["ptp", "weir"]);
            }
        }
        restore(dir);
        prop_assert_eq!(contents(dir), before);
    }
}
