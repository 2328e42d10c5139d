//! Words for what is amiss with a limit, or with a node.

use std::collections::BTreeMap;

use weir_api::{
    rate::Direction,
    status::{AttachmentStatus, DirectionStatus},
};

/// A line for each of the first few nodes that did not answer.
pub fn silence(nodes: &BTreeMap<String, String>) -> Vec<String> {
    const NAMED: usize = 10;
    let line = |(node, cause)| format!("The node {node} did not answer: {cause}");
    let mut lines: Vec<_> = nodes.iter().take(NAMED).map(line).collect();
    if nodes.len() > NAMED {
        lines.push(format!("Nor did {} more; -o json names them all.", nodes.len() - NAMED));
    }
    lines
}

/// A limit for a table's cell. One that does not hold is marked with `!`.
pub fn limit_cell(side: &DirectionStatus) -> String {
    match side.limit_bits_per_second {
        Some(limit) if side.enforced => limit.to_string(),
        Some(limit) => format!("{limit}!"),
        None if side.invalid.is_some() => "invalid!".to_owned(),
        None => String::new(),
    }
}

/// Why an attachment's limits are not quite what was asked for.
pub fn about(status: &AttachmentStatus) -> Vec<String> {
    let mut remarks: Vec<_> = status.error.iter().cloned().collect();
    let mut add = |what: &str, reason: fn(&DirectionStatus) -> &Option<String>| {
        let reasons = Direction::BOTH.map(|direction| {
            reason(status.direction(direction))
                .as_ref()
                .filter(|r| status.error.as_ref() != Some(r))
        });
        match reasons {
            [Some(ingress), Some(egress)] if ingress == egress => {
                remarks.push(format!("{what}: {egress}"));
            }
            _ => remarks.extend(Direction::BOTH.iter().zip(reasons).filter_map(
                |(direction, reason)| Some(format!("{direction} {what}: {}", reason?)),
            )),
        }
    };
    add("not enforced", |side| &side.not_enforced);
    add("degraded", |side| &side.degraded);
    add("invalid", |side| &side.invalid);
    remarks
}
