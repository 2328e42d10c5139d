//! An upgrade meets what the last release stored and pinned. The fixtures are
//! never edited: a change that fails here needs a new version and a migration.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use serde_json::Value;
use weir_api::{
    lease::Lease,
    node_config::LastGood,
    paths::RunDir,
    record::Record,
    store::{self, AgentDirs, Versioned},
};
use weir_wiring::link_record::LinkRecord;

use super::{cluster::ClusterFile, overrides};
use crate::{attachment::takeover, bond::drains};

fn fixture(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "fixtures", name].iter().collect()
}

/// Whether `new` says all that `old` does. It may have more keys.
fn keeps(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (_, Value::Object(old)) => old.iter().all(|(key, old)| keeps(&new[key], old)),
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| keeps(new, old))
        }
        _ => new == old,
    }
}

fn json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Compares the fixture with what `save` writes to the path that it returns.
fn assert_kept(name: &str, save: impl FnOnce(&RunDir) -> PathBuf) {
    let dir = tempfile::tempdir().unwrap();
    let (new, old) = (json(&save(&RunDir(dir.path().into()))), json(&fixture(name)));
    assert!(keeps(&new, &old), "{name}: {old} became {new}");
}

fn assert_opens<T: Versioned>(name: &str) {
    let value: T = store::load(&fixture(name)).unwrap().unwrap();
    assert_kept(name, |dir| {
        let path = dir.path().join("copy.json");
        store::save(&path, &value).unwrap();
        path
    });
}

fn assert_cluster_opens(folder: &str) {
    let cluster = ClusterFile::new(&RunDir(fixture(folder)), "n1").load().unwrap();
    assert_kept(&format!("{folder}/{}", ClusterFile::FILE), |dir| {
        ClusterFile::new(dir, "n1").save(&cluster);
        dir.path().join(ClusterFile::FILE)
    });
}

#[test]
fn files_of_version_1_lose_nothing() {
    for kind in ["chained", "adopted", "routed", "links", "uplink", "kernel"] {
        assert_opens::<Record>(&format!("v1/record-{kind}.json"));
    }
    assert_opens::<overrides::Stored>("v1/overrides.json");
    assert_opens::<takeover::Stored>("v1/stock-shapers.json");
    assert_opens::<AgentDirs>("v1/agent.json");
    assert_opens::<LastGood>("v1/last-good-config.json");
    assert_opens::<Lease>("v1/lease.json");
    assert_opens::<weir_install::Setup>("v1/install.json");
    assert_cluster_opens("v1");
}

#[test]
fn link_records_of_version_1_lose_nothing() {
    for name in ["chained", "bonded", "siblings"] {
        assert_opens::<LinkRecord>(&format!("link-records-v1/{name}.json"));
    }
}

#[test]
fn files_with_the_keys_of_sharing_lose_nothing() {
    assert_opens::<Record>("sharing-v1/record.json");
    assert_opens::<overrides::Stored>("sharing-v1/overrides.json");
    assert_opens::<LinkRecord>("sharing-v1/link-record.json");
    assert_cluster_opens("sharing-v1");
}

#[test]
fn files_with_policies_controls_and_timed_overrides_lose_nothing() {
    assert_opens::<Record>("policy-v1/record.json");
    assert_opens::<overrides::Stored>("policy-v1/overrides.json");
    assert_cluster_opens("policy-v1");
}

#[test]
fn files_with_drains_and_balance_xor_lose_nothing() {
    assert_opens::<Record>("bonds-v1/record.json");
    assert_opens::<drains::Stored>("bonds-v1/drains.json");
}

#[test]
fn maps_of_layout_1_can_be_reused() {
    assert_eq!(weir_dataplane::maps::LAYOUT_VERSION, 1);
    let object = aya::include_bytes_aligned!("../../../dataplane-ebpf/weir.bpf.o");
    let describe = |(name, map): (&String, &aya_obj::Map)| {
        let (kind, key, value) = (map.map_type(), map.key_size(), map.value_size());
        format!("{name} type={kind} key={key} value={value} entries={}", map.max_entries())
    };
    let maps: Vec<_> = aya_obj::Object::parse(object).unwrap().maps.iter().map(describe).collect();
    for list in ["v1/maps.txt", "sharing-v1/maps.txt", "policy-v1/maps.txt", "bonds-v1/maps.txt"] {
        for pinned in fs::read_to_string(fixture(list)).unwrap().lines() {
            assert!(maps.iter().any(|map| map == pinned), "{pinned} is not among {maps:#?}");
        }
    }
}
