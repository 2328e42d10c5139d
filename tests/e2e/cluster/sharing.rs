//! Scheduling by guarantee, and the policy that confines the agent's right to offer it.

use weir_tests::{
    cluster::{NODE, tools_pod},
    prelude::*,
};

use super::release::{AGENT_PODS, Release};

pub const RESOURCE: &str = "weir/egress-guarantee";

pub fn link_config() -> Value {
    json!({"device": "out0", "egress": "1G", "advertise": true})
}

pub fn wire_link(node: &Ns) -> Result<()> {
    node.ip("link add out0 up type veth peer name out1").map(drop)
}

pub fn a_third_pod_of_400m_stays_pending(release: &Release) -> Result<()> {
    eventually("the Node offers its link", || {
        let status = release.get(&format!("node {NODE}"))?["status"].take();
        ensure!(status["allocatable"][RESOURCE] == "1G", "{status}");
        Ok(())
    })?;
    let pods = ["first", "second", "third"].map(|name| {
        let mut pod = tools_pod(name, json!({}));
        pod["spec"]["containers"][0]["resources"] = json!({"limits": {RESOURCE: "400M"}});
        pod
    });
    release.run_pods(&pods[..2])?;
    release.apply(&pods[2])?;
    release.wait_for_event("default", "third", &format!("Insufficient {RESOURCE}"))?;
    ensure!(release.get("pod third")?["status"]["phase"] == "Pending");

    let metrics = release.metrics()?;
    ensure!(metrics.get("weir_pod_guarantee_bytes_per_second", &[("pod", "first")])? == 50e6);
    ensure!(metrics.get("weir_link_allocated_bytes_per_second", &[("link", "out0")])? == 100e6);
    let sizing = release.kubectl("exec first -- cat /proc/sys/net/ipv4/tcp_tso_rtt_log")?;
    ensure!(sizing.trim() == "0", "the agent's container cannot set a pod's sysctl");
    release.kubectl("delete pod first second third --wait=false").map(drop)
}

pub fn the_agent_can_change_nothing_else_of_a_node(release: &Release) -> Result<()> {
    release.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "other"}}))?;
    let agents =
        release.get(&format!("pods {AGENT_PODS} --field-selector spec.nodeName={NODE}"))?;
    let agent = agents["items"][0]["metadata"]["name"].as_str().context("no agent")?;
    let bound = format!("--bound-object-kind Pod --bound-object-name {agent}");
    let token = release.kubectl(&format!("-n kube-system create token weir {bound}"))?;
    // `kubectl patch` reads the object first, which the agent does not.
    release.kubectl("create clusterrole reader --verb get --resource nodes,nodes/status")?;
    let account = "--serviceaccount kube-system:weir";
    release.kubectl(&format!("create clusterrolebinding reader --clusterrole reader {account}"))?;
    // An administrator's certificate would outrank the token.
    let mut config: Value = serde_json::from_str(&release.kubectl("config view --raw -o json")?)?;
    config["users"][0]["user"] = json!({"token": token.trim()});
    let path = weir_tests::sandbox::scratch("agent.kubeconfig");
    std::fs::write(&path, config.to_string())?;
    let patch = |node: &str, patch: Value| {
        let flags =
            format!("--kubeconfig {} --subresource status --dry-run=server", path.display());
        release.kubectl(&format!("patch node {node} {flags} --type merge -p {patch}"))
    };

    let own = json!({"status": {"capacity": {RESOURCE: "2G"}, "allocatable": {RESOURCE: null}}});
    eventually("the agent may change its resources", || patch(NODE, own.clone()))?;
    let address = json!([{"type": "InternalIP", "address": "192.0.2.1"}]);
    for (node, change) in [
        ("other", own),
        (NODE, json!({"status": {"capacity": {"cpu": "99"}}})),
        (NODE, json!({"status": {"allocatable": {"pods": null}}})),
        (NODE, json!({"status": {"allocatable": {"weir/other": "1"}}})),
        (NODE, json!({"status": {"addresses": address}})),
        (NODE, json!({"status": {"conditions": null}})),
        (NODE, json!({"metadata": {"labels": {"a": "b"}}})),
        (NODE, json!({"metadata": {"annotations": {"weir/mode": "observe"}}})),
    ] {
        let refusal =
            patch(node, change.clone()).err().with_context(|| format!("{change} passed"))?;
        ensure!(refusal.to_string().contains("Weir's agent may change only"), "{refusal}");
    }
    release.kubectl("delete node/other clusterrole/reader clusterrolebinding/reader").map(drop)
}
