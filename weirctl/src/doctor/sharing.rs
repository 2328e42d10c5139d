//! Shared links that cannot do what the node config promises.

use weir_api::{
    condition::{Condition, Reason},
    pool_status::{PoolStatus, PoolType},
};

use super::{Evidence, Finding};

/// The conditions that this check reports.
pub const REASONS: [Reason; 4] = [
    Reason::SharingFailed,
    Reason::GuaranteesDoNotFit,
    Reason::ShareOverruled,
    Reason::AdvertiseFailed,
];

pub fn pools(evidence: &Evidence) -> Vec<Finding> {
    let Ok(status) = &evidence.status else {
        return vec![Finding::skipped("the agent does not answer")];
    };
    let mut findings: Vec<_> = status.conditions.iter().filter_map(judge).collect();
    findings.extend(evidence.pools.iter().filter_map(over_speed));
    let count = |is_budget| {
        evidence.pools.iter().filter(|it| (it.r#type == PoolType::Namespace) == is_budget).count()
    };
    match (count(false), count(true)) {
        (0, 0) => Finding::skipped("no link is shared, and no namespace has a budget"),
        (links, budgets) => {
            Finding::ok(format!("pools in force: {links} on links, {budgets} budgets"))
        }
    }
    .unless(findings)
}

fn judge(condition: &Condition) -> Option<Finding> {
    Some(match condition.reason {
        Reason::SharingFailed => {
            Finding::failed(condition, "Correct what it names; the agent notices by itself.")
        }
        Reason::AdvertiseFailed => {
            Finding::failed(condition, "Let the agent patch nodes/status, as the chart does.")
        }
        Reason::GuaranteesDoNotFit => {
            Finding::warning(condition, "Move a pod to another node, or lower its guarantee.")
        }
        Reason::ShareOverruled => {
            Finding::warning(condition, "Allow it, or have the pod's owner ask for less.")
        }
        _ => return None,
    })
}

/// The queue then forms on the link, where no class and no guarantee counts.
fn over_speed(pool: &PoolStatus) -> Option<Finding> {
    let (capacity, name) = (pool.capacity_bits_per_second, &pool.name);
    let speed = pool.speed_bits_per_second.filter(|speed| *speed < capacity)?;
    Some(Finding::warning(
        format!(
            "the {} capacity of {name} is {capacity}, but its speed is {speed}",
            pool.direction
        ),
        "Set the capacity to auto, or to about 95% of what the link really carries.",
    ))
}
