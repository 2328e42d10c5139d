//! Bonded interfaces from `weir/interfaces`, over two links to one switch.

use weir_tests::{cluster::tools_pod, prelude::*};

use super::release::Release;

const TARGET: &str = "198.18.8.1";

pub fn node_config() -> Value {
    let range = json!({"subnet": "198.18.8.0/24", "gateway": TARGET});
    json!({
        "uplinks": {"provider": {"links": ["up0", "up1"]}},
        "networks": {"storage": {
            "namespaces": ["default"],
            "containerPrefix": "stor",
            "uplink": "provider",
            "ipam": {"type": "host-local", "ranges": [[range]]},
        }},
    })
}

pub fn wire_switch(node: &Ns) -> Result<Ns> {
    let switch = Ns::new("switch")?;
    switch.ip_batch(&format!("link add br0 up type bridge\naddress add {TARGET}/24 dev br0"))?;
    for link in ["up0", "up1"] {
        let name = switch.name();
        node.ip(&format!("link add {link} up type veth peer name {link} netns {name}"))?;
        switch.ip(&format!("link set {link} master br0 up"))?;
    }
    Ok(switch)
}

pub fn a_deployment_survives_a_cut_link(release: &Release) -> Result<()> {
    let pod = tools_pod("db", json!({"weir/interfaces": r#"[{"network": "storage"}]"#}));
    let labels = json!({"app": "db"});
    let metadata = json!({"labels": labels, "annotations": pod["metadata"]["annotations"]});
    let template = json!({"metadata": metadata, "spec": pod["spec"]});
    release.apply(&json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "db"},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    }))?;
    release.kubectl("rollout status deployment/db --timeout 120s")?;
    let name = release.kubectl("get pods -l app=db -o jsonpath={.items[0].metadata.name}")?;
    let ping = || release.kubectl(&format!("exec {name} -- ping -I stor1 -c 1 -W 2 {TARGET}"));
    let active = || -> Result<String> {
        let metrics = release.metrics()?;
        let links = metrics.matching("weir_bond_link_active", &[]);
        let link = links.iter().find(|link| link.value == 1.0).context("no link is active")?;
        Ok(link.labels["link"].clone())
    };
    eventually("the pod reaches the switch", ping)?;

    let cut = active()?;
    release.switch.ip(&format!("link set {cut} down"))?;
    eventually_within(secs(3), "the pod reaches the switch again", ping)?;
    ensure!(active()? != cut, "{cut} is still active");
    release.wait_for_event("default", &name, &cut)?;
    release.switch.ip(&format!("link set {cut} up"))?;

    // The Node's annotation outranks the node config's links.
    release.kubectl(&format!("annotate node node1 weir/uplink.provider={cut}"))?;
    eventually("the uplink has only the annotated link", || {
        ensure!(
            release.metrics()?.matching("weir_uplink_link_up", &[]).len() == 1 && active()? == cut
        );
        ping()
    })?;
    release.kubectl("annotate node node1 weir/uplink.provider-")?;
    eventually("the uplink has both links again", || {
        ensure!(release.metrics()?.get("weir_uplink_link_up", &[])? == 2.0);
        Ok(())
    })
}

pub fn uninstall_waits_for_bonded_pods(release: &Release) -> Result<()> {
    let refusal = release.helm("uninstall weir").err();
    let said = format!("{:#}", refusal.context("the release went while a bond was in use")?);
    for words in ["node1", "default/db-", "--set uninstall.force=true"] {
        ensure!(said.contains(words), "{said}");
    }
    release.deploy(json!({"extraArgs": ["--no-such-flag"]})).context("an upgrade after that")?;
    release.kubectl(&format!("exec deployment/db -- ping -I stor1 -c 1 -W 10 {TARGET}"))?;
    release.kubectl("delete deployment db --cascade=foreground").map(drop)
}
