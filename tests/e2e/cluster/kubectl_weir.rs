//! `kubectl weir`, as a user who has only the chart's role. The cluster has one kubelet, so the
//! second node is a network namespace with an agent of its own.

use std::{env, fs, process::Output};

use weir_tests::{
    cluster::{NODE, NODE_ADDRESS, tools_pod},
    prelude::*,
    process::search_path,
    sandbox::scratch,
};

use super::release::{EGRESS, Release};

const SECOND_AGENT: &str = "198.18.30.2";
const FAR_POD: &str = "198.18.31.2";

fn kubectl_weir(release: &Release, args: &str) -> Result<Output> {
    let folder = binary("kubectl-weir").with_file_name("");
    let path = env::join_paths(env::split_paths(&search_path()).chain([folder]))?;
    let mut kubectl = release.command("kubectl");
    kubectl.env("PATH", path).env("COLUMNS", "80").arg("weir").args(args.split(' '));
    Ok(kubectl.output()?)
}

/// Makes a pod that no kubelet runs, and says that it runs at `address`.
fn pretend(release: &Release, mut pod: Value, node: &str, address: &str) -> Result<()> {
    pod["spec"]["nodeName"] = json!(node);
    release.apply(&pod)?;
    let [namespace, name] =
        ["namespace", "name"].map(|key| pod["metadata"][key].as_str().unwrap_or(""));
    let status =
        json!({"status": {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]}});
    release
        .kubectl(&format!(
            "patch pod -n {namespace} {name} --subresource status --type merge -p {status}"
        ))
        .map(drop)
}

fn pretend_agent(release: &Release, node: &str, port: u16) -> Result<()> {
    let spec = json!({"unschedulable": true});
    release.apply(
        &json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node}, "spec": spec}),
    )?;
    let mut pod = tools_pod(&format!("weir-{node}"), json!({}));
    pod["metadata"]["namespace"] = json!("kube-system");
    pod["metadata"]["labels"] =
        json!({"app.kubernetes.io/name": "weir", "app.kubernetes.io/component": "agent"});
    pod["spec"]["containers"][0]["ports"] = json!([{"name": "metrics", "containerPort": port}]);
    pretend(release, pod, node, SECOND_AGENT)
}

pub fn every_command_shows_two_nodes_and_names_a_third(release: &Release) -> Result<()> {
    let (second, far) = (Ns::new("node2")?, Ns::new("far")?);
    release.node.ip_batch(&format!(
        "link add to2 up type veth peer name eth0 netns {}\naddress add 198.18.30.1/24 dev to2",
        second.name()
    ))?;
    second.ip_batch(&format!(
        "link set eth0 up\naddress add {SECOND_AGENT}/24 dev eth0\nroute add default via 198.18.30.1\n\
         link add far0 up type veth peer name eth0 netns {}\naddress add 198.18.31.1/24 dev far0",
        far.name()
    ))?;
    far.ip_batch(&format!("link set eth0 up\naddress add {FAR_POD}/24 dev eth0"))?;
    pretend_agent(release, "node2", 9718)?;
    pretend_agent(release, "node3", 9719)?;
    pretend(release, tools_pod("far", json!({EGRESS: "7M"})), "node2", FAR_POD)?;
    let kubeconfig = release.kubeconfig().with_file_name("node2.kubeconfig");
    fs::write(
        &kubeconfig,
        fs::read_to_string(release.kubeconfig())?.replace("127.0.0.1", NODE_ADDRESS),
    )?;
    let mut agent = Agent::default().args(&format!(
        "--kubeconfig {} --node-name node2 --listen {SECOND_AGENT}:9718 --run-dir {} --state-dir {} --bpf-dir {}",
        kubeconfig.display(),
        scratch("run2").display(),
        scratch("state2").display(),
        scratch("bpf2").display(),
    ));
    let agent = second.enter(|| Daemon::spawn("agent2", &mut agent.0))?;

    let said = |args: &str| {
        let output = kubectl_weir(release, &format!("{args} --as viewer"))?;
        ensure!(output.status.success(), "{args}: {output:?}");
        let text = String::from_utf8(output.stdout)?;
        ensure!(args.contains("json") || text.lines().all(|line| line.len() <= 80), "{text}");
        Ok(text + &String::from_utf8(output.stderr)?)
    };
    let has_row = |text: &str, cells: [&str; 3]| {
        text.lines()
            .any(|line| cells.iter().all(|cell| line.split_whitespace().any(|it| it == *cell)))
    };
    eventually_within(secs(30), "top shows the pods of both nodes", || {
        let top = said("top -A -c 1 -i 0.3")?;
        ensure!(
            has_row(&top, ["default/old", NODE, "10M"])
                && has_row(&top, ["default/far", "node2", "7M"]),
            "{top}"
        );
        ensure!(top.contains("The node node3 did not answer"), "{top}");
        Ok(())
    })?;
    let list = said("list")?;
    ensure!(
        has_row(&list, ["default/far", "node2", "annotation"]) && list.contains("node3"),
        "{list}"
    );
    ensure!(!said("list -n services")?.contains("default/"), "another namespace is shown");
    let described = said("describe far")?;
    ensure!(
        described.contains("node2") && described.contains("7M bit/s, from the pod's"),
        "{described}"
    );
    ensure!(said("bonds -A")?.contains(&format!("{NODE}: uplink provider")));
    ensure!(said(&format!("doctor -n default --node {NODE}"))?.contains("Nodes: 1. Failures: 0."));
    let doctor = kubectl_weir(release, "doctor -o json")?;
    let report: Value = serde_json::from_slice(&doctor.stdout)?;
    let mut findings = report["findings"].as_array().into_iter().flatten();
    ensure!(
        doctor.status.code() == Some(1) && findings.any(|it| it["node"] == "node3"),
        "{report}"
    );
    let stranger = kubectl_weir(release, "list --as stranger")?;
    ensure!(String::from_utf8(stranger.stderr)?.contains("forbidden"), "anyone may look");

    drop(agent);
    release.kubectl("delete pod far --force")?;
    release.kubectl("delete pod -n kube-system weir-node2 weir-node3 --force")?;
    release.kubectl("delete node node2 node3")?;
    far.remove().and(second.remove())
}
