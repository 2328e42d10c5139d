//! Asking a shaper about a packet.

use aya_ebpf::bindings::__sk_buff;
use weir_dataplane::{
    Direction,
    maps::{Counters, DropReason, Slot, class},
    shaper::{Packet, Release, ShaperConfig, State, Verdict},
    sharing::PoolKind,
    time::{Instant, Ticks},
    wire::Size,
};

use crate::{
    maps,
    skb::{self, Skb},
    steering::{self, Reading},
};

/// A limit, or a share of a pool.
#[derive(Clone, Copy)]
pub struct Shaper {
    pub config: &'static ShaperConfig,
    pub state: &'static State,
}

impl Shaper {
    #[inline(always)]
    pub fn limit(slot: Slot, direction: Direction) -> Option<Self> {
        let config = &maps::attachment(slot)?.shapers[direction as usize];
        Some(Self { config, state: maps::state(slot, direction)? })
    }
}

/// Which clocks a packet pays, as bits.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Scope(pub u32);

impl Scope {
    pub const NONE: Self = Self(0);
    pub const LIMIT: Self = Self(4);

    #[inline(always)]
    pub const fn pool(kind: PoolKind) -> Self {
        Self(1 << kind as u32)
    }

    #[inline(always)]
    pub const fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    #[inline(always)]
    pub const fn has_pool(self) -> bool {
        self.0 & !Self::LIMIT.0 != 0
    }

    /// The `htb` class of a bulk packet. `has_limit` says whether the attachment has one.
    #[inline(always)]
    pub const fn class(self, has_limit: bool) -> u32 {
        match has_limit && !self.has(Self::LIMIT) {
            true => class::EXEMPT,
            false => class::BULK + (self.0 & !Self::LIMIT.0),
        }
    }
}

/// One packet to decide on.
#[repr(C)]
pub struct Job {
    pub nanos: u64,
    /// The longest backlog of its clocks, if it has several.
    pub held: Ticks,
    pub size: Size,
    pub slot: Slot,
    pub scope: Scope,
    pub release: Release,
    direction: u32,
}

impl Job {
    #[inline(always)]
    pub fn new(slot: Slot, direction: Direction, size: Size, scope: Scope) -> Self {
        let (nanos, direction) = (skb::monotonic_nanos(), direction as u32);
        Self { nanos, held: Ticks::ZERO, size, slot, scope, release: Release::OnTime, direction }
    }

    #[inline(always)]
    pub fn now(&self) -> Instant {
        Instant::from_nanos(self.nanos)
    }

    #[inline(always)]
    pub fn direction(&self) -> Direction {
        Direction::from_index(self.direction)
    }
}

/// What becomes of a packet, in one register: the wait in nanoseconds, or one of the constants.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Outcome(pub u64);

impl Outcome {
    pub const SPARSE: Self = Self(u64::MAX);
    pub const DROPPED: Self = Self(u64::MAX - 1);
    /// It skips the pacer.
    pub const DIRECT: Self = Self(u64::MAX - 2);

    #[inline(always)]
    pub fn wait_nanos(self) -> u64 {
        if self.0 < Self::DIRECT.0 { self.0 } else { 0 }
    }
}

/// Decides on a packet ahead of a pacer, and counts what was decided.
#[inline(always)]
pub fn decide(skb: Skb, shaper: Shaper, job: &Job, direction: Direction) -> Outcome {
    let Shaper { config, state } = shaper;
    if job.held == Ticks::ZERO && config.admit_idle(state, job.size.bytes, job.release, job.now()) {
        // Of packets that skip the pacer, steering must see only the answer to a handshake.
        if direction == Direction::Ingress && state.awaits_handshake(job.now()) {
            steering::receive(skb, job.slot, shaper, job.nanos);
        }
        return Outcome::DIRECT;
    }
    let reading = match direction {
        Direction::Ingress => steering::receive(skb, job.slot, shaper, job.nanos),
        Direction::Egress => steering::read(skb),
    };
    Outcome(weir_decide(skb.raw(), config, state, job, reading.0))
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_decide(
    ctx: *mut __sk_buff,
    config: *const ShaperConfig,
    state: *const State,
    job: *const Job,
    reading: u64,
) -> u64 {
    // SAFETY: the verifier lets only null be passed, or memory of the type's size.
    let (Some(config), Some(state), Some(job)) =
        (unsafe { (config.as_ref(), state.as_ref(), job.as_ref()) })
    else {
        return Outcome::SPARSE.0;
    };
    let Some(flows) = maps::flows(job.slot, job.direction()) else { return Outcome::SPARSE.0 };
    let (skb, reading) = (Skb::from_raw(ctx), Reading(reading));
    let flow_hash = reading.flow_hash(skb.flow_hash());
    let packet = Packet { bytes: job.size.bytes, flow_hash, kind: reading.kind(), held: job.held };
    let count = |counter: fn(&mut Counters) -> &mut u64| {
        maps::count(job.slot, job.direction(), |all| *counter(all) += u64::from(job.size.segments));
    };
    let mark = || {
        let marked = skb.mark_congestion();
        if marked {
            count(|counters| &mut counters.ecn_marked);
        }
        marked
    };
    match config.decide(state, flows, packet, job.release, job.now(), mark) {
        Verdict::Sparse => Outcome::SPARSE.0,
        Verdict::Bulk(wait) => {
            if wait > Ticks::ZERO {
                count(|counters| &mut counters.throttled);
            }
            wait.nanos()
        }
        Verdict::Drop(reason) => {
            maps::count_drop(job.slot, job.direction(), reason, job.size);
            Outcome::DROPPED.0
        }
    }
}

/// Decides on a packet on a path with no queue, and counts a drop under `reason`.
#[inline(always)]
pub fn police(shaper: Shaper, job: &Job, reason: DropReason) -> Outcome {
    if weir_police(shaper.config, shaper.state, job) != 0 {
        return Outcome::DIRECT;
    }
    maps::count_drop(job.slot, job.direction(), reason, job.size);
    Outcome::DROPPED
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_police(
    config: *const ShaperConfig,
    state: *const State,
    job: *const Job,
) -> u32 {
    // SAFETY: as in `weir_decide`.
    let (Some(config), Some(state), Some(job)) =
        (unsafe { (config.as_ref(), state.as_ref(), job.as_ref()) })
    else {
        return 1;
    };
    config.police(state, job.size.bytes, job.held, job.now()).into()
}
