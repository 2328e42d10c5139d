//! Replacing the stock plugin's shaper on a running pod.

use weir_tests::prelude::*;

pub fn cases() -> Vec<Case> {
    vec![case!(the_stock_shaper_goes_once_and_only_when_weir_enforces).host_and_oldest()]
}

fn both_plugins() -> Conflist {
    Conflist::new([conflist::ptp(conflist::ipam()), conflist::bandwidth(), conflist::weir()])
}

fn host_end(pod: &Pod) -> Result<String> {
    let name = pod.result.as_ref().and_then(|result| result["interfaces"][0]["name"].as_str());
    Ok(name.context("the result names no host end")?.to_owned())
}

fn has_tbf(node: &Node, link: &str) -> Result<bool> {
    Ok(node.tc(&format!("qdisc show dev {link}"))?.contains("tbf"))
}

fn stock_ifbs(node: &Node) -> Result<usize> {
    Ok(node.link_names()?.iter().filter(|name| name.starts_with("bwp")).count())
}

/// A pod as Calico 3.30 leaves it: the same `tbf`, on a link named `cali...`.
fn add_calico_pod(node: &Node) -> Result<Pod> {
    let mut pod = Pod::new("calico")?.ingress("5M");
    let result = node.add(&Conflist::new([conflist::ptp(conflist::ipam())]), &mut pod)?;
    let link = host_end(&pod)?;
    node.ip_batch(&format!("link set {link} down\nlink set {link} name cali1 up"))?;
    node.tc("qdisc add dev cali1 root handle 1: tbf rate 5mbit burst 1mb latency 25ms")?;
    let config =
        weir_tests::cni::plugin_config(&both_plugins(), &conflist::weir(), &pod, Some(&result));
    node.call("ADD", &config, &pod).run()?;
    Ok(pod)
}

fn the_stock_shaper_goes_once_and_only_when_weir_enforces() -> Result<()> {
    let node = Node::new()?;
    node.write_config("mode: observe")?;
    node.start_agent()?;
    let peer = node.peer()?;
    let mut pod = Pod::new("old")?.ingress("5M").egress("5M");
    node.add(&both_plugins(), &mut pod)?;
    let (link, calico) = (host_end(&pod)?, add_calico_pod(&node)?);
    ensure!(has_tbf(&node, &link)? && stock_ifbs(&node)? == 1, "replaced in observe mode");

    // What is still to be replaced must outlast the agent.
    node.kill_agent();
    node.write_config("standardAnnotations: false\nlimits: {default: {ingress: 9M, egress: 9M}}")?;
    node.start_agent()?;
    ensure!(
        has_tbf(&node, &link)? && stock_ifbs(&node)? == 1,
        "replaced though not Weir's to enforce"
    );

    node.write_config("mode: enforce")?;
    eventually("Weir holds both limits", || {
        let status = node.attachment(&pod)?;
        ensure!(status.ingress.enforced && status.egress.enforced, "{status:?}");
        let is_redirected = node.tc(&format!("filter show dev {link} ingress"))?.contains("mirred");
        ensure!(!has_tbf(&node, &link)? && !is_redirected, "the stock shaper is still there");
        ensure!(status.conditions.is_empty(), "{status:?}");
        Ok(())
    })?;
    node.check(&both_plugins(), &pod)?;
    let doctor = node.weirctl("doctor").unwrap_or_else(|error| error.to_string());
    ensure!(doctor.contains("shapers") && !doctor.contains("bwp"), "{doctor}");
    // With its burst, the stock plugin would let all of this through.
    for route in [pod.to(&peer), peer.to(&pod)] {
        let rate = Tcp::lasting(secs(2)).run(route)?.received.mean();
        ensure!((least_load() * 5e6..5.5e6).contains(&rate), "{rate:.0} bit/s");
    }

    node.tc(&format!(
        "qdisc replace dev {link} root handle 1: tbf rate 5mbit burst 1mb latency 25ms"
    ))?;
    node.kill_agent();
    node.start_agent()?;
    for (pod, link) in [(&pod, link.as_str()), (&calico, "cali1")] {
        let ingress = node.attachment(pod)?.ingress;
        let is_named = ingress.degraded.as_ref().is_some_and(|it| it.contains("tbf"));
        ensure!(has_tbf(&node, link)? && ingress.enforced && is_named, "{}: {ingress:?}", pod.name);
    }

    // The stock plugin has left the chain by the pod's end.
    node.del(&Conflist::chained(), &mut pod)?;
    ensure!(stock_ifbs(&node)? == 0, "the stock plugin's ifb has outlasted its pod");
    Ok(())
}
