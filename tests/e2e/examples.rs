//! The files in `examples` that need no cluster, and the check that no file is left out.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use weir_tests::{
    lan::{Lan, Nic},
    prelude::*,
    slow_link::SlowLink,
};

use crate::cluster::{manifests, tutorial};

const CONFLIST: &str = "chained.conflist";
const MULTUS_BOND: &str = "multus-bond.yaml";
const NODE_CONFIG: &str = "node-config.yaml";
const README: &str = "README.md";

pub fn cases() -> Vec<Case> {
    vec![
        case!(every_file_is_tested_and_listed).host_only(),
        case!(the_conflist_and_the_node_config_limit_pods).host_only(),
        case!(the_multus_bond_survives_a_cut_link).host_only(),
    ]
}

pub fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("examples")
}

fn read(file: &str) -> Result<String> {
    fs::read_to_string(folder().join(file)).with_context(|| format!("read examples/{file}"))
}

/// Every example, by its path in the folder.
fn files() -> Result<Vec<String>> {
    let found =
        Command::new("find").arg(folder()).args(["-type", "f", "-printf", "%P\n"]).text()?;
    Ok(found.lines().filter(|file| *file != README).map(String::from).collect())
}

pub fn ensure_one_has(excerpt: &str) -> Result<()> {
    for file in files()? {
        if read(&file)?.contains(excerpt) {
            return Ok(());
        }
    }
    bail!("no example has these lines:\n{excerpt}")
}

fn every_file_is_tested_and_listed() -> Result<()> {
    let mut tested = vec![CONFLIST, MULTUS_BOND, NODE_CONFIG];
    tested.extend(manifests::FILES);
    let steps = tutorial::steps()?;
    for step in steps.iter().filter(|step| !step.command.starts_with("kubectl delete")) {
        let words = step.command.split([' ', ')']);
        tested.extend(words.filter_map(|word| word.strip_prefix("examples/")));
    }
    let (files, readme) = (files()?, read(README)?);
    for file in &files {
        ensure!(tested.contains(&file.as_str()), "no test uses examples/{file}");
        let entry = file.split('/').next().unwrap_or(file);
        ensure!(readme.contains(&format!("]({entry})")), "examples/{README} lacks {entry}");
    }
    for file in tested {
        ensure!(files.iter().any(|it| it == file), "examples/{file} has gone");
    }
    Ok(())
}

fn the_conflist_and_the_node_config_limit_pods() -> Result<()> {
    let node = Node::new()?;
    let link = SlowLink::new(&node, 1e9)?;
    node.write_config(&read(NODE_CONFIG)?)?;
    node.start_agent()?;
    let file: Value = serde_json::from_str(&read(CONFLIST)?)?;
    let list = conflist_of(&file, file["plugins"].as_array().context("no plugins")?)?;

    for (mut pod, expected) in [
        (Pod::new("limited")?.egress("10M"), Some(10e6)),
        (Pod::new("modest")?, Some(1e9)),
        (Pod::new("eager")?.egress("10G"), Some(5e9)),
        (Pod::new("system")?.in_namespace("kube-system"), None),
    ] {
        node.add_and_check(&list, &mut pod)?;
        pod.to(&link.near).reach()?;
        let egress = node.attachment(&pod)?.egress;
        let limit = egress.limit_bits_per_second.map(|rate| rate.bits_per_second() as f64);
        ensure!(limit == expected && egress.enforced == limit.is_some(), "{egress:?}");
        node.metrics()?.of(&pod, "weir_pod_peer_bytes_total", &[("group", "private")])?;
    }
    eventually("the link is shared", || {
        for direction in ["egress", "ingress"] {
            let labels = [("link", link.device.as_str()), ("direction", direction)];
            node.metrics()?.get("weir_link_capacity_bytes_per_second", &labels)?;
        }
        let problems = node.status()?.problems;
        ensure!(problems.is_empty(), "{problems:?}");
        Ok(())
    })
}

fn the_multus_bond_survives_a_cut_link() -> Result<()> {
    let (node, lan) = (Node::start()?, Lan::new()?);
    let first = lan.named_cable(&node, Nic::Veth, "enp8s0")?;
    let _second = lan.named_cable(&node, Nic::Veth, "enp9s0")?;
    let pod = add_as_multus_does(&node, &serde_saphyr::from_multiple(&read(MULTUS_BOND)?)?)?;
    let wait_until_active = |link: &str| {
        eventually(&format!("the pod reaches its peer over {link}"), || {
            let bond = node.bond(&pod)?;
            ensure!(bond.active.as_deref() == Some(link), "{bond:?}");
            pod.to(&lan.peer).reach()
        })
    };
    wait_until_active("net1")?;
    first.cut()?;
    wait_until_active("net2")
}

/// Adds each network that the manifest's pod selects. Returns the pod, with its last interface.
fn add_as_multus_does(node: &Node, objects: &[Value]) -> Result<Pod> {
    let manifest = objects.iter().find(|it| it["kind"] == "Pod").context("no pod")?;
    let selections = text(&manifest["metadata"]["annotations"], "k8s.v1.cni.cncf.io/networks")?;
    let mut pod = Pod::new(text(&manifest["metadata"], "name")?)?;
    for selection in serde_json::from_str::<Vec<Value>>(selections)? {
        let is_selected = |object: &&Value| {
            object["kind"] == "NetworkAttachmentDefinition"
                && object["metadata"]["name"] == selection["name"]
        };
        let network = objects.iter().find(is_selected).context(selection.to_string())?;
        let config: Value = serde_json::from_str(text(&network["spec"], "config")?)?;
        pod.interface = text(&selection, "interface")?.to_owned();
        pod = pod.capability("ips", selection["ips"].clone());
        node.add(&conflist_of(&config, std::slice::from_ref(&config))?, &mut pod)?;
    }
    Ok(pod)
}

fn conflist_of(network: &Value, plugins: &[Value]) -> Result<Conflist> {
    let list = Conflist::new(plugins.to_vec());
    Ok(list.named(text(network, "name")?).version(text(network, "cniVersion")?))
}

fn text<'a>(object: &'a Value, key: &str) -> Result<&'a str> {
    object[key].as_str().with_context(|| format!("no {key} in {object}"))
}
