//! The rules of `docs/architecture.md` that the compiler does not hold.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

/// The agent's modules, from the bottom. Each may import only from earlier rows.
const LAYERS: [&[&str]; 8] = [
    &["dirs", "resolver", "supervisor", "sync"],
    &["lock", "status"],
    &["attachment", "bond"],
    &["sharing"],
    &["controller"],
    &["k8s"],
    &["install", "server"],
    &["daemon"],
];

fn root() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

fn sources(path: &Path) -> Vec<(PathBuf, String)> {
    if let Ok(entries) = fs::read_dir(path) {
        return entries.flat_map(|entry| sources(&entry.unwrap().path())).collect();
    }
    let is_rust = path.extension().is_some_and(|kind| kind == "rs");
    if is_rust { vec![(path.to_owned(), fs::read_to_string(path).unwrap())] } else { Vec::new() }
}

fn first_word(text: &str) -> &str {
    text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap_or_default()
}

/// The top-level modules that follow `crate::`, in a path or in braces.
fn imports(source: &str) -> Vec<&str> {
    let mut modules = Vec::new();
    for rest in source.split("crate::").skip(1) {
        modules.push(first_word(rest));
        let mut depth = 0;
        for (at, c) in rest.char_indices() {
            depth += i32::from(c == '{') - i32::from(c == '}');
            match (depth, c) {
                (0, _) => break,
                (1, '{' | ',') => modules.push(first_word(&rest[at + 1..])),
                _ => {}
            }
        }
    }
    modules
}

#[test]
fn the_agents_layers_import_one_way() {
    let (folder, mut seen) = (root().join("agent/src"), 0);
    let layer = |module: &str| LAYERS.iter().position(|row| row.contains(&module));
    for (path, source) in sources(&folder) {
        let module = first_word(path.strip_prefix(&folder).unwrap().to_str().unwrap());
        if ["cli", "lib", "main"].contains(&module) {
            continue;
        }
        let own = layer(module).unwrap_or_else(|| panic!("{module} has no layer"));
        for other in imports(&source).into_iter().filter(|other| *other != module) {
            assert!(
                other != "cli" && layer(other).is_none_or(|it| it < own),
                "{path:?} imports {other}"
            );
            seen += 1;
        }
    }
    assert!(seen > 50, "only {seen} imports were found");
}

#[test]
fn a_types_impl_is_in_one_file() {
    let mut crates: Vec<_> = ["agent", "cni-shim", "dataplane-ebpf", "kubectl-weir", "weirctl"]
        .map(|it| root().join(it))
        .into();
    crates.extend(fs::read_dir(root().join("crates")).unwrap().map(|entry| entry.unwrap().path()));
    let mut impls = BTreeMap::new();
    for (path, source) in crates.iter().flat_map(|folder| sources(&folder.join("src"))) {
        for line in
            source.lines().filter(|line| line.starts_with("impl") && !line.contains(" for "))
        {
            let name = first_word(
                line.split_once("> ")
                    .filter(|_| line.starts_with("impl<"))
                    .map_or(&line[4..], |it| it.1),
            );
            let is_defined = ["struct", "enum"].iter().any(|kind| {
                source.split(&format!("{kind} ")).skip(1).any(|rest| first_word(rest) == name)
            });
            // A macro defines the rest.
            let is_from_macro = source.contains("macro_rules!");
            impls.insert((path.clone(), name.to_owned()), is_defined || is_from_macro);
        }
    }
    assert!(impls.len() > 100, "only {} were found", impls.len());
    impls.retain(|_, is_at_home| !*is_at_home);
    assert!(impls.is_empty(), "not beside their type: {:#?}", impls.keys());
}

#[test]
fn the_kubectl_plugin_needs_no_crate_that_only_linux_has() {
    let args = "tree --locked --offline --package kubectl-weir --edges normal --prefix none";
    let output = std::process::Command::new(env!("CARGO"))
        .args(args.split(' '))
        .current_dir(root())
        .output()
        .unwrap();
    let tree = String::from_utf8(output.stdout).unwrap();
    assert!(tree.contains("weir-view"), "{}", String::from_utf8_lossy(&output.stderr));
    for name in ["aya", "netlink", "weir-bpf", "weir-net", "weir-wiring", "weir-install"] {
        assert!(!tree.lines().any(|line| line.split(' ').next().unwrap().contains(name)), "{name}");
    }
}
