//! The metrics of shared links and budgets.

use anyhow::Result;
use weir_api::pool_status::{PoolStatus, PoolType};

use super::page::Page;

pub fn add(page: &mut Page, pools: &[PoolStatus]) -> Result<()> {
    let (budgets, links): (Vec<_>, Vec<_>) =
        pools.iter().partition(|pool| pool.r#type == PoolType::Namespace);
    let mut add = |name, help, value: fn(&PoolStatus) -> f64| {
        let samples = links.iter().map(|pool| {
            let (direction, kind) = (pool.direction.as_str(), pool.r#type.into());
            (
                vec![("link", pool.name.as_str()), ("direction", direction), ("type", kind)],
                value(pool),
            )
        });
        page.add(name, help, samples)
    };
    add("weir_link_capacity_bytes_per_second", "How much of the link is shared.", |pool| {
        pool.capacity_bits_per_second.bytes_per_second()
    })?;
    add(
        "weir_link_allocated_bytes_per_second",
        "The sum of the guarantees on the link. Past the capacity, all are scaled down.",
        |pool| pool.guaranteed_bits_per_second as f64 / 8.0,
    )?;
    add("weir_link_bytes_total", "Bytes on the link, the host's own included.", |pool| {
        pool.bytes as f64
    })?;
    page.add(
        "weir_namespace_budget_bytes_per_second",
        "The most that a namespace's pods on this node get together.",
        budgets.iter().map(|pool| {
            let labels =
                vec![("namespace", pool.name.as_str()), ("direction", pool.direction.as_str())];
            (labels, pool.capacity_bits_per_second.bytes_per_second())
        }),
    )
}
