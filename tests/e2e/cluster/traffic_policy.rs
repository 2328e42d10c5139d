//! The custom resource, with the API server's own checks.

use weir_api::traffic_policy::TrafficPolicy;
use weir_tests::{cluster::tools_pod, prelude::*};

use super::{iperf::ensure_held, policy::dry_run, release::Release};
use crate::packages::packaged;

fn policy(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "weir.cni/v1alpha1", "kind": "TrafficPolicy", "metadata": {"name": name}, "spec": spec})
}

pub fn the_schema_refuses_bad_values(release: &Release) -> Result<()> {
    let egress = |key: &str, value: Value| json!({"egress": {key: value}});
    let term = |operator, values| json!({"podSelector": {"matchExpressions": [{"key": "a", "operator": operator, "values": values}]}});
    let mut good =
        vec![term("In", json!(["b"])), json!({"shapedSubnets": ["10.0.0.0/8", "fd00::/8"]})];
    good.extend(
        [json!("1.5G"), json!("0.5M"), json!("10Mi"), json!(10_000_000_000u64), json!("1P")]
            .map(|it| egress("max", it)),
    );
    good.extend(["250000k", "100000M", "1Ti"].map(|it| egress("max", json!(it))));
    good.extend(
        [json!(1), json!("100k"), json!("1000M"), json!("1G")].map(|it| egress("packetRate", it)),
    );
    good.extend([json!(0), json!("63"), json!("af41")].map(|it| egress("dscp", it)));
    let mut bad = vec![
        term("In", json!([])),
        term("Like", json!(["b"])),
        json!({"class": "gold"}),
        json!({"unshapedSubnets": ["10.0.0.0/33"]}),
        json!({"unshapedSubnets": ["10.0.0.1"]}),
    ];
    bad.extend(
        [json!("10Mbps"), json!("1g"), json!("10m"), json!(0), json!(999), json!(-5), json!("2P")]
            .map(|it| egress("default", it)),
    );
    bad.extend([json!(0), json!("2G"), json!("10kpps")].map(|it| egress("connectionRate", it)));
    bad.extend([json!(64), json!("AF44")].map(|it| egress("dscp", it)));

    let specs = good.iter().chain(&bad).enumerate();
    let items: Vec<_> =
        specs.clone().map(|(n, spec)| policy(&format!("p{n}"), spec.clone())).collect();
    let (created, errors) = dry_run(release, &items)?;
    for (n, spec) in specs {
        ensure!(created.contains(&format!("/p{n} ")) == (n < good.len()), "{spec}: {errors}");
        ensure!(n >= good.len() || TrafficPolicy::parse(&spec.to_string()).is_ok(), "{spec}");
    }
    let misspelt = policy("p", egress("maximum", json!("1G"))).to_string();
    let said = release.command("kubectl").args(["apply", "-f", "-"]).feed(misspelt.as_bytes())?;
    ensure!(String::from_utf8(said.stderr)?.contains("spec.egress.maximum"), "a wrong key passed");
    Ok(())
}

/// The policy stays, for the steps that follow.
pub fn a_deployment_is_held_from_its_next_replicas_first_packet(release: &Release) -> Result<()> {
    // The tenant asks for more of everything, and sends as soon as it has started.
    let asked = json!({"weir/egress-bandwidth": "1G", "weir/class": "high"});
    let mut spec = tools_pod("batch", asked.clone())["spec"].take();
    let peer = release.get("pod peer")?["status"]["podIP"].take();
    let client = json!(["iperf3", "--client", peer, "--bitrate", "200M", "--time", "1", "--json"]);
    spec["initContainers"] =
        json!([{"name": "first", "image": spec["containers"][0]["image"], "command": client}]);
    let labels = json!({"tier": "batch"});
    release.kubectl("annotate namespace default weir/max-class=high")?;
    release.apply(&json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "batch"},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels, "annotations": asked}, "spec": spec},
        },
    }))?;
    let replicas = || -> Result<Vec<String>> {
        release.kubectl("rollout status deployment/batch --timeout 120s")?;
        let names =
            release.kubectl("get pods -l tier=batch -o jsonpath={.items[*].metadata.name}")?;
        Ok(names.split_whitespace().map(String::from).collect())
    };
    let first_second = |pod: &str| -> Result<f64> {
        let report: Value =
            serde_json::from_str(&release.kubectl(&format!("logs {pod} -c first"))?)?;
        report["end"]["sum_received"]["bits_per_second"].as_f64().context(report.to_string())
    };
    let old = replicas()?.remove(0);
    ensure!(first_second(&old)? > 30e6, "it is slow with no policy");

    let spec =
        json!({"podSelector": {"matchLabels": labels}, "class": "low", "egress": {"max": "6M"}});
    release.apply(&policy("batch", spec))?;
    release.wait_for_limit(&old, 6e6)?;
    release.kubectl("scale deployment batch --replicas 2")?;
    let new = replicas()?.into_iter().find(|name| *name != old).context("no second replica")?;
    let rate = first_second(&new)?;
    ensure!(rate < 1.2 * 6e6, "the new replica's first second ran at {rate:.0} bit/s");
    ensure_held(release, &old, "peer", 6e6)?;
    let status = &release.get(&format!("pod {old}"))?["status"]["containerStatuses"][0];
    ensure!(status["restartCount"] == 0, "{status}");
    let labels = [("pod", new.as_str()), ("source", "policy-cap"), ("class", "low")];
    release.metrics()?.get("weir_pod_limit_info", &labels)?;
    release.wait_for_event("default", &new, "is 6M, not 1G: the policy batch")?;
    release.wait_for_event("default", &new, "the class is low, not high: the policy batch")?;
    let table = release.kubectl("get trafficpolicies")?;
    ensure!(table.contains("EGRESS-MAX") && table.contains("6M"), "{table}");
    release.kubectl("annotate namespace default weir/max-class-")?;
    release.kubectl("delete deployment batch --wait=false").map(drop)
}

pub fn a_second_release_leaves_the_definition_to_the_first(release: &Release) -> Result<()> {
    let chart = packaged(".tgz")?;
    let rendered = |name| {
        release.helm(&format!("upgrade --install {name} {} --dry-run=server", chart.display()))
    };
    ensure!(
        rendered("weir")?.contains("kind: CustomResourceDefinition"),
        "no upgrade would bring it"
    );
    ensure!(!rendered("second")?.contains("kind: CustomResourceDefinition"));
    Ok(())
}
