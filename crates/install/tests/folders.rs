//! Installing into real folders.

mod common;

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
};

use common::{chain, contents, ensure, folder, restore};
use weir_install::{
    binary::{self, Alias, Placed},
    conf_dir::{self, Ensured},
    conflist::Stock,
    inspect,
    restore::{Outcome, users},
};

const LIST: &str =
    r#"{"cniVersion":"1.0.0","name":"n","plugins":[{"type":"ptp"},{"type":"bandwidth"}]}"#;
const PLUGIN: &str = "#!/bin/sh\n[ $CNI_COMMAND = VERSION ] && echo '{\"supportedVersions\":[]}'\n";

#[test]
fn only_the_active_file_changes_and_it_is_restored() {
    let files = [("00-a.bak", LIST), ("10-a.conflist", LIST), ("20-b.conflist", "{broken")];
    let temp = folder(&files);
    let dir = temp.path();
    fs::create_dir(dir.join("05-folder.conf")).unwrap();
    let (before, active) = (contents(dir), dir.join("10-a.conflist"));

    assert_eq!(ensure(dir), Ensured::Written(active.clone()));
    assert_eq!(ensure(dir), Ensured::Present(active.clone()));
    assert_eq!(chain(dir), ["ptp", "weir"]);
    assert!(inspect(dir).unwrap().unwrap().weir().unwrap().bandwidth_capability);
    assert_eq!(users(dir).unwrap(), std::slice::from_ref(&active));
    let mut during = contents(dir);
    during.get_mut(&active).unwrap().1 = LIST.into();
    assert_eq!(during, before);

    assert_eq!(restore(dir), [Outcome::Restored(active)]);
    assert_eq!(contents(dir), before);
}

#[test]
fn a_rewritten_or_outranked_file_gets_the_entry_again() {
    let temp = folder(&[("10-a.conflist", LIST)]);
    let dir = temp.path();
    ensure(dir);
    let rewritten = LIST.replace("ptp", "flannel");
    fs::write(dir.join("10-a.conflist"), &rewritten).unwrap();
    ensure(dir);
    assert_eq!(chain(dir), ["flannel", "weir"]);
    fs::write(dir.join("05-b.conflist"), LIST).unwrap();
    ensure(dir);
    assert_eq!(chain(dir), ["ptp", "weir"]);

    assert_eq!(restore(dir).len(), 2);
    let texts: Vec<String> = contents(dir).into_values().map(|(_, text)| text).collect();
    assert_eq!(texts, [LIST, &rewritten]);
}

#[test]
fn a_config_that_cilium_has_set_aside_or_copied_loses_the_entry() {
    let temp = folder(&[("10-a.conflist", LIST)]);
    let dir = temp.path();
    ensure(dir);
    let (aside, copy) = (dir.join("10-a.conflist.cilium_bak"), dir.join("05-cilium.conflist"));
    fs::rename(dir.join("10-a.conflist"), &aside).unwrap();
    assert_eq!(users(dir).unwrap(), std::slice::from_ref(&aside));
    fs::copy(&aside, &copy).unwrap();

    assert_eq!(restore(dir), [aside, copy].map(Outcome::Restored));
    assert!(contents(dir).values().all(|(_, text)| text == LIST));
}

#[test]
fn a_linked_conflist_stays_a_link() {
    let (temp, elsewhere) = (folder(&[]), folder(&[("real", LIST)]));
    let link = temp.path().join("10-a.conflist");
    symlink(elsewhere.path().join("real"), &link).unwrap();
    ensure(temp.path());
    assert!(link.is_symlink());
    assert_eq!(chain(temp.path()), ["ptp", "weir"]);
}

#[test]
fn a_missing_or_half_written_config_changes_nothing() {
    let temp = folder(&[("10-a.conflist", &LIST[..30]), ("20-b.conflist", LIST)]);
    let before = contents(temp.path());
    assert_eq!(ensure(&temp.path().join("absent")), Ensured::NoConfig);
    let error = conf_dir::ensure(temp.path(), Stock::Replace).unwrap_err().to_string();
    assert!(error.contains("10-a.conflist") && error.contains("EOF"), "{error}");
    assert_eq!(contents(temp.path()), before);
}

#[test]
fn the_plugin_arrives_by_rename_and_only_if_it_runs() {
    let newer = format!("{PLUGIN}# newer\n");
    let sources =
        folder(&[("old", PLUGIN), ("new", &newer), ("bad", "#!/bin/sh\necho no; exit 3")]);
    let temp = folder(&[]);
    let (dir, path) = (temp.path().join("bin"), temp.path().join("bin/weir"));
    let install = |name: &str| binary::install(&sources.path().join(name), &dir, &[]);

    assert_eq!(install("old").unwrap(), Placed::Written);
    assert_eq!(install("old").unwrap(), Placed::Present);
    let before = contents(&dir);
    let error = install("bad").unwrap_err().to_string();
    assert!(error.contains("exit status: 3") && error.contains("\"no\""), "{error}");
    assert_eq!(contents(&dir), before);

    let running = fs::File::open(&path).unwrap();
    assert_eq!(install("new").unwrap(), Placed::Written);
    assert_eq!(std::io::read_to_string(running).unwrap(), PLUGIN);
    assert_eq!(contents(&dir), [(path, (0o100755, newer))].into());
}

#[test]
fn a_directory_in_the_plugins_place_is_named_and_left() {
    let (source, temp) = (folder(&[("weir", PLUGIN)]), folder(&[]));
    let source = source.path().join("weir");
    fs::create_dir(temp.path().join("weir")).unwrap();
    let error = binary::install(&source, temp.path(), &[]).unwrap_err().to_string();
    assert!(error.contains("weir\" is a directory"), "{error}");
    assert!(!binary::remove(&source, temp.path()).unwrap());
}

#[test]
fn aliases_are_opt_in_and_give_a_displaced_file_back() {
    let (source, temp) = (folder(&[("weir", PLUGIN)]), folder(&[("bandwidth", "stock")]));
    let (source, dir) = (source.path().join("weir"), temp.path());
    let text = |name: &str| fs::read_to_string(dir.join(name)).ok();
    let before = contents(dir);

    binary::install(&source, dir, &[]).unwrap();
    assert_eq!((text("bandwidth"), text("bond")), (Some("stock".into()), None));
    for _ in 0..2 {
        binary::install(&source, dir, &Alias::ALL).unwrap();
        assert_eq!((text("bandwidth"), text("bond")), (Some(PLUGIN.into()), Some(PLUGIN.into())));
    }
    binary::remove_aliases(dir).unwrap();
    assert!(binary::remove(&source, dir).unwrap());
    assert_eq!(contents(dir), before);

    binary::install(&source, dir, &[Alias::Bandwidth]).unwrap();
    fs::remove_file(dir.join("bandwidth")).unwrap();
    fs::write(dir.join("bandwidth"), "upgraded").unwrap();
    binary::remove_aliases(dir).unwrap();
    assert_eq!(text("bandwidth").unwrap(), "upgraded");
}

#[test]
fn a_packages_own_file_and_link_survive() {
    let (package, temp) = (folder(&[("weir", PLUGIN)]), folder(&[]));
    let source = package.path().join("weir");
    fs::set_permissions(&source, fs::Permissions::from_mode(0o755)).unwrap();
    symlink(&source, temp.path().join("weir")).unwrap();
    for dir in [package.path(), temp.path()] {
        assert_eq!(binary::install(&source, dir, &[]).unwrap(), Placed::Present);
        assert!(!binary::remove(&source, dir).unwrap());
        binary::verify_runs(&dir.join("weir")).unwrap();
    }
}
