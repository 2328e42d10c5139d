//! A limit goes on the links that carry the pod's traffic, and on no others.

use weir_tests::{api_server::ApiServer, prelude::*};

use super::{
    call_weir,
    consumer::Consumer,
    traces::{self, Settings},
    wiring::{Kind, Wired},
};
use crate::shaping::{ensure_held, ensure_not_held};

const LIMIT: f64 = 2e6;

pub fn cases() -> Vec<Case> {
    vec![
        case!(vms_and_sandboxes_are_adopted).host_only(),
        case!(a_second_veth_of_the_primary_cni_shares_the_limit).host_and_oldest(),
    ]
}

fn vms_and_sandboxes_are_adopted() -> Result<()> {
    let (node, api) = (Node::new()?, ApiServer::start()?);
    let mut pods = Vec::new();
    for (n, (consumer, is_on_bridge)) in (1..).zip([
        (Consumer::BridgedTap, false),
        (Consumer::BridgedTap, true),
        (Consumer::PacketSocket, false),
        (Consumer::PacketSocket, true),
    ]) {
        // Only an interface that is known as eth0 gets the default.
        let wired = Wired::new(&node, Pod::new(&format!("pod{n}"))?.ingress("2M"), Kind::Veth, n)?;
        if is_on_bridge {
            node.ip_batch(&format!(
                "address flush dev {0}
                 link add cni{n} up type bridge
                 link set {0} master cni{n}
                 address add {1}/24 dev cni{n}",
                wired.outer,
                wired.far.v4()
            ))?;
        }
        let mut guest = consumer.start(&wired)?;
        guest.ns.hide()?;
        api.put_pod(&wired.pod);
        pods.push((wired, guest));
    }
    node.write_config("limits: {default: {egress: 2M}}")?;
    node.start_agent_with(api.agent())?;
    for (wired, guest) in &pods {
        eventually(&format!("{} is adopted", wired.pod.name), || {
            let labels =
                [("pod", wired.pod.name.as_str()), ("interface", "eth0"), ("direction", "egress")];
            ensure!(node.metrics()?.get("weir_pod_limit_enforced", &labels)? == 1.0);
            Ok(())
        })?;
        ensure_held(guest.ns.to(&wired.far), LIMIT)?;
        ensure_held(wired.far.to(&guest.ns), LIMIT)?;
        call_weir(&node, "DEL", &wired.pod, &["eth0"])?;
        traces::ensure_none_in(&wired.pod)?;
    }
    Ok(())
}

/// Adds a veth to the pod, and returns the pod and the node with their addresses on it.
fn add_veth(node: &Node, pod: &Pod, name: &str, n: u8) -> Result<[Ns; 2]> {
    node.ip_batch(&format!(
        "link add host{n} up type veth peer name {name} netns {}
         address add 198.18.{n}.1/24 dev host{n}",
        pod.ns.name()
    ))?;
    pod.ip_batch(&format!("address add 198.18.{n}.2/24 dev {name}\nlink set {name} up"))?;
    let mut ends = [pod.ns.clone(), Ns::clone(node)];
    for (end, last) in ends.iter_mut().zip([2, 1]) {
        end.addresses = vec![[198, 18, n, last].into()];
    }
    Ok(ends)
}

fn a_second_veth_of_the_primary_cni_shares_the_limit() -> Result<()> {
    let node = Node::start()?;
    let Wired { pod, far, .. } =
        Wired::new(&node, Pod::new("web")?.ingress("2M").egress("2M"), Kind::Veth, 1)?;
    let (listed, secondary) =
        (add_veth(&node, &pod, "extra0", 2)?, add_veth(&node, &pod, "net1", 3)?);
    pod.ip("link set extra0 gso_max_segs 40 txqueuelen 0")?;
    call_weir(&node, "ADD", &pod, &["eth0", "extra0"])?;
    // Its plugin runs after Weir.
    let late = add_veth(&node, &pod, "v4if0", 4)?;
    eventually("v4if0 has a pacer", || Settings::of(&pod, "v4if0")?.root_qdisc.context("none"))?;
    super::resync(&node, &pod)?;
    ensure_held(late[1].to(&late[0]), LIMIT)?;
    ensure_not_held(secondary[0].to(&secondary[1]), LIMIT)?;

    let (before, started) =
        (node.attachment(&pod)?.egress.traffic.bytes, std::time::Instant::now());
    let routes = [pod.to(&far), listed[0].to(&listed[1]), late[0].to(&late[1])];
    let floods = routes.map(|route| Flood::new(LIMIT, secs(2)).start(route));
    let mut bytes = Vec::new();
    for flood in floods {
        bytes.push(flood?.wait()?.received.bytes);
    }
    let total = bytes.iter().sum::<u64>();
    let (bits, allowed) = (total as f64 * 8.0, LIMIT * started.elapsed().as_secs_f64());
    ensure!(
        bits >= least_load() * LIMIT * 2.0 && bits <= 1.25 * allowed && !bytes.contains(&0),
        "{bytes:?}"
    );
    let egress = super::resync(&node, &pod)?.egress;
    ensure!(egress.enforced && egress.traffic.bytes - before >= total, "{total} bytes: {egress:?}");

    node.stop_agent()?;
    call_weir(&node, "DEL", &pod, &["eth0", "extra0"])?;
    let settings = Settings::of(&pod, "extra0")?;
    ensure!((settings.gso_max_segs, settings.tx_queue_len) == (40, 0), "{settings:?}");
    traces::ensure_none_in(&pod).and(traces::ensure_none_in(&node))
}
