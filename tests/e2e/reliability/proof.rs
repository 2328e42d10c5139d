//! Nothing is taken from a pod without proof that it has ended.

use std::{fs, process::Command};

use nix::sys::signal::{Signal, kill};
use weir_tests::{
    http,
    inventory::Inventory,
    lan::{Lan, Nic, uplink_config},
    prelude::*,
};
use weir_wiring::link_record::LinkRecords;

use super::{add_limited, ensure_held, ensure_refused, wait_for_problem};

pub fn cases() -> Vec<Case> {
    vec![
        case!(an_agent_that_sees_no_namespace_removes_nothing).host_only(),
        case!(a_namespace_that_outlives_its_path_is_swept_when_it_ends).host_only(),
        case!(pods_that_end_during_their_add_do_not_stop_the_sweep).host_only(),
        case!(lost_records_lift_no_limit).host_only(),
    ]
}

/// `weir-agent` in a mount namespace where `/run/netns` has only what `script`
/// puts there.
fn without_netns_folder(script: &str, args: &str) -> Command {
    let agent = binary("weir-agent");
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-ec"]).arg(format!(
        "names=$(ls /run/netns); mount -t tmpfs tmpfs /run/netns; cd /run/netns; {script}
         exec {} {args}",
        agent.display()
    ));
    command
}

fn swept(node: &Node) -> Result<f64> {
    node.metrics()?.get("weir_agent_swept_total", &[])
}

fn an_agent_that_sees_no_namespace_removes_nothing() -> Result<()> {
    let (node, lan) = (Node::new()?, Lan::new()?);
    // The node has the LAN peer's address too, as its own pods' gateway.
    node.sysctl("ipv4/conf/all/arp_ignore", "1")?;
    node.write_config(&uplink_config(&lan.cables(&node, Nic::Veth)?, json!({})))?;
    node.start_agent()?;
    let peer = node.peer()?;
    let lists = [
        Conflist::routed(),
        Conflist::chained(),
        Conflist::on_uplink("lan", 0),
        Conflist::bonded(&lan.cables(&node, Nic::Veth)?),
    ];
    let mut pods = Vec::new();
    for (number, list) in lists.iter().enumerate() {
        pods.push(add_limited(&node, list, &format!("pod-{number}"))?);
    }
    node.stop_agent()?;
    // As release 0.1.0 leaves a pod.
    fs::remove_file(
        fs::read_dir(LinkRecords::of(&node.run_dir()).0)?.next().context("none")??.path(),
    )?;
    let namespaces: Vec<_> = pods.iter().map(|pod| &pod.ns).collect();
    let before = Inventory::take(&node, &namespaces)?;

    // The wrong folder, and the right one with no propagation of mounts.
    for script in ["", "touch $names"] {
        let config = weir_tests::sandbox::scratch("config.yaml");
        let args = format!("run --config {}", config.display());
        node.spawn_agent(Agent(without_netns_folder(script, &args)))?;
        eventually("the agent reports every pod", || {
            let problems = node.status()?.problems.join("\n");
            ensure!(
                problems.matches("cannot see the namespace").count() == pods.len(),
                "{problems}"
            );
            http::get(weir_tests::agent::ADDRESS, "/metrics")?.success()
        })?;
        ensure!(swept(&node)? == 0.0);
        node.stop_agent()?;
        Inventory::take(&node, &namespaces)?.same_as(&before)?;
    }
    let check = "uninstall --check";
    ensure_refused(without_netns_folder("", check).text(), "bonds are in use")?;
    ensure_held(pods[0].to(&peer))?;
    ensure_held(lan.peer.to(&pods[3]))
}

fn a_namespace_that_outlives_its_path_is_swept_when_it_ends() -> Result<()> {
    let node = Node::start()?;
    let before = Inventory::take(&node, &[])?;
    let list = Conflist::routed().with(json!({"ipam": {
        "type": "static", "addresses": [{"address": "198.18.0.9/24"}],
    }}));
    let pod = add_limited(&node, &list, "web")?;
    let (process, host_end) = (pod.open()?, pod.host_end().context("no host end")?);
    pod.remove()?;
    wait_for_problem(&node, "cannot see the namespace")?;
    ensure!(node.has_pacer(Some(host_end))? && swept(&node)? == 0.0);

    drop(process);
    eventually("the pod is swept", || {
        ensure!(swept(&node)? == 1.0 && node.status()?.problems.is_empty());
        Inventory::take(&node, &[])?.same_as(&before)
    })
}

fn pods_that_end_during_their_add_do_not_stop_the_sweep() -> Result<()> {
    let (node, list) = (Node::start()?, Conflist::chained());
    let first = add_limited(&node, &list, "first")?;
    kill(node.agent_pid()?, Signal::SIGSTOP)?;
    add_limited(&node, &list, "brief")?.remove()?;
    kill(node.agent_pid()?, Signal::SIGCONT)?;
    eventually("the brief pod is swept", || swept(&node)?.eq(&1.0).then_some(()).context("no"))?;

    // While no agent looks, a new pod gets the number of the first one's namespace.
    node.stop_agent()?;
    let host_end = first.host_end().context("no host end")?.to_owned();
    first.remove()?;
    eventually("the namespace ends", || {
        ensure!(!node.link_names()?.contains(&host_end));
        Ok(())
    })?;
    let mut next = Pod::new("next")?;
    node.add(&list, &mut next)?;
    node.start_agent()?;
    let status = node.status()?;
    ensure!(
        swept(&node)? == 1.0 && status.attachments == 1 && status.problems.is_empty(),
        "{status:?}"
    );
    Ok(())
}

fn lost_records_lift_no_limit() -> Result<()> {
    let (node, list) = (Node::start()?, Conflist::routed());
    let peer = node.peer()?;
    let before = Inventory::take(&node, &[])?;
    let mut pod = add_limited(&node, &list, "web")?;
    node.stop_agent()?;
    fs::remove_dir_all(node.run_dir().path())?;
    node.spawn_agent(Agent::default())?;
    wait_for_problem(&node, "is missing")?;
    ensure_held(peer.to(&pod))?;
    node.del(&list, &mut pod)?;
    eventually("nothing is left", || {
        ensure!(node.status()?.problems.is_empty());
        Inventory::take(&node, &[])?.same_as(&before)
    })
}
