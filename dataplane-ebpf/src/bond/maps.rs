//! The bonds' maps, which `weir_dataplane::bond` describes.

use aya_ebpf::{
    bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC},
    macros::map,
    maps::{Array, HashMap, PerCpuArray, ProgramArray, RingBuf},
};
use weir_dataplane::{
    bond::{
        Announcements, Bond, BondId, Device, FdbKey, FloodList, Listener, MAX_BONDS, MAX_MEMBERS,
        MemberId, Offsets, Port, SegmentId,
        flood::{Audience, Flooder},
    },
    maps::{MAX_ATTACHMENTS, Slot},
};

#[map]
static BONDS: Array<Bond> = Array::pinned(MAX_BONDS, BPF_F_MMAPABLE);
#[map]
static PORTS: Array<Port> = Array::pinned(MAX_ATTACHMENTS, BPF_F_MMAPABLE);
#[map]
static STATIONS: HashMap<FdbKey, Slot> = HashMap::pinned(MAX_ATTACHMENTS, BPF_F_NO_PREALLOC);
#[map]
static SEGMENTS: HashMap<SegmentId, FloodList> =
    HashMap::pinned(MAX_ATTACHMENTS, BPF_F_NO_PREALLOC);
#[map]
static LISTENERS: Array<Listener> = Array::pinned(MAX_ATTACHMENTS, BPF_F_MMAPABLE);
#[map]
static FLOODERS: PerCpuArray<Flooder> = PerCpuArray::with_max_entries(1, 0);
#[map]
static FOR_INTERESTED: RingBuf = RingBuf::with_byte_size(128 << 10, 0);
#[map]
static FOR_OTHERS: RingBuf = RingBuf::with_byte_size(128 << 10, 0);
#[map]
static ANNOUNCEMENTS: HashMap<Slot, Announcements> =
    HashMap::pinned(MAX_ATTACHMENTS, BPF_F_NO_PREALLOC);
#[map]
static DEVICES: HashMap<Device, MemberId> =
    HashMap::pinned(MAX_BONDS * MAX_MEMBERS as u32, BPF_F_NO_PREALLOC);
#[map]
static CARRIERS: RingBuf = RingBuf::pinned(64 << 10, 0);
#[map]
static XDP_HOOK: ProgramArray = ProgramArray::pinned(1, 0);
#[map]
static XDP_MEMBER: PerCpuArray<MemberId> = PerCpuArray::pinned(1, 0);
#[map]
static OFFSETS: Array<Offsets> = Array::with_max_entries(1, 0);

#[inline(always)]
pub fn bond(id: BondId) -> Option<&'static Bond> {
    BONDS.get(id.0)
}

#[inline(always)]
pub fn port(slot: Slot) -> Option<&'static Port> {
    PORTS.get(slot.0).filter(|port| port.ifindex.get() != 0)
}

#[inline(always)]
pub fn fdb_lookup(key: FdbKey) -> Option<&'static Port> {
    // SAFETY: a removed entry stays valid memory while a program runs, and any
    // bytes are a slot.
    port(*unsafe { STATIONS.get(key) }?)
}

#[inline(always)]
pub fn flood_list(id: SegmentId) -> Option<&'static FloodList> {
    // SAFETY: as in `fdb_lookup`. The agent replaces a list whole.
    unsafe { SEGMENTS.get(id) }
}

#[inline(always)]
pub fn listener(slot: Slot) -> Option<&'static Listener> {
    LISTENERS.get(slot.0)
}

/// This CPU's.
#[inline(always)]
pub fn flooder() -> Option<*mut Flooder> {
    FLOODERS.get_ptr_mut(0)
}

#[inline(always)]
pub fn deferred(audience: Audience) -> &'static RingBuf {
    match audience {
        Audience::Interested => &FOR_INTERESTED,
        Audience::Others => &FOR_OTHERS,
    }
}

#[inline(always)]
pub fn announcements(slot: Slot) -> Option<&'static Announcements> {
    // SAFETY: as in `flood_list`.
    unsafe { ANNOUNCEMENTS.get(slot) }
}

#[inline(always)]
pub fn device(device: Device) -> Option<MemberId> {
    // SAFETY: as in `fdb_lookup`.
    unsafe { DEVICES.get(device) }.copied()
}

#[inline(always)]
pub fn xdp_member() -> Option<MemberId> {
    XDP_MEMBER.get(0).copied()
}

#[inline(always)]
pub fn offsets() -> Option<&'static Offsets> {
    OFFSETS.get(0)
}

/// The ring fills only while no agent reads it, and an agent that starts looks
/// at every bond.
#[inline(always)]
pub fn wake_agent(member: MemberId) {
    let _ = CARRIERS.output::<MemberId>(member, 0);
}
