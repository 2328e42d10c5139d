//! What a pod, or a chained plugin, sets on a bond's interface.

use weir_api::condition::Reason;
use weir_tests::{
    lan::{Lan, Nic},
    prelude::*,
};

use super::tools::{Bonded, OneWay, link, mac};

const JUMBO: u32 = 9000;
const OTHER_MAC: &str = "02:00:00:00:77:01";

pub fn cases() -> Vec<Case> {
    vec![
        case!(settings_work_as_on_the_kernels_bond).host_and_newest().needs(Need::Tool("ethtool")),
        case!(a_pod_on_an_uplink_keeps_within_it).host_only(),
    ]
}

fn jumbo_lan(lan: &Lan, ports: [&str; 2]) -> Result<()> {
    let lines =
        ports.into_iter().chain(["peer"]).map(|port| format!("link set {port} mtu {JUMBO}\n"));
    lan.switch.ip_batch(&lines.collect::<String>())?;
    lan.peer.ip(&format!("link set eth0 mtu {JUMBO}")).map(drop)
}

/// Datagrams that fill the pod's MTU pass both ways.
fn ensure_full_size_passes(lan: &Lan, pod: &Pod, interface: &str) -> Result<()> {
    let mtu = link(pod, interface)?["mtu"].as_u64().context("no MTU")? as usize;
    lan.peer.to(pod).reach()?;
    for route in [pod.to(&lan.peer), lan.peer.to(pod)] {
        let report = Numbered::every(millis(1)).count(3).size(mtu - 28).run(route)?;
        ensure!(report.is_complete(), "{mtu} bytes from {}: {report:?}", route.from.name());
    }
    Ok(())
}

fn wait_for(pod: &Ns, name: &str, key: &str, value: Value) -> Result<()> {
    eventually(&format!("{key} of {name} is {value}"), || {
        let found = link(pod, name)?[key].take();
        ensure!(found == value, "{found}");
        Ok(())
    })
}

/// The same steps and the same expectations for each datapath that this kernel has.
fn settings_work_as_on_the_kernels_bond() -> Result<()> {
    let (node, lan) = (Node::start()?, Lan::new()?);
    let driver = Need::Bonding.probe().is_ok().then_some("kernel");
    for datapath in driver.into_iter().chain(["ebpf"]) {
        change_settings(&node, &lan, datapath).context(datapath)?;
    }
    Ok(())
}

fn change_settings(node: &Node, lan: &Lan, datapath: &str) -> Result<()> {
    // A macvlan hears only what it is told to, and takes no MTU above its parent's.
    let cables = lan.cables(node, Nic::Macvlan)?;
    jumbo_lan(lan, [&cables[0].port, &cables[1].port])?;
    for cable in &cables {
        node.ip(&format!("link set pf-{} mtu {JUMBO}", cable.name))?;
    }
    let mut list = Conflist::bonded(&cables).with(json!({"datapath": datapath}));
    let Bonded { mut pod, cables: [a, b], .. } = Bonded::join(node, lan, list.clone(), cables)?;
    let members_get = |key, value: Value| {
        [&a, &b].iter().try_for_each(|it| wait_for(&pod, &it.name, key, value.clone()))
    };

    for mtu in [JUMBO, 1400] {
        pod.ip(&format!("link set eth0 mtu {mtu}"))?;
        members_get("mtu", mtu.into())?;
        node.check(&list, &pod)?;
        ensure_full_size_passes(lan, &pod, "eth0")?;
    }
    // The driver refuses it, and Weir undoes it.
    let is_refused = pod.ip(&format!("link set eth0 mtu {}", JUMBO + 1)).is_err();
    wait_for(&pod, "eth0", "mtu", 1400.into())?;
    members_get("mtu", 1400.into())?;
    eventually("it is reported", || {
        ensure!(is_refused || node.weirctl("status")?.contains("the MTU 9001 is put back to 1400"));
        Ok(())
    })?;

    pod.ip(&format!("link set eth0 address {OTHER_MAC}"))?;
    members_get("address", OTHER_MAC.into())?;
    for (state, count) in [("on", 1), ("off", 0)] {
        pod.ip(&format!("link set eth0 promisc {state}"))?;
        wait_for(&pod, &a.name, "promiscuity", count.into())?;
    }
    pod.ip("link set eth0 allmulticast on")?;
    wait_for(&pod, &a.name, "allmulti", 1.into())?;
    lan.peer.ip("neighbour flush dev eth0")?;
    pod.sysctl("ipv6/conf/eth0/keep_addr_on_down", "1")?;
    pod.sh("ip link set eth0 allmulticast off txqueuelen 500 alias storage gso_max_size 16384
         ethtool -K eth0 tx off gro on
         tc qdisc add dev eth0 root pfifo
         ip link set eth0 down
         ip link set eth0 name data0 up
         ip route add 224.0.0.0/4 dev data0")?;
    let works = || {
        ensure_full_size_passes(lan, &pod, "data0")?;
        lan.peer.to_v6(&pod).reach()?;
        OneWay::new(&lan.peer, &pod, "239.1.2.3".parse()?)?.wait_until_open()?;
        let tcp = Tcp::lasting(secs(60)).start(pod.to(&lan.peer))?;
        tcp.wait_for_more(200_000)?;
        tcp.stop().map(drop)
    };
    works()?;
    // All of it holds on the other link.
    node.weirctl(&format!("failover {} --to {}", pod.full_name(), b.name))?;
    works()?;

    pod.ip_batch("link set data0 down\nlink set data0 name eth0")?;
    node.del(&list, &mut pod)?;
    let returned = link(node, &a.name)?;
    ensure!(returned["mtu"] == 1500 && returned["address"] != OTHER_MAC, "{returned}");

    list.plugins.push(json!({"type": "tuning", "mtu": JUMBO, "mac": OTHER_MAC, "promisc": true}));
    node.add(&list, &mut pod)?;
    for cable in [&a, &b] {
        wait_for(&pod, &cable.name, "mtu", JUMBO.into())?;
        wait_for(&pod, &cable.name, "address", OTHER_MAC.into())?;
    }
    pod.to(&lan.peer).reach()?;
    ensure_full_size_passes(lan, &pod, "eth0")?;
    Ok(node.del(&list, &mut pod)?)
}

fn a_pod_on_an_uplink_keeps_within_it() -> Result<()> {
    let (node, lan) = (Node::new()?, Lan::new()?);
    let Bonded { pod, cables: [a, b], list } =
        Bonded::on_uplink(&node, &lan, json!({"mtu": 8000}))?;
    let wait_for_warning = |text: &str| {
        eventually(&format!("a warning says {text:?}"), || {
            let warnings = node.status()?.warnings;
            let says = |it: &weir_api::condition::Condition| {
                it.reason == Reason::BondSettingRefused && it.message.contains(text)
            };
            ensure!(warnings.iter().any(says), "{warnings:?}");
            Ok(())
        })
    };
    pod.ip("link set eth0 mtu 8000")?;
    wait_for_warning("carries at most 1500")?;
    ensure!(link(&pod, "eth0")?["mtu"] == 1500 && link(&node, &a.name)?["mtu"] == 1500);

    jumbo_lan(&lan, [&a.port, &b.port])?;
    node.ip_batch(&format!("link set {} mtu {JUMBO}\nlink set {} mtu {JUMBO}", a.name, b.name))?;
    pod.ip(&format!("link set eth0 mtu {JUMBO}"))?;
    wait_for_warning("carries at most 8000")?;
    pod.ip("link set eth0 mtu 8000")?;
    node.check(&list, &pod)?;
    ensure_full_size_passes(&lan, &pod, "eth0")?;
    node.ip(&format!("link set {} mtu 1500", b.name))?;
    wait_for_warning(&format!("its MTU is 8000, but {} has 1500", b.name))?;

    let own = mac(&pod, "eth0")?;
    pod.ip(&format!("link set eth0 address {OTHER_MAC}"))?;
    wait_for_warning(&format!("is put back to {own}"))?;
    pod.to(&lan.peer).reach()
}
