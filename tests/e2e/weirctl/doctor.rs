//! Each of `weirctl doctor`'s checks, seen passing and failing.

use std::{collections::BTreeSet, fs, process::Command};

use weir_tests::prelude::*;

use super::{command, weirctl};

const BIN_DIR: &str = "/run/rig/bin";
const CONFLIST: &str = "/run/rig/net.d/10-test.conflist";

pub fn cases() -> Vec<Case> {
    vec![
        case!(finds_each_fault_of_an_installation),
        case!(finds_each_fault_of_a_running_node),
        case!(finds_each_conflict_in_the_conf_dir).host_only(),
    ]
}

fn write_chain(path: &str, plugins: impl IntoIterator<Item = Value>) -> Result<()> {
    Ok(fs::write(path, Conflist::new(plugins).to_json().to_string())?)
}

/// A node on which `weir-agent install` has run, with no agent yet.
fn installed() -> Result<Node> {
    let node = Node::new()?;
    fs::create_dir(BIN_DIR)?;
    fs::create_dir("/run/rig/net.d")?;
    write_chain(CONFLIST, [conflist::ptp(conflist::ipam())])?;
    let args = format!("install --cni-bin-dir {BIN_DIR} --cni-conf-dir /run/rig/net.d");
    command(binary("weir-agent"), &args).text()?;
    Ok(node)
}

/// `expected` lists each warning or failure as its state, its check, and part of
/// what it says. All must have a remedy, and only failures set the exit code.
fn ensure_finds_by(mut doctor: Command, expected: &[(&str, &str, &str)]) -> Result<Value> {
    let output = doctor.args(["-o", "json"]).output()?;
    let report: Value =
        serde_json::from_slice(&output.stdout).with_context(|| format!("{output:?}"))?;
    let findings = report["findings"].as_array().context("no findings")?;
    let found: Vec<_> =
        findings.iter().filter(|it| it["state"] == "failed" || it["state"] == "warning").collect();
    ensure!(found.len() == expected.len(), "{found:#?}");
    for (finding, (state, check, text)) in found.iter().zip(expected) {
        let says = finding["detail"].as_str().is_some_and(|detail| detail.contains(text));
        let is_it = finding["state"] == *state && finding["check"] == *check && says;
        ensure!(is_it && finding["remedy"].is_string(), "{text:?} is not {finding:#}");
    }
    let fails = expected.iter().any(|(state, ..)| *state == "failed");
    ensure!(
        output.status.code() == Some(fails.into()) && report["healthy"] == !fails,
        "{output:?}"
    );
    Ok(report)
}

fn ensure_finds(expected: &[(&str, &str, &str)]) -> Result<Value> {
    ensure_finds_by(weirctl("doctor"), expected)
}

fn passed(report: &Value) -> BTreeSet<&str> {
    let findings = report["findings"].as_array().into_iter().flatten();
    findings.filter(|it| it["state"] == "ok").filter_map(|it| it["check"].as_str()).collect()
}

/// With no agent, since a running one would mend most of this.
fn finds_each_fault_of_an_installation() -> Result<()> {
    let node = installed()?;
    let ptp = || conflist::ptp(conflist::ipam());
    let finds = |expected: &[_]| ensure_finds_by(weirctl("doctor --skip agent"), expected);
    ensure_finds(&[("failed", "agent", "does not answer")])?;

    write_chain(CONFLIST, [ptp()])?;
    finds(&[("failed", "conflist", "does not call Weir")])?;
    write_chain(CONFLIST, [ptp(), json!({"type": "weir"})])?;
    finds(&[("failed", "conflist", "lacks the bandwidth capability")])?;
    write_chain(CONFLIST, [ptp(), conflist::bandwidth(), conflist::weir()])?;
    finds(&[("failed", "shapers", "stock bandwidth plugin")])?;
    write_chain(CONFLIST, [ptp(), conflist::bandwidth()])?;
    std::os::unix::fs::symlink("weir", format!("{BIN_DIR}/bandwidth"))?;
    finds(&[])?;

    let multus = "/run/rig/net.d/00-multus.conf";
    let mut config = json!({"cniVersion": "1.0.0", "name": "multus", "type": "multus-shim",
        "clusterNetwork": "/host/etc/cni/net.d/10-test.conflist"});
    fs::write(multus, config.to_string())?;
    finds(&[("failed", "multus", "lacks the bandwidth capability")])?;
    config["capabilities"] = json!({"bandwidth": true});
    fs::write(multus, config.to_string())?;
    ensure!(passed(&finds(&[])?).contains("multus"));

    let bond = "/run/rig/net.d/20-bond.conflist";
    write_chain(bond, [json!({"type": "weir", "uplink": "provider", "IPAM": conflist::ipam()})])?;
    finds(&[("failed", "ipam", "20-bond.conflist")])?;
    fs::remove_file(bond)?;
    node.ip_batch("link add bwcali1 type ifb\nlink add bwp1 type ifb")?;
    finds(&[("failed", "shapers", "Calico"), ("warning", "shapers", "bwp")])?;
    node.ip_batch("link delete bwcali1\nlink delete bwp1")?;

    let program = binary("weirctl");
    let mut powerless = command("setpriv", "--bounding-set -sys_admin");
    powerless.arg(&program).args(["doctor", "--skip", "agent"]);
    ensure_finds_by(powerless, &[("failed", "kernel", "CAP_SYS_ADMIN")])?;
    ensure_finds_by(
        weirctl("doctor --skip agent --bpf-dir /run/plain"),
        &[("failed", "bpffs", "not on")],
    )?;
    // The sandbox's BPF file system propagates nowhere, like one that a container mounted.
    let mut in_pod = weirctl("doctor --skip agent");
    in_pod.env("KUBERNETES_SERVICE_HOST", "127.0.0.1");
    ensure_finds_by(in_pod, &[("failed", "bpffs", "does not share")])?;

    fs::write(format!("{BIN_DIR}/weir"), "#!/bin/sh\nexit 3\n")?;
    finds(&[("failed", "binary", "VERSION ended")])?;
    let text = String::from_utf8(weirctl("doctor").output()?.stdout)?;
    ensure!(
        text.contains("FAILED   binary") && text.contains("Remedy: Run `weir-agent install`"),
        "{text}"
    );
    Ok(())
}

fn finds_each_fault_of_a_running_node() -> Result<()> {
    let node = installed()?;
    node.write_config("{}")?;
    let mut pod = Pod::new("web")?.egress("10M").annotation("weir/ingress-bandwidth", "10M");
    node.add(&Conflist::chained(), &mut pod)?;
    let away = ("failed", "agent", "does not answer");
    ensure_finds(&[away, ("failed", "limits", "default/web eth0: not enforced")])?;

    node.start_agent()?;
    let report = ensure_finds(&[])?;
    let all = ["agent", "binary", "bpffs", "conflist", "ipam", "kernel", "limits", "shapers"];
    ensure!(passed(&report) == all.into(), "{report:#}");

    let soon = |expected: &[_]| eventually("doctor sees it", || ensure_finds(expected));
    let network = json!({"namespaces": ["*"], "uplink": "up", "ipam": conflist::ipam()});
    let config = json!({"uplinks": {"up": {"links": ["up0"]}}, "networks": {"storage": network}});
    node.ip("link add up0 up type veth peer name up1")?;
    node.ip("link set up1 up")?;
    node.write_config(&config.to_string())?;
    // What the agent warns of for this uplink depends on the kernel.
    eventually("doctor sees it", || {
        ensure_finds_by(
            weirctl("doctor --skip agent"),
            &[("failed", "ipam", "the network storage")],
        )
    })?;
    node.write_config("mode: observe")?;
    soon(&[("warning", "limits", "observe mode")])?;
    node.write_config("{}")?;
    soon(&[])?;
    node.write_config("mood: good")?;
    soon(&[("failed", "agent", "mood")])?;
    node.write_config("{}")?;

    let host_end = pod.host_end().context("no host end")?;
    node.tc(&format!("qdisc replace dev {host_end} root handle 7: pfifo"))?;
    soon(&[("warning", "limits", "root qdisc, pfifo, so the queue is in the pod")])?;
    node.tc(&format!("qdisc delete dev {host_end} root"))?;
    let mut second = Pod { interface: "net1".to_owned(), ..pod.clone() };
    let ipam = json!({"type": "host-local", "subnet": "198.18.64.0/24"});
    let deaf = Conflist::new([conflist::ptp(ipam), json!({"type": "weir"})]).named("deaf");
    node.add(&deaf, &mut second)?;
    soon(&[("warning", "multus", "the network deaf")])?;
    node.del(&deaf, &mut second)?;

    node.kill_agent();
    ensure_finds(&[away])?;
    node.weirctl("bypass on")?;
    ensure_finds(&[away, ("failed", "limits", "bypass is on")])?;

    let script = r#"mount -t bpf bpf /run/rig/own && exec "$0" run --bpf-dir /run/rig/own/weir"#;
    fs::create_dir("/run/rig/own")?;
    let mut isolated = command("unshare", "--mount sh -c");
    isolated.arg(script).arg(binary("weir-agent"));
    node.del(&Conflist::chained(), &mut pod)?;
    node.start_agent_with(Agent(isolated))?;
    ensure_finds(&[("failed", "bpffs", "private")]).map(drop)
}

fn finds_each_conflict_in_the_conf_dir() -> Result<()> {
    let _node = installed()?;
    let finds = |expected: &[_]| ensure_finds_by(weirctl("doctor --skip agent,kernel"), expected);
    let write = |name: &str, config: Value| fs::write(in_conf_dir(name), config.to_string());
    let ptp = || conflist::ptp(conflist::ipam());

    fs::create_dir(in_conf_dir("test"))?;
    write("test/20-limit.conf", conflist::bandwidth())?;
    let after_weir = "test/20-limit.conf calls the stock bandwidth plugin after Weir";
    finds(&[("failed", "shapers", after_weir)])?;
    // The same, in the network that Multus calls.
    let multus = json!({"cniVersion": "1.0.0", "name": "multus", "type": "multus-shim",
        "capabilities": {"bandwidth": true}, "clusterNetwork": "/host/10-test.conflist"});
    write("00-multus.conf", multus)?;
    finds(&[("failed", "shapers", after_weir)])?;
    fs::rename(in_conf_dir("00-multus.conf"), in_conf_dir("00-multus.conf.cilium_bak"))?;
    fs::write(in_conf_dir("test/20-limit.conf"), "{")?;
    finds(&[
        ("failed", "conflist", "20-limit.conf"),
        ("warning", "conflist", "00-multus.conf.cilium_bak aside, so Multus is not called"),
    ])?;
    fs::remove_file(in_conf_dir("00-multus.conf.cilium_bak"))?;

    write_chain(CONFLIST, [ptp()])?;
    write("test/20-limit.conf", conflist::weir())?;
    finds(&[("warning", "conflist", "only the drop-in")])?;
    write("test/10-main.conf", ptp())?;
    write("10-test.conflist", json!({"cniVersion": "1.0.0", "name": "test"}))?;
    finds(&[])?;

    write("05-lone.conf", json!({"cniVersion": "1.0.0", "name": "lone", "type": "ptp"}))?;
    let args = format!("install --cni-bin-dir {BIN_DIR} --cni-conf-dir /run/rig/net.d");
    command(binary("weir-agent"), &args).text()?;
    finds(&[])?;
    fs::remove_file(in_conf_dir("05-lone.conf"))?;
    finds(&[("failed", "conflist", "has since changed or gone")]).map(drop)
}

fn in_conf_dir(name: &str) -> String {
    format!("/run/rig/net.d/{name}")
}
