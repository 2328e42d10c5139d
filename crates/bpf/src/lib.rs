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
mod peer_groups;
pub mod pins;
mod pool_maps;
mod probe;
mod stub;
mod sys;
mod tcx_watch;
mod tracer;
mod xdp;

pub use self::{
    bond_maps::{AnnouncementMap, FloodLists},
    counters::{CounterMaps, monotonic_nanos, now},
    datapath::{Datapath, METERS_KEY, RingBuffers},
    hooks::{Attached, HookPoint, Hooks, has_netkit_program},
    loader::prepare_bpf_dir,
    mmap::MmapArrays,
    peer_groups::PeerGroupMaps,
    pool_maps::{Local, PoolMaps},
    probe::Features,
    sys::Position,
    tcx_watch::TcxWatch,
    tracer::{Tracer, unpin_tracers},
    xdp::XdpPoint,
};
