//! Installing, upgrading, crashing and uninstalling.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
};

use weir_tests::{
    cluster::{BIN_DIR, CONFLIST, NODE, tools_pod},
    prelude::*,
};

use super::{
    iperf::{self, Transfer, ensure_held},
    release::{AGENT_PODS, EGRESS, Release, STARTUP_TAINT},
};
use crate::install::{ensure_no_shaper, plugin_types};

pub fn chain() -> Result<Vec<String>> {
    plugin_types(CONFLIST)
}

pub fn has_stock_shaper(release: &Release) -> Result<bool> {
    // Its ifb stays until the pod ends, with a `tbf` of its own.
    let qdiscs = release.node.tc("qdisc show")?;
    let is_its = |line: &str| line.starts_with("qdisc ingress") || line.starts_with("qdisc tbf");
    Ok(qdiscs.lines().any(|line| is_its(line) && !line.contains("dev bwp")))
}

fn find(args: &str) -> Result<Vec<PathBuf>> {
    let found = Command::new("find").args(args.split(' ')).text()?;
    Ok(found.lines().map(PathBuf::from).collect())
}

/// Every path in the places where Weir writes, with its content.
pub fn node_files() -> Result<BTreeSet<(PathBuf, Vec<u8>)>> {
    let mut paths = find("/etc/cni /opt/cni /sys/fs/bpf")?;
    paths.extend(find("/run /var/lib -maxdepth 1 -name weir*")?);
    let with_content = |path: PathBuf| {
        let content = (!path.starts_with("/sys")).then(|| fs::read(&path).ok());
        (path, content.flatten().unwrap_or_default())
    };
    Ok(paths.into_iter().map(with_content).collect())
}

pub fn observe_mode_leaves_the_stock_shaper(release: &Release) -> Result<()> {
    release.kubectl(&format!("annotate node {NODE} weir/mode=observe"))?;
    release.kubectl(&format!("taint node {NODE} {STARTUP_TAINT}:NoSchedule"))?;
    release.deploy(json!({}))?;
    release.wait_for_rollout()?;
    eventually("the old pod is counted, and the taint has gone", || {
        release.metrics()?.get("weir_pod_transmit_bytes_total", &[("pod", "old")])?;
        ensure!(release.get(&format!("node {NODE}"))?["spec"]["taints"].is_null(), "tainted");
        Ok(())
    })?;
    ensure!(chain()? == ["ptp", "bandwidth", "weir"], "{:?}", chain()?);
    ensure!(has_stock_shaper(release)?, "the stock plugin's qdiscs have gone");
    Ok(())
}

pub fn an_upgrade_removes_nothing(release: &Release) -> Result<()> {
    // Anything that was removed and made again has a new inode.
    let inodes = || -> Result<Vec<(PathBuf, u64)>> {
        let mut paths = find("/sys/fs/bpf/weir/maps")?;
        paths.extend([PathBuf::from(CONFLIST), Path::new(BIN_DIR).join("weir")]);
        paths.sort();
        paths.into_iter().map(|path| Ok((path.clone(), path.metadata()?.ino()))).collect()
    };
    let agent = || release.kubectl(&format!("get pods {AGENT_PODS} -o name"));
    let sent = || release.metrics()?.get("weir_pod_transmit_bytes_total", &[("pod", "old")]);
    let (old_inodes, old_agent, old_sent) = (inodes()?, agent()?, sent()?);

    let mut transfer = Transfer::start(release, "old", "peer")?;
    transfer.next_second()?;
    release.deploy(json!({"podAnnotations": {"revision": "2"}}))?;
    release.wait_for_rollout()?;
    let mean = transfer.stop(release, "peer")?;
    ensure!((1e6..12e6).contains(&mean), "the pod sent {mean:.0} bit/s during the upgrade");
    ensure!(agent()? != old_agent, "the agent was not replaced");
    ensure!(inodes()? == old_inodes, "{old_inodes:?} became {:?}", inodes()?);
    ensure!(sent()? > old_sent, "the counters started again");
    Ok(())
}

pub fn pods_start_while_the_agent_crashes(release: &Release) -> Result<()> {
    release.deploy(json!({"extraArgs": ["--no-such-flag"]}))?;
    eventually("the agent is restarted for crashing", || {
        let pods = release.get(&format!("pods {AGENT_PODS}"))?;
        let status = &pods["items"][0]["status"]["containerStatuses"][0];
        ensure!(status["restartCount"].as_u64() > Some(0) && status["ready"] == false, "{status}");
        Ok(())
    })?;
    release.run_pods(&[tools_pod("late", json!({EGRESS: "10M"}))])?;
    ensure!(chain()? == ["ptp", "weir"], "{:?}", chain()?);
    ensure_held(release, "old", "late", 10e6)
}

pub fn uninstall_leaves_old_pods_talking(release: &Release) -> Result<()> {
    release.helm("uninstall weir")?;
    for entry in fs::read_dir("/run/netns")? {
        ensure_no_shaper(&entry?.file_name().to_string_lossy())?;
    }
    for link in ["up0", "up1"] {
        let promiscuity = &release.node.ip_json(&format!("link show {link}"))?[0]["promiscuity"];
        ensure!(promiscuity == 0, "{link} is still promiscuous");
    }
    let status = release.get(&format!("node {NODE}"))?["status"].to_string();
    ensure!(!status.contains(super::sharing::RESOURCE), "the Node still offers its link");
    release.kubectl("delete trafficpolicy batch").context("a policy has gone with the release")?;
    let rate = iperf::rate(release, "old", "peer")?;
    ensure!(rate > 30e6, "the old pod is still held to {rate:.0} bit/s");
    // Pods from Weir's time can go, and new ones can come.
    release.kubectl("delete pod late --timeout 60s")?;
    release.run_pods(&[tools_pod("after", json!({EGRESS: "10M"}))])?;
    eventually("nothing of the release is left", || {
        let kinds = "pods,daemonsets,jobs,configmaps,serviceaccounts,roles,rolebindings,\
                     clusterroles,clusterrolebindings,validatingadmissionpolicies";
        let left = release.kubectl(&format!("get {kinds} -A -l app.kubernetes.io/name=weir"))?;
        ensure!(left.is_empty(), "{left}");
        Ok(())
    })
}
