//! What the agent shows of itself. Other layers write here, and no decision of
//! theirs reads it back.

pub mod attachments;
pub mod bonds;
pub mod counters;
pub mod events;
pub mod link_counters;
pub mod pools;
pub mod reader;
pub mod store;
