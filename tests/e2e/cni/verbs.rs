//! Each verb and version, for chained and routed attachments.

use weir_api::{rate::Limit, record::Kind};
use weir_tests::{inventory::Inventory, prelude::*};

use super::support::{config_of, link, record_of, refused};

pub fn cases() -> Vec<Case> {
    vec![
        case!(routed_pods_reach_each_other_and_leave_nothing),
        case!(results_have_each_versions_shape).host_only(),
        case!(chained_hands_on_the_previous_result).host_only(),
        case!(one_chain_can_hold_weir_twice).host_only(),
        case!(gc_removes_only_this_networks_lost_pods).host_only(),
    ]
}

fn routed_pods_reach_each_other_and_leave_nothing() -> Result<()> {
    let node = Node::new()?;
    let peer = node.peer()?;
    let mut list = Conflist::routed().dual_stack().with(json!({"MTU": "1400"}));
    // The stock shaper finds the host end only through a well-formed result.
    let limit = json!({"ingressRate": 100_000_000, "ingressBurst": 1_000_000});
    list.plugins.push(conflist::with(conflist::bandwidth(), limit));
    let (mut web, mut db) = (Pod::new("web")?, Pod::new("db")?);
    web.sysctl("ipv6/conf/default/disable_ipv6", "1")?;
    let before = Inventory::take(&node, &[&web, &db])?;

    node.add(&list, &mut web)?;
    node.add(&list, &mut db)?;
    for route in [web.to(&peer), peer.to_v6(&web), web.to(&db), db.to_v6(&web)] {
        route.reach()?;
    }
    let host_end = web.host_end().context("the result has no host end")?;
    ensure!(link(&web, "eth0")?["mtu"] == 1400 && link(&node, host_end)?["mtu"] == 1400);
    ensure!(node.tc(&format!("qdisc show dev {host_end}"))?.contains("tbf"));

    list.plugins.pop();
    node.check(&list, &web)?;
    refused(node.add(&list, &mut web.clone()), 4, &["CNI_IFNAME", "already exists"])?;
    node.check(&list, &web).context("a refused ADD harmed the first one")?;
    web.ip(&format!("address del {}/21 dev eth0", web.v4()))?;
    refused(node.check(&list, &web), 103, &["has lost", &web.v4().to_string()])?;

    for pod in [&mut web, &mut db] {
        node.del(&list, pod)?;
        node.del(&list, pod)?;
    }
    refused(node.check(&list, &web), 3, &["has no attachment"])?;
    Inventory::take(&node, &[&web, &db])?.same_as(&before)
}

fn results_have_each_versions_shape() -> Result<()> {
    let node = Node::new()?;
    let route = json!({"dst": "10.9.0.0/16", "priority": 7, "table": 9, "mtu": 1300});
    let answer = json!({"ips": [{"address": "198.18.0.5/32"}], "routes": [route]});
    // Debian's plugins do not speak 1.1.0.
    let script = format!("echo $CNI_COMMAND >>/run/tmp/verbs; echo '{answer}'");
    node.install_script("newest", &script)?;
    let versions = node.network_call("VERSION", &json!({"cniVersion": "1.0.0"})).run()?;
    let versions = versions["supportedVersions"].as_array().context("no versions")?;
    ensure!(versions.len() == 7, "{versions:?}");

    let mut pod = Pod::new("web")?;
    for version in versions.iter().filter_map(Value::as_str) {
        let mut list = Conflist::routed().dual_stack().version(version);
        if version == "1.1.0" {
            list = list.with(json!({"ipam": {"type": "newest"}}));
        }
        let result = node.add(&list, &mut pod)?;
        let (ip, interface) = (&result["ips"][0], &result["interfaces"][1]);
        let is_right = match version {
            "0.1.0" | "0.2.0" => result["ip6"]["routes"][0]["dst"] == "::/0" && ip.is_null(),
            "1.0.0" => {
                ip["version"].is_null() && ip["interface"] == 1 && interface["mtu"].is_null()
            }
            "1.1.0" => interface["mtu"] == 1500 && result["routes"][0] == route,
            _ => ip["version"] == "4" && interface["mac"] == link(&pod, "eth0")?["address"],
        };
        ensure!(is_right && result["cniVersion"] == version, "{result}");
        match version {
            "0.4.0" | "1.0.0" | "1.1.0" => node.check(&list, &pod)?,
            _ => refused(node.check(&list, &pod), 1, &["CHECK", version])?,
        }
        let network = conflist::with(config_of(&list, &pod), json!({"prevResult": null}));
        let status = node.network_call("STATUS", &network).run();
        if version == "1.1.0" {
            status?;
            let table = pod.ip("route show table 9")?;
            ensure!(table.contains("via 169.254.1.1 dev eth0 metric 7 mtu 1300"), "{table}");
            node.gc(&list, &[&pod])?;
        } else {
            refused(status, 1, &["STATUS"])?;
        }
        node.del(&list, &mut pod)?;
    }
    let verbs = std::fs::read_to_string("/run/tmp/verbs")?;
    ensure!(verbs == "ADD\nCHECK\nSTATUS\nGC\nDEL\n", "IPAM was told {verbs:?}");
    Ok(())
}

fn chained_hands_on_the_previous_result() -> Result<()> {
    let node = Node::start()?;
    node.install_weir_as("bandwidth")?;
    node.ip("link add lower up type veth")?;
    let ipam = conflist::ipam;
    for primary in
        [conflist::ptp(ipam()), conflist::bridge(ipam()), conflist::macvlan("lower", ipam())]
    {
        let list = Conflist::new([primary, conflist::bandwidth()]);
        let mut pod = Pod::new("web")?.egress("20M");
        node.add(&list, &mut pod)?;
        node.check(&list, &pod)?;
        ensure!(node.attachment(&pod)?.egress.limit_bits_per_second == Some("20M".parse()?));
        node.del(&list, &mut pod)?;
    }

    // A result that names no real link, with odd spacing and misused fields.
    let previous = r#"{ "interfaces":[{"name":"eni3", "mac":"2"},
        {"name":"dummy3","mac":"0","sandbox":"1"}], "x":1.50, "y":"\u00e9" }"#;
    let config = |limit| {
        format!(
            r#"{{"cniVersion":"0.4.0","name":"n","type":"bandwidth",{limit}"prevResult":{previous}}}"#
        )
    };
    let mut pod = Pod::new("odd")?;
    let add = |pod: &Pod, limit| {
        let output = node.call("ADD", &conflist::bandwidth(), pod).stdin(config(limit)).output()?;
        ensure!(output.stdout.trim_ascii_end() == previous.as_bytes(), "{output:?}");
        Ok(())
    };
    add(&pod, "").context("like the stock plugin, it needs no interface without a limit")?;
    node.add(&Conflist::new([conflist::ptp(ipam())]), &mut pod)?;
    add(&pod, r#""ingressRate":5,"ingressBurst":80,"#)?;
    let limits = record_of(&node, &pod)?.limits.config;
    ensure!(limits.egress == Some(Limit::Unlimited), "{limits:?}");
    ensure!(node.attachment(&pod)?.ingress.limit_bits_per_second == Some("1k".parse()?));
    Ok(())
}

fn one_chain_can_hold_weir_twice() -> Result<()> {
    let node = Node::start()?;
    node.install_weir_as("bandwidth")?;
    let first = json!({"type": "weir", "ipam": conflist::ipam()});
    let list = Conflist::new([first, conflist::bandwidth()]);
    let mut pod = Pod::new("web")?.ingress("5M");
    let before = Inventory::take(&node, &[&pod])?;
    node.add(&list, &mut pod)?;
    ensure!(matches!(record_of(&node, &pod)?.kind, Kind::Routed { .. }));
    ensure!(node.attachment(&pod)?.ingress.enforced);
    node.check(&list, &pod)?;

    node.call("DEL", &config_of(&list, &pod), &pod).run()?;
    link(&pod, "eth0").context("plugins between the two still need the interface")?;
    node.del(&list, &mut pod)?;
    Inventory::take(&node, &[&pod])?.same_as(&before)
}

fn gc_removes_only_this_networks_lost_pods() -> Result<()> {
    let node = Node::start()?;
    // Debian's host-local, made to take 1.1.0. It has no GC of its own.
    let script = "[ $CNI_COMMAND = GC ] || sed s/1.1.0/1.0.0/g | /usr/lib/cni/host-local";
    node.install_script("host-local", script)?;
    let list = Conflist::routed().version("1.1.0");
    let other = json!({"ipam": {"type": "host-local", "subnet": "198.18.16.0/24"}});
    let (mut kept, mut foreign) = (Pod::new("kept")?, Pod::new("foreign")?);
    let (mut lost, mut dead) = (Pod::new("lost")?.egress("1M"), Pod::new("dead")?);
    node.add(&list, &mut kept)?;
    node.add(&list.clone().named("other").with(other), &mut foreign)?;
    let before = Inventory::take(&node, &[&kept, &foreign, &lost])?;

    node.add(&list, &mut lost)?;
    node.add(&list, &mut dead)?;
    node.kill_agent();
    dead.remove()?;
    node.gc(&list, &[&kept])?;
    Inventory::take(&node, &[&kept, &foreign, &lost])?
        .without_maps()
        .same_as(&before.without_maps())
}
