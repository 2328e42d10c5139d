//! Making and unmaking bonds, under bond-cni's name and with its configs.

use std::fs;

use weir_tests::{inventory::Inventory, prelude::*};

use super::support::{MEMBERS, NODE_CONFIG, bond, id_of, link, refused, switch, uplink};

pub fn cases() -> Vec<Case> {
    vec![
        case!(members_are_prepared_and_given_back).host_and_oldest(),
        case!(bad_members_strand_nothing).host_only(),
        case!(members_of_a_dead_pod_are_restored).host_only(),
        case!(old_versions_need_no_address).host_only(),
        case!(other_modes_use_the_kernels_driver).needs(Need::Bonding),
        case!(uplinks_hold_to_their_allow_lists).host_only(),
    ]
}

/// A node with an agent, and members that have something to lose.
fn node_with_members() -> Result<(Node, Ns)> {
    let node = Node::start()?;
    node.install_weir_as("bond")?;
    let switch = switch(&node)?;
    node.ip_batch(
        "link set nic0 alias rack-4
         address add 192.0.2.7/24 dev nic0
         address add fd00:7::7/64 dev nic0 nodad
         link set nic1 down",
    )?;
    Ok((node, switch))
}

fn secondary(name: &str) -> Result<Pod> {
    Ok(Pod { interface: "net3".to_owned(), ..Pod::new(name)? })
}

fn members_are_prepared_and_given_back() -> Result<()> {
    let (node, switch) = node_with_members()?;
    let mut pod = secondary("web")?;
    for (policy, in_pod) in [(0, false), (2, false), (1, true)] {
        if in_pod {
            let moves = MEMBERS.map(|name| format!("link set {name} netns {}", pod.ns.name()));
            node.ip_batch(&moves.join("\n"))?;
        }
        let before = Inventory::take(&node, &[&pod])?;
        // `ifname` and `kubernetes` are in real configs, and mean nothing.
        let list = bond().with(json!({
            "failOverMac": policy, "linksInContainer": in_pod, "mtu": 1450, "ifname": "x",
            "kubernetes": {}, "allSlavesActive": 0, "xmitHashPolicy": "layer3+4",
            "dns": {"nameservers": ["198.18.8.1"]},
        }));
        let result = node.add(&list, &mut pod)?;
        let interface = json!({"name": "net3", "mac": "02:00:00:00:00:10", "sandbox": pod.path()});
        ensure!(result["interfaces"] == json!([interface]), "{result}");
        ensure!(result["ips"][1]["interface"] == 0 && result["dns"]["nameservers"].is_array());
        pod.to(&switch).reach()?;
        switch.to_v6(&pod).reach()?;

        let standby = link(&pod, "nic1")?;
        let mac = if policy == 0 { "02:00:00:00:00:10" } else { "02:00:00:00:00:11" };
        ensure!(standby["address"] == mac && standby["mtu"] == 1450, "{standby}");
        ensure!(standby["addr_info"] == json!([]), "{standby}");
        if policy == 2 {
            fs::write(node.run_dir().record(id_of(&pod)?), "damaged")?;
        }
        if in_pod {
            node.kill_agent();
        }
        node.del(&list, &mut pod)?;
        Inventory::take(&node, &[&pod])?
            .without_maps()
            .same_as(&before.without_maps())
            .context(policy)?;
    }
    Ok(())
}

fn bad_members_strand_nothing() -> Result<()> {
    let (node, _switch) = node_with_members()?;
    node.ip_batch("link add br9 type bridge\nlink add taken master br9 type veth")?;
    let (mut pod, mut rival) = (secondary("web")?, secondary("rival")?);
    let before = Inventory::take(&node, &[&pod, &rival])?;
    let no_pool = json!({"type": "host-local", "subnet": "198.18.8.0/32"});
    let mut refusals = vec![
        (json!({"links": ["nic0", "absent"]}), 7, ["absent", "does not exist on the host"]),
        (json!({"linksInContainer": true}), 7, ["nic0", "does not exist in the pod"]),
        (json!({"links": ["nic0", {"name": "nic0"}]}), 7, ["links[1]", "twice"]),
        (json!({"links": ["nic0"]}), 7, ["links", "two or more"]),
        (json!({"links": ["nic0", "taken"]}), 7, ["taken", "already claimed"]),
        (json!({"links": ["nic0", "lo"]}), 7, ["lo", "Ethernet"]),
        (json!({"mtu": 2001}), 7, ["mtu: 2001", "nic1"]),
        (json!({"miimon": "fast"}), 7, ["miimon", "fast"]),
        (json!({"mode": "balance-rr", "datapath": "ebpf"}), 7, ["mode", "balance-rr"]),
        (
            json!({"mode": "balance-xor", "xmitHashPolicy": "encap3+4", "datapath": "ebpf"}),
            7,
            ["xmitHashPolicy", "encap3+4"],
        ),
        (json!({"primary": "nic7"}), 7, ["primary", "nic7"]),
        (json!({"ipam": no_pool}), 999, ["host-local", "too small"]),
    ];
    if Need::Bonding.probe().is_err() {
        refusals.push((json!({"mode": "802.3ad"}), 100, ["802.3ad", "no bonding driver"]));
    }
    for (keys, code, words) in refusals {
        refused(node.add(&bond().with(keys), &mut pod), code, &words)?;
        Inventory::take(&node, &[&pod, &rival])?.same_as(&before).context(words[0])?;
    }

    let list = bond().with(json!({"ipam": {}}));
    ensure!(node.add(&list, &mut pod)?["ips"].is_null());
    refused(node.add(&list, &mut rival), 7, &["nic0", "claimed by net3 of default/web"])?;
    let mut again = Pod { interface: "net4".to_owned(), ..pod.clone() };
    let inside = list.clone().with(json!({"linksInContainer": true}));
    refused(node.add(&inside, &mut again), 7, &["nic0", "claimed by net3"])?;
    node.del(&list, &mut rival)?;
    node.del(&inside, &mut again)?;
    ensure!(link(&pod, "nic0")?["ifalias"] != "rack-4", "a stranger's DEL released the member");

    pod.ip("link del nic1")?;
    node.del(&list, &mut pod)?;
    ensure!(pod.link_names()? == ["lo"] && link(&node, "nic0")?["ifalias"] == "rack-4");
    ensure!(node.run_dir().record_ids()?.is_empty());
    Ok(())
}

/// The kernel destroys a dead namespace's veths, but returns real NICs to the
/// host, under another name if need be. Here the test does that for it.
fn members_of_a_dead_pod_are_restored() -> Result<()> {
    let (node, _switch) = node_with_members()?;
    let before = Inventory::take(&node, &[])?;
    for runtime_sends_del in [true, false] {
        let mut pod = secondary("web")?;
        let list = bond().with(json!({"ipam": {}}));
        node.add(&list, &mut pod)?;
        node.kill_agent();
        let host = node.name();
        pod.ip_batch(&format!("link set nic0 netns {host} name dev7\nlink set nic1 netns {host}"))?;
        pod.remove()?;
        if runtime_sends_del {
            node.del(&list, &mut pod)?;
            Inventory::take(&node, &[])?.without_maps().same_as(&before.without_maps())?;
        }
        node.start_agent()?;
        eventually("the members are restored", || Inventory::take(&node, &[])?.same_as(&before))?;
    }
    Ok(())
}

fn old_versions_need_no_address() -> Result<()> {
    let (node, _switch) = node_with_members()?;
    let mut pod = secondary("web")?;
    for (version, answered) in [("0.1.0", "0.1.0"), ("0.2.0", "0.2.0"), ("", "0.1.0")] {
        let list = bond().version(version).with(json!({"ipam": null}));
        let result = node.add(&list, &mut pod)?;
        ensure!(result == json!({"cniVersion": answered, "dns": {}}), "{result}");
        ensure!(link(&pod, "net3")?["flags"].to_string().contains("UP"));
        node.del(&list, &mut pod)?;
    }
    Ok(())
}

fn other_modes_use_the_kernels_driver() -> Result<()> {
    let node = Node::new()?;
    node.install_weir_as("bond")?;
    let (switch, mut pod) = (switch(&node)?, secondary("web")?);
    // The driver refuses this in balance-tlb, where each member sends under its own.
    node.ip("link set nic1 address 02:00:00:00:00:10")?;
    let before = Inventory::take(&node, &[&pod])?;
    let backup = json!({
        "datapath": "kernel", "failOverMac": 1, "primary": "nic1", "primaryReselect": "failure",
        "arpInterval": 100, "arpIpTarget": ["198.18.8.1"], "nsIp6Target": ["fd00:8::1"],
    });
    for (keys, expected) in [
        (backup, json!({"fail_over_mac": "active", "primary": "nic1", "arp_interval": 100})),
        (
            json!({"mode": "balance-xor", "xmitHashPolicy": "layer3+4", "updelay": 200}),
            json!({"mode": "balance-xor", "xmit_hash_policy": "layer3+4", "updelay": 200}),
        ),
        (
            json!({"mode": "balance-tlb", "tlbDynamicLb": 0, "allSlavesActive": 1}),
            json!({"mode": "balance-tlb", "tlb_dynamic_lb": 0, "all_slaves_active": 1}),
        ),
        (
            json!({"mode": "802.3ad", "lacpRate": "fast"}),
            json!({"mode": "802.3ad", "ad_lacp_rate": "fast", "miimon": 100}),
        ),
    ] {
        let list = bond().version("1.0.0").with(keys.clone());
        node.add(&list, &mut pod)?;
        let settings = link(&pod, "net3")?["linkinfo"]["info_data"].take();
        ensure!(conflist::with(settings.clone(), expected) == settings, "{keys}: {settings}");
        node.check(&list, &pod).context("a bond of the driver's needs no agent")?;
        if keys["datapath"] == "kernel" {
            ensure!(link(&pod, "nic0")?["master"] == "net3");
            pod.to(&switch).reach()?;
        }
        node.del(&list, &mut pod)?;
        Inventory::take(&node, &[&pod])?.same_as(&before).context(keys)?;
    }
    Ok(())
}

fn uplinks_hold_to_their_allow_lists() -> Result<()> {
    let node = Node::new()?;
    let switch = switch(&node)?;
    node.write_config(NODE_CONFIG)?;
    node.start_agent()?;
    let (mut pod, mut stranger) = (secondary("web")?, secondary("x")?.in_namespace("guests"));
    let before = Inventory::take(&node, &[&pod, &stranger])?;
    refused(node.add(&uplink(), &mut stranger), 7, &["guests", "uplinks.provider.namespaces"])?;
    for (keys, words) in [
        (json!({"uplink": "other"}), ["other", "provider"]),
        (json!({"vlan": 7}), ["vlan: 7", "0, 1018"]),
        (json!({"vlan": 4095}), ["vlan", "4095"]),
        (json!({"mtu": 2001}), ["mtu: 2001", "2000"]),
    ] {
        refused(node.add(&uplink().with(keys), &mut pod), 7, &words)?;
    }
    Inventory::take(&node, &[&pod, &stranger])?.same_as(&before)?;

    let result = node.add(&uplink(), &mut pod)?;
    ensure!(result["interfaces"].as_array().map(Vec::len) == Some(1), "{result}");
    ensure!(link(&pod, "net3")?["mtu"] == 2000);
    pod.to(&switch).reach()?;
    node.check(&uplink(), &pod)?;
    let port = link(&node, weir_wiring::veth::outer_name(id_of(&pod)?).as_str())?;
    ensure!(
        port["addr_info"] == json!([]) && port["flags"].to_string().contains("NOARP"),
        "{port}"
    );
    node.del(&uplink(), &mut pod)?;
    eventually("all is undone", || Inventory::take(&node, &[&pod, &stranger])?.same_as(&before))
}
