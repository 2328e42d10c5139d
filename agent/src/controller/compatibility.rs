//! An upgrade meets what the last release stored and pinned. The fixtures are
//! never edited: a change that fails here needs a new version and a migration.

use std::{env, fs, path::PathBuf};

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
use crate::attachment::takeover;

fn fixture(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "fixtures/v1", name].iter().collect()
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

/// Saves again what `copy` read from the fixture, and compares the files.
fn assert_kept(name: &str, copy: impl FnOnce(&RunDir)) {
    let dir = tempfile::tempdir().unwrap();
    copy(&RunDir(dir.path().into()));
    let [new, old] = [dir.path().join(name), fixture(name)]
        .map(|path| serde_json::from_slice::<Value>(&fs::read(path).unwrap()).unwrap());
    assert!(keeps(&new, &old), "{name}: {old} became {new}");
}

fn assert_opens<T: Versioned>(name: &str) {
    let value: T = store::load(&fixture(name)).unwrap().unwrap();
    assert_kept(name, |dir| store::save(&dir.path().join(name), &value).unwrap());
}

#[test]
fn files_of_version_1_lose_nothing() {
    for kind in ["chained", "adopted", "routed", "links", "uplink", "kernel"] {
        assert_opens::<Record>(&format!("record-{kind}.json"));
    }
    assert_opens::<overrides::Stored>("overrides.json");
    assert_opens::<takeover::Stored>("stock-shapers.json");
    assert_opens::<AgentDirs>("agent.json");
    assert_opens::<LastGood>("last-good-config.json");
    assert_opens::<Lease>("lease.json");
    assert_opens::<weir_install::Setup>("install.json");
    let cluster = ClusterFile::new(&RunDir(fixture("")), "n1").load().unwrap();
    assert_kept(ClusterFile::FILE, |dir| ClusterFile::new(dir, "n1").save(&cluster));
}

#[test]
fn link_records_of_version_1_lose_nothing() {
    for name in ["chained.json", "bonded.json", "siblings.json"] {
        let old = fixture("../link-records-v1").join(name);
        let links: LinkRecord = store::load(&old).unwrap().unwrap();
        let mut old: Value = serde_json::from_slice(&fs::read(old).unwrap()).unwrap();
        old.as_object_mut().unwrap().remove("version");
        assert!(keeps(&serde_json::to_value(&links).unwrap(), &old), "{old} became {links:?}");
    }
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
    for pinned in fs::read_to_string(fixture("maps.txt")).unwrap().lines() {
        assert!(maps.iter().any(|map| map == pinned), "{pinned} is not among {maps:#?}");
    }
}
