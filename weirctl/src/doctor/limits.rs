//! Limits that were asked for and do not hold.

use weir_api::{
    annotations::{BANDWIDTH, STANDARD_BANDWIDTH},
    condition::{Effect, Reason},
    names::AttachmentId,
    node_config::Mode,
    rate::{Direction, Limit},
    record::{Phase, Record},
    status::AttachmentStatus,
};
use weir_bpf::pins;

use super::{Evidence, Finding};
use crate::live;

pub fn enforced(evidence: &Evidence) -> Vec<Finding> {
    let bypass = match &evidence.status {
        Ok(status) => status.bypass,
        Err(_) => pins::BypassSwitch::open(&evidence.bpf_dir).is_ok_and(|switch| switch.is_on()),
    };
    let mut findings = Vec::new();
    if bypass {
        findings.push(Finding::failed("bypass is on: no limit holds", "Run `weirctl bypass off`."));
    }
    let is_observing = evidence.mode() == Mode::Observe;
    if is_observing {
        findings.push(Finding::warning(
            "the node is in observe mode: no limit holds",
            "To enforce, set mode: enforce in the node config, and remove the Node's weir/mode.",
        ));
    }
    if evidence.status.is_err() {
        findings.extend(never_applied(evidence));
        return Finding::ok("each pod that asked for a limit at ADD is in the maps")
            .unless(findings);
    }
    let is_lifted = bypass || is_observing;
    findings.extend(evidence.attachments.iter().filter_map(|row| judge(row.clone(), is_lifted)));
    let sides = evidence.attachments.iter().flat_map(|row| [&row.ingress, &row.egress]);
    let count = sides.filter(|side| side.enforced).count();
    Finding::ok(format!("limits in force: {count}")).unless(findings)
}

/// `is_lifted` says that no limit holds on this node, which needs saying only once.
fn judge(mut row: AttachmentStatus, is_lifted: bool) -> Option<Finding> {
    if is_lifted {
        (row.ingress.not_enforced, row.egress.not_enforced) = (None, None);
    }
    let remarks = live::remarks(&row).join("; ");
    let detail = format!("{} {}: {remarks}", row.pod_name(), row.interface);
    if remarks.is_empty() {
        return None;
    }
    // The gravest first. The check of the agent reports a bond that has failed.
    let reasons = row.conditions.iter().filter(|it| it.reason.effect().is_some());
    let reason =
        reasons.min_by_key(|it| it.reason.effect() == Some(Effect::Degraded)).map(|it| it.reason);
    let remedy = match reason {
        None if !row.conditions.is_empty() => return None,
        Some(Reason::HostNetwork) => "Take the pod off the host's network, or remove its limit.",
        Some(Reason::NotAdopted | Reason::NamespaceUnreachable) => {
            "Restart the pod, or give the agent the host's /run/netns with HostToContainer propagation."
        }
        Some(Reason::InvalidLimit) => "Correct the annotation that it names.",
        Some(Reason::ForeignQdisc | Reason::ForeignFilter) => {
            "Turn the other shaper off, or leave the standard annotations to it with \
             standardAnnotations: false."
        }
        Some(Reason::NoIngressQueue) => {
            return Some(Finding::warning(
                detail,
                "Load the kernel module that it names, such as ifb.",
            ));
        }
        Some(Reason::ExemptionFailed) => {
            return Some(Finding::warning(detail, "Exempt fewer subnets."));
        }
        _ => "Read the agent's log, and restart the pod.",
    };
    Some(Finding::failed(detail, remedy))
}

/// Pods that asked for a limit while the agent was away.
fn never_applied(evidence: &Evidence) -> Vec<Finding> {
    let applied = pins::owners(&evidence.bpf_dir).unwrap_or_default();
    let applied: Vec<_> = applied.iter().map(|owner| AttachmentId(owner.attachment)).collect();
    let asks = |record: &Record, direction: Direction| {
        let limits = &record.limits;
        limits.config[direction].and_then(Limit::bandwidth).or(limits.runtime[direction]).is_some()
            || [BANDWIDTH, STANDARD_BANDWIDTH]
                .iter()
                .any(|keys| limits.annotations.contains_key(keys[direction]))
    };
    (evidence.records.iter())
        .filter(|record| record.phase == Phase::Ready && !applied.contains(&record.id()))
        .filter(|record| Direction::BOTH.iter().any(|direction| asks(record, *direction)))
        .map(|record| {
            let (pod, interface) = (record.pod_name(), &record.interface);
            let detail =
                format!("{pod} {interface}: not enforced: it started while the agent was away");
            Finding::failed(detail, "Start the agent, which applies the limit at once.")
        })
        .collect()
}
