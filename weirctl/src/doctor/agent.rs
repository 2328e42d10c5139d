//! The agent, and its watch of the API server.

use weir_api::{
    condition::{Condition, Reason},
    status::KubernetesStatus,
};

use super::{Evidence, Finding, sharing};

pub fn health(evidence: &Evidence) -> Vec<Finding> {
    let status = match &evidence.status {
        Ok(status) => status,
        Err(error) => {
            let remedy = "Start or restart the agent, and read its log. Limits that are set stay \
                          in force, but new pods get none.";
            return vec![Finding::failed(error, remedy)];
        }
    };
    // The other checks report on limits, on sharing and on the API server, with better remedies.
    let is_for_this_check = |condition: &&Condition| {
        condition.reason.effect().is_none()
            && condition.reason != Reason::ApiServerUnreachable
            && !sharing::REASONS.contains(&condition.reason)
    };
    let mut findings = Vec::new();
    for condition in status.conditions.iter().filter(is_for_this_check) {
        let remedy = remedy(condition.reason);
        findings.push(match condition.reason {
            Reason::CapLifted | Reason::UnknownAnnotation => Finding::warning(condition, remedy),
            _ => Finding::failed(condition, remedy),
        });
    }
    findings.extend(status.warnings.iter().map(|it| Finding::warning(it, remedy(it.reason))));
    // An older agent gives no reasons.
    if status.conditions.is_empty() {
        findings
            .extend(status.problems.iter().map(|it| Finding::failed(it, remedy(Reason::Unknown))));
    }
    if !status.ready {
        findings.push(Finding::warning(
            "it is not ready: it is still starting, or every attachment fails",
            "Run doctor again in a moment, and see what the check of limits says.",
        ));
    }
    Finding::ok(format!("version {} is ready, in {} mode", status.version, status.mode))
        .unless(findings)
}

const fn remedy(reason: Reason) -> &'static str {
    match reason {
        Reason::DamagedRecord | Reason::MissingRecord => "Restart the pod that the record was for.",
        Reason::CapLifted => "Run `weirctl unset` on the pod when it no longer needs that.",
        Reason::BondFailed => "Read the agent's log, and restart the pod.",
        Reason::NoSpareLink => {
            "Mend, undrain or add a link. `weirctl bonds` shows each one's state."
        }
        Reason::FailoverNeedsAgent => {
            "Keep the agent's restarts short, or remove the cause that it names."
        }
        Reason::BondSettingRefused => {
            "Change the links first, or ask for the setting in the network's config."
        }
        _ => "Correct what it names; the agent notices by itself.",
    }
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
