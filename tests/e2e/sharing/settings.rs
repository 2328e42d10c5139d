//! Turning sharing on and off, mistakes in its settings, and what is shown of it.

use std::process::Command;

use weir_api::{condition::Reason, pool_status::PoolType, sharing::Class};
use weir_tests::{
    api_server::{ApiServer, NODE, Resource, Verb, pod_object},
    inventory::Inventory,
    prelude::*,
};

use super::{add, parts, pod, pools, start};

pub fn cases() -> Vec<Case> {
    vec![
        case!(it_comes_and_goes_under_running_pods_and_leaves_nothing)
            .host_and_oldest()
            .exclusive(),
        case!(a_link_that_cannot_be_shared_is_reported_and_stays_as_it_was).host_only(),
        case!(weirctl_and_the_metrics_show_each_share).host_only(),
        case!(annotations_apply_at_once_and_a_bad_one_changes_nothing).host_only(),
        case!(the_node_offers_its_capacity_until_uninstall).host_only(),
    ]
}

fn wait_for_pools(node: &Node, wanted: &[(PoolType, &str, &str)], members: usize) -> Result<()> {
    eventually(&format!("the pools are {wanted:?}"), || {
        let pools = pools(node)?;
        let found: Vec<_> = (pools.iter())
            .map(|it| (it.r#type, it.name.clone(), it.capacity_bits_per_second.to_string()))
            .collect();
        let wanted: Vec<_> =
            wanted.iter().map(|it| (it.0, it.1.to_owned(), it.2.to_owned())).collect();
        ensure!(found == wanted && pools.iter().all(|it| it.members.len() == members), "{pools:?}");
        Ok(())
    })
}

/// What the check of sharing says, whether or not `doctor` passes as a whole.
fn doctor() -> Result<String> {
    let output = Command::new(binary("weirctl")).arg("doctor").output()?;
    Ok(String::from_utf8(output.stdout)?)
}

fn it_comes_and_goes_under_running_pods_and_leaves_nothing() -> Result<()> {
    let (node, peer) = start("{}")?;
    node.ip(&format!("route add default via {}", peer.v4()))?;
    let mut web = add(&node, &Conflist::chained(), Pod::new("web")?)?;
    // The other maps hold counters, which the traffic changes.
    let inventory = || {
        let maps = ["POOLS", "POOL_STATES", "MEMBERSHIPS", "SHARES", "METERS", "LOCAL_ADDRESSES"];
        anyhow::Ok(Inventory::take(&node, &[&web])?.with_maps(&maps.map(str::to_owned)))
    };
    let tso_sizing = || web.sh("cat /proc/sys/net/ipv4/tcp_tso_rtt_log");
    web.sysctl("ipv4/tcp_tso_rtt_log", "7")?;
    let before = (inventory()?, tso_sizing()?);
    let connection = Tcp::lasting(secs(150)).start(web.to(&peer))?;
    let shared = "link: {egress: 10M}\nlimits: {perNamespace: {ingress: 5M}}";
    let wanted = [(PoolType::Link, "peer0", "10M"), (PoolType::Namespace, "default", "5M")];
    for config in [shared, "{}", shared, &format!("{shared}\nmode: observe")] {
        node.write_config(config)?;
        wait_for_pools(&node, if config == shared { &wanted } else { &[] }, 1)?;
        if config != shared {
            eventually("nothing of it is left", || {
                ensure!(tso_sizing()? == before.1, "the pod's sysctl is not back");
                inventory()?.same_as(&before.0)
            })?;
        }
        connection.wait_for_more(100_000)?;
    }
    connection.stop()?;

    node.write_config(shared)?;
    wait_for_pools(&node, &wanted, 1)?;
    node.weirctl("bypass on")?;
    ensure!(parts(&[web.to(&peer)])?[0] > 1.5, "bypass does not lift the share");
    node.del(&Conflist::chained(), &mut web)?;
    wait_for_pools(&node, &wanted[..1], 0)?;
    node.uninstall()?;
    let left = node.tc("qdisc show dev peer0")?;
    ensure!(!left.contains("clsact"), "{left}");
    Ok(())
}

fn a_link_that_cannot_be_shared_is_reported_and_stays_as_it_was() -> Result<()> {
    let (node, _peer) = start("link: {egress: auto}")?;
    node.wait_for_condition(Reason::SharingFailed, "has no default route")?;
    node.write_config("link: {device: lo, egress: auto}")?;
    node.wait_for_condition(Reason::SharingFailed, "link.egress is auto, but lo reports no speed")?;
    wait_for_pools(&node, &[], 0)?;
    ensure!(doctor()?.contains("reports no speed"));

    // A veth says that it carries 10G.
    node.write_config("LINK: {Device: peer0, Egress: Auto}")?;
    wait_for_pools(&node, &[(PoolType::Link, "peer0", "9500M")], 0)?;
    ensure!(node.status()?.conditions.is_empty() && !doctor()?.contains("its speed"));
    node.write_config("link: {device: peer0, egress: 25G}")?;
    wait_for_pools(&node, &[(PoolType::Link, "peer0", "25G")], 0)?;
    ensure!(doctor()?.contains("capacity of peer0 is 25G, but its speed is 10G"));

    node.write_config("link: {device: per0, egress: 1G}")?;
    node.stop_agent()?;
    node.start_agent()?;
    node.wait_for_condition(Reason::SharingFailed, "this node has no link \"per0\"")?;
    pod(&node, "web")?;
    wait_for_pools(&node, &[(PoolType::Link, "peer0", "25G")], 1)
}

fn weirctl_and_the_metrics_show_each_share() -> Result<()> {
    let (node, peer) = start("link: {device: peer0, egress: 10M}")?;
    let [a, b] = [pod(&node, "a")?, pod(&node, "b")?];
    let said = node.weirctl("set default/a --class high --egress-guarantee 15M")?;
    ensure!(said.contains("class high"), "{said}");
    node.weirctl("set default/b --egress-guarantee 5M")?;
    node.wait_for_condition(Reason::GuaranteesDoNotFit, "add up to 20M")?;
    node.stop_agent()?;
    node.start_agent()?;

    let sending = Tcp::lasting(secs(60)).start_over(&[a.to(&peer), b.to(&peer)])?;
    sending.wait_for_more(500_000)?;
    let shown = node.weirctl("link")?;
    ensure!(shown.contains("link peer0 egress: ") && shown.contains("of 10.0M"), "{shown}");
    let row = shown.lines().find(|line| line.starts_with("default/a")).context(shown.clone())?;
    ensure!(row.split_whitespace().skip(2).take(2).eq(["high", "7.50M"]), "{shown}");
    let pool = node.weirctl_json("link")?["pools"][0].take();
    let member = &pool["members"][1];
    let rate = |object: &Value| object["rateBitsPerSecond"].as_f64().unwrap_or_default();
    ensure!(rate(member) > 0.0 && rate(member) < rate(&pool) / 2.0, "{pool}");

    let (metrics, link) = (node.metrics()?, [("link", "peer0"), ("direction", "egress")]);
    ensure!(metrics.get("weir_link_capacity_bytes_per_second", &link)? == 1.25e6);
    ensure!(metrics.get("weir_link_allocated_bytes_per_second", &link)? == 2.5e6);
    ensure!(metrics.get("weir_link_bytes_total", &link)? > 5e5);
    let guarantee = metrics.of(&b, "weir_pod_guarantee_bytes_per_second", &[])?;
    ensure!((guarantee / 312_500.0 - 1.0).abs() < 0.001, "{guarantee}");
    ensure!((guarantee..=1.25e6).contains(&metrics.of(
        &b,
        "weir_pod_share_bytes_per_second",
        &[]
    )?));
    ensure!(metrics.of(&a, "weir_pod_limit_info", &[("class", "high")])? == 1.0);
    sending.stop()?;

    node.weirctl("unset default/a")?;
    ensure!(node.status()?.conditions.is_empty(), "5M fit");
    Ok(())
}

fn annotations_apply_at_once_and_a_bad_one_changes_nothing() -> Result<()> {
    let (api, node) = (ApiServer::start()?, Node::new()?);
    node.peer()?;
    node.write_config("link: {device: peer0, egress: 10M}")?;
    node.start_agent_with(api.agent())?;
    let web = Pod::new("web")?;
    api.put_pod(&web);
    let web = add(&node, &Conflist::chained(), web)?.annotation("weir/class", "high");
    let wait_for_class = |class: Class| {
        eventually(&format!("the class is {class}"), || {
            let share = node.attachment(&web)?.egress.share;
            ensure!(share.is_some_and(|share| share.class == class), "{share:?}");
            Ok(())
        })
    };
    api.put_pod(&web);
    api.wait_for_event("BandwidthShareOverruled", "not high")?;

    let annotate = |link, budget, class| {
        api.put_node(json!({"weir/link-egress-bandwidth": link}));
        let keys = json!({"weir/per-node-egress-bandwidth": budget, "weir/max-class": class});
        api.put_namespace("default", keys);
    };
    let wanted = [(PoolType::Link, "peer0", "8M"), (PoolType::Namespace, "default", "2M")];
    annotate("8M", "2M", "high");
    wait_for_class(Class::High)?;
    annotate("8M", "2M", "low");
    wait_for_class(Class::Low)?;
    wait_for_pools(&node, &wanted, 1)?;

    annotate("9Mbps", "3Mbps", "lo");
    for _ in 0..2 {
        node.wait_for_condition(Reason::InvalidNodeAnnotation, "\"8M\" stays in force")?;
        node.wait_for_condition(Reason::InvalidLimit, "\"2M\" stays in force")?;
        wait_for_pools(&node, &wanted, 1)?;
        wait_for_class(Class::Low)?;
        node.stop_agent()?;
        node.start_agent_with(api.agent())?;
    }
    Ok(())
}

/// The mock only logs a patch, so the test plays the API server's part.
fn the_node_offers_its_capacity_until_uninstall() -> Result<()> {
    const RESOURCE: &str = "weir/egress-guarantee";
    let (api, node) = (ApiServer::start()?, Node::new()?);
    node.peer()?;
    let config = |rate| format!("link: {{device: peer0, egress: {rate}, advertise: true}}");
    let set_node = |amount: &Value| {
        let list = if amount.is_null() { json!({}) } else { json!({RESOURCE: amount}) };
        let status = json!({"capacity": list, "allocatable": list});
        api.put(Resource::Nodes, json!({"metadata": {"name": NODE}, "status": status}));
    };
    let expect_patch = |amount: Value| {
        eventually(&format!("the Node is patched to {amount}"), || {
            let patch = api.requests().into_iter().rfind(|it| it.verb == Verb::Patch);
            let list = json!({RESOURCE: amount});
            let wanted = json!({"status": {"capacity": list, "allocatable": list}});
            ensure!(patch.as_ref().map(|it| &it.body) == Some(&wanted), "{patch:?}");
            Ok(())
        })?;
        set_node(&amount);
        api.take_requests();
        anyhow::Ok(())
    };
    node.write_config(&config("10M"))?;
    node.start_agent_with(api.agent())?;
    expect_patch(json!("10000000"))?;

    let web = Pod::new("web")?;
    let mut object = pod_object(&web);
    object["spec"]["containers"] = json!([{"resources": {"limits": {RESOURCE: "6M"}}}]);
    api.put(Resource::Pods, object);
    let web = add(&node, &Conflist::chained(), web)?;
    let guarantee =
        || anyhow::Ok(node.attachment(&web)?.egress.share.map(|it| it.guarantee_bits_per_second));
    ensure!(guarantee()? == Some(6_000_000), "the request does not hold from the ADD on");

    node.write_config(&config("4M"))?;
    expect_patch(json!("6000000"))?;
    set_node(&json!("0"));
    expect_patch(json!("6000000"))?;
    node.write_config("link: {device: peer0, egress: 4M}")?;
    expect_patch(Value::Null)?;
    node.wait_for_condition(Reason::ShareOverruled, "counts only with link.advertise")?;
    ensure!(guarantee()? == Some(0));

    node.write_config(&config("7M"))?;
    expect_patch(json!("7000000"))?;
    node.uninstall_with(&api.flags())?;
    expect_patch(Value::Null)
}
