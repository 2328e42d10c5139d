//! `weirctl link`

use std::thread;

use anyhow::Result;
use serde::Serialize;
use weir_api::{
    names::PodName,
    pool_status::{PoolListing, PoolMember, PoolStatus},
    protocol::Request,
};
use weir_view::{
    live::{PerSecond, SAMPLE},
    output,
    table::Table,
};

use crate::Context;

/// A pool or a member, with what it has carried since the listing before.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Used<T> {
    #[serde(flatten)]
    status: T,
    rate_bits_per_second: u64,
}

struct LivePool {
    pool: Used<PoolStatus>,
    members: Vec<Used<PoolMember>>,
}

pub fn run(context: &Context) -> Result<()> {
    let before: PoolListing = context.agent.ask(Request::Pools)?;
    if !before.pools.is_empty() {
        thread::sleep(SAMPLE);
    }
    let after: PoolListing = context.agent.ask(Request::Pools)?;
    let pools = between(&before, &after);
    let mut objects = Vec::new();
    for LivePool { pool, members } in &pools {
        let mut object = serde_json::to_value(pool)?;
        object["members"] = serde_json::to_value(members)?;
        objects.push(object);
    }
    let object = serde_json::json!({"sampledNanos": after.sampled_nanos, "pools": objects});
    context.out.show(&object, || {
        if pools.is_empty() {
            context
                .out
                .note("Nothing is shared: the node config has no link and no budget in force.");
        }
        pools.iter().map(lines).collect::<Vec<_>>().join(&String::new())
    })
}

/// What is new in `after` has no rate yet, and shows 0.
fn between(before: &PoolListing, after: &PoolListing) -> Vec<LivePool> {
    let seconds = after.sampled_nanos.saturating_sub(before.sampled_nanos).max(1) as f64 / 1e9;
    let rate = |old: Option<u64>, new: u64| {
        (new.saturating_sub(old.unwrap_or(new)) as f64 * 8.0 / seconds).round() as u64
    };
    let live = |new: &PoolStatus| {
        let key = |pool: &PoolStatus| (pool.r#type, pool.name.clone(), pool.direction);
        let old = before.pools.iter().find(|old| key(old) == key(new));
        let member = |new: &PoolMember| {
            let old = old.and_then(|pool| pool.members.iter().find(|old| old.id == new.id));
            let rate_bits_per_second = rate(old.map(|old| old.bytes), new.bytes);
            Used { status: new.clone(), rate_bits_per_second }
        };
        let rate_bits_per_second = rate(old.map(|old| old.bytes), new.bytes);
        LivePool {
            pool: Used { status: new.clone(), rate_bits_per_second },
            members: new.members.iter().map(member).collect(),
        }
    };
    after.pools.iter().map(live).collect()
}

fn lines(LivePool { pool, members }: &LivePool) -> Vec<String> {
    let Used { status, rate_bits_per_second: used } = pool;
    let heading = format!(
        "{} {} {}: {} of {} bit/s in use, {} guaranteed",
        status.r#type,
        status.name,
        status.direction,
        PerSecond(*used),
        PerSecond(status.capacity_bits_per_second.bits_per_second()),
        PerSecond(status.guaranteed_bits_per_second),
    );
    let mut table =
        Table::new(["POD", "INTERFACE", "CLASS", "GUARANTEE", "SHARE", "USE", "WAITING"]);
    for Used { status, rate_bits_per_second } in members {
        let guarantee = Some(status.share.guarantee_bits_per_second).filter(|bits| *bits != 0);
        table.row([
            PodName { namespace: status.namespace.clone(), name: status.pod.clone() }.to_string(),
            status.interface.to_string(),
            status.share.class.to_string(),
            guarantee.map(|bits| PerSecond(bits).to_string()).unwrap_or_default(),
            PerSecond(status.share.share_bits_per_second).to_string(),
            PerSecond(*rate_bits_per_second).to_string(),
            if status.share.backlogged { "yes" } else { "no" }.to_owned(),
        ]);
    }
    let rows = if members.is_empty() { Vec::new() } else { table.lines(output::width()) };
    [heading].into_iter().chain(rows).collect()
}
