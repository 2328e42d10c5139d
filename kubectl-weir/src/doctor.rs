//! `kubectl weir doctor`: what the agents themselves know to be wrong. The checks of a node's
//! files and kernel are `weirctl doctor`'s.

use std::{collections::BTreeSet, process::ExitCode};

use anyhow::Result;
use serde::Serialize;
use serde_json::json;
use weir_api::{
    condition::{Condition, Effect, Reason},
    node_config::Mode,
    routes,
    status::{Listing, NodeStatus},
};
use weir_view::output::{self, Output};

use crate::agents::{Agents, Answers};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum State {
    Failed,
    Warning,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Finding {
    state: State,
    node: String,
    detail: String,
}

/// With a `namespace`, the problems of its pods stand in for those of the whole node.
pub fn run(out: &Output, agents: &mut Agents, namespace: Option<&str>) -> Result<ExitCode> {
    let Answers::<NodeStatus> { given, silent } = agents.ask(routes::STATUS)?;
    let nodes = given.len() + silent.len();
    let mut findings = BTreeSet::new();
    let mut add = |node: &str, state, detail| {
        findings.insert(Finding { state, node: node.to_owned(), detail })
    };
    for (node, cause) in &silent {
        add(node, State::Failed, format!("it did not answer: {cause}"));
    }
    let newest = given.values().map(|status| &status.version).max_by_key(|it| numbers(it));
    for (node, status) in &given {
        if status.bypass {
            add(node, State::Failed, "bypass is on: no limit holds".to_owned());
        }
        if status.mode == Mode::Observe {
            add(node, State::Warning, "it is in observe mode: no limit holds".to_owned());
        }
        if !status.ready {
            add(node, State::Warning, "its agent is not ready".to_owned());
        }
        if let Some(newest) = newest.filter(|it| **it != status.version) {
            add(node, State::Warning, format!("it runs {}, and others {newest}", status.version));
        }
        for condition in status.conditions.iter().filter(|_| namespace.is_none()) {
            add(node, gravity(condition), condition.to_string());
        }
        for warning in status.warnings.iter().filter(|_| namespace.is_none()) {
            add(node, State::Warning, warning.to_string());
        }
    }
    if let Some(namespace) = namespace {
        let listings = agents.ask::<Listing>(routes::ATTACHMENTS)?;
        for (node, cause) in listings.silent.iter().filter(|(node, _)| given.contains_key(*node)) {
            add(node, State::Failed, format!("it did not list its pods: {cause}"));
        }
        for (node, listing) in listings.given {
            for row in listing.attachments.iter().filter(|it| it.namespace == namespace) {
                for condition in &row.conditions {
                    add(
                        &node,
                        gravity(condition),
                        format!("{} {}: {condition}", row.pod_name(), row.interface),
                    );
                }
            }
        }
    }
    let healthy = findings.iter().all(|it| it.state != State::Failed);
    out.show(&json!({"healthy": healthy, "nodes": nodes, "findings": findings}), || {
        lines(&findings, nodes)
    })?;
    Ok(if healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn numbers(version: &str) -> Vec<u64> {
    version.split(['.', '-']).map_while(|part| part.parse().ok()).collect()
}

/// A warning may be what the operator wants, or leaves every limit in force.
fn gravity(condition: &Condition) -> State {
    match condition.reason {
        Reason::CapLifted
        | Reason::UnknownAnnotation
        | Reason::LimitOverruled
        | Reason::ShareOverruled
        | Reason::GuaranteesDoNotFit => State::Warning,
        reason if reason.effect() == Some(Effect::Degraded) => State::Warning,
        _ => State::Failed,
    }
}

fn lines(findings: &BTreeSet<Finding>, nodes: usize) -> Vec<String> {
    let mut lines = Vec::new();
    for Finding { state, node, detail } in findings {
        let state = if *state == State::Failed { "FAILED" } else { "WARNING" };
        lines.extend(output::wrapped(&format!("{state:9}{node}: {detail}"), 9));
    }
    let failures = findings.iter().filter(|it| it.state == State::Failed).count();
    let warnings = findings.len() - failures;
    lines.push(format!("Nodes: {nodes}. Failures: {failures}. Warnings: {warnings}."));
    lines
}
