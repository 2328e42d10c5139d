//! The agent, and its watch of the API server.

use weir_api::status::KubernetesStatus;

use super::{Evidence, Finding};

pub fn health(evidence: &Evidence) -> Vec<Finding> {
    let status = match &evidence.status {
        Ok(status) => status,
        Err(error) => {
            let remedy = "Start or restart the agent, and read its log. Limits that are set stay \
                          in force, but new pods get none.";
            return vec![Finding::failed(error, remedy)];
        }
    };
    // The other checks report on pods and on the API server, with better remedies.
    let mut elsewhere: Vec<_> = (evidence.attachments.iter())
        .map(|row| format!("{} {}: ", row.pod_name(), row.interface))
        .collect();
    elsewhere.extend(status.kubernetes.as_ref().and_then(|kubernetes| kubernetes.error.clone()));
    let mut findings: Vec<_> = (status.problems.iter())
        .filter(|problem| !elsewhere.iter().any(|start| problem.starts_with(start)))
        .map(|problem| {
            Finding::failed(problem, "Correct what it names; the agent notices by itself.")
        })
        .collect();
    if !status.ready {
        findings.push(Finding::warning("it is still starting", "Run doctor again in a moment."));
    }
    Finding::ok(format!("version {} is ready, in {} mode", status.version, status.mode))
        .unless(findings)
}

pub fn kubernetes(evidence: &Evidence) -> Finding {
    let Ok(status) = &evidence.status else { return Finding::skipped("the agent does not answer") };
    match &status.kubernetes {
        None => Finding::skipped("the agent runs without Kubernetes"),
        Some(KubernetesStatus { connected: true, node, .. }) => {
            Finding::ok(format!("connected, as node {node}"))
        }
        Some(KubernetesStatus { error, .. }) => Finding::failed(
            error.as_deref().unwrap_or("the API server has not answered yet"),
            "Check that the node reaches the API server, that --node-name is the Node's name, and \
             that the agent may list and watch pods, namespaces and nodes.",
        ),
    }
}
