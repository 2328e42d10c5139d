//! A pod with `NET_ADMIN` can write its links' names and aliases, and send netlink
//! messages. None of that reaches the host, or sheds a limit.

use std::fs;

use weir_tests::{inventory::Inventory, prelude::*};
use weir_wiring::link_record::LinkRecords;

use super::support::{bond, id_of, link, switch};

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_link_that_takes_the_interfaces_index_lifts_nothing).host_only(),
        case!(del_moves_only_the_real_members_to_the_host).host_only(),
        case!(an_alias_sets_up_no_link_that_reaches_the_host).host_only(),
        case!(a_late_agent_limits_the_real_interface).host_only(),
    ]
}

/// The alias of `pod`'s bond for a member `name` that had an address on the host.
fn forged_alias(pod: &Pod, name: &str) -> Result<String> {
    let former = json!({
        "name": name, "mtu": 1500, "origin": "host", "up": true, "arp": true, "ipv6": true,
        "addresses": ["198.19.7.1/24"],
    });
    Ok(format!("'weir1 {} {former}'", id_of(pod)?))
}

/// Which files DEL finds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Files {
    Both,
    DamagedRecord,
    /// As release 0.1.0 leaves them.
    NoLinkRecord,
}

fn del_moves_only_the_real_members_to_the_host() -> Result<()> {
    let node = Node::start()?;
    node.install_weir_as("bond")?;
    let _switch = switch(&node)?;
    let (before, list) = (Inventory::take(&node, &[])?, bond().with(json!({"ipam": {}})));
    for files in [Files::Both, Files::DamagedRecord, Files::NoLinkRecord] {
        let mut pod = Pod::new("web")?;
        node.add(&list, &mut pod)?;
        // One link under a new name, and one that poses as a member.
        pod.sh(&format!(
            "ip link add extra type veth peer name twin
             ip link set extra alias {}
             ip link set twin alias {}",
            forged_alias(&pod, "frompod")?,
            forged_alias(&pod, "nic0")?
        ))?;
        match files {
            Files::Both => pod.ip_batch(
                "link set nic0 down\nlink set nic0 name frompod alias mine
                 link property add dev frompod altname uplink0",
            )?,
            Files::DamagedRecord => fs::write(node.run_dir().record(id_of(&pod)?), "damaged")?,
            Files::NoLinkRecord => {
                node.stop_agent()?;
                LinkRecords::of(&node.run_dir()).remove(id_of(&pod)?)?;
            }
        }
        node.del(&list, &mut pod)?;
        let after = Inventory::take(&node, &[])?;
        after.without_maps().same_as(&before.without_maps()).context(format!("{files:?}"))?;
        ensure!(link(&node, "nic0")?.get("altnames").is_none());
    }
    Ok(())
}

/// The kernel returns a dead pod's NICs to the host, with whatever alias they
/// have. Here the test does that for it.
fn an_alias_sets_up_no_link_that_reaches_the_host() -> Result<()> {
    let (node, pod) = (Node::new()?, Pod::new("web")?);
    pod.sh(&format!(
        "ip link add nic7 type veth peer name far
         ip link set nic7 alias {} netns {}",
        forged_alias(&pod, "nic7")?,
        node.name()
    ))?;
    node.start_agent()?;
    let returned = eventually("the link is free for the next bond", || {
        let returned = link(&node, "nic7")?;
        ensure!(returned.get("ifalias").is_none(), "{returned}");
        Ok(returned)
    })?;
    let flags = returned["flags"].as_array().context("no flags")?;
    ensure!(returned["addr_info"] == json!([]) && !flags.contains(&json!("UP")), "{returned}");
    Ok(())
}

fn a_late_agent_limits_the_real_interface() -> Result<()> {
    let node = Node::new()?;
    node.write_config("limits: {max: {egress: 1M}}")?;
    let mut pod = Pod::new("web")?;
    node.add(&Conflist::chained(), &mut pod)?;
    pod.ip_batch(
        "link set eth0 down\nlink set eth0 name real\nlink add eth0 type veth peer name decoy",
    )?;
    node.start_agent()?;
    let has_pacer = |name| pod.has_pacer(Some(name));
    ensure!(has_pacer("real")? && !has_pacer("eth0")?);
    Ok(())
}

fn a_link_that_takes_the_interfaces_index_lifts_nothing() -> Result<()> {
    let (node, inner, mut pod) =
        (Node::start()?, Ns::new("inner")?, Pod::new("web")?.ingress("1M"));
    node.add(&Conflist::chained(), &mut pod)?;
    let index = &link(&pod, "eth0")?["ifindex"];
    pod.ip_batch(&format!(
        "link set eth0 netns {}\nlink add eth0 index {index} type veth peer name far",
        inner.name()
    ))?;
    eventually("the agent reports it", || {
        let status = node.attachment(&pod)?;
        ensure!(status.error.as_ref().is_some_and(|it| it.contains("no longer")), "{status:?}");
        Ok(())
    })?;
    let qdiscs = node.tc(&format!("qdisc show dev {}", pod.host_end().context("no host end")?))?;
    ensure!(qdiscs.contains("5745:") && !pod.has_pacer(None)?, "{qdiscs}");
    Ok(())
}
