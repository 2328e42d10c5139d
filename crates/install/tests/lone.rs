//! A primary network whose config is one `.conf` or `.json`.

mod common;

use std::{fs, path::Path};

use common::{chain, contents, ensure, folder, restore};
use serde_json::{Value, json};
use weir_install::{
    conf_dir::{self, Ensured},
    conflist::{self, Stock},
    restore::{Outcome, users},
    stale_wrappers,
};

const LONE: &str = "{\"cniVersion\":\"0.3.1\",\"name\":\"n\",\"type\":\"bridge\"}\r\n";
const LIST: &str = r#"{"cniVersion":"1.0.0","name":"n","plugins":[{"type":"ptp"}]}"#;
const WRAPPER: &str = "10-a.chained-by-weir.conflist";

fn names(dir: &Path) -> Vec<String> {
    let name = |path: &Path| path.strip_prefix(dir).unwrap().to_str().unwrap().to_owned();
    contents(dir).keys().map(|path| name(path)).collect()
}

fn text(dir: &Path, name: &str) -> String {
    fs::read_to_string(dir.join(name)).unwrap()
}

/// What release 0.1.0 put in a lone config's place.
fn renamed(lone: &str, name: &str) -> String {
    conflist::wrap(lone, name).unwrap().unwrap()
}

/// As another installer would, which also formats the file anew.
fn joined(list: &str, kind: &str) -> String {
    let mut list: Value = serde_json::from_str(list).unwrap();
    list["plugins"].as_array_mut().unwrap().push(json!({"type": kind}));
    list.sort_all_objects();
    format!("{list:#}")
}

fn thick_multus(primary: &str) -> String {
    json!({"cniVersion": "0.3.1", "name": "multus", "type": "multus-shim",
           "clusterNetwork": format!("/host/etc/cni/net.d/{primary}")})
    .to_string()
}

fn thin_multus(primary: &str) -> String {
    format!(r#"{{"cniVersion":"0.3.1","name":"multus","type":"multus","delegates":[{primary}]}}"#)
}

/// The file that Multus takes for the primary network, if it passes over `own`.
fn picked_by_multus(dir: &Path, own: &str) -> String {
    names(dir).into_iter().find(|name| !name.starts_with(own)).unwrap()
}

#[test]
fn it_stays_as_it_is_beside_a_wrapper_that_outranks_it() {
    for files in [
        &[("10-a.conf", LONE)][..],
        &[("10-a.json", LONE), ("20-b.conflist", LIST)],
        &[("10-a.conf", LONE), ("10-a.conflist", LIST), ("10-a.json", LIST)],
        &[("10-a.conf", LONE), ("n/10-only-for-lists.conf", r#"{"type":"bandwidth"}"#)],
    ] {
        let temp = folder(files);
        let (dir, wrapper) = (temp.path(), temp.path().join(WRAPPER));
        let before = contents(dir);
        assert_eq!(ensure(dir), Ensured::Written(wrapper.clone()));
        assert_eq!(ensure(dir), Ensured::Present(wrapper.clone()));
        assert_eq!(chain(dir), ["bridge", "weir"]);
        let mut during = contents(dir);
        assert_eq!(during.remove(&wrapper).unwrap().0, 0o100640);
        assert_eq!(during, before);

        assert_eq!(restore(dir), [Outcome::Removed(wrapper)]);
        assert_eq!(contents(dir), before);
    }
}

#[test]
fn the_wrapper_follows_it_when_it_is_rewritten_renamed_or_removed() {
    let temp = folder(&[("10-a.conf", LONE)]);
    let (dir, lone) = (temp.path(), temp.path().join("10-a.conf"));
    ensure(dir);
    fs::write(&lone, &LONE[..20]).unwrap();
    conf_dir::ensure(dir, Stock::Replace).unwrap_err();
    assert_eq!(chain(dir), ["bridge", "weir"]);

    fs::write(&lone, LONE.replace("bridge", "ptp")).unwrap();
    assert_eq!(stale_wrappers(dir).unwrap(), [dir.join(WRAPPER)]);
    assert_eq!(conf_dir::follow(dir).unwrap(), [dir.join(WRAPPER)]);
    assert_eq!(chain(dir), ["ptp", "weir"]);
    assert!(stale_wrappers(dir).unwrap().is_empty());

    fs::rename(&lone, dir.join("30-c.json")).unwrap();
    ensure(dir);
    assert_eq!(names(dir), ["30-c.chained-by-weir.conflist", "30-c.json"]);
    fs::remove_file(dir.join("30-c.json")).unwrap();
    assert_eq!(ensure(dir), Ensured::NoConfig);
    assert!(names(dir).is_empty());
}

#[test]
fn uninstalling_does_not_bring_back_one_that_its_owner_removed() {
    let temp = folder(&[("10-a.conf", LONE)]);
    ensure(temp.path());
    fs::remove_file(temp.path().join("10-a.conf")).unwrap();
    restore(temp.path());
    assert!(names(temp.path()).is_empty());
}

#[test]
fn the_wrapper_outranks_nothing_else() {
    // The last sorts between the wrapper and the lone config.
    for name in ["05-b.conflist", "10-a-b.conflist", "10-a.cilium.conflist"] {
        let temp = folder(&[("10-a.conf", LONE)]);
        let dir = temp.path();
        ensure(dir);
        fs::write(dir.join(name), LIST).unwrap();
        ensure(dir);
        assert_eq!(names(dir), [name, "10-a.conf"]);
        assert_eq!(chain(dir), ["ptp", "weir"]);
    }
}

#[test]
fn the_wrapper_does_not_hide_one_that_can_no_longer_be_wrapped() {
    let temp = folder(&[("10-a.conf", LONE)]);
    let dir = temp.path();
    ensure(dir);
    fs::write(dir.join("10-a.conf"), LONE.replace("0.3.1", "0.2.0")).unwrap();
    let error = conf_dir::ensure(dir, Stock::Replace).unwrap_err().to_string();
    assert!(error.contains("10-a.conf\"") && error.contains("0.2.0"), "{error}");
    assert_eq!(names(dir), ["10-a.conf"]);
}

#[test]
fn a_damaged_wrapper_is_made_anew() {
    let temp = folder(&[("10-a.conf", LONE), (WRAPPER, "{")]);
    ensure(temp.path());
    assert_eq!(chain(temp.path()), ["bridge", "weir"]);
}

#[test]
fn a_plugin_that_joins_the_wrapper_is_neither_fought_nor_dropped() {
    let temp = folder(&[("10-a.conf", LONE)]);
    let (dir, wrapper) = (temp.path(), temp.path().join(WRAPPER));
    ensure(dir);
    fs::write(&wrapper, joined(&text(dir, WRAPPER), "istio-cni")).unwrap();
    assert_eq!(ensure(dir), Ensured::Present(wrapper.clone()));
    assert_eq!(restore(dir), [Outcome::KeptForPlugin(wrapper)]);
    assert_eq!(chain(dir), ["bridge", "istio-cni"]);
    ensure(dir);
    assert_eq!(chain(dir), ["bridge", "istio-cni", "weir"]);
}

#[test]
fn one_that_the_first_release_renamed_comes_back_from_any_step() {
    let old = joined(&renamed(LONE, "10-a.conf"), "tuning");
    let done = folder(&[("10-a.conflist", &old)]);
    ensure(done.path());
    let wrapper = text(done.path(), WRAPPER);
    let steps = [
        ("10-a.conflist", &*old),
        (WRAPPER, &wrapper),
        ("10-a.conf", &text(done.path(), "10-a.conf")),
    ];
    for count in 1..=steps.len() {
        let temp = folder(&steps[..count]);
        assert_eq!(chain(temp.path()), ["bridge", "weir", "tuning"]);
        ensure(temp.path());
        assert_eq!(names(temp.path()), [WRAPPER, "10-a.conf"]);
        assert_eq!(chain(temp.path()), ["bridge", "weir", "tuning"]);
    }
}

#[test]
fn one_that_the_first_release_renamed_comes_back_to_the_byte_unless_there_is_a_newer() {
    let (old, newer) = (renamed(LONE, "10-a.conf"), LONE.replace("bridge", "ptp"));
    for (files, wanted) in [
        (&[("10-a.conflist", &*old)][..], LONE),
        (&[("10-a.conf.conflist", &old)], LONE),
        (&[("10-a.conflist", &old), ("10-a.conf", &newer)], &newer),
    ] {
        let (installed, uninstalled) = (folder(files), folder(files));
        ensure(installed.path());
        assert_eq!(names(installed.path()), [WRAPPER, "10-a.conf"]);
        assert_eq!(text(installed.path(), "10-a.conf"), wanted);
        restore(uninstalled.path());
        let left: Vec<_> = contents(uninstalled.path()).into_iter().collect();
        assert_eq!(left, [(uninstalled.path().join("10-a.conf"), (0o100640, wanted.into()))]);
    }
}

#[test]
fn the_thick_multus_passes_over_its_wrapper_which_goes_with_it() {
    let multus = thick_multus("10-a.conflist");
    let temp = folder(&[("00-multus.conf", &multus), ("10-a.conflist", LIST)]);
    let dir = temp.path();
    ensure(dir);
    assert_eq!(chain(dir), ["multus-shim", "weir"]);
    assert_eq!(picked_by_multus(dir, "00-multus"), "10-a.conflist");
    fs::remove_file(dir.join("00-multus.conf")).unwrap();
    ensure(dir);
    assert_eq!(names(dir), ["10-a.conflist"]);
    assert_eq!(chain(dir), ["ptp", "weir"]);
}

#[test]
fn a_wrapper_that_the_thick_multus_reads_is_there_while_the_lone_config_is() {
    let old = renamed(LONE, "10-a.conf");
    for (first, name) in
        [(("10-a.conf", LONE), WRAPPER), (("10-a.conflist", &old), "10-a.conflist")]
    {
        let temp = folder(&[first, ("00-multus.conf", &thick_multus(name))]);
        let dir = temp.path();
        ensure(dir);
        assert!(text(dir, name).contains("bridge") && text(dir, "10-a.conf") == LONE);
        fs::remove_file(dir.join("10-a.conf")).unwrap();
        ensure(dir);
        assert!(!dir.join(name).exists());
        fs::write(dir.join("10-a.conf"), LONE.replace("bridge", "ptp")).unwrap();
        ensure(dir);
        assert!(text(dir, name).contains("ptp"));

        assert!(restore(dir).contains(&Outcome::KeptForMultus(dir.join(name))));
        assert!(text(dir, name).contains("ptp") && users(dir).unwrap().is_empty());
        fs::remove_file(dir.join("00-multus.conf")).unwrap();
        restore(dir);
        assert_eq!(names(dir), ["10-a.conf"]);
    }
}

#[test]
fn the_thin_multus_gets_the_entry_from_the_config_that_it_embeds() {
    for (name, primary) in [("10-a.conflist", LIST), ("10-a.conf", LONE)] {
        let multus = thin_multus(primary);
        let temp = folder(&[("00-multus.conf", &multus), (name, primary)]);
        let dir = temp.path();
        ensure(dir);
        assert_eq!(text(dir, "00-multus.conf"), multus);
        let picked = text(dir, &picked_by_multus(dir, "00-multus.conf"));
        assert!(picked.contains("\"weir\"") && !picked.contains("multus"), "{picked}");

        fs::write(dir.join("00-multus.conf"), thin_multus(&picked)).unwrap();
        assert!(matches!(ensure(dir), Ensured::Present(_)));
        restore(dir);
        assert_eq!(names(dir), ["00-multus.conf", name]);
        assert_eq!(users(dir).unwrap(), [dir.join("00-multus.conf")]);
    }
}

#[test]
fn the_thin_multus_is_not_wrapped_while_its_primary_is_away() {
    let temp = folder(&[("00-multus.conf", &thin_multus(LIST))]);
    let error = conf_dir::ensure(temp.path(), Stock::Replace).unwrap_err().to_string();
    assert!(error.contains("embeds the network \"n\""), "{error}");
    assert_eq!(names(temp.path()), ["00-multus.conf"]);
}

#[test]
fn a_renamed_thin_multus_calls_weir_until_it_is_written_again() {
    let old = renamed(&thin_multus(LIST), "00-multus.conf");
    let temp = folder(&[("00-multus.conflist", &old), ("10-a.conflist", LIST)]);
    let dir = temp.path();
    assert_eq!(ensure(dir), Ensured::Written(dir.join("10-a.conflist")));
    assert_eq!(chain(dir), ["multus", "weir"]);
    fs::write(dir.join("00-multus.conf"), thin_multus(&text(dir, "10-a.conflist"))).unwrap();
    ensure(dir);
    assert_eq!(names(dir), ["00-multus.conf", "10-a.conflist"]);
}

#[test]
fn a_wrapper_that_cilium_has_set_aside_goes_and_cilium_keeps_its_copy() {
    let temp = folder(&[("10-a.conf", LONE)]);
    let dir = temp.path();
    ensure(dir);
    fs::write(dir.join("05-cilium.conflist"), joined(&text(dir, WRAPPER), "cilium-cni")).unwrap();
    for name in [WRAPPER, "10-a.conf"] {
        fs::rename(dir.join(name), dir.join(format!("{name}.cilium_bak"))).unwrap();
    }
    fs::write(dir.join("20-b.conflist.cilium_bak"), renamed(LONE, "20-b.conf")).unwrap();
    restore(dir);
    assert_eq!(names(dir), ["05-cilium.conflist", "10-a.conf.cilium_bak", "20-b.conf.cilium_bak"]);
    assert_eq!(chain(dir), ["bridge", "cilium-cni"]);
    assert_eq!(text(dir, "20-b.conf.cilium_bak"), LONE);
}
