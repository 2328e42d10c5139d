//! What the plugin's cases share.

use std::fmt::Debug;

use weir_api::{names::AttachmentId, record::Record};
use weir_tests::{cni::plugin_config, prelude::*};

pub const MEMBERS: [&str; 2] = ["nic0", "nic1"];

/// An uplink over the two NICs, and networks on it.
pub const NODE_CONFIG: &str = "
uplinks:
  provider: {links: [nic0, nic1], namespaces: [default, db], vlans: [0, 1018]}
networks:
  storage:
    namespaces: [default]
    containerPrefix: stor
    uplink: provider
    ipam: {type: host-local, ranges: [[{subnet: 198.18.8.0/24}], [{subnet: 'fd00:8::/64'}]]}
    routes: {198.18.9.0/24: 198.18.8.1, 'fd00:9::/64': 'fd00:8::1'}
    routeTable: 101
  plain: {namespaces: '*', uplink: provider, vlan: 1018, mtu: 1400}
  broken: {namespaces: '*', uplink: provider, ipam: {type: host-local, subnet: nonsense}}
";

/// Gives the node two NICs on one switch, which has 198.18.8.1 and fd00:8::1.
pub fn switch(node: &Node) -> Result<Ns> {
    let mut switch = Ns::new("switch")?;
    let name = switch.name();
    node.ip_batch(&format!(
        "link add nic0 up address 02:00:00:00:00:10 mtu 9000 type veth peer name p0 netns {name}
         link add nic1 up address 02:00:00:00:00:11 mtu 2000 type veth peer name p1 netns {name}"
    ))?;
    switch.sysctl("ipv6/conf/default/accept_dad", "0")?;
    switch.ip_batch(
        "link add br0 up address 02:00:00:00:00:01 type bridge mcast_snooping 0
         link set p0 up master br0
         link set p1 up master br0
         address add 198.18.8.1/24 dev br0
         address add fd00:8::1/64 dev br0 nodad",
    )?;
    switch.addresses = vec!["198.18.8.1".parse()?, "fd00:8::1".parse()?];
    Ok(switch)
}

/// A config for bond-cni, on the switch's subnets.
pub fn bond() -> Conflist {
    let ranges = json!([[{"subnet": "198.18.8.0/24"}], [{"subnet": "fd00:8::/64"}]]);
    let plugin = json!({
        "type": "bond", "mode": "active-backup", "miimon": "100",
        "links": MEMBERS.map(|name| json!({"name": name})),
        "ipam": {"type": "host-local", "ranges": ranges, "routes": [{"dst": "0.0.0.0/0"}]},
    });
    Conflist::new([plugin]).version("0.3.1")
}

pub fn uplink() -> Conflist {
    let ipam = json!({"type": "host-local", "subnet": "198.18.8.0/24"});
    Conflist::new([json!({"type": "weir", "uplink": "provider", "ipam": ipam})])
}

/// What the list's last plugin gets on standard input.
pub fn config_of(list: &Conflist, pod: &Pod) -> Value {
    plugin_config(list, &list.plugins[list.plugins.len() - 1], pod, pod.result.as_ref())
}

pub fn id_of(pod: &Pod) -> Result<AttachmentId> {
    Ok(AttachmentId::new(&pod.container_id.parse()?, &pod.interface.parse()?))
}

pub fn record_of(node: &Node, pod: &Pod) -> Result<Record> {
    node.run_dir().load_record(id_of(pod)?)?.context("there is no record")
}

pub fn link(ns: &Ns, name: &str) -> Result<Value> {
    Ok(ns.ip_json(&format!("address show dev {name}"))?[0].take())
}

/// The call must have failed with `code`, and a message that has all `words`.
pub fn refused<T: Debug>(outcome: Result<T, CniError>, code: u32, words: &[&str]) -> Result<()> {
    match outcome {
        Err(error) if error.code == code && words.iter().all(|it| error.msg.contains(it)) => Ok(()),
        other => bail!("expected error {code} with {words:?}, got {other:?}"),
    }
}
