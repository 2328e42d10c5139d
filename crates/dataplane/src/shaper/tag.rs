//! How the host end tells the pod's end that it has charged a packet.
//!
//! `mark`, `tc_index` and `cb` belong to other programs, and RPS spreads flows by
//! the hash. So the tag is the low byte of the departure time, which only
//! qdiscs read, and which nothing that comes from a wire has.

/// The most that tagging brings a departure forward.
pub const MAX_SHIFT_NANOS: u64 = 0xff;
const TAG: u64 = 0x57;

/// The tag alone, for a packet that has no departure time.
pub const UNTIMED: u64 = TAG;

/// The last tagged time up to `nanos`. Packets keep their order, and none waits
/// longer for its tag.
#[inline(always)]
pub const fn add(nanos: u64) -> u64 {
    nanos.saturating_sub(TAG) & !MAX_SHIFT_NANOS | TAG
}

#[inline(always)]
pub const fn is_on(nanos: u64) -> bool {
    nanos & MAX_SHIFT_NANOS == TAG
}

/// `nanos` must be tagged.
#[inline(always)]
pub const fn remove(nanos: u64) -> u64 {
    nanos - 1
}
