//! Extra interfaces from `weir/interfaces`.

use std::fs;

use weir_tests::{
    cluster::{self, Cluster, tools_pod},
    inventory::Inventory,
    prelude::*,
};

use super::support::{NODE_CONFIG, link, refused, switch};

pub fn cases() -> Vec<Case> {
    vec![
        case!(extra_interfaces_are_named_addressed_and_routed).host_only(),
        case!(if_one_fails_all_are_undone).host_only(),
        case!(a_reboot_leaks_no_lease).host_only(),
        case!(the_api_server_supplies_the_annotation).cluster().needs(Need::Kubernetes),
    ]
}

fn node_with_networks() -> Result<(Node, Ns)> {
    let node = Node::new()?;
    let switch = switch(&node)?;
    node.write_config(NODE_CONFIG)?;
    node.start_agent()?;
    Ok((node, switch))
}

fn asking(pod: Pod, interfaces: Value) -> Pod {
    pod.annotation("weir/interfaces", &interfaces.to_string())
}

fn extra_interfaces_are_named_addressed_and_routed() -> Result<()> {
    let (node, switch) = node_with_networks()?;
    let default = json!({"0.0.0.0/0": "198.18.8.1", "::/0": "fd00:8::1"});
    let interfaces = json!([
        {"network": "storage", "ips": ["198.18.8.11", "fd00:8::11"], "policyRoutes": default},
        {"network": "storage", "ips": ["198.18.8.12", "fd00:8::12"], "policyRoutes": default,
         "egressBandwidth": "5M"},
        {"network": "plain", "ips": ["192.0.2.9/24"]},
    ]);
    let (list, mut pod) = (Conflist::chained(), asking(Pod::new("db")?.egress("50M"), interfaces));
    let before = Inventory::take(&node, &[&pod])?;
    let result = node.add(&list, &mut pod)?;
    ensure!(result["ips"].as_array().map(Vec::len) == Some(1), "{result}");

    let plain = link(&pod, "eth3")?;
    ensure!(plain["mtu"] == 1400 && plain["addr_info"][0]["local"] == "192.0.2.9", "{plain}");
    for (query, way) in [
        ("203.0.113.1", "dev eth0"),
        ("198.18.9.1", "via 198.18.8.1 dev stor1"),
        ("198.18.9.1 oif stor2", "via 198.18.8.1 dev stor2"),
        ("fd00:9::1", "via fd00:8::1 dev stor1"),
        ("203.0.113.1 from 198.18.8.11", "via 198.18.8.1 dev stor1 table 101"),
        ("203.0.113.1 from 198.18.8.12", "via 198.18.8.1 dev stor2 table 102"),
        ("198.18.8.77 from 198.18.8.12", "dev stor2 table 102"),
        ("2001:db8::1 from fd00:8::12", "via fd00:8::1 dev stor2 table 102"),
    ] {
        let found = pod.ip(&format!("route get {query}"))?;
        ensure!(found.contains(way), "{query}: {found}");
    }
    for address in ["198.18.8.11", "198.18.8.12", "fd00:8::12"] {
        switch.to_address(&pod, address.parse()?).reach()?;
    }
    for (interface, network, limit) in
        [("stor1", "storage", None), ("stor2", "storage", Some("5M"))]
    {
        let status = node.attachment(&Pod { interface: interface.to_owned(), ..pod.clone() })?;
        let found = status.egress.limit_bits_per_second.map(|rate| rate.to_string());
        ensure!(status.network.as_str() == network && found.as_deref() == limit, "{status:?}");
    }

    node.del(&list, &mut pod)?;
    ensure!(!pod.ip("-6 rule")?.contains("lookup 10"));
    eventually("all is undone", || Inventory::take(&node, &[&pod])?.same_as(&before))
}

fn if_one_fails_all_are_undone() -> Result<()> {
    let (node, _switch) = node_with_networks()?;
    let pod = Pod::new("db")?;
    pod.ip("link add eth2 type veth peer name spare")?;
    let before = Inventory::take(&node, &[&pod])?;
    let routes = |gateway| json!({"0.0.0.0/0": gateway});
    let first = json!({"network": "storage", "policyRoutes": routes("198.18.8.1")});
    let plain = json!({"network": "plain"});
    for (rest, code, words) in [
        (json!([{"network": "absent"}]), 7, ["[1].network", "absent"]),
        (json!([{"network": "storage", "Network": "plain"}]), 7, ["\"network\"", "twice"]),
        (json!([{"network": "storage", "vlan": 3}]), 7, ["unknown key", "vlan"]),
        (json!([{"network": "storage", "egressBandwidth": "9"}]), 7, ["egressBandwidth", "9"]),
        (
            json!([{"network": "plain", "policyRoutes": routes("10.0.0.1")}]),
            7,
            ["[1]", "routeTable"],
        ),
        (json!([plain]), 7, ["eth2", "already has"]),
        (json!([first, {"network": "broken"}]), 999, ["eth3", "nonsense"]),
        (json!([{"network": "storage", "ips": ["10.1.1.1"]}]), 999, ["stor2", "10.1.1.1"]),
        (
            json!([{"network": "storage", "policyRoutes": routes("10.1.1.1")}]),
            100,
            ["stor2", "10.1.1.1"],
        ),
        (json!(vec![&plain; 32]), 7, ["33 entries", "32"]),
    ] {
        let entries = [&first].into_iter().chain(rest.as_array().into_iter().flatten());
        let mut pod = asking(pod.clone(), entries.cloned().collect());
        refused(node.add(&Conflist::routed(), &mut pod), code, &words)?;
        eventually(words[0], || Inventory::take(&node, &[&pod])?.same_as(&before))?;
    }
    // One namespace is not on the network's list, the other not on its uplink's.
    for (namespace, network, list) in [("db", "storage", "networks."), ("web", "plain", "uplinks.")]
    {
        let mut pod = asking(pod.clone().in_namespace(namespace), json!([{"network": network}]));
        refused(node.add(&Conflist::routed(), &mut pod), 7, &[namespace, "may not use", list])?;
    }
    Inventory::take(&node, &[&pod])?.same_as(&before)
}

fn a_reboot_leaks_no_lease() -> Result<()> {
    let (node, _switch) = node_with_networks()?;
    let leases = || {
        Ok::<_, anyhow::Error>(
            node.sh("ls /var/lib/cni/networks/storage")?.matches("198.18.8").count(),
        )
    };
    let list = Conflist::chained();
    let mut pods = Vec::new();
    for name in ["deleted", "forgotten"] {
        pods.push(asking(Pod::new(name)?, json!([{"network": "storage"}, {"network": "storage"}])));
        node.add(&list, pods.last_mut().context("no pod")?)?;
    }
    ensure!(leases()? == 4);

    node.kill_agent();
    pods.iter().try_for_each(|pod| pod.remove())?;
    fs::remove_dir_all(node.run_dir().path())?;
    fs::remove_dir_all(node.bpf_dir().path())?;
    node.del(&list, &mut pods[0])?;
    ensure!(leases()? == 2, "DEL must release its own pod's leases, and no others");
    node.start_agent()?;
    eventually("the agent releases the rest", || {
        ensure!(leases()? == 0 && fs::read_dir("/var/lib/weir/leases")?.count() == 0);
        Ok(())
    })
}

/// In the stock plugin's place, Weir gets no annotations from the runtime.
fn the_api_server_supplies_the_annotation() -> Result<()> {
    let (cluster, node) = (Cluster::start()?, Node::new()?);
    let plugin = format!("{}/bandwidth", cluster::BIN_DIR);
    fs::remove_file(&plugin)?;
    fs::copy(binary("weir"), plugin)?;
    switch(&node)?;
    node.write_config(NODE_CONFIG)?;
    let (kubeconfig, name) = (cluster.kubeconfig(), cluster::NODE);
    let args = format!("--kubeconfig {} --node-name {name}", kubeconfig.display());
    node.start_agent_with(Agent::default().args(&args))?;

    let annotations = json!({"weir/interfaces": json!([{"network": "storage"}]).to_string()});
    cluster.run_pods(&[tools_pod("db", annotations)])?;
    let addresses = cluster.kubectl("exec db -- ip address show dev stor1")?;
    ensure!(addresses.contains("198.18.8.2/24"), "{addresses}");
    cluster.kubectl("delete pod db")?;
    eventually("the lease is released", || {
        ensure!(!fs::exists("/var/lib/cni/networks/storage/198.18.8.2")?);
        Ok(())
    })
}
