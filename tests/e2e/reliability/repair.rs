//! Putting back what something else has removed, and saying so when that cannot be done.

use std::fs;

use weir_api::condition::Reason;
use weir_tests::{agent::ADDRESS, http, prelude::*};

use super::add_limited;

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_repair_does_not_wait_for_the_resync).host_only(),
        case!(the_agent_is_not_ready_while_every_attachment_fails).host_only(),
        case!(gso_max_segs_comes_back_whatever_became_of_the_qdisc).host_and_oldest(),
    ]
}

/// With 100 pods a resync comes 20 s after a pod's last pass, and each repair must take
/// less than half of that. `cargo xtask bench scale` has the real time.
fn a_repair_does_not_wait_for_the_resync() -> Result<()> {
    let (node, list) = (Node::start()?, Conflist::routed());
    let mut others = Vec::new();
    for number in 0..100 {
        others.push(Pod::new(&format!("other-{number}"))?);
        node.add(&list, &mut others[number])?;
    }
    let pod = add_limited(&node, &list, "web")?;
    let (end, pins) =
        (pod.host_end().context("no host end")?, node.bpf_dir().links(node.attachment(&pod)?.id));
    let repairs = |kind| {
        let metrics = node.metrics()?;
        anyhow::Ok(
            metrics
                .matching("weir_agent_repairs_total", &[("kind", kind)])
                .iter()
                .map(|it| it.value)
                .sum::<f64>(),
        )
    };
    let unhook = |ns: &Ns, link: &str, pin: &str| match fs::remove_file(pins.join(pin)) {
        Ok(()) => Ok(String::new()),
        Err(_) => ns.tc(&format!("filter delete dev {link} parent 5745:")),
    };
    let damages: [(&str, &dyn Fn() -> Result<String>); 4] = [
        ("qdisc", &|| pod.tc("qdisc delete dev eth0 root")),
        ("qdisc", &|| node.tc(&format!("qdisc delete dev {end} root"))),
        ("hook", &|| unhook(&pod, "eth0", "weir_pod_out-0")),
        ("hook", &|| unhook(&node, end, "weir_host_out-0")),
    ];
    for (kind, damage) in damages {
        node.weirctl("set default/web --egress 1M")?;
        let before = repairs(kind)?;
        damage()?;
        eventually_within(secs(10), &format!("the {kind} is back"), || {
            ensure!(repairs(kind)? == before + 1.0, "{} repairs", repairs(kind)?);
            Ok(())
        })?;
    }
    Ok(())
}

fn the_agent_is_not_ready_while_every_attachment_fails() -> Result<()> {
    let (node, list) = (Node::start()?, Conflist::chained());
    let broken = add_limited(&node, &list, "broken")?;
    broken.ip("link delete eth0")?;
    node.kill_agent();
    node.spawn_agent(Agent::default())?;
    let metrics = eventually("the agent has started", || node.metrics())?;
    ensure!(metrics.get("weir_agent_conditions", &[("reason", "ApplyFailed")])? == 1.0);
    let (status, readyz) = (node.status()?, http::get(ADDRESS, "/readyz")?);
    ensure!(readyz.status == 503 && !status.ready, "{readyz:?}");
    ensure!(status.conditions.iter().map(|it| it.reason).eq([Reason::ApplyFailed]), "{status:?}");
    http::get(ADDRESS, "/healthz")?.success()?;

    let _sound = add_limited(&node, &list, "sound")?;
    node.wait_until_ready()
}

fn gso_max_segs_comes_back_whatever_became_of_the_qdisc() -> Result<()> {
    let (node, mut pod) = (Node::start()?, Pod::new("web")?);
    node.add(&Conflist::chained(), &mut pod)?;
    pod.ip("link set eth0 gso_max_segs 40")?;
    let segments = || anyhow::Ok(pod.ip_json("-d link show eth0")?[0]["gso_max_segs"].clone());
    for (rate, capped) in [("1M", 2), ("10G", 40)] {
        node.weirctl(&format!("set default/web --egress {rate}"))?;
        ensure!(segments()? == capped, "{} segments at {rate}", segments()?);
    }
    node.weirctl("set default/web --egress 1M")?;
    pod.tc("qdisc replace dev eth0 root handle 9: pfifo")?;
    node.weirctl("unset default/web")?;
    eventually("the pod's own value is back", || {
        ensure!(segments()? == 40, "{} segments", segments()?);
        Ok(())
    })
}
