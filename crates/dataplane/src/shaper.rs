//! The shaper: one clock for a direction, a sparse lane that goes round the
//! queue, and queue management that drops only where a token bucket would have.

mod clock;
mod config;
mod congestion;
mod flows;
mod state;
pub mod tag;

use crate::{maps::DropReason, time::Ticks};
pub use clock::Clock;
pub use config::{Pacer, ShaperConfig};
pub use flows::Flows;
pub use state::State;

/// All that the shaper knows of a packet. Its timestamp, priority and mark are
/// the sender's to forge, and are left out on purpose.
#[derive(Debug, Clone, Copy)]
pub struct Packet {
    pub bytes: u32,
    pub flow_hash: u32,
    pub kind: Kind,
    /// How long the pod's other clocks make it wait, if it has any.
    pub held: Ticks,
}

/// What a packet's headers say of how it may be treated.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Plain,
    /// A TCP segment that only acknowledges the other direction's data.
    Ack,
    /// Of a connection that its receive window holds back.
    Steered,
    /// The same, with only data that has been let into the queue before.
    Duplicate,
}

impl Kind {
    #[inline(always)]
    const fn is_steered(self) -> bool {
        matches!(self, Self::Steered | Self::Duplicate)
    }
}

/// How the shaper learns that a packet has left the queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Release {
    /// The pacer keeps to departure times.
    OnTime,
    /// The pacer keeps only to the rate, and a later hook calls
    /// [`State::report_release`].
    Reported,
    /// The pacer keeps only to the rate, and nothing reports back.
    Estimated,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// Leave now, ahead of the queue.
    Sparse,
    /// Leave in turn, after this long.
    Bulk(Ticks),
    Drop(DropReason),
}
