//! Bad input and a failing node: each gives a clear error and changes nothing.

use std::{fs, thread, time::Instant};

use nix::mount::{MsFlags, mount};
use weir_tests::{inventory::Inventory, prelude::*};

use super::support::{config_of, id_of, link, record_of, refused};

pub fn cases() -> Vec<Case> {
    vec![
        case!(bad_config_or_environment_changes_nothing).host_only(),
        case!(del_succeeds_whatever_is_missing).host_only(),
        case!(a_missing_agent_stops_only_pods_that_deny).host_only(),
        case!(a_full_or_read_only_run_dir_harms_no_other_pod).host_only(),
        case!(a_failing_ipam_plugin_strands_nothing).host_only(),
        case!(hostile_names_stay_text).host_only(),
    ]
}

fn bad_config_or_environment_changes_nothing() -> Result<()> {
    let (node, pod) = (Node::new()?, Pod::new("web")?);
    let before = Inventory::take(&node, &[&pod])?;
    let good = config_of(&Conflist::routed(), &pod);
    let add = || node.call("ADD", &good, &pod);

    let limit = json!({"bandwidth": {"EgressRate": -1}});
    for (keys, code, words) in [
        (json!({"cniVersion": "2.0.0"}), 1, ["cniVersion", "2.0.0"]),
        (json!({"ipMasq": true}), 2, ["ipMasq", "true"]),
        (json!({"name": "../up"}), 7, ["name", "../up"]),
        (json!({"mtu": 12}), 7, ["mtu", "12"]),
        (json!({"ingressRate": "10Mbps"}), 7, ["ingressRate", "10Mbps"]),
        (json!({"egressBurst": 8000}), 7, ["egressBurst", "8000"]),
        (json!({"runtimeConfig": limit}), 7, ["runtimeConfig.bandwidth.egressRate", "-1"]),
        (json!({"dscp": 64}), 7, ["dscp", "64"]),
        (json!({"egressPacketRate": "1kpps"}), 7, ["egressPacketRate", "1kpps"]),
        (json!({"shapedSubnets": ["10/8"]}), 7, ["shapedSubnets[0]", "10/8"]),
        (json!({"unshapedSubnets": ["10/8"]}), 7, ["unshapedSubnets[0]", "10/8"]),
        (json!({"onAgentDown": "wait"}), 7, ["onAgentDown", "allow, deny"]),
        (json!({"runDir": "here"}), 7, ["runDir", "here"]),
        (json!({"vlan": 5}), 7, ["vlan", "uplink"]),
        (json!({"ipam": null}), 7, ["prevResult", "ipam"]),
        (json!({"ipam": {"type": "weir"}}), 7, ["ipam.type", "weir"]),
        (json!({"ipam": {"type": "../sh"}}), 7, ["ipam.type", "../sh"]),
        (json!({"ipam": {"type": "absent"}}), 7, ["ipam.type", "absent"]),
        (json!({"prevResult": {}}), 4, ["CNI_IFNAME", "eth0"]),
    ] {
        refused(add().stdin(conflist::with(good.clone(), keys).to_string()).run(), code, &words)?;
    }
    for (text, word) in [
        (String::new(), "not a JSON object"),
        ("{\"name\":".to_owned(), "line 1"),
        ("[".repeat(100_000), "64 deep"),
        (" ".repeat(3 << 20), "2097152 bytes"),
    ] {
        refused(add().stdin(text).run(), 6, &[word])?;
    }
    nix::unistd::mkfifo("/run/tmp/fifo", nix::sys::stat::Mode::S_IRWXU)?;
    let long_name = format!("K8S_POD_NAME={}", "x".repeat(600));
    for (name, value) in [
        ("CNI_COMMAND", "REMOVE"),
        ("CNI_CONTAINERID", "../../etc"),
        ("CNI_IFNAME", "eth/0"),
        ("CNI_IFNAME", "sixteen-bytes-00"),
        ("CNI_NETNS", "/run/netns/absent"),
        ("CNI_NETNS", "/run/tmp/fifo"),
        ("CNI_NETNS", "/proc/self/ns/mnt"),
    ] {
        refused(add().env(name, value).run(), 4, &[name, value])?;
        refused(add().without_env(name).run(), 4, &[name, "not set"])?;
    }
    refused(add().without_env("CNI_PATH").run(), 4, &["CNI_PATH"])?;
    refused(add().env("CNI_ARGS", &long_name).run(), 4, &["K8S_POD_NAME", "512"])?;
    refused(add().env("CNI_NETNS", "/proc/self/ns/net").run(), 8, &["CNI_NETNS", "host"])?;
    Inventory::take(&node, &[&pod])?.same_as(&before)
}

fn del_succeeds_whatever_is_missing() -> Result<()> {
    let node = Node::start()?;
    let (list, mut pod) = (Conflist::routed(), Pod::new("web")?.egress("1M").ingress("1M"));
    let before = Inventory::take(&node, &[&pod])?;
    let config = config_of(&list, &pod);
    let record = node.run_dir().record(id_of(&pod)?);
    let bad = conflist::with(config.clone(), json!({"mtu": "big", "egressRate": []}));
    let del = node.call("DEL", &config, &pod);

    let mut after = |what: &str, harm: &dyn Fn() -> Result<PluginCall>| {
        node.add(&list, &mut pod)?;
        pod.result = None;
        let del = harm()?;
        del.run().and_then(|_| del.run()).context(what.to_owned())?;
        let now = Inventory::take(&node, &[&pod])?;
        now.without_maps().same_as(&before.without_maps()).context(what.to_owned())
    };
    after("no namespace", &|| Ok(del.clone().env("CNI_NETNS", "")))?;
    after("a bad config", &|| Ok(del.clone().stdin(bad.to_string())))?;
    after("a damaged record", &|| Ok(fs::write(&record, "{\"vers").map(|()| del.clone())?))?;
    after("no record", &|| Ok(fs::remove_file(&record).map(|()| del.clone())?))?;
    after("no agent", &|| node.stop_agent().map(|_| del.clone()))?;

    node.start_agent()?;
    eventually("the maps are as they were", || Inventory::take(&node, &[&pod])?.same_as(&before))?;

    del.clone().stdin("not JSON").run()?;
    del.clone().env("CNI_CONTAINERID", "../never-added").run()?;
    del.clone().env("CNI_NETNS", "/run/netns/absent").run()?;
    Ok(())
}

fn a_missing_agent_stops_only_pods_that_deny() -> Result<()> {
    let node = Node::new()?;
    let (allow, deny) =
        (Conflist::routed(), Conflist::routed().with(json!({"onAgentDown": "deny"})));
    let mut limited = Pod::new("limited")?.egress("10M");
    let started = Instant::now();
    node.add(&allow, &mut limited)?;
    ensure!(started.elapsed() > millis(1900), "it did not wait for the agent");
    let status = json!({"type": "weir", "cniVersion": "1.1.0", "name": "n"});
    node.network_call("STATUS", &status).run()?;
    let status = conflist::with(status, json!({"onAgentDown": "deny"}));
    refused(node.network_call("STATUS", &status).run(), 50, &["weir-agent"])?;

    let mut denied = Pod::new("denied")?;
    let before = Inventory::take(&node, &[&denied])?;
    refused(node.add(&deny, &mut denied), 11, &["weir-agent does not answer"])?;
    Inventory::take(&node, &[&denied])?.same_as(&before)?;

    // An agent that comes back in time is waited for.
    let probe = denied.clone();
    thread::scope(|scope| {
        let adding = scope.spawn(|| node.add(&deny, &mut denied));
        eventually("ADD is under way", || record_of(&node, &probe))?;
        node.start_agent()?;
        Ok::<_, anyhow::Error>(adding.join().expect("ADD does not panic")?)
    })?;
    ensure!(node.attachment(&limited)?.egress.enforced, "the record was not applied later");
    node.network_call("STATUS", &status).run()?;
    Ok(())
}

fn a_full_or_read_only_run_dir_harms_no_other_pod() -> Result<()> {
    let node = Node::new()?;
    let (dir, tmpfs) = (node.run_dir().0, Some("tmpfs"));
    fs::create_dir_all(&dir)?;
    mount(tmpfs, &dir, tmpfs, MsFlags::empty(), Some("size=64k"))?;
    node.start_agent()?;
    let (list, peer) = (Conflist::routed(), node.peer()?);
    let mut pods = [Pod::new("a")?.egress("10M"), Pod::new("b")?, Pod::new("c")?];
    pods.iter_mut().try_for_each(|pod| node.add(&list, pod).map(drop))?;
    let [running, first, second] = pods;

    let refuses = |cause, mut leaving: Pod| {
        let mut new = Pod::new("new")?;
        let before = Inventory::take(&node, &[&new])?;
        refused(node.add(&list, &mut new), 5, &["cannot write", "/run/weir", cause])?;
        Inventory::take(&node, &[&new])?.same_as(&before)?;
        node.del(&list, &mut leaving)?;
        ensure!(leaving.link_names()? == ["lo"]);
        running.to(&peer).reach()?;
        ensure!(node.attachment(&running)?.egress.enforced);
        Ok(())
    };
    ensure!(fs::write(dir.join("ballast"), vec![0; 128 << 10]).is_err());
    refuses("No space left", first)?;
    fs::remove_file(dir.join("ballast"))?;
    let read_only = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY;
    // The agent has files open there, so only a second mount can be read-only.
    mount(Some(&dir), &dir, None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
    mount(None::<&str>, &dir, None::<&str>, read_only, None::<&str>)?;
    refuses("Read-only", second)
}

fn a_failing_ipam_plugin_strands_nothing() -> Result<()> {
    let (node, mut pod) = (Node::new()?, Pod::new("web")?);
    let before = Inventory::take(&node, &[&pod])?;
    let mut list = Conflist::routed();
    list.plugins[0]["ipam"]["type"] = json!("faulty");
    let unreachable = r#"echo '{"ips":[{"address":"10.0.0.2/24"}],"routes":[{"dst":"10.1.0.0/16","gw":"10.7.7.7"}]}'"#;
    // Each takes a real lease before it fails.
    for (fault, code, word) in [
        ("sleep 600 & echo $! >/run/tmp/pid; wait", 11, "did not finish in 1 s"),
        (r#"echo '{"code":150,"msg":"pool is empty"}'; exit 1"#, 150, "pool is empty"),
        ("echo panic; exit 2", 101, "panic"),
        ("yes", 101, "more than"),
        ("echo {}", 101, "no address"),
        (r#"echo '{"ips":[{"address":"x"}]}'"#, 101, "ips[0].address"),
        (unreachable, 100, "10.7.7.7"),
    ] {
        let lease = "/usr/lib/cni/host-local >/dev/null";
        node.install_script(
            "faulty",
            &format!("{lease}; [ $CNI_COMMAND = ADD ] || exit 0; {fault}"),
        )?;
        // Only the hung one may depend on the clock.
        list.plugins[0]["ipamTimeout"] = json!(if code == 11 { 1 } else { 60 });
        refused(node.add(&list, &mut pod), code, &[word])?;
        Inventory::take(&node, &[&pod])?.same_as(&before).context(fault)?;
    }
    let process = format!("/proc/{}", fs::read_to_string("/run/tmp/pid")?.trim());
    eventually("the hung plugin's child is dead", || {
        fs::metadata(&process).is_err().then_some(()).context("it lives")
    })?;

    // A lease that DEL cannot release is kept, and released by the agent later.
    let script = "[ -e /run/tmp/broken ] && exit 1; exec /usr/lib/cni/host-local";
    node.install_script("faulty", script)?;
    node.add(&list, &mut pod)?;
    fs::write("/run/tmp/broken", "")?;
    node.del(&list, &mut pod)?;
    ensure!(Inventory::take(&node, &[&pod])? != before);
    fs::remove_file("/run/tmp/broken")?;
    node.start_agent()?;
    eventually("the lease is released", || Inventory::take(&node, &[&pod])?.same_as(&before))
}

fn hostile_names_stay_text() -> Result<()> {
    let node = Node::start()?;
    let mut pod = Pod::new("../../a\"} 1\n\u{1b}[2J\\")?.in_namespace("../$(x)").egress("1M");
    pod.container_id = format!("a..{}", ".".repeat(252));
    pod.interface = "..\"é$x{}".to_owned();
    let list = Conflist::routed().with(json!({"ipam": {
        "type": "static", "addresses": [{"address": "198.18.0.9/24"}],
    }}));
    let before = Inventory::take(&node, &[&pod])?;
    node.add(&list, &mut pod)?;
    link(&pod, &pod.interface)?;
    ensure!(node.run_dir().record_ids()? == [id_of(&pod)?]);
    node.metrics()?.of(&pod, "weir_pod_transmit_bytes_total", &[])?;

    let error = node.call("ADD", &config_of(&list, &pod), &pod).env("CNI_IFNAME", "\u{1b}[2J");
    refused(error.run(), 4, &["\\u{1b}[2J"])?;
    node.del(&list, &mut pod)?;
    ensure!(!node.agent_log().contains('\u{1b}'), "an escape reached the log");
    Inventory::take(&node, &[&pod])?.same_as(&before)
}
