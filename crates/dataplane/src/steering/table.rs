//! Where an attachment keeps its connections. The table has a fixed size and is the
//! attachment's own, so no pod can push out another's connections.

use core::hint::black_box;

use super::connection::Connection;
use crate::{
    cell::{Racy, opaque},
    time::Instant,
};

/// With [`WAYS`], the most that keeps a table in one 32 KiB allocation.
const SETS: usize = 64;
const WAYS: usize = 8;

#[repr(C)]
pub(super) struct Table([Set; SETS]);

#[cfg(not(target_arch = "bpf"))]
impl Default for Table {
    fn default() -> Self {
        Self(core::array::from_fn(|_| Set::default()))
    }
}

#[cfg_attr(not(target_arch = "bpf"), derive(Default))]
#[repr(C)]
struct Set {
    hashes: [Racy<u32>; WAYS],
    connections: [Connection; WAYS],
}

crate::abi::assert_layout!(Set, 480, { hashes: 0, connections: 32 });

impl Table {
    /// Two connections may have one hash. The sequence numbers then do not fit, and
    /// neither is steered.
    #[inline(always)]
    pub(super) fn find(&self, hash: u32) -> Option<&Connection> {
        let set = self.set(hash);
        set.connection(set.way_of(hash))
    }

    /// Finds or makes the entry. `None` if all that it could take are in use.
    #[inline(always)]
    pub(super) fn claim(&self, hash: u32, now: Instant) -> Option<&Connection> {
        let set = self.set(hash);
        let mut way = set.way_of(hash);
        if way >= WAYS as u64 {
            way = set.replace_idlest(hash, now);
        }
        set.connection(opaque(way, hash))
    }

    #[inline(always)]
    fn set(&self, hash: u32) -> &Set {
        &self.0[((u64::from(hash) * SETS as u64) >> 32) as usize]
    }
}

/// A way of [`WAYS`] is none. The searches are not inlined, so that the verifier walks the
/// caller once and not once for each way.
impl Set {
    #[inline(always)]
    fn connection(&self, way: u64) -> Option<&Connection> {
        (way < WAYS as u64).then(|| &self.connections[black_box(way) as usize % WAYS])
    }

    #[inline(never)]
    fn way_of(&self, hash: u32) -> u64 {
        // Arithmetic in place of branches, which leaves the verifier one path.
        let mut found = 0;
        for (way, known) in self.hashes.iter().enumerate() {
            let difference = black_box(u64::from(known.get() ^ hash).wrapping_sub(1));
            found += (difference >> 63) * (WAYS - way) as u64;
        }
        (WAYS as u64).wrapping_sub(found)
    }

    #[inline(never)]
    fn replace_idlest(&self, hash: u32, now: Instant) -> u64 {
        // How little an entry would be missed and its way in one number, so that `max`
        // picks both.
        let mut idlest = 0;
        for (way, connection) in self.connections.iter().enumerate() {
            idlest = idlest.max(connection.idleness(now) * WAYS as u64 + way as u64);
        }
        if idlest < WAYS as u64 {
            return WAYS as u64;
        }
        let way = black_box(idlest) as usize % WAYS;
        self.connections[way].forget();
        self.hashes[way].set(hash);
        way as u64
    }
}
