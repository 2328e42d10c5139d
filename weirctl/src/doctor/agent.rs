//! The agent, and its watch of the API server.

use weir_api::status::{AttachmentStatus, KubernetesStatus};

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
    // The other checks report on limits and on the API server, with better remedies.
    let away = status.kubernetes.as_ref().and_then(|kubernetes| kubernetes.error.as_ref());
    let mut findings: Vec<_> = (status.problems.iter())
        .filter(|problem| away.is_none_or(|error| !problem.starts_with(error)))
        .filter(|problem| !evidence.attachments.iter().any(|row| is_shown_by(row, problem)))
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

/// A bond's problems start with its pod and interface too, but are in no row.
fn is_shown_by(row: &AttachmentStatus, problem: &str) -> bool {
    let sides = [&row.ingress, &row.egress];
    let reasons = sides.iter().flat_map(|it| [&it.not_enforced, &it.degraded, &it.invalid]);
    problem.starts_with(&format!("{} {}: ", row.pod_name(), row.interface))
        && reasons.chain([&row.error]).flatten().any(|reason| problem.ends_with(reason))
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_bonds_problem_is_not_left_to_the_check_of_limits() {
        let row = json!({
            "id": "0".repeat(32), "namespace": "shop", "pod": "web", "containerId": "c1",
            "interface": "net1", "network": "n", "kind": "bonded",
            "ingress": {}, "egress": {"notEnforced": "no qdisc"},
        });
        let row = serde_json::from_value(row).unwrap();
        assert!(is_shown_by(&row, "shop/web net1: the egress limit is not enforced: no qdisc"));
        assert!(!is_shown_by(&row, "shop/web net1: every link is down"));
    }
}
