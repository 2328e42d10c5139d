//! What changes behind the agent's back. The bond cases cover cut and replaced
//! links, and the CNI cases a reboot's leases.

use std::fs;

use weir_api::{protocol::Request, status::Listing};
use weir_tests::{inventory::Inventory, prelude::*, sandbox};

use super::{add_limited, ensure_held};

pub fn cases() -> Vec<Case> {
    vec![
        case!(what_changed_meanwhile_is_put_right).host_and_oldest(),
        case!(drift_is_repaired_and_a_reboot_is_clean).host_and_oldest(),
    ]
}

fn listed(node: &Node) -> Result<Vec<String>> {
    let listing: Listing = node.ask(Request::List)?;
    let mut pods: Vec<_> = listing.attachments.into_iter().map(|it| it.pod).collect();
    pods.sort();
    Ok(pods)
}

fn what_changed_meanwhile_is_put_right() -> Result<()> {
    let (node, list) = (Node::start()?, Conflist::routed());
    let peer = node.peer()?;
    let before = Inventory::take(&node, &[])?;
    let mut kept = add_limited(&node, &list, "kept")?;
    let mut deleted = add_limited(&node, &list, "deleted")?;
    let mut vanished = add_limited(&node, &list, "vanished")?;
    node.weirctl("set default/kept --ingress 7M")?;
    let end = vanished.host_end().context("no host end")?.to_owned();
    let index = |ns: &Ns, name: &str| {
        anyhow::Ok(weir_net::link::by_name(&ns.open()?.netlink()?, name)?.map(|link| link.index.0))
    };
    let [Some(on_host), Some(in_pod)] = [index(&node, &end)?, index(&vanished, "eth0")?] else {
        bail!("the pod has no veth pair");
    };

    node.kill_agent();
    node.del(&list, &mut deleted)?;
    vanished.remove()?;
    let mut added = add_limited(&node, &list, "added")?;
    eventually("the veth ends", || index(&node, &end)?.map_or(Ok(()), |_| bail!("it is there")))?;
    // A stranger takes the namespace's path, and the ifindex of each end.
    let stranger = Ns::new("stranger")?;
    fs::File::create(vanished.path())?;
    sandbox::bind(stranger.path(), vanished.path())?;
    node.ip(&format!("link add other index {on_host} type bridge"))?;
    stranger.ip(&format!("link add eth0 index {in_pod} type bridge"))?;
    node.tc("qdisc add dev other root handle 5: pfifo")?;
    let untouched =
        || Ok::<_, anyhow::Error>([node.tc("qdisc show dev other")?, stranger.tc("qdisc")?]);
    let strangers_own = untouched()?;

    node.start_agent()?;
    ensure!(listed(&node)? == ["added", "kept"], "{:?}", listed(&node)?);
    ensure!(node.metrics()?.get("weir_agent_swept_total", &[])? == 1.0);
    ensure!(untouched()? == strangers_own, "{:?}", untouched()?);
    ensure!(node.attachment(&kept)?.ingress.limit_bits_per_second == Some("7M".parse()?));
    ensure_held(added.to(&peer))?;
    ensure_held(peer.to(&added))?;

    vanished.remove()?;
    node.ip("link delete other")?;
    [&mut kept, &mut added, &mut vanished].into_iter().try_for_each(|pod| node.del(&list, pod))?;
    Inventory::take(&node, &[])?.same_as(&before)
}

fn drift_is_repaired_and_a_reboot_is_clean() -> Result<()> {
    let (node, list) = (Node::start()?, Conflist::routed());
    let peer = node.peer()?;
    let before = Inventory::take(&node, &[])?;
    let mut pod = add_limited(&node, &list, "web")?;
    let end = pod.host_end().context("no host end")?.to_owned();
    let repaired = |kind, count| {
        eventually(&format!("{count} repairs of a {kind} are counted"), || {
            let found = node.metrics()?.get("weir_agent_repairs_total", &[("kind", kind)])?;
            ensure!(found >= count, "{found} so far");
            Ok(())
        })
    };

    // It returns once the hooks that may follow an ADD are there too.
    node.check(&list, &pod)?;
    let pins = fs::read_dir(node.bpf_dir().links(node.attachment(&pod)?.id));
    let pins: Vec<_> = pins.into_iter().flatten().collect::<Result<_, _>>()?;
    pins.iter().try_for_each(|pin| fs::remove_file(pin.path()))?;
    pod.tc("qdisc delete dev eth0 root")?;
    node.tc(&format!("qdisc delete dev {end} root"))?;
    // Without tcx, two of the three hooks have gone with their pacers.
    if pins.is_empty() {
        node.tc(&format!("qdisc delete dev {end} clsact"))?;
    }
    repaired("qdisc", 2.0)?;
    repaired("hook", if pins.is_empty() { 3.0 } else { 4.0 })?;
    ensure_held(pod.to(&peer))?;
    ensure_held(peer.to(&pod))?;

    node.weirctl("bypass on")?;
    node.kill_agent();
    pod.remove()?;
    fs::remove_dir_all(node.run_dir().path())?;
    fs::remove_dir_all(node.bpf_dir().path())?;
    node.start_agent()?;
    let status = node.status()?;
    ensure!(status.attachments == 0 && status.problems.is_empty() && !status.bypass, "{status:?}");
    node.del(&list, &mut pod)?;
    eventually("nothing is left", || Inventory::take(&node, &[])?.same_as(&before))
}
