//! Keeping a pacer on a link.

use std::time::Duration;

use anyhow::Result;
use weir_api::{
    condition::{Condition, Reason},
    rate::{Direction, Rate},
};
use weir_dataplane::{
    maps::{Attachment, Flags, class},
    shaper::Pacer,
};
use weir_net::{
    link::LinkHandle,
    tc::pacer::{self, PacerSpec, Root},
};

/// Below this rate `htb` can owe seconds for one packet, and a class keeps its
/// debt when the rate is raised.
const SLOW_BITS_PER_SECOND: u64 = 200_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Plain,
    /// The hook in front of it is its own filter.
    WithFilter,
    /// On an ifb or a tap.
    Side,
}

impl Role {
    pub const fn handle(self) -> u32 {
        if matches!(self, Self::Side) { class::SIDE_QDISC } else { class::QDISC }
    }
}

/// Makes the link's pacer fit a direction of `entry`, and says whether it had to be installed.
/// `old` is what the programs have now. A resync trusts the pacer's settings.
pub fn ensure(
    end: LinkHandle<'_>,
    role: Role,
    direction: Direction,
    entry: &Attachment,
    old: &Attachment,
    is_resync: bool,
) -> Result<bool> {
    let [config, old] = [entry, old].map(|it| &it.shapers[direction as usize]);
    let rate = Rate::clamped(config.bits_per_second);
    let spec = match config.pacer {
        Pacer::FQ if role == Role::WithFilter => PacerSpec::FqUnderPrio,
        Pacer::FQ => PacerSpec::Fq,
        _ => PacerSpec::Htb {
            rate: if entry.flags.contains(Flags::pools_only(direction)) { Rate::MAX } else { rate },
            share: entry.flags.intersects(Flags::pools(direction)).then_some(rate),
            burst: Duration::from_nanos(config.burst.nanos()),
        },
    };
    let mut root = free_root(end)?;
    let is_there = matches!(&root, Root::Ours(qdisc) if qdisc.kind == spec.kind());
    let is_freed =
        (1..SLOW_BITS_PER_SECOND.min(config.bits_per_second)).contains(&old.bits_per_second);
    if is_there && is_freed && config.pacer == Pacer::HTB {
        pacer::remove(end.netlink, end.link.index)?;
        root = Root::Default;
    }
    if (!is_there || !is_resync)
        && let Err(error) = pacer::set(end.netlink, end.link.index, &root, role.handle(), spec)
    {
        // Another program's root may have come meanwhile.
        free_root(end)?;
        return Err(error.into());
    }
    Ok(!is_there)
}

/// The link's root qdisc, unless that is another program's.
fn free_root(end: LinkHandle<'_>) -> Result<Root> {
    let root = pacer::root(end.netlink, end.link.index)?;
    if let Root::Foreign(qdisc) = &root {
        let message = format!("{} has another program's root qdisc, {}", end.link.name, qdisc.kind);
        return Err(Condition::new(Reason::ForeignQdisc, message).into());
    }
    Ok(root)
}
