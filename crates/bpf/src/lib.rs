//! The one owner of what Weir pins: its programs, its maps, and the links that
//! attach them.

mod bond_maps;
mod btf;
mod counters;
mod datapath;
mod filters;
mod hooks;
mod loader;
mod map;
mod maps;
mod mmap;
pub mod pins;
mod probe;
mod stub;
mod sys;
mod tcx_watch;
mod tracer;
mod xdp;

pub use self::{
    counters::{CounterMaps, monotonic_nanos},
    datapath::{Datapath, RingBuffers},
    hooks::{Attached, HookPoint, has_netkit_program},
    loader::prepare_bpf_dir,
    mmap::MmapArrays,
    probe::Features,
    sys::Position,
    tcx_watch::TcxWatch,
    tracer::{Tracer, unpin_tracers},
    xdp::XdpPoint,
};
