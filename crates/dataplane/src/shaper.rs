//! The shaper: one clock for a direction, a sparse lane that goes round the
//! queue, and queue management aimed at the flows that fill it.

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
}

/// How the shaper learns that a packet has left the queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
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
