//! Packets of an attachment that is in a pool, and the meters on the pools' links.
//!
//! Such a packet pays up to three clocks: the limit's, and the attachment's shares of the link and
//! of its namespace's budget. The slowest decides on it, and it leaves when all of them allow.

pub mod locality;
mod maps;
mod recount;

use core::hint::black_box;

use aya_ebpf::{bindings::__sk_buff, macros::classifier, programs::TcContext};
use weir_dataplane::{
    Direction,
    maps::{Flags, Slot},
    sharing::{MAX_RATE_AGE_NANOS, PoolKind, Share, ShareId},
    time::{Instant, Ticks},
};

use crate::{
    queueing::{Job, Outcome, Scope, Shaper},
    skb::{self, NEXT, Skb},
};

#[classifier]
pub fn weir_link_in(ctx: TcContext) -> i32 {
    measure(Skb::new(&ctx), Direction::Ingress)
}

#[classifier]
pub fn weir_link_out(ctx: TcContext) -> i32 {
    measure(Skb::new(&ctx), Direction::Egress)
}

#[inline(always)]
fn measure(skb: Skb, direction: Direction) -> i32 {
    maps::add_to_meter(skb.take_slot().0, direction, skb.size().bytes);
    NEXT
}

/// The clocks of the traffic in `direction` with the peer of a packet, which itself `travels`
/// either way.
#[inline(always)]
pub fn scope(skb: Skb, slot: Slot, direction: Direction, travels: Direction) -> Scope {
    Scope(weir_scope(skb.raw(), slot.0, direction as u32, travels as u32))
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_scope(ctx: *mut __sk_buff, slot: u32, direction: u32, travels: u32) -> u32 {
    let (skb, slot) = (Skb::from_raw(ctx), Slot(slot));
    let [direction, travels] = [direction, travels].map(Direction::from_index);
    let Some(attachment) = crate::maps::attachment(slot) else { return 0 };
    if crate::maps::bypassed() {
        return 0;
    }
    let (flags, mut scope) = (attachment.flags, 0);
    let bit = |wanted, scope: Scope| u32::from(flags.intersects(wanted)) * scope.0;
    if !flags.intersects(Flags::UNSHAPED) || !crate::peers::is_unshaped(skb, slot, travels) {
        scope |= bit(Flags::pools_only(direction), Scope::LIMIT) ^ Scope::LIMIT.0;
        scope |= bit(Flags::pool(direction, PoolKind::Budget), Scope::pool(PoolKind::Budget));
    }
    let link = bit(Flags::pool(direction, PoolKind::Link), Scope::pool(PoolKind::Link));
    if link != 0 && !locality::is_local(skb, slot, travels, flags) {
        scope |= link;
    }
    scope
}

/// The attachment's shares of the pools in a [`Scope`].
#[derive(Clone, Copy)]
struct Shares([Option<&'static Share>; 2]);

impl Shares {
    #[inline(always)]
    fn find(slot: Slot, direction: Direction, scope: Scope) -> Self {
        let share = |kind| match scope.has(Scope::pool(kind)) {
            true => maps::share(ShareId::new(slot, direction, kind)),
            false => None,
        };
        Self([share(PoolKind::Link), share(PoolKind::Budget)])
    }

    #[inline(always)]
    fn for_each(self, mut work: impl FnMut(PoolKind, &'static Share)) {
        if let Some(share) = self.0[0] {
            work(PoolKind::Link, share);
        }
        if let Some(share) = self.0[1] {
            work(PoolKind::Budget, share);
        }
    }
}

/// Brings the clocks of the job's scope up to date, and returns the one with the lowest rate.
/// The job is held for as long as any of them has a backlog. A pool that has gone leaves its scope.
#[inline(always)]
pub fn prepare(job: &mut Job, seen: Seen) -> Scope {
    Scope(weir_prepare(job, seen))
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_prepare(job: *mut Job, seen: Seen) -> u32 {
    // SAFETY: the verifier lets only null be passed, or memory of the type's size.
    let Some(job) = (unsafe { job.as_mut() }) else { return Scope::NONE.0 };
    let (mut slowest, mut least) = (Scope::NONE, u64::MAX);
    let mut add = |job: &mut Job, clock, Shaper { config, state }| {
        job.held = job.held.max(state.backlog(config, job.now()));
        if config.bits_per_second < least {
            (slowest, least) = (clock, config.bits_per_second);
        }
    };
    for kind in PoolKind::BOTH {
        let clock = Scope::pool(kind);
        let id = ShareId::new(job.slot, job.direction(), kind);
        let share = if job.scope.has(clock) { maps::share(id) } else { None };
        // A count that this packet starts must not take it for the host's.
        if let Some(share) = share.filter(|_| seen != Seen::Elsewhere) {
            share.note_seen(job.size.bytes);
        }
        match share.filter(|share| recount::bring_up_to_date(id, share, job.now())) {
            Some(share) => add(job, clock, shaper_of(share)),
            None => job.scope.0 &= !clock.0,
        }
    }
    if job.scope.has(Scope::LIMIT)
        && let Some(limit) = Shaper::limit(job.slot, job.direction())
    {
        add(job, Scope::LIMIT, limit);
    }
    slowest.0
}

/// One of the attachment's clocks.
#[inline(always)]
pub fn shaper(slot: Slot, direction: Direction, clock: Scope) -> Option<Shaper> {
    if !clock.has_pool() {
        return Shaper::limit(slot, direction);
    }
    let kind = if clock == Scope::pool(PoolKind::Link) { PoolKind::Link } else { PoolKind::Budget };
    maps::share(ShareId::new(slot, direction, kind)).map(shaper_of)
}

#[inline(always)]
fn shaper_of(share: &'static Share) -> Shaper {
    Shaper { config: maps::config_of(share), state: &share.state }
}

/// Whether the agent has stopped giving `htb` the shares' rates.
#[inline(always)]
pub fn is_htb_stale(nanos: u64) -> bool {
    nanos.saturating_sub(maps::rates_copied()) > MAX_RATE_AGE_NANOS
}

/// Where a packet is counted for its pool's meter.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Seen {
    /// Here, whatever becomes of it.
    OnArrival,
    /// Here, if it passes.
    IfPassed,
    /// Not here, but for instance by [`pass_host_end`].
    Elsewhere,
}

/// Passes on to the job's other clocks what the `slowest` has decided.
#[inline(always)]
pub fn settle(job: &Job, slowest: Scope, outcome: Outcome, seen: Seen) {
    weir_settle(job, slowest.0, outcome.0, seen);
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_settle(job: *const Job, slowest: u32, outcome: u64, seen: Seen) -> u32 {
    // SAFETY: as in `weir_prepare`.
    let Some(job) = (unsafe { job.as_ref() }) else { return 0 };
    let (bytes, has_passed) = (job.size.bytes, Outcome(outcome) != Outcome::DROPPED);
    let follow = |clock: Scope, Shaper { config, state }| {
        if clock.0 != slowest {
            let wait = Ticks::from_nanos(Outcome(outcome).wait_nanos());
            config.follow(state, bytes, wait, job.now());
        }
    };
    Shares::find(job.slot, job.direction(), job.scope).for_each(|kind, share| {
        if has_passed {
            follow(Scope::pool(kind), shaper_of(share));
            share.note_charged(bytes);
        } else if seen == Seen::IfPassed {
            share.take_back_seen(bytes);
        }
    });
    if has_passed
        && job.scope.has(Scope::LIMIT)
        && let Some(limit) = Shaper::limit(job.slot, job.direction())
    {
        follow(Scope::LIMIT, limit);
    }
    black_box(0)
}

/// Counts egress that has left the pod, and says whether the pod has paid for it. If not,
/// the caller must police it.
#[inline(always)]
pub fn pass_host_end(slot: Slot, scope: Scope, bytes: u32) -> bool {
    weir_pass_host_end(slot.0, scope.0, bytes) != 0
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_pass_host_end(slot: u32, scope: u32, bytes: u32) -> u32 {
    let (shares, mut has_paid) = (Shares::find(Slot(slot), Direction::Egress, Scope(scope)), true);
    shares.for_each(|_, share| has_paid &= share.has_paid_for(bytes));
    if has_paid {
        shares.for_each(|_, share| share.note_seen(bytes));
    }
    has_paid.into()
}

/// Tells the shares that a bulk packet has come through `htb`.
#[inline(always)]
pub fn report_release(slot: Slot, direction: Direction, scope: Scope, departure: u64) {
    weir_report_release(slot.0, direction as u32, scope.0, departure);
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_report_release(slot: u32, direction: u32, scope: u32, departure: u64) -> u32 {
    let [departure, now] = [departure, skb::monotonic_nanos()].map(Instant::from_nanos);
    Shares::find(Slot(slot), Direction::from_index(direction), Scope(scope))
        .for_each(|_, share| share.report_release(departure, now));
    black_box(0)
}
