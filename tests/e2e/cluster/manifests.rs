//! The manifests in `examples` that the tutorial does not use.

use weir_tests::{cluster::tools_pod, prelude::*};

use super::release::{EGRESS, Release};
use crate::examples;

pub const FILES: [&str; 3] = ["namespace.yaml", "pod.yaml", "traffic-policy.yaml"];

const LIMIT: &str = "weir_pod_bandwidth_limit_bytes_per_second";

pub fn the_examples_give_the_limits_that_they_describe(release: &Release) -> Result<()> {
    let kubectl = |args: &[&str]| {
        let mut kubectl = release.command("kubectl");
        kubectl.args(args).current_dir(examples::folder());
        kubectl.args(["--filename", &FILES.join(",")]).text()
    };
    kubectl(&["apply"])?;
    let mut pods = Vec::new();
    for (name, tier, annotations) in [
        ("modest", "web", json!({})),
        ("eager", "web", json!({EGRESS: "10G"})),
        ("report", "reports", json!({})),
    ] {
        let mut pod = tools_pod(name, annotations);
        pod["metadata"]["namespace"] = json!("team-a");
        pod["metadata"]["labels"] = json!({"tier": tier});
        pods.push(pod);
    }
    release.run_pods(&pods)?;
    release.kubectl("wait --for condition=Ready --timeout 120s pod/limited")?;

    eventually("the examples are in force", || {
        let metrics = release.metrics()?;
        for (pod, direction, metric, expected) in [
            ("limited", "egress", LIMIT, 10e6 / 8.0),
            ("limited", "ingress", LIMIT, 50e6 / 8.0),
            ("limited", "egress", "weir_pod_connection_limit_per_second", 500.0),
            ("modest", "egress", LIMIT, 100e6 / 8.0),
            ("modest", "ingress", LIMIT, 1e9 / 8.0),
            ("eager", "egress", LIMIT, 500e6 / 8.0),
            ("report", "egress", LIMIT, 200e6 / 8.0),
            ("report", "ingress", LIMIT, 800e6 / 8.0),
            ("report", "egress", "weir_pod_packet_limit_per_second", 100e3),
        ] {
            let found = metrics.get(metric, &[("pod", pod), ("direction", direction)])?;
            ensure!(found == expected, "{metric} of {pod}'s {direction} is {found}");
        }
        metrics.get("weir_pod_limit_info", &[("pod", "report"), ("class", "low")])?;
        let labels = [("namespace", "team-a"), ("direction", "egress")];
        let budget = metrics.get("weir_namespace_budget_bytes_per_second", &labels)?;
        ensure!(budget == 2e9 / 8.0, "the budget is {budget}");
        Ok(())
    })?;
    kubectl(&["delete", "--wait=false"]).map(drop)
}
