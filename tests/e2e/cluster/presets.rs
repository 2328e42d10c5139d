//! Values that the cluster cannot run, rendered.

use std::{collections::BTreeSet, process::Command};

use weir_api::node_config::NodeConfig;
use weir_tests::prelude::*;

use crate::packages::packaged;

const PRESETS: [(&str, &str, &str); 9] = [
    ("k3s", "/var/lib/rancher/k3s/data/cni", "=/var/lib/rancher/k3s/agent/etc/cni/net.d"),
    ("RKE2", "/opt/cni/bin", "=/etc/cni/net.d"),
    ("gke", "/home/kubernetes/bin", "=/etc/cni/net.d"),
    ("eks", "/opt/cni/bin", "=/etc/cni/net.d"),
    ("bottlerocket", "/opt/cni/bin", "=/etc/cni/net.d"),
    ("openshift", "/var/lib/cni/bin", "--no-conflist"),
    (
        "microk8s",
        "/var/snap/microk8s/current/opt/cni/bin",
        "=/var/snap/microk8s/current/args/cni-network",
    ),
    ("talos", "/opt/cni/bin", "=/etc/cni/net.d"),
    ("starlingx", "/var/opt/cni/bin", "=/etc/cni/net.d"),
];

fn template(values: &str) -> Result<String> {
    template_for("1.34.0", values)
}

fn template_for(kubernetes: &str, values: &str) -> Result<String> {
    let args = ["template", "weir", "--kube-version", kubernetes, "--set", values];
    Command::new("helm").args(args).arg(packaged(".tgz")?).text()
}

/// Of the agent's two containers, and of each hook's one.
fn every_container_on_the_node_is_free_of_apparmor() -> Result<()> {
    let annotation = "container.apparmor.security.beta.kubernetes.io";
    let old = template_for("1.29.9-eks-1", "podAnnotations.team=net")?;
    for container in ["install", "agent", "check", "cleanup"] {
        ensure!(old.contains(&format!("{annotation}/{container}: unconfined")), "{old}");
    }
    ensure!(old.contains("team: net") && !old.contains("appArmorProfile"), "{old}");
    let new = template_for("1.30.0", "podAnnotations.team=net")?;
    ensure!(new.matches("appArmorProfile").count() == 4 && !new.contains(annotation), "{new}");
    Ok(())
}

fn each_folder_of_namespaces_is_mounted_and_searched() -> Result<()> {
    let text = template("paths.netns=/run/containerd/netns,hostPID=true")?;
    let searched = r#"WEIR_NETNS_DIR, value: "/run/containerd/netns:/var/run/docker/netns""#;
    ensure!(text.matches(searched).count() == 4, "{text}");
    for folder in ["/run/containerd/netns", "/var/run/docker/netns"] {
        let mount = format!("mountPath: \"{folder}\", mountPropagation: HostToContainer");
        ensure!(text.matches(&mount).count() == 4, "{text}");
        ensure!(text.matches(&format!("{{path: \"{folder}\"")).count() == 3, "{text}");
    }
    Ok(())
}

/// Both list a section's keys when they refuse an unknown one.
fn the_chart_knows_the_keys_that_the_agent_does() -> Result<()> {
    let words = |list: &str| {
        let words = list.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
        words
            .filter(|word| !["one", "of", "or"].contains(word))
            .map(String::from)
            .collect::<BTreeSet<_>>()
    };
    for section in ["", "limits.", "limits.max.", "link.", "uplinks.a.", "networks.a."] {
        let config =
            section.split_terminator('.').rfold(json!({"x": 1}), |inner, key| json!({key: inner}));
        let agent = NodeConfig::parse(&config.to_string()).err().context(section)?;
        let agent =
            agent.split_once("expected").or(agent.split_once("the keys are")).context(section)?.1;
        let chart = template(&format!("config.{section}x=1")).err().context(section)?.to_string();
        let chart =
            chart.rsplit_once(" are ").and_then(|it| it.1.lines().next()).context(section)?;
        ensure!(words(agent) == words(chart), "the agent has {agent}, and the chart {chart}");
    }
    let spelt = "config.Limits.MAX.Egress=5000000000,config.link.egress=Auto,config.mode=Observe";
    template(&format!("{spelt},config.Limits.default=null,config.link.ingress=1.5Gi")).map(drop)
}

pub fn render() -> Result<()> {
    for (preset, bin_dir, conflist) in PRESETS {
        let text = template(&format!("preset={preset}"))?;
        // The agent's pod and both hooks.
        for wanted in [&format!("--cni-bin-dir={bin_dir}"), &format!("path: \"{bin_dir}"), conflist]
        {
            ensure!(text.matches(wanted).count() == 3, "{preset} lacks {wanted}:\n{text}");
        }
    }
    let text = template("preset=openshift,cni.conflist=true,cni.binDirs={/a,/b}")?;
    for wanted in ["--cni-bin-dir=/a", "--cni-bin-dir=/b", "--cni-conf-dir=/etc/cni/net.d"] {
        ensure!(text.contains(wanted), "the values do not override the preset: {wanted}");
    }
    let text = template("metrics.podMonitor.enabled=true,metrics.alerts.enabled=true")?;
    ensure!(text.contains("honorLabels: true") && text.contains("alert: Weir"), "{text}");
    ensure!(!text.contains("prometheus.io/scrape"), "the agent would be scraped twice");
    let text = template("metrics.alerts.enabled=true,metrics.port=9999")?;
    ensure!(text.contains(".+:9999") && !text.contains("9718"), "the alerts miss the port");
    every_container_on_the_node_is_free_of_apparmor()?;
    each_folder_of_namespaces_is_mounted_and_searched()?;
    the_chart_knows_the_keys_that_the_agent_does()?;

    for (values, message) in [
        ("preset=k4s", "use one of"),
        ("cni.bindirs={/a}", "bindirs"),
        ("metrics.alerts.enabeld=true", "enabeld"),
        ("config.limits.defualt.egress=1G", "config.limits.defualt is unknown"),
        ("config.limits.max.egress=1g", "config.limits.max.egress: \"1g\" is not a rate"),
        ("config.limits.max.egress=10m", "is not a rate"),
        ("config.link.egress=9.5", "is not a rate"),
        ("config.link.egress=0G", "is not a rate"),
        ("config.link.egress=1.2.3G", "is not a rate"),
        ("config.limits.max=1G", "is not a mapping"),
        ("config.uplinks.a.link={eth1}", "config.uplinks.a.link is unknown"),
        ("config.mode=observe,config.Mode=enforce", "are the same key"),
        ("config.mode=watch", "not one of enforce, observe"),
    ] {
        let error = template(values).err().context(values)?.to_string();
        ensure!(error.matches(message).count() > usize::from(values.contains(message)), "{error}");
    }
    Ok(())
}
