//! The shaper's maps, which `weir_dataplane::maps` describes, and safe ways to
//! read them.

use aya_ebpf::{
    Global,
    bindings::BPF_F_NO_PREALLOC,
    macros::map,
    maps::{
        Array, HashMap, LpmTrie, PerCpuArray, PerCpuHashMap, ProgramArray, RingBuf, lpm_trie::Key,
    },
};
use weir_dataplane::{
    Direction,
    controls::Controls,
    maps::{
        Attachment, Counters, DropReason, Dropped, Hook, MAX_ATTACHMENTS, MAX_PEER_GROUPS,
        MAX_PEER_SUBNETS, MAX_SUBNETS, OptionalCounters, Owner, PeerGroupName, Peers, Slot, Subnet,
        Volume,
    },
    shaper::{Flows, State},
    steering::Windows,
    wire::Size,
};

/// See `weir_dataplane::maps::LOG_DROPS`.
#[unsafe(no_mangle)]
static LOG_DROPS: Global<u32> = Global::new(0);

#[map]
static LAYOUT: Array<u32> = Array::pinned(1, 0);
#[map]
static BYPASS: Array<u32> = Array::pinned(1, 0);
#[map]
static HOOKS: ProgramArray = ProgramArray::pinned(Hook::CAPACITY, 0);
#[map]
static OWNERS: HashMap<Slot, Owner> = HashMap::pinned(MAX_ATTACHMENTS, BPF_F_NO_PREALLOC);
#[map]
static ATTACHMENTS: Array<Attachment> = Array::pinned(MAX_ATTACHMENTS, 0);
#[map]
static VOLUMES: PerCpuArray<[Volume; 2]> = PerCpuArray::pinned(MAX_ATTACHMENTS, 0);
#[map]
static COUNTERS: PerCpuHashMap<Slot, [Counters; 2]> =
    PerCpuHashMap::pinned(MAX_ATTACHMENTS, BPF_F_NO_PREALLOC);
#[map]
static SHAPERS: Array<State> = Array::pinned(2 * MAX_ATTACHMENTS, 0);
#[map]
static FLOWS: HashMap<u32, Flows> = HashMap::pinned(2 * MAX_ATTACHMENTS, BPF_F_NO_PREALLOC);
#[map]
static WINDOWS: HashMap<Slot, Windows> = HashMap::pinned(MAX_ATTACHMENTS, BPF_F_NO_PREALLOC);
#[map]
static UNSHAPED: LpmTrie<Subnet, u8> = LpmTrie::pinned(MAX_SUBNETS, BPF_F_NO_PREALLOC);
#[map]
static CONTROLS: HashMap<u32, Controls> = HashMap::pinned(2 * MAX_ATTACHMENTS, BPF_F_NO_PREALLOC);
#[map]
static OPTIONAL_COUNTERS: PerCpuHashMap<Slot, [OptionalCounters; 2]> =
    PerCpuHashMap::pinned(MAX_ATTACHMENTS, BPF_F_NO_PREALLOC);
/// With room for the old subnets beside the new ones.
#[map]
static PEER_GROUPS: LpmTrie<Subnet, u8> = LpmTrie::pinned(2 * MAX_PEER_SUBNETS, BPF_F_NO_PREALLOC);
#[map]
static PEER_GROUP_NAMES: Array<PeerGroupName> = Array::pinned(MAX_PEER_GROUPS as u32 + 1, 0);
/// The smallest size that is a whole number of pages on every architecture.
#[map]
static WAKEUPS: RingBuf = RingBuf::pinned(64 << 10, 0);
#[map]
static DROPS: RingBuf = RingBuf::with_byte_size(64 << 10, 0);
#[map]
static FOR_IFB: PerCpuArray<u32> = PerCpuArray::pinned(1, 0);

/// Notes whether the packet that this CPU has in hand is for the slot's ifb, and
/// returns what was noted before.
#[inline(always)]
pub fn swap_for_ifb(slot: Slot, is_for_ifb: bool) -> bool {
    let Some(note) = FOR_IFB.get_ptr_mut(0) else { return false };
    let own = slot.0.wrapping_add(1);
    // SAFETY: as in `count`.
    unsafe { note.replace(if is_for_ifb { own } else { 0 }) == own }
}

#[inline(always)]
pub fn bypassed() -> bool {
    BYPASS.get(0).is_some_and(|on| *on != 0)
}

#[inline(always)]
pub fn attachment(slot: Slot) -> Option<&'static Attachment> {
    ATTACHMENTS.get(slot.0)
}

#[inline(always)]
pub fn state(slot: Slot, direction: Direction) -> Option<&'static State> {
    SHAPERS.get(slot.shaper(direction))
}

#[inline(always)]
pub fn flows(slot: Slot, direction: Direction) -> Option<&'static Flows> {
    // SAFETY: a removed entry stays valid memory while a program runs, and any
    // bytes are a valid table.
    unsafe { FLOWS.get(slot.shaper(direction)) }
}

#[inline(always)]
pub fn windows(slot: Slot) -> Option<&'static Windows> {
    // SAFETY: as in `flows`.
    unsafe { WINDOWS.get(slot) }
}

#[inline(always)]
pub fn add_volume(slot: Slot, direction: Direction, size: Size) {
    if let Some(volumes) = VOLUMES.get_ptr_mut(slot.0) {
        // SAFETY: as in `count`.
        let volume = unsafe { &mut (*volumes)[direction as usize] };
        volume.bytes += u64::from(size.bytes);
        volume.packets += u64::from(size.segments);
    }
}

/// Changes this CPU's counters.
#[inline(always)]
pub fn count(slot: Slot, direction: Direction, change: impl FnOnce(&mut Counters)) {
    if let Some(counters) = COUNTERS.get_ptr_mut(slot) {
        // SAFETY: the value is this CPU's, TC programs run with bottom halves
        // off, and the reference ends with the call.
        change(unsafe { &mut (*counters)[direction as usize] });
    }
}

/// The same for those that only some attachments have.
#[inline(always)]
pub fn count_optional(
    slot: Slot,
    direction: Direction,
    change: impl FnOnce(&mut OptionalCounters),
) {
    if let Some(counters) = OPTIONAL_COUNTERS.get_ptr_mut(slot) {
        // SAFETY: as in `count`.
        change(unsafe { &mut (*counters)[direction as usize] });
    }
}

#[inline(always)]
pub fn controls(slot: Slot, direction: Direction) -> Option<&'static Controls> {
    // SAFETY: as in `flows`.
    unsafe { CONTROLS.get(slot.shaper(direction)) }
}

/// 0 for a peer in none.
#[inline(always)]
pub fn peer_group(peer: Subnet) -> usize {
    PEER_GROUPS.get(Key::new(Subnet::FIXED_BITS + 128, peer)).map_or(0, |group| (*group).into())
}

#[inline(always)]
pub fn is_unshaped(peer: Subnet) -> bool {
    UNSHAPED.get(Key::new(Subnet::FIXED_BITS + 128, peer)) == Some(&(Peers::Exempt as u8))
}

/// A full ring loses nothing: the agent also finds the need when it next
/// resyncs the attachment.
#[inline(always)]
pub fn wake_agent(slot: Slot) {
    let _ = WAKEUPS.output::<Slot>(slot, 0);
}

#[inline(always)]
pub fn count_drop(slot: Slot, direction: Direction, reason: DropReason, size: Size) {
    count(slot, direction, |counters| counters.drops[reason as usize] += u64::from(size.segments));
    if LOG_DROPS.load() != 0 {
        let (direction, reason) = (direction as u16, reason as u16);
        // A full ring loses the message.
        let _ = DROPS.output::<Dropped>(Dropped { slot, direction, reason, bytes: size.bytes }, 0);
    }
}
