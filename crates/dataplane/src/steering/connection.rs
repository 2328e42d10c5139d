//! One steered connection: its handshake, and the right edge of its window.

use super::{Queue, round::Round, share::Share};
use crate::{
    cell::Racy,
    shaper::Kind,
    tcp::{Flags, Segment, Seq, SynOptions},
    time::{Instant, Micros, Ticks},
};

/// A connection that has used a window this recently keeps its entry.
const IN_USE: Ticks = Ticks::from_millis(2000);
/// An ACK that is further behind the last one was not just overtaken.
const MAX_REORDERING: i32 = 1 << 24;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct Phase(u8);

impl Phase {
    pub(super) const FREE: Self = Self(0);
    /// The pod has begun a handshake, or answered one. The peer's next segment shows that its
    /// data passes the limit, and after a SYN whether it scales windows.
    pub(super) const SYN_SENT: Self = Self(1);
    pub(super) const SYN_ACK_SENT: Self = Self(2);
    pub(super) const STEERED: Self = Self(3);
    /// Still steered, but one end has closed.
    pub(super) const CLOSING: Self = Self(4);
}

/// The sequence numbers are the peer's.
#[cfg_attr(not(target_arch = "bpf"), derive(Default))]
#[repr(C)]
pub(super) struct Connection {
    phase: Racy<Phase>,
    scale: Racy<u8>,
    mss: Racy<u16>,
    /// The highest ACK that the pod has sent. After its SYN, that one's own number.
    acked: Racy<Seq>,
    /// The furthest that the peer has been allowed to send.
    edge: Racy<Seq>,
    /// The window that the connection should have.
    window: Racy<u32>,
    /// The latest data that has been let into the queue without a gap.
    queued_from: Racy<Seq>,
    queued_to: Racy<Seq>,
    round: Round,
}

crate::abi::assert_layout!(Connection, 56, {
    phase: 0, scale: 1, mss: 2, acked: 4, edge: 8, window: 12, queued_from: 16, queued_to: 20,
    round: 24,
});

impl Connection {
    #[inline(always)]
    pub(super) fn phase(&self) -> Phase {
        self.phase.get()
    }

    #[inline(always)]
    pub(super) fn forget(&self) {
        self.phase.set(Phase::FREE);
    }

    /// The greater, the sooner a new connection takes the entry; at 0, none does. Those that
    /// have ended or never began go first, so that they do not push out the ones that wait.
    #[inline(never)]
    pub(super) fn idleness(&self, now: Instant) -> u64 {
        let idle = self.round.elapsed(now);
        let rank = match self.phase() {
            Phase::FREE => 2,
            Phase::STEERED if idle < IN_USE => return 0,
            Phase::STEERED => 0,
            _ => 1,
        };
        core::hint::black_box(rank << 32 | u64::from(Micros::of(idle).0))
    }

    /// What the pod's SYN or SYN-ACK leads to, and the number that tells it from another.
    #[inline(always)]
    fn opening(segment: &Segment) -> (Phase, Seq) {
        if segment.flags.contains(Flags::ACK) {
            (Phase::SYN_ACK_SENT, segment.ack)
        } else {
            (Phase::SYN_SENT, segment.seq)
        }
    }

    /// The window of the first SYN or SYN-ACK, if this one is that again.
    #[inline(always)]
    pub(super) fn repeat_offer(&self, segment: &Segment, now: Instant) -> Option<u16> {
        if Self::opening(segment) != (self.phase(), self.acked.get()) {
            return None;
        }
        self.round.start_handshake(now);
        Some(self.window.get() as u16)
    }

    #[inline(always)]
    pub(super) fn open(&self, segment: &Segment, options: SynOptions, window: u16, now: Instant) {
        let (phase, number) = Self::opening(segment);
        self.scale.set(options.scale);
        self.mss.set(options.mss);
        self.acked.set(number);
        self.window.set(window.into());
        self.round.start_handshake(now);
        self.phase.set(phase);
    }

    #[inline(always)]
    pub(super) fn take_syn_ack(
        &self,
        segment: &Segment,
        options: Option<SynOptions>,
        queue: &Queue<'_>,
    ) {
        // With Fast Open it acknowledges data too.
        if !(1..=0xffff).contains(&(segment.ack - self.acked.get())) {
            return;
        }
        let Some(options) = options else { return self.forget() };
        if !options.has_scale {
            self.scale.set(0);
        }
        self.mss.set(self.mss.get().min(options.mss));
        self.establish(segment.seq + 1, queue);
    }

    #[inline(always)]
    pub(super) fn take_last_ack(&self, segment: &Segment, queue: &Queue<'_>) {
        if (0..=0xffff).contains(&(segment.seq - self.acked.get())) {
            self.establish(self.acked.get(), queue);
        }
    }

    #[inline(always)]
    fn establish(&self, first: Seq, queue: &Queue<'_>) {
        self.acked.set(first);
        self.edge.set(first + self.window.get());
        self.queued_from.set(first);
        self.queued_to.set(first);
        self.round.end_handshake(first, self.edge.get(), queue);
        self.phase.set(Phase::STEERED);
    }

    #[inline(always)]
    pub(super) fn take_data(&self, segment: &Segment, queue: &Queue<'_>) -> Kind {
        // A sender that ignores the window is left to the queue.
        if segment.end() - self.edge.get() > i32::from(self.mss.get()) {
            return Kind::Plain;
        }
        if segment.flags.intersects(Flags::FIN | Flags::RST) {
            self.phase.set(Phase::CLOSING);
        }
        self.round.take_data(segment.end(), queue.now);
        let (from, to) = (self.queued_from.get(), self.queued_to.get());
        if segment.end() - to <= 0 {
            let is_within = segment.seq.0.wrapping_sub(from.0) < to.0.wrapping_sub(from.0);
            return if is_within && segment.payload != 0 { Kind::Duplicate } else { Kind::Steered };
        }
        if queue.state.backlog(queue.config, queue.now) <= queue.config.longest_delay() {
            if segment.seq - to > 0 {
                self.queued_from.set(segment.seq);
            }
            self.queued_to.set(segment.end());
        }
        Kind::Steered
    }

    /// Whether the pod's segment fits what is known. If it does not, then the entry is another
    /// connection's, or some windows have gone out unchanged.
    #[inline(always)]
    pub(super) fn expects(&self, segment: &Segment) -> bool {
        matches!(self.phase(), Phase::STEERED | Phase::CLOSING)
            && segment.flags & (Flags::ACK | Flags::RST) == Flags::ACK
            && segment.ack - self.acked.get() >= -MAX_REORDERING
            // A FIN or a probe may be one past the edge.
            && segment.ack - self.edge.get() <= 1
    }

    /// Returns the window to write. It changes only with the ACK's number, or a sender would
    /// not count a duplicate ACK as one.
    #[inline(always)]
    pub(super) fn steer(
        &self,
        segment: &Segment,
        queue: &Queue<'_>,
        share: &Share,
        is_egress_queued: impl FnOnce() -> bool,
    ) -> u16 {
        let (ack, edge, mss) = (segment.ack, self.edge.get(), u32::from(self.mss.get()));
        if segment.flags.contains(Flags::FIN) {
            self.phase.set(Phase::CLOSING);
        }
        if ack - self.acked.get() > 0 {
            self.acked.set(ack);
            if let Some(ended) = self.round.take_ack(ack, edge, queue) {
                let window = self.window.get();
                self.window.set(ended.window(window, mss, queue, share, is_egress_queued()));
            }
        }

        // Rounding down spares the sender a tiny segment at the end of each window. But the
        // edge never moves back, and a receiver delays its ACK until it has two segments.
        let scale = u32::from(self.scale.get() & 0xf);
        let least = ((edge - ack).max(0) as u32).max(2 * mss);
        let units = (self.window.get() >> scale).max((least + (1 << scale) - 1) >> scale);
        let units = units.min(segment.window.into());
        if ack + (units << scale) - edge > 0 {
            self.edge.set(ack + (units << scale));
        }
        units as u16
    }
}
