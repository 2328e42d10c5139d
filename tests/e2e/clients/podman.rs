//! A container of podman's, on a network that chains Weir.

use weir_api::{protocol::Request, status::Listing};
use weir_tests::{inventory::Inventory, podman::Podman, prelude::*};

use super::{RECEIVED, SENT};
use crate::shaping::ensure_held;

const EGRESS: f64 = 10e6;
const INGRESS: f64 = 20e6;

pub fn cases() -> Vec<Case> {
    // That stage has BusyBox, and time to spare while the cluster runs.
    vec![case!(a_container_is_limited_and_leaves_nothing).cluster().needs(Need::Podman)]
}

fn a_container_is_limited_and_leaves_nothing() -> Result<()> {
    let node = Node::start()?;
    let peer = node.peer()?;
    // Podman passes no annotations, so the limits are the network's.
    let weir = json!({"type": "weir", "egressRate": EGRESS as u64, "ingressRate": INGRESS as u64});
    let list = Conflist::new([conflist::bridge(conflist::ipam()), weir]);
    // The bridge outlasts its containers.
    node.ip_batch(
        "link add cni0 up address 02:00:00:00:00:01 type bridge
         address add 198.18.0.1/21 dev cni0",
    )?;
    let podman = Podman::new(&node, &list)?;
    let before = Inventory::take(&node, &[])?;

    podman.start("web", &list.name)?;
    ensure_counted(&node, &podman, &peer)?;
    ensure_limited(&podman, &peer)?;

    // A DEL and an ADD, with the same container and namespace.
    let links = node.link_names()?;
    podman.run("network reload web")?;
    ensure!(node.link_names()? != links, "the container has its old interface");
    ensure_counted(&node, &podman, &peer).context("after a reload")?;
    ensure_limited(&podman, &peer).context("after a reload")?;

    podman.run("rm --force --time 0 web")?;
    ensure!(node.ask::<Listing>(Request::List)?.attachments.is_empty());
    ensure!(node.metrics()?.matching(SENT, &[]).is_empty(), "the container still has series");
    eventually("nothing is left", || Inventory::take(&node, &[])?.same_as(&before))
}

fn ensure_counted(node: &Node, podman: &Podman, peer: &Ns) -> Result<()> {
    let counts = || -> Result<[f64; 2]> {
        let (metrics, labels) = (node.metrics()?, [("pod", "web"), ("interface", "eth0")]);
        Ok([metrics.get(SENT, &labels)?, metrics.get(RECEIVED, &labels)?])
    };
    let before = counts()?;
    podman.run(&format!("exec web /bin/busybox ping -c 1 -W 30 -s 20000 {}", peer.v4()))?;
    for (before, after) in before.into_iter().zip(counts()?) {
        ensure!((20e3..30e3).contains(&(after - before)), "a count of {before} became {after}");
    }
    Ok(())
}

fn ensure_limited(podman: &Podman, peer: &Ns) -> Result<()> {
    let container = podman.ns("web")?;
    ensure_held(container.to(peer), EGRESS)?;
    ensure_held(peer.to(&container), INGRESS)?;
    container.remove()
}
