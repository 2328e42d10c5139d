//! Slowing TCP on ingress by its receive window, and so without loss.
//!
//! The shaper's clock still sets the rate. The window only bounds how much of a connection
//! waits for it: Weir lowers the window in what the pod sends to what the path holds, plus an
//! allowance in the queue. Equal allowances in one FIFO give equal rates.

mod connection;
mod round;
mod share;
mod table;

use self::{
    connection::{Connection, Phase},
    share::Share,
    table::Table,
};
use crate::{
    shaper::{Clock, Kind, ShaperConfig, State},
    tcp::{Flags, Segment, SynOptions},
    time::{Instant, Ticks},
};

/// The most segments that a sender starts with.
const INITIAL_SEGMENTS: u32 = 10;
/// Most connections use little of their first window, so an offer is forgotten this many
/// times sooner than it could be sent.
const OFFER_SPEEDUP_BITS: u32 = 3;

/// The ingress limit and its queue, at one moment.
#[derive(Clone, Copy)]
pub struct Queue<'a> {
    pub config: &'a ShaperConfig,
    pub state: &'a State,
    pub now: Instant,
}

/// One attachment's steered connections. All zeros is empty.
#[cfg_attr(not(target_arch = "bpf"), derive(Default))]
#[repr(C)]
pub struct Windows {
    /// Charged for the windows that handshakes have offered.
    offers: Clock,
    share: Share,
    table: Table,
}

crate::abi::assert_layout!(Windows, 30736, { offers: 0, share: 8, table: 16 });

impl Windows {
    /// The window to write in the pod's SYN or SYN-ACK.
    ///
    /// A window cannot be taken back, so it has to be bounded before any queue exists.
    /// Connections that open together share what a token bucket would take without loss.
    #[inline(always)]
    pub fn offer(&self, segment: &Segment, options: SynOptions, queue: &Queue<'_>) -> u16 {
        let Queue { config, state, now } = *queue;
        let Some(connection) = self.table.claim(segment.connection, now) else {
            return segment.window;
        };
        state.last_handshake.set(now);
        if let Some(offered) = connection.repeat_offer(segment, now) {
            return offered.min(segment.window);
        }
        let taken = self.offers.backlog(now, config.max_lead()).times(1 << OFFER_SPEEDUP_BITS);
        let room = config.bytes_in(config.burst + config.lossless_delay() - taken);
        let mss = u32::from(options.mss);
        let cost = config.cost(room.min(INITIAL_SEGMENTS * mss)).shifted_right(OFFER_SPEEDUP_BITS);
        self.offers.charge(now, cost, Ticks::ZERO, config.max_lead());
        let window = ((room / mss.max(1)).max(2) * mss).min(segment.window.into()) as u16;
        connection.open(segment, options, window, now);
        window
    }

    /// The window to write in any other segment of the pod's. `is_egress_queued` says whether
    /// the pod's egress limit is reached, and is seldom called.
    #[inline(always)]
    pub fn steer(
        &self,
        segment: &Segment,
        queue: &Queue<'_>,
        is_egress_queued: impl FnOnce() -> bool,
    ) -> u16 {
        let Some(connection) = self.table.find(segment.connection) else { return segment.window };
        if !connection.expects(segment) {
            connection.forget();
            return segment.window;
        }
        connection.steer(segment, queue, &self.share, is_egress_queued)
    }

    /// Leaves the segment's connection to the queue for the rest of its life. Once a window has
    /// gone out unchanged, lowering the next would move its right edge back.
    #[inline(always)]
    pub fn forget(&self, segment: &Segment) {
        if let Some(connection) = self.table.find(segment.connection) {
            connection.forget();
        }
    }

    /// Notes a segment for the pod, ahead of the queue. `options` is called for a SYN-ACK.
    #[inline(always)]
    pub fn receive(
        &self,
        segment: &Segment,
        queue: &Queue<'_>,
        options: impl FnOnce() -> Option<SynOptions>,
    ) -> Kind {
        let connection = self.table.find(segment.connection);
        let kind = connection.map_or(Kind::Plain, |it| Self::follow(it, segment, queue, options));
        if segment.is_pure_ack() { Kind::Ack } else { kind }
    }

    #[inline(always)]
    fn follow(
        connection: &Connection,
        segment: &Segment,
        queue: &Queue<'_>,
        options: impl FnOnce() -> Option<SynOptions>,
    ) -> Kind {
        let handshake = segment.flags & (Flags::SYN | Flags::ACK | Flags::RST);
        match connection.phase() {
            Phase::SYN_SENT if handshake == Flags::SYN | Flags::ACK => {
                connection.take_syn_ack(segment, options(), queue);
                Kind::Plain
            }
            Phase::SYN_ACK_SENT if handshake == Flags::ACK => {
                connection.take_last_ack(segment, queue);
                Kind::Plain
            }
            Phase::STEERED | Phase::CLOSING => connection.take_data(segment, queue),
            _ => Kind::Plain,
        }
    }
}
