//! The pools' maps, which `weir_dataplane::sharing` describes.

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    helpers::generated::bpf_map_lookup_percpu_elem,
    macros::map,
    maps::{Array, HashMap, PerCpuHashMap},
};
use weir_dataplane::{
    Direction,
    maps::{MAX_ATTACHMENTS, Slot},
    shaper::ShaperConfig,
    sharing::{
        LocalFlows, MAX_LOCAL_ADDRESSES, MAX_METERS, MAX_POOLS, MAX_SHARES, Membership, Pool,
        PoolConfig, PoolId, Share, ShareId,
    },
};

#[map]
static POOLS: HashMap<PoolId, PoolConfig> = HashMap::pinned(MAX_POOLS, BPF_F_NO_PREALLOC);
#[map]
static POOL_STATES: HashMap<PoolId, Pool> = HashMap::pinned(MAX_POOLS, BPF_F_NO_PREALLOC);
#[map]
static MEMBERSHIPS: HashMap<ShareId, Membership> = HashMap::pinned(MAX_SHARES, BPF_F_NO_PREALLOC);
#[map]
static SHARES: HashMap<ShareId, Share> = HashMap::pinned(MAX_SHARES, BPF_F_NO_PREALLOC);
#[map]
static METERS: PerCpuHashMap<u32, [u64; 2]> = PerCpuHashMap::pinned(MAX_METERS, BPF_F_NO_PREALLOC);
#[map]
static LOCAL_ADDRESSES: HashMap<[u32; 4], Slot> =
    HashMap::pinned(MAX_LOCAL_ADDRESSES, BPF_F_NO_PREALLOC);
#[map]
static LOCAL_LINKS: HashMap<u32, Slot> = HashMap::pinned(MAX_LOCAL_ADDRESSES, BPF_F_NO_PREALLOC);
#[map]
static LOCAL_FLOWS: HashMap<Slot, LocalFlows> = HashMap::pinned(MAX_ATTACHMENTS, BPF_F_NO_PREALLOC);
#[map]
static RATES_COPIED: Array<u64> = Array::pinned(1, 0);

#[inline(always)]
fn get<K, V>(map: &'static HashMap<K, V>, key: K) -> Option<&'static V> {
    // SAFETY: a removed entry stays valid memory while a program runs, and any bytes are
    // a valid value of each of these maps.
    unsafe { map.get(key) }
}

#[inline(always)]
pub fn pool(id: PoolId) -> Option<(&'static Pool, &'static PoolConfig)> {
    Some((get(&POOL_STATES, id)?, get(&POOLS, id)?))
}

#[inline(always)]
pub fn membership(id: ShareId) -> Option<&'static Membership> {
    get(&MEMBERSHIPS, id)
}

#[inline(always)]
pub fn share(id: ShareId) -> Option<&'static Share> {
    get(&SHARES, id)
}

#[inline(always)]
pub fn config_of(share: &'static Share) -> &'static ShaperConfig {
    // SAFETY: another CPU may be writing it, a whole field at a time. Each field is an estimate
    // that holds on its own.
    unsafe { &*share.config.as_ptr() }
}

#[inline(always)]
pub fn add_to_meter(ifindex: u32, direction: Direction, bytes: u32) {
    if let Some(meter) = METERS.get_ptr_mut(ifindex) {
        // SAFETY: the value is this CPU's, and TC programs run with bottom halves off.
        unsafe { (*meter)[direction as usize] += u64::from(bytes) };
    }
}

/// One CPU's count.
#[inline(always)]
pub fn meter(ifindex: u32, cpu: u32) -> Option<&'static [u64; 2]> {
    let (map, key) = ((&raw const METERS).cast_mut().cast(), (&raw const ifindex).cast());
    // SAFETY: the helper reads the key, and returns null or a value of the map.
    unsafe { bpf_map_lookup_percpu_elem(map, key, cpu).cast::<[u64; 2]>().as_ref() }
}

#[inline(always)]
pub fn is_local_address(address: [u32; 4]) -> bool {
    get(&LOCAL_ADDRESSES, address).is_some()
}

#[inline(always)]
pub fn is_local_link(ifindex: u32) -> bool {
    get(&LOCAL_LINKS, ifindex).is_some()
}

#[inline(always)]
pub fn local_flows(slot: Slot) -> Option<&'static LocalFlows> {
    get(&LOCAL_FLOWS, slot)
}

#[inline(always)]
pub fn rates_copied() -> u64 {
    RATES_COPIED.get(0).map_or(0, |nanos| *nanos)
}
