//! The bonds' part of what is pinned.

mod btf;
mod maps;
mod tables;
mod trace;
mod xdp;

use anyhow::Result;
use aya::maps::{MapData, RingBuf};

pub(super) use self::xdp::verify as verify_xdp;
pub use self::{
    maps::BondMaps,
    tables::Tables,
    trace::{Tracer, unpin_tracers},
    xdp::XdpPoint,
};
use super::Kernel;

impl Kernel {
    pub fn take_tracer(&mut self) -> Option<Tracer> {
        self.tracer.take()
    }

    /// The tracing programs' wake-ups.
    pub fn carriers(&self) -> Result<RingBuf<MapData>> {
        super::maps::open(&self.dir, weir_dataplane::bond::CARRIERS)
    }
}
