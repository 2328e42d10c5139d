//! Limits that were asked for and do not hold.

use weir_api::{
    annotations::{BANDWIDTH, STANDARD_BANDWIDTH},
    condition::{Effect, Reason},
    names::AttachmentId,
    node_config::Mode,
    rate::{Direction, Limit},
    record::{Phase, Record},
    status::{AttachMethod, AttachmentStatus},
};
use weir_bpf::pins;
use weir_net::{
    link::{self, Link},
    netlink::Netlink,
    tc::filter::{self, Filter, TcAttachType},
};
use weir_view::remarks;

use super::{Evidence, Finding};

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
    findings.extend(calico_has_no_room(evidence));
    let sides = evidence.attachments.iter().flat_map(|row| [&row.ingress, &row.egress]);
    let count = sides.filter(|side| side.enforced).count();
    Finding::ok(format!("limits in force: {count}")).unless(findings)
}

/// Without tcx, the hook that backs up egress and steers ingress takes the place on the host end that
/// Calico needs for an egress limit of its own. Calico logs its failure only at debug level.
fn calico_has_no_room(evidence: &Evidence) -> Option<Finding> {
    if evidence.status.as_ref().ok()?.attach != AttachMethod::Clsact {
        return None;
    }
    let host = Netlink::open().ok()?;
    let is_taken = |link: &Link| {
        let filters = filter::list(&host, link.index, TcAttachType::Ingress).unwrap_or_default();
        filters.iter().any(Filter::is_in_own_qdisc)
    };
    let links = link::list(&host).ok()?;
    let taken: Vec<_> =
        links.iter().filter(|it| it.name.starts_with("cali") && is_taken(it)).collect();
    let detail = format!(
        "Calico cannot set an egress limit of its own on {} of its links, such as {}: this kernel \
         has no tcx, so Weir's limits take a clsact qdisc there",
        taken.len(),
        taken.first()?.name
    );
    Some(Finding::warning(
        detail,
        "Set these pods' egress limits in Weir alone, or use Linux 6.6 or later.",
    ))
}

/// `is_lifted` says that no limit holds on this node, which needs saying only once.
fn judge(mut row: AttachmentStatus, is_lifted: bool) -> Option<Finding> {
    if is_lifted {
        (row.ingress.not_enforced, row.egress.not_enforced) = (None, None);
    }
    let remarks = remarks::about(&row).join("; ");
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
        Some(Reason::TrafficEscapes) => {
            "Give the pod a veth or netkit, or hold its traffic on the host's side of the link."
        }
        Some(Reason::QueueMoved) => {
            let remedy = "The limit holds, and so does any that the other qdisc sets. Turn that \
                          shaper off to leave the pod to Weir alone.";
            return Some(Finding::warning(detail, remedy));
        }
        Some(Reason::NoIngressQueue | Reason::NoEgressQueue) => {
            let remedy = "The limit holds, but TCP stalls under it. Remove the other program's \
                          qdisc or filter, or load the kernel module that it names.";
            return Some(Finding::warning(detail, remedy));
        }
        Some(Reason::NoSteering) => {
            let remedy = "The limit holds, but senders retransmit. Remove what is in the way, or \
                          annotate the pod with weir/steer-windows=false.";
            return Some(Finding::warning(detail, remedy));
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
