//! What one direction's shaper remembers between packets.

use super::{Clock, ShaperConfig, tag};
use crate::{
    cell::Racy,
    time::{Instant, Ticks},
};

/// The most that a late pacer counts toward the queue's delay.
const MAX_LAG: Ticks = Ticks::from_millis(100);
/// Packets that must miss the host end before the pod gets a queue of its own.
/// A few may be in flight while a limit is being set.
const MISSES_FOR_A_QUEUE: u64 = 8;

/// All zeros is a fresh state.
#[cfg_attr(not(target_arch = "bpf"), derive(Debug, Default))]
#[repr(C)]
pub struct State {
    pub(super) clock: Clock,
    pub(super) lane: Clock,
    /// When the delay last rose above the target, or never if it is below.
    pub(super) above_since: Racy<Instant>,
    pub(super) last_signal: Racy<Instant>,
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
    /// The most bytes that one flow has had queued lately.
    pub(super) most_queued: Racy<u64>,
    /// When a policer last dropped a packet.
    pub(super) last_policed: Racy<Instant>,
    reserved: [u64; 4],
}

crate::abi::assert_layout!(State, 128, {
    clock: 0, lane: 8, above_since: 16, last_signal: 24, mean_queued: 32, released: 40, lag: 48,
    misses: 56, backstop: 64, last_departure: 72, most_queued: 80, last_policed: 88,
    reserved: 96,
});

impl State {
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
    pub fn delay(&self, config: &ShaperConfig, now: Instant) -> Ticks {
        match self.clock.backlog(now, config.max_lead) {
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
            most_queued: Racy::new(word!(most_queued)),
            last_policed: instant(word!(last_policed)),
            reserved: [0; 4],
        }
    }
}
