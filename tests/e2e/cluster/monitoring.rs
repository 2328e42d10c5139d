//! A real Prometheus, which finds the agent by its scrape annotations.

use std::{fs, process::Command};

use weir_tests::{
    cluster::{NODE, tools_pod},
    prelude::*,
    prometheus::{self, api, query},
    sandbox::scratch,
};

use super::{
    iperf::Transfer,
    release::{EGRESS, Release},
};
use crate::packages::packaged;

pub fn every_query_runs_and_series_end_with_their_pod(release: &Release) -> Result<()> {
    let _prometheus = start(release)?;
    release.run_pods(&[tools_pod("brief", json!({EGRESS: "10M"}))])?;
    let transfer = Transfer::start(release, "brief", "peer")?;

    let config_map = release.get("configmap -n kube-system weir-dashboard")?;
    let dashboard = config_map["data"]["weir.json"].as_str().context("no dashboard")?;
    let dashboard: Value = serde_json::from_str(dashboard)?;
    let panels = dashboard["panels"].as_array().context("no panels")?;
    let targets = panels.iter().flat_map(|panel| panel["targets"].as_array().into_iter().flatten());
    let mut queries: Vec<_> = targets.filter_map(|target| target["expr"].as_str()).collect();
    let variables = dashboard["templating"]["list"].as_array().context("no variables")?;
    queries.extend(variables.iter().filter_map(|variable| {
        let definition = variable["definition"].as_str()?;
        match definition.strip_prefix("query_result(") {
            Some(query) => query.strip_suffix(')'),
            None => Some(definition.strip_prefix("label_values(")?.rsplit_once(',')?.0),
        }
    }));
    ensure!(queries.len() > 10, "the dashboard has only {queries:?}");
    for expression in queries {
        let is_ranked_once = !expression.contains("k(10") || expression.contains("@ end()");
        ensure!(
            is_ranked_once,
            "a graph of this has a series for all who were ever among the ten: {expression}"
        );
        let expression = expression.replace("$__rate_interval", "10s").replace("$__range", "1h");
        let expression = (["$instance", "$namespace", "$pod"].iter())
            .fold(expression, |text, name| text.replace(name, ".*"));
        wait_for_series(&expression)?;
    }
    wait_for_series(&format!("weir_node_info{{node='{NODE}'}}"))?;
    transfer.stop(release, "peer")?;
    check_rules()?;

    let series = r#"{__name__=~"weir_.*",namespace="default",pod="brief"}"#;
    wait_for_series(series)?;
    release.kubectl("delete pod brief")?;
    eventually("the deleted pod's series end", || {
        let left = query(series)?;
        ensure!(left.is_empty(), "{left:?}");
        Ok(())
    })
}

/// Every rule is evaluated without error, and every metric that it names exists.
fn check_rules() -> Result<()> {
    let rules = eventually("every rule has been evaluated", || {
        let groups = api("/api/v1/rules")?["groups"].as_array().cloned().unwrap_or_default();
        let rules: Vec<Value> =
            groups.iter().flat_map(|group| group["rules"].as_array()).flatten().cloned().collect();
        ensure!(!rules.is_empty() && rules.iter().all(|rule| rule["health"] == "ok"), "{rules:?}");
        Ok(rules)
    })?;
    for rule in &rules {
        let words = rule["query"].as_str().context("no query")?;
        let words = words.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        words.filter(|word| word.starts_with("weir_")).try_for_each(wait_for_series)?;
    }
    Ok(())
}

fn start(release: &Release) -> Result<Daemon> {
    let mut unpack = Command::new("tar");
    unpack.arg("-xzOf").arg(packaged(".tgz")?).arg("weir/files/alerts.yaml");
    fs::write(scratch("alerts.yaml"), unpack.text()?)?;
    let config = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [scratch("alerts.yaml")],
        "scrape_configs":
            [{"job_name": "pods", "honor_labels": true, "static_configs": targets(release)?}],
    });
    prometheus::start(&config)
}

/// The pods that ask to be scraped, labelled as Kubernetes discovery would.
/// Debian builds Prometheus without that discovery.
fn targets(release: &Release) -> Result<Vec<Value>> {
    let pods = release.get("pods --all-namespaces")?;
    let target = |pod: &Value| {
        let (metadata, address) = (&pod["metadata"], pod["status"]["podIP"].as_str()?);
        let port = metadata["annotations"]["prometheus.io/port"].as_str()?;
        let labels = json!({"namespace": metadata["namespace"], "pod": metadata["name"]});
        (metadata["annotations"]["prometheus.io/scrape"] == "true")
            .then(|| json!({"targets": [format!("{address}:{port}")], "labels": labels}))
    };
    Ok(pods["items"].as_array().into_iter().flatten().filter_map(target).collect())
}

fn wait_for_series(expression: &str) -> Result<()> {
    eventually(&format!("{expression} has a result"), || {
        ensure!(!query(expression)?.is_empty(), "no series");
        Ok(())
    })
}
