//! Bringing a member's rate up to date, and counting its pool first if that is due.

use core::hint::black_box;

use aya_ebpf::helpers::generated::bpf_loop;
use weir_dataplane::{
    maps::Slot,
    sharing::{MAX_POOL_LINKS, Pool, PoolConfig, Recount, Share, ShareId},
    time::Instant,
};

use super::maps;

/// Gives the share its present rate. False if the member has left the pool.
#[inline(always)]
pub fn bring_up_to_date(id: ShareId, share: &Share, now: Instant) -> bool {
    !share.is_stale(now) || weir_recount(id.0, now.0) != 0 && weir_refresh(id.0, now.0) != 0
}

/// Counts the member's pool, if that is due.
#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_recount(id: u32, now: u64) -> u32 {
    let Some(membership) = maps::membership(ShareId(id)) else { return 0 };
    let Some((pool, config)) = maps::pool(membership.pool) else { return 0 };
    if pool.take_turn(Instant(now)) {
        let recount = pool.begin(membership.pool, Instant(now));
        let mut walk = Walk { recount, pool, config, id: ShareId(id) };
        repeat(Pool::ACTIVE_WORDS, add_members, &mut walk);
        repeat(config.link_count.wrapping_mul(config.cpus.into()), add_meter, &mut walk);
        weir_finish(&raw const walk.recount, pool, config);
    }
    1
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_refresh(id: u32, now: u64) -> u32 {
    refresh(ShareId(id), Instant(now)).is_some().into()
}

#[inline(always)]
fn refresh(id: ShareId, now: Instant) -> Option<()> {
    let (share, membership) = (maps::share(id)?, maps::membership(id)?);
    let limit = &crate::maps::attachment(id.slot())?.shapers[id.direction() as usize];
    share.refresh(id, membership, maps::pool(membership.pool)?, limit, now);
    Some(())
}

struct Walk {
    recount: Recount,
    pool: &'static Pool,
    config: &'static PoolConfig,
    /// Any member's.
    id: ShareId,
}

/// The verifier walks a `bpf_loop` once, and a plain loop once for each turn.
#[inline(always)]
fn repeat(turns: u32, step: extern "C" fn(u64, &mut Walk) -> i64, walk: &mut Walk) {
    // SAFETY: the kernel calls `step` with a count and with `walk`, before it returns.
    unsafe { bpf_loop(turns, step as *mut _, (&raw mut *walk).cast(), 0) };
}

extern "C" fn add_members(turn: u64, walk: &mut Walk) -> i64 {
    // The kernel sets only the lower half.
    let index = black_box(turn as u32);
    if walk.pool.active(index) != 0 {
        weir_tally_word(&raw mut walk.recount, walk.pool, walk.id.0, index);
    }
    0
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_tally_word(
    recount: *mut Recount,
    pool: *const Pool,
    id: u32,
    index: u32,
) -> u32 {
    // SAFETY: as in `weir_tally`.
    let Some(active) = unsafe { pool.as_ref() }.map(|pool| pool.active(index)) else { return 0 };
    for bit in 0..64 {
        if black_box(active) >> bit & 1 != 0 {
            weir_tally(recount, pool, ShareId(id).of(Slot(index * 64 + bit)).0);
        }
    }
    black_box(0)
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_tally(recount: *mut Recount, pool: *const Pool, id: u32) -> u32 {
    // SAFETY: the verifier lets only null be passed, or memory of the type's size.
    let (Some(recount), Some(pool)) = (unsafe { (recount.as_mut(), pool.as_ref()) }) else {
        return 0;
    };
    if !maps::share(ShareId(id)).is_some_and(|share| share.tally(recount)) {
        pool.set_active(ShareId(id).slot(), false);
    }
    black_box(0)
}

extern "C" fn add_meter(turn: u64, walk: &mut Walk) -> i64 {
    let (turn, cpus) = (black_box(turn as u32), u32::from(walk.config.cpus).max(1));
    let link = walk.config.links[black_box(turn / cpus) as usize % MAX_POOL_LINKS];
    if let Some(meter) = maps::meter(link, turn % cpus) {
        walk.recount.metered += meter[walk.id.direction() as usize];
    }
    0
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_finish(
    recount: *const Recount,
    pool: *const Pool,
    config: *const PoolConfig,
) -> u32 {
    if let (Some(recount), Some(pool), Some(config)) =
        // SAFETY: as in `weir_tally`.
        unsafe { (recount.as_ref(), pool.as_ref(), config.as_ref()) }
    {
        pool.finish(recount, config);
    }
    black_box(0)
}
