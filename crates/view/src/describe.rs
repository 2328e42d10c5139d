//! Why a pod is as fast as it is: all that holds it, and what that has cost.

use anyhow::{Result, bail};
use weir_api::{
    names::PodName,
    rate::Direction,
    status::{DirectionStatus, LimitSource, PolicyField, Sourced},
};

use crate::{
    live::{Live, LiveAttachment, PerSecond},
    output::{self, Output},
    remarks,
};

/// A direction that uses this much of its limit is held by it.
const FULL: f64 = 0.9;
const LABEL_WIDTH: usize = 17;

/// `live` has that pod's interfaces, and no others.
pub fn show(out: &Output, pod: &PodName, live: &Live) -> Result<()> {
    remarks::silence(&live.silent_nodes).iter().for_each(|line| out.note(line));
    if live.attachments.is_empty() {
        bail!("Weir knows no pod {pod}; `list` shows those that it does");
    }
    out.show(live, || live.attachments.iter().map(lines).collect::<Vec<_>>().join(&String::new()))
}

fn fact(indent: usize, label: &str, text: &str) -> Vec<String> {
    let label = format!("{:indent$}{label}:", "");
    output::wrapped(&format!("{label:LABEL_WIDTH$}{text}"), LABEL_WIDTH)
}

fn lines(attachment: &LiveAttachment) -> Vec<String> {
    let LiveAttachment { node, status, .. } = attachment;
    let mut lines = fact(0, "Pod", &status.pod_name().to_string());
    lines.extend(node.iter().flat_map(|node| fact(0, "Node", node)));
    let interface = format!("{} ({}, network {})", status.interface, status.kind, status.network);
    lines.extend(fact(0, "Interface", &interface));
    if !status.policies.is_empty() {
        lines.extend(fact(0, "Policies", &status.policies.join(", ")));
    }
    for condition in status.conditions.iter().filter(|it| it.direction.is_none()) {
        lines.extend(fact(0, "Note", &condition.message));
    }
    for (direction, heading) in [(Direction::Ingress, "Ingress"), (Direction::Egress, "Egress")] {
        lines.extend(fact(0, heading, verdict(attachment, direction)));
        lines.extend(
            facts(attachment, direction).iter().flat_map(|(label, text)| fact(2, label, text)),
        );
    }
    lines
}

fn verdict(attachment: &LiveAttachment, direction: Direction) -> &'static str {
    let side = attachment.status.direction(direction);
    if side.enforced && attachment.use_of_limit(direction).is_some_and(|used| used >= FULL) {
        "held by its limit"
    } else if side.share.is_some_and(|share| share.backlogged) {
        "held by its share, since others want the link or the budget too"
    } else if attachment.rates[direction].drops.0 != 0 {
        "losing packets, for the reasons under Drops"
    } else {
        "not held back by Weir now"
    }
}

fn facts(attachment: &LiveAttachment, direction: Direction) -> Vec<(&'static str, String)> {
    let (side, rates) = (attachment.status.direction(direction), attachment.rates[direction]);
    let mut rate = format!("{} bit/s", rates.bits);
    if rates.exempt_bits.0 != 0 {
        rate += &format!(", of which {} exempt", rates.exempt_bits);
    }
    if let Some(used) = attachment.use_of_limit(direction) {
        rate += &format!(", {:.0}% of the limit", used * 100.0);
    }
    let mut facts = vec![("Rate", rate), ("Limit", limit(side))];
    facts.extend(side.packet_rate.as_ref().map(|it| ("Packets", sourced(side, it, " a second"))));
    facts.extend(
        side.connection_rate
            .as_ref()
            .map(|it| ("Connections", sourced(side, it, " new ones a second"))),
    );
    facts.extend(side.dscp.as_ref().map(|it| ("DSCP", sourced(side, it, ""))));
    facts.extend(side.share.map(|it| {
        let (share, guarantee) =
            (PerSecond(it.share_bits_per_second), PerSecond(it.guarantee_bits_per_second));
        ("Share", format!("{share} bit/s, in the class {}, with {guarantee} guaranteed", it.class))
    }));
    facts.push(("Delay", format!("{:.1} ms", side.traffic.queue_delay_seconds * 1e3)));
    let drops = side.traffic.dropped_packets.each().filter(|(_, count)| *count != 0);
    let drops: Vec<_> = drops.map(|(reason, count)| format!("{count} {reason}")).collect();
    facts.push((
        "Drops",
        match drops.is_empty() {
            true => "none".to_owned(),
            false => format!("{} a second; in all {}", rates.drops, drops.join(", ")),
        },
    ));
    if !side.peer_bytes.is_empty() {
        let groups: Vec<_> = side
            .peer_bytes
            .iter()
            .map(|(group, bytes)| format!("{group} {}", PerSecond(*bytes)))
            .collect();
        facts.push(("Bytes by peer", groups.join(", ")));
    }
    let own = attachment.status.conditions.iter().filter(|it| it.direction == Some(direction));
    facts.extend(own.map(|condition| ("Note", condition.message.clone())));
    facts
}

fn sourced(
    side: &DirectionStatus,
    setting: &Sourced<impl std::fmt::Display>,
    unit: &str,
) -> String {
    let lifted = side.controls_not_enforced.as_ref().map(|why| format!("; not enforced: {why}"));
    format!("{}{unit}, from the {}{}", setting.value, setting.source, lifted.unwrap_or_default())
}

fn limit(side: &DirectionStatus) -> String {
    let source = match (side.source, &side.policy) {
        (_, Some(policy)) if policy.kind == PolicyField::Max => {
            format!("the cap of the policy {}", policy.name)
        }
        (_, Some(policy)) => format!("the default of the policy {}", policy.name),
        (Some(LimitSource::Weirctl), _) => "weirctl set".to_owned(),
        (Some(LimitSource::Config), _) => "the CNI config".to_owned(),
        (Some(LimitSource::Annotation), _) => "the pod's annotation".to_owned(),
        (Some(LimitSource::NamespaceDefault), _) => "the namespace's default".to_owned(),
        (Some(LimitSource::NamespaceCap), _) => "the namespace's cap".to_owned(),
        (Some(LimitSource::NodeDefault), _) => "the node's default".to_owned(),
        (Some(LimitSource::NodeCap), _) => "the node's cap".to_owned(),
        (None, None) => return "none".to_owned(),
    };
    let limit =
        side.limit_bits_per_second.map_or("none".to_owned(), |rate| format!("{rate} bit/s"));
    let lifted = side.not_enforced.as_ref().map(|why| format!("; not enforced: {why}"));
    format!("{limit}, from {source}{}", lifted.unwrap_or_default())
}
