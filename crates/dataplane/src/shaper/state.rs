//! What one direction's shaper remembers between packets.

use super::{
    Clock, ShaperConfig,
    config::{SHARE_MAX_LEAD, TCP_TIMEOUT},
    tag,
};
use crate::{
    cell::Racy,
    time::{Instant, Ticks},
};

/// The most that a late pacer counts toward the queue's delay.
const MAX_LAG: Ticks = Ticks::from_millis(100);
/// Packets that must miss the host end before the pod gets a queue of its own.
/// A few may be in flight while a limit is being set.
const MISSES_FOR_A_QUEUE: u64 = 8;
/// Parts and weights are fractions of this.
const WHOLE: u64 = 1 << 16;
/// For this long after a handshake began, every packet may be its answer.
const HANDSHAKE: Ticks = Ticks::from_millis(1000);

/// All zeros is a fresh state.
#[cfg_attr(not(target_arch = "bpf"), derive(Debug, Default))]
#[repr(C)]
pub struct State {
    pub(super) clock: Clock,
    pub(super) lane: Clock,
    /// When the delay last rose above the lossless one, or never if it is below.
    pub(super) above_since: Racy<Instant>,
    /// Only release 0.1.0 uses this.
    last_signal: Racy<Instant>,
    /// The bytes that the average bulk packet's flow has queued.
    pub(super) mean_queued: Racy<u64>,
    /// The departure time of the last bulk packet that left the queue.
    released: Racy<Instant>,
    /// How late that packet was.
    lag: Racy<Ticks>,
    misses: Racy<u64>,
    pub(super) backstop: Clock,
    /// When the last bulk packet is due.
    pub(super) last_departure: Racy<Instant>,
    /// As `mean_queued`, with steered flows taken to have none.
    unsteered_queued: Racy<u64>,
    /// When a policer last dropped a packet.
    pub(super) last_policed: Racy<Instant>,
    /// The part of the queue that steered flows hold, out of [`WHOLE`].
    steered_part: Racy<u64>,
    /// The sum of all charges, but for packets that skipped the pacer.
    charged: Racy<Ticks>,
    /// When a packet last found no queue.
    last_empty: Racy<Instant>,
    /// When the pod last began a handshake that may be steered.
    pub(crate) last_handshake: Racy<Instant>,
}

crate::abi::assert_layout!(State, 128, {
    clock: 0, lane: 8, above_since: 16, last_signal: 24, mean_queued: 32, released: 40, lag: 48,
    misses: 56, backstop: 64, last_departure: 72, unsteered_queued: 80, last_policed: 88,
    steered_part: 96, charged: 104, last_empty: 112, last_handshake: 120,
});

impl State {
    #[inline(always)]
    pub(super) fn note_charge(&self, cost: Ticks, wait: Ticks, now: Instant) {
        self.charged.set(self.charged.get() + cost);
        if wait == Ticks::ZERO {
            self.last_empty.set(now);
        }
    }

    /// Adds a bulk packet to the means. Each is over what the queue holds, so the packet
    /// weighs as much as its part of that.
    #[inline(always)]
    pub(super) fn note_queued(&self, is_steered: bool, queued: u32, cost: Ticks, wait: Ticks) {
        let weight = cost.nanos() * WHOLE / ((wait + cost).nanos() | 1);
        let add = |mean: &Racy<u64>, value: u64| {
            mean.set((mean.get() * (WHOLE - weight) + value * weight) / WHOLE);
        };
        let (queued, steered) = (u64::from(queued), u64::from(is_steered));
        add(&self.mean_queued, queued);
        add(&self.unsteered_queued, queued * (1 - steered));
        add(&self.steered_part, WHOLE * steered);
    }

    /// How much of `backlog` is due to flows that are not steered.
    #[inline(always)]
    pub(super) fn unsteered_part(&self, backlog: Ticks) -> Ticks {
        backlog - Ticks((backlog.0 as u64 / WHOLE * self.steered_part.get()) as i64)
    }

    #[inline(always)]
    pub(crate) fn unsteered_queued(&self) -> u32 {
        self.unsteered_queued.get() as u32
    }

    #[inline(always)]
    pub(crate) fn charged(&self) -> Ticks {
        self.charged.get()
    }

    #[inline(always)]
    pub(crate) fn was_empty_within(&self, time: Ticks, now: Instant) -> bool {
        (now - self.last_empty.get()).is_within(time)
    }

    /// Whether a sender may still be waiting out a policer's drop.
    #[inline(always)]
    pub(crate) fn was_policed(&self, now: Instant) -> bool {
        (now - self.last_policed.get()).is_within(TCP_TIMEOUT.times(3))
    }

    /// Whether steering must see even the packets that skip the pacer.
    #[inline(always)]
    pub fn awaits_handshake(&self, now: Instant) -> bool {
        (now - self.last_handshake.get()).is_within(HANDSHAKE)
    }

    /// The wait by the clock.
    #[inline(always)]
    pub fn backlog(&self, config: &ShaperConfig, now: Instant) -> Ticks {
        self.clock.backlog(now, config.max_lead)
    }

    /// The same for a share of a pool.
    #[inline(always)]
    pub(crate) fn share_backlog(&self, now: Instant) -> Ticks {
        self.clock.backlog(now, SHARE_MAX_LEAD)
    }

    /// How long until all that a share was charged for has left. Another clock may hold it longer.
    #[inline(always)]
    pub(crate) fn share_queue(&self, now: Instant) -> Ticks {
        let last = self.last_departure.get() - now;
        let last = if last.is_within(SHARE_MAX_LEAD) { last } else { Ticks::ZERO };
        last.max(self.share_backlog(now))
    }

    /// A bulk packet that was due at `departure` has left the queue.
    ///
    /// `htb` loses whatever time its timer is late by, beyond the burst. The
    /// clock does not, so without this the real queue would grow unseen.
    #[inline(always)]
    pub fn report_release(&self, departure: Instant, now: Instant) {
        self.released.set(departure);
        self.lag.set((now - departure).max(Ticks::ZERO).min(MAX_LAG));
    }

    #[inline(always)]
    pub(super) fn has_released(&self, departure: Instant) -> bool {
        // A packet's timestamp has lost its low bits to the tag.
        let released = self.released.get();
        released != Instant::NEVER && (departure - released).nanos() <= tag::MAX_SHIFT_NANOS
    }

    #[inline(always)]
    pub(super) fn lag(&self) -> Ticks {
        self.lag.get()
    }

    /// Notes ingress that missed the host end, and says whether to wake the
    /// agent for it.
    #[inline(always)]
    pub fn note_miss(&self) -> bool {
        let misses = self.misses.get().wrapping_add(1);
        self.misses.set(misses);
        misses % 4096 == MISSES_FOR_A_QUEUE
    }

    /// Whether ingress comes by a path that misses the host end.
    pub fn needs_pod_queue(&self) -> bool {
        self.misses.get() >= MISSES_FOR_A_QUEUE
    }

    /// How long a bulk packet that arrives now would wait.
    #[inline(always)]
    pub fn delay(&self, config: &ShaperConfig, now: Instant) -> Ticks {
        match self.backlog(config, now) {
            Ticks::ZERO => Ticks::ZERO,
            backlog => backlog + self.lag(),
        }
    }

    /// The size of a state, in the words that the agent reads it as.
    #[cfg(not(target_arch = "bpf"))]
    pub const WORDS: usize = size_of::<Self>() / size_of::<u64>();

    /// A copy of the kernel's state.
    #[cfg(not(target_arch = "bpf"))]
    pub fn from_words(words: [u64; Self::WORDS]) -> Self {
        macro_rules! word {
            ($field:ident) => {
                words[core::mem::offset_of!(Self, $field) / size_of::<u64>()]
            };
        }
        let clock = |word| Clock(crate::cell::AtomicWord::new(word));
        let instant = |word| Racy::new(Instant(word));
        Self {
            clock: clock(word!(clock)),
            lane: clock(word!(lane)),
            above_since: instant(word!(above_since)),
            last_signal: instant(word!(last_signal)),
            mean_queued: Racy::new(word!(mean_queued)),
            released: instant(word!(released)),
            lag: Racy::new(Ticks(word!(lag) as i64)),
            misses: Racy::new(word!(misses)),
            backstop: clock(word!(backstop)),
            last_departure: instant(word!(last_departure)),
            unsteered_queued: Racy::new(word!(unsteered_queued)),
            last_policed: instant(word!(last_policed)),
            steered_part: Racy::new(word!(steered_part)),
            charged: Racy::new(Ticks(word!(charged) as i64)),
            last_empty: instant(word!(last_empty)),
            last_handshake: instant(word!(last_handshake)),
        }
    }
}
