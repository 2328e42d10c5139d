//! `weir-agent install` and `uninstall`, and the agent's care of the conflist.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use weir_tests::{
    cni::plugin_config,
    prelude::*,
    sandbox,
    seccomp::{self, Missing},
};

pub const BIN_DIR: &str = "/run/rig/bin";
pub const CONF_DIR: &str = "/run/rig/net.d";
pub const CONFLIST: &str = "/run/rig/net.d/10-test.conflist";
pub const LONE: &str = "/run/rig/net.d/10-test.conf";
pub const WRAPPER: &str = "/run/rig/net.d/10-test.chained-by-weir.conflist";

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_kernel_that_cannot_run_weir_is_refused).host_only(),
        case!(a_pod_that_asks_for_nothing_starts_whatever_fails_in_weir).host_only(),
        case!(uninstall_frees_a_renamed_interface).host_and_oldest(),
        case!(bad_folders_are_named_and_good_ones_used).host_only(),
        case!(the_agent_keeps_the_entry_and_follows_the_mode).host_only(),
        case!(uninstall_frees_running_pods).host_and_oldest(),
        case!(the_agent_follows_a_lone_config_and_leaves_it_be).host_only(),
        case!(pods_are_limited_whether_or_not_drop_ins_are_read).host_only(),
    ]
}

pub fn plugin_types(path: &str) -> Result<Vec<String>> {
    let list: Value = serde_json::from_str(&fs::read_to_string(path)?)?;
    let plugins = list["plugins"].as_array().context("no plugins")?;
    Ok(plugins.iter().filter_map(|plugin| plugin["type"].as_str().map(str::to_owned)).collect())
}

/// The named network namespace has no qdisc, filter or ifb of a shaper. The stock plugin's
/// idle ifb does not count, since its CHECK needs that until the pod ends.
pub fn ensure_no_shaper(namespace: &str) -> Result<()> {
    let show = |tool, args: &[&str]| Command::new(tool).args(["-n", namespace]).args(args).text();
    let qdiscs = show("tc", &["qdisc", "show"])?;
    let is_harmless = |line: &str| line.contains("noqueue") || line.contains("dev bwp");
    ensure!(qdiscs.lines().all(is_harmless), "in {namespace}: {qdiscs}");
    let ifbs = show("ip", &["-brief", "link", "show", "type", "ifb"])?;
    ensure!(ifbs.lines().all(|line| line.starts_with("bwp")), "in {namespace}: {ifbs}");
    Ok(())
}

/// All that the command printed, as the error if it failed.
pub fn agent(args: &str) -> Result<String> {
    let output = Command::new(binary("weir-agent")).args(args.split_whitespace()).output()?;
    let printed = String::from_utf8([output.stdout, output.stderr].concat())?;
    ensure!(output.status.success(), "{printed}");
    Ok(printed)
}

pub fn install() -> Result<String> {
    agent(&format!("install --cni-bin-dir {BIN_DIR} --cni-conf-dir {CONF_DIR}"))
}

/// Writes the primary CNI's file in place, and returns its text.
fn write_primary() -> Result<String> {
    let list = Conflist::new([conflist::ptp(conflist::ipam()), conflist::bandwidth()]);
    let text = format!("{:#}\n", list.to_json());
    fs::create_dir_all(CONF_DIR)?;
    fs::write(CONFLIST, &text)?;
    Ok(text)
}

fn wait_for_chain(wanted: &[&str]) -> Result<()> {
    eventually(&format!("the chain is {wanted:?}"), || {
        let chain = plugin_types(CONFLIST)?;
        ensure!(chain == wanted, "{chain:?}");
        Ok(())
    })
}

fn plugin() -> PathBuf {
    Path::new(BIN_DIR).join("weir")
}

fn bad_folders_are_named_and_good_ones_used() -> Result<()> {
    let original = write_primary()?;
    let (read_only, no_exec) = (sandbox::scratch("ro"), sandbox::scratch("noexec"));
    for (dir, option) in [(&read_only, "ro"), (&no_exec, "noexec")] {
        fs::create_dir(dir)?;
        Command::new("mount").args(["-t", "tmpfs", "-o", option, "tmpfs"]).arg(dir).text()?;
    }
    let bad = format!(
        "install --cni-conf-dir {CONF_DIR} --cni-bin-dir {} --cni-bin-dir {}",
        read_only.display(),
        no_exec.display()
    );
    let error = agent(&bad).err().context("installed nowhere, and succeeded")?.to_string();
    ensure!(error.contains("ro\" is read-only") && error.contains("mounted noexec"), "{error}");
    ensure!(fs::read_to_string(CONFLIST)? == original, "the conflist names a missing plugin");

    let read_only = read_only.display();
    let mixed = format!("install --no-conflist --cni-bin-dir {read_only} --cni-bin-dir {BIN_DIR}");
    let printed = agent(&mixed)?;
    ensure!(printed.contains("is read-only") && plugin().is_file(), "{printed}");
    ensure!(fs::read_to_string(CONFLIST)? == original && fs::read_dir(BIN_DIR)?.count() == 1);

    // A config that someone wrote by hand still needs the plugin.
    fs::write(CONFLIST, Conflist::chained().to_json().to_string())?;
    let printed = agent(&format!("uninstall --cni-conf-dir {CONF_DIR}"))?;
    ensure!(plugin().exists() && printed.contains(CONFLIST), "{printed}");
    Ok(())
}

fn the_agent_keeps_the_entry_and_follows_the_mode() -> Result<()> {
    let node = Node::new()?;
    node.write_config("mode: enforce")?;
    node.start_agent()?;
    // On a new node, Weir may be there before the primary CNI.
    install()?;
    write_primary()?;
    wait_for_chain(&["ptp", "weir"])?;

    fs::remove_file(plugin())?;
    write_primary()?;
    wait_for_chain(&["ptp", "weir"])?;
    ensure!(plugin().is_file(), "the entry came back without its plugin");

    node.write_config("mode: observe")?;
    wait_for_chain(&["ptp", "bandwidth", "weir"])?;
    node.write_config("mode: enforce")?;
    wait_for_chain(&["ptp", "weir"])?;
    node.write_config("standardAnnotations: false")?;
    wait_for_chain(&["ptp", "bandwidth", "weir"])?;

    node.stop_agent()?;
    ensure!(plugin_types(CONFLIST)?.len() == 3 && plugin().is_file(), "stopping removed something");
    Ok(())
}

fn uninstall_frees_running_pods() -> Result<()> {
    let original = write_primary()?;
    install()?;
    ensure!(plugin_types(CONFLIST)? == ["ptp", "weir"]);
    let node = Node::start()?;
    let peer = node.peer()?;
    let mut pod = Pod::new("web")?.egress("1M").ingress("1M");
    node.add(&Conflist::chained(), &mut pod)?;
    ensure!(ensure_no_shaper(pod.ns.name()).is_err(), "the pod was never shaped");

    // The agent is running, and the folders are those that `install` recorded.
    agent("uninstall")?;
    // With the record gone, the defaults would be the machine's own folders.
    agent(&format!("uninstall --cni-bin-dir {BIN_DIR} --cni-conf-dir {CONF_DIR}"))?;
    ensure!(fs::read_to_string(CONFLIST)? == original);
    for path in [&plugin(), node.bpf_dir().path(), node.run_dir().path(), "/var/lib/weir".as_ref()]
    {
        ensure!(!path.exists(), "{path:?} is left");
    }
    // CRI-O does this when it restarts, and makes the pod anew if it fails.
    node.check(&Conflist::chained(), &pod)?;
    ensure_no_shaper(pod.ns.name())?;
    ensure_no_shaper(node.name())?;
    let segments = |ns: &Ns| ns.ip_json("link show eth0").map(|l| l[0]["gso_max_segs"].clone());
    ensure!(segments(&pod)? == segments(&peer)?, "the interface's GSO limit is left");
    let rate = Tcp::lasting(secs(1)).run(pod.to(&peer))?.received.mean();
    ensure!(rate > 10e6, "the pod is still held to {rate:.0} bit/s");
    Ok(())
}

fn a_kernel_that_cannot_run_weir_is_refused() -> Result<()> {
    let text = write_primary()?;
    for (feature, words) in
        [(Missing::NetnsCookie, "cookie"), (Missing::BpfMaps, "cannot create the maps")]
    {
        let mut command = Command::new(binary("weir-agent"));
        command.args(["install", "--cni-bin-dir", BIN_DIR, "--cni-conf-dir", CONF_DIR]);
        let output = seccomp::without(feature, &mut command).output()?;
        let said = String::from_utf8(output.stderr)?;
        ensure!(!output.status.success() && said.contains(words), "{feature:?}: {said}");
        ensure!(
            fs::read_to_string(CONFLIST)? == text && !plugin().exists(),
            "something was installed"
        );
    }
    Ok(())
}

fn a_pod_that_asks_for_nothing_starts_whatever_fails_in_weir() -> Result<()> {
    let (node, list) = (Node::new()?, Conflist::chained());
    let mut pod = Pod::new("web")?;
    let wired = node.add(&Conflist::new([list.plugins[0].clone()]), &mut pod)?;
    let (input, no_folder) = (sandbox::scratch("input"), sandbox::scratch("file"));
    fs::write(&no_folder, "")?;
    // Returns what the plugin printed.
    let call = |verb, keys: Value, has_cookies: bool| {
        let config =
            conflist::with(plugin_config(&list, &conflist::weir(), &pod, Some(&wired)), keys);
        fs::write(&input, config.to_string())?;
        let mut command = node.call(verb, &config, &pod).command();
        if !has_cookies {
            seccomp::without(Missing::NetnsCookie, &mut command);
        }
        let output = command.stdin(fs::File::open(&input)?).output()?;
        anyhow::Ok(
            serde_json::from_slice::<Value>(&output.stdout)
                .unwrap_or(json!(output.status.success())),
        )
    };
    for (keys, has_cookies, code) in
        [(json!({}), false, 100), (json!({"runDir": no_folder}), true, 5)]
    {
        let with = |more| conflist::with(keys.clone(), more);
        ensure!(call("ADD", keys.clone(), has_cookies)? == wired, "{keys}");
        for verb in ["CHECK", "DEL"] {
            ensure!(call(verb, keys.clone(), has_cookies)? == true, "{verb} with {keys}");
        }
        for more in [json!({"egressRate": "1M"}), json!({"onAgentDown": "deny"})] {
            let error = call("ADD", with(more), has_cookies)?;
            ensure!(error["code"] == code, "{error}");
        }
    }
    Ok(())
}

fn uninstall_frees_a_renamed_interface() -> Result<()> {
    let (node, list) = (Node::start()?, Conflist::chained());
    let (mut renamed, mut other) =
        (Pod::new("renamed")?.egress("1M").ingress("1M"), Pod::new("other")?);
    node.add(&list, &mut renamed)?;
    node.add(&list, &mut other)?;
    renamed.ip_batch("link set eth0 down\nlink set eth0 name lan0 up")?;
    agent("uninstall --no-conflist --keep-binary")?;

    let left = renamed.tc("qdisc show")? + &node.tc("qdisc show")?;
    ensure!(!left.contains("5745:") && !left.contains("clsact"), "{left}");
    let segments = &renamed.ip_json("-d link show lan0")?[0]["gso_max_segs"];
    ensure!(segments == 65_535, "{segments} segments");
    Ok(node.check(&list, &other)?)
}

/// Writes a primary's lone config in place, and returns its text.
pub fn write_lone(kind: &str) -> Result<String> {
    let text = format!("{:#}\n", json!({"cniVersion": "0.3.1", "name": "test", "type": kind}));
    fs::create_dir_all(CONF_DIR)?;
    fs::write(LONE, &text)?;
    Ok(text)
}

/// The conf dir's files that a runtime considers, in its order.
pub fn configs(dir: &str) -> Result<Vec<String>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(dir)? {
        paths.push(entry?.path().display().to_string());
    }
    paths.retain(|path| path.ends_with(".conf") || path.ends_with(".conflist"));
    paths.sort();
    Ok(paths)
}

fn the_agent_follows_a_lone_config_and_leaves_it_be() -> Result<()> {
    let node = Node::new()?;
    write_lone("ptp")?;
    install()?;
    let wait_for_copy = |kind: &str| {
        let text = write_lone(kind)?;
        if node.agent_pid().is_err() {
            node.start_agent()?;
        }
        eventually(&format!("the copy has {kind}"), || {
            ensure!(plugin_types(WRAPPER)? == [kind, "weir"]);
            Ok(())
        })?;
        ensure!(fs::read_to_string(LONE)? == text);
        Ok(())
    };
    // The first is written while the agent is down. The rest are more than the agent
    // would put up with in a fight over the entry.
    for round in 0..13 {
        wait_for_copy(&format!("primary{round}"))?;
    }
    ensure!(!node.agent_log().contains("keeps removing"), "it took the rewrites for a fight");
    fs::remove_file(LONE)?;
    eventually("the copy goes", || {
        ensure!(configs(CONF_DIR)?.is_empty());
        Ok(())
    })?;
    wait_for_copy("ptp")?;
    agent("uninstall")?;
    ensure!(configs(CONF_DIR)? == [LONE] && !plugin().exists());
    Ok(())
}

fn pods_are_limited_whether_or_not_drop_ins_are_read() -> Result<()> {
    let folder = format!("{CONF_DIR}/test");
    let (limit, stock) = (format!("{folder}/20-limit.conf"), conflist::bandwidth().to_string());
    let primary = Conflist::new([conflist::ptp(conflist::ipam())]).to_json().to_string();
    fs::create_dir_all(&folder)?;
    fs::write(CONFLIST, &primary)?;
    fs::write(&limit, &stock)?;
    install()?;
    let node = Node::new()?;
    node.write_config("{}")?;
    node.start_agent()?;
    let load = |reads_drop_ins: bool| {
        let read = |path: &str| anyhow::Ok(serde_json::from_slice::<Value>(&fs::read(path)?)?);
        let mut plugins = read(CONFLIST)?["plugins"].as_array().context("no plugins")?.clone();
        for path in configs(&folder)?.iter().filter(|_| reads_drop_ins) {
            plugins.push(read(path)?);
        }
        anyhow::Ok(Conflist::new(plugins))
    };
    for (name, reads_drop_ins) in [("new", true), ("old", false)] {
        let (list, mut pod) = (load(reads_drop_ins)?, Pod::new(name)?.ingress("10M").egress("10M"));
        node.add(&list, &mut pod)?;
        node.check(&list, &pod)?;
        let row = node.attachment(&pod)?;
        for direction in [row.ingress, row.egress] {
            let is_limited = direction.limit_bits_per_second == Some("10M".parse()?);
            ensure!(is_limited && direction.enforced, "{name}: {direction:?}");
        }
        node.del(&list, &mut pod)?;
    }

    node.write_config("standardAnnotations: false")?;
    let list = eventually("the stock plugin is back, ahead of Weir", || {
        let list = load(true)?;
        ensure!(list.plugins.iter().map(|it| &it["type"]).eq(&["ptp", "bandwidth", "weir"]));
        Ok(list)
    })?;
    let mut pod = Pod::new("both")?.ingress("10M").annotation("weir/egress-bandwidth", "10M");
    node.add(&list, &mut pod)?;
    ensure!(node.attachment(&pod)?.egress.enforced && node.tc("qdisc show")?.contains("tbf"));

    agent("uninstall")?;
    ensure!(configs(&folder)? == [&*limit] && fs::read_to_string(&limit)? == stock);
    ensure!(fs::read_to_string(CONFLIST)? == primary && !plugin().exists());
    Ok(())
}
