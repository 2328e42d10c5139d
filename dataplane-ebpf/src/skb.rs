//! The packet that a TC program is given. Headers are read by value, so no
//! pointer into the packet exists.

use core::{
    arch::asm,
    mem::{MaybeUninit, offset_of},
};

use aya_ebpf::{
    bindings::{__sk_buff, BPF_F_RECOMPUTE_CSUM, bpf_hdr_start_off::BPF_HDR_START_NET},
    helpers::generated as helper,
    programs::TcContext,
};
use weir_dataplane::{
    bond::MacAddr,
    maps::Slot,
    tcp::{Headers, Segment},
    wire::{ARP, ETHERNET, Network, Size},
};

/// Go on to the next program: `TCX_NEXT`, and `TC_ACT_UNSPEC` under clsact.
pub const NEXT: i32 = -1;
pub const DROP: i32 = 2;

/// `BPF_SKB_CLOCK_MONOTONIC`.
const MONOTONIC: u8 = 1;

const DOT1Q: u16 = 0x8100;
const DOT1AD: u16 = 0x88a8;
/// The `gso_size` of SCTP, whose segments differ in length.
const GSO_BY_FRAGS: u32 = 0xffff;
const PACKET_HOST: u32 = 0;
const PACKET_OTHERHOST: u32 = 3;
/// For a change that leaves the sum over the packet as it was.
const NO_FLAGS: u64 = 0;

/// The tag that the kernel has taken out of a frame's bytes. An enum would leave
/// a register undefined, which the compiler may copy and the verifier refuses.
#[derive(Clone, Copy)]
pub struct Tag {
    pub is_present: bool,
    /// Of another kind than 802.1Q.
    pub is_foreign: bool,
    /// The VLAN and the priority, or 0.
    pub tci: u16,
}

#[derive(Clone, Copy)]
pub struct Skb(*mut __sk_buff);

/// Reads or writes the context at a constant offset. The verifier accepts no
/// other form, and the compiler, left to itself, sometimes keeps a field's
/// address in a register.
macro_rules! context {
    ($skb:expr, $type:ty, $offset:expr) => {{
        let value: u64;
        // SAFETY: the context is valid while the program runs.
        unsafe {
            asm!(
                concat!("{} = *(", stringify!($type), " *)({} + {})"),
                out(reg) value, in(reg) $skb.0, const $offset,
                options(nostack, readonly),
            );
        }
        value as $type
    }};
    ($skb:expr, $type:ty, $offset:expr, $value:expr) => {{
        let value = u64::from($value);
        // SAFETY: as for reading; the verifier refuses a field that is read-only.
        unsafe {
            asm!(
                concat!("*(", stringify!($type), " *)({} + {}) = {}"),
                in(reg) $skb.0, const $offset, in(reg) value,
                options(nostack),
            );
        }
    }};
}

/// Accessors for fields of the context.
macro_rules! fields {
    ($($field:ident: $type:ty $(, $setter:ident)?;)+) => {$(
        #[inline(always)]
        pub fn $field(self) -> $type {
            context!(self, $type, offset_of!(__sk_buff, $field))
        }
        $(
            #[inline(always)]
            pub fn $setter(self, value: $type) {
                context!(self, $type, offset_of!(__sk_buff, $field), value);
            }
        )?
    )+};
}

impl Skb {
    #[inline(always)]
    pub fn new(ctx: &TcContext) -> Self {
        Self(ctx.skb.skb)
    }

    /// For a global function, to which the verifier lets only the context be passed as such.
    #[inline(always)]
    pub fn from_raw(ctx: *mut __sk_buff) -> Self {
        Self(ctx)
    }

    #[inline(always)]
    pub fn raw(self) -> *mut __sk_buff {
        self.0
    }

    fields! {
        pkt_type: u32;
        vlan_present: u32;
        vlan_proto: u32;
        vlan_tci: u32;
        len: u32;
        wire_len: u32;
        gso_size: u32;
        gso_segs: u32;
        protocol: u32;
        hash: u32;
        ingress_ifindex: u32;
        tstamp_type: u8;
        priority: u32, set_priority;
        tstamp: u64, set_tstamp;
    }

    /// The slot that the attachment's stub left, wiped for the next program.
    #[inline(always)]
    pub fn take_slot(self) -> Slot {
        const OFFSET: usize = offset_of!(__sk_buff, cb) + Slot::CB_INDEX * size_of::<u32>();
        let slot = Slot(context!(self, u32, OFFSET));
        context!(self, u32, OFFSET, 0u32);
        slot
    }

    /// Leaves `mark` for the later programs of this hook, and says whether an
    /// earlier one has. Other programs may use this word too.
    #[inline(always)]
    pub fn swap_scratch(self, mark: u32) -> bool {
        const OFFSET: usize = offset_of!(__sk_buff, cb) + 3 * size_of::<u32>();
        let was_marked = context!(self, u32, OFFSET) == mark;
        context!(self, u32, OFFSET, mark);
        was_marked
    }

    #[inline(always)]
    pub fn network(self) -> Network {
        Network::of(u16::from_be(self.protocol() as u16))
    }

    /// Whether the kernel has taken off a tag of VLAN 0, and another is behind it.
    #[inline(always)]
    pub fn has_priority_tag_over_another(self) -> bool {
        matches!(u16::from_be(self.protocol() as u16), DOT1Q | DOT1AD)
            && self.vlan_present() != 0
            && self.vlan_tci() & 0xfff == 0
    }

    /// Moves up to `most` of the first bytes into the linear part.
    #[inline(always)]
    pub fn pull(self, most: u32) {
        // SAFETY: the context is valid, and no pointer into the packet exists.
        unsafe { helper::bpf_skb_pull_data(self.0, self.len().min(most)) };
    }

    /// Bytes at an offset from the network header, or `None` past the end of
    /// the packet's linear part.
    #[inline(always)]
    pub fn network_bytes<const N: usize>(self, offset: u32) -> Option<[u8; N]> {
        self.load(offset)
    }

    #[inline(always)]
    fn load<T: Copy, const N: usize>(self, offset: u32) -> Option<[T; N]> {
        let mut values = MaybeUninit::<[T; N]>::uninit();
        // SAFETY: the helper fills all the bytes, and `T` is only ever an integer.
        unsafe {
            let (to, len) = (values.as_mut_ptr().cast(), size_of::<[T; N]>() as u32);
            let status = helper::bpf_skb_load_bytes_relative(
                self.0.cast(),
                offset,
                to,
                len,
                BPF_HDR_START_NET,
            );
            (status == 0).then(|| values.assume_init())
        }
    }

    #[inline(always)]
    pub fn tcp(self) -> Option<Segment> {
        let mut segment = Segment::EMPTY;
        (weir_parse_tcp(self.0, &raw mut segment) != 0).then_some(segment)
    }

    /// Rewrites a segment's receive window, and its checksum unless the NIC is left to fill
    /// that in. Says whether it could.
    #[inline(always)]
    pub fn set_window(self, segment: &Segment, window: u16) -> bool {
        // The helpers that write count from the link's header, and a tun has none.
        let mut header = ETHERNET + segment.offset;
        if !self.has_numbers_of(segment, header) {
            header = segment.offset;
            if !self.has_numbers_of(segment, header) {
                return false;
            }
        }
        let (old, new) = (segment.window.to_be(), window.to_be());
        let (checksum, field) = (header + Segment::CHECKSUM, header + Segment::WINDOW);
        // SAFETY: the context is valid, and no pointer into the packet exists. Once the first
        // helper has made the header writable, the second cannot fail; it reads two bytes.
        unsafe {
            helper::bpf_l4_csum_replace(self.0, checksum, old.into(), new.into(), 2) == 0
                && helper::bpf_skb_store_bytes(self.0, field, (&raw const new).cast(), 2, NO_FLAGS)
                    == 0
        }
    }

    /// Whether the segment's header is at this offset from the start of the frame.
    #[inline(always)]
    fn has_numbers_of(self, segment: &Segment, header: u32) -> bool {
        let mut numbers = [0u32; 2];
        let (offset, to) = (header + Segment::SEQ, numbers.as_mut_ptr().cast());
        // SAFETY: the helper writes eight bytes.
        let status = unsafe { helper::bpf_skb_load_bytes(self.0.cast(), offset, to, 8) };
        let [seq, ack] = numbers.map(u32::from_be);
        status == 0 && seq == segment.seq.0 && ack == segment.ack.0
    }

    /// Changes the first 16 bits of an IP header, and keeps the checksums right.
    #[inline(always)]
    pub fn rewrite_ip_start(self, change: impl FnOnce(u16) -> u16) {
        const IPV4_CHECKSUM: u32 = 10;
        let Some([start]) = self.load::<u64, 1>(0) else { return };
        let old = start as u16;
        let new = change(u16::from_be(old)).to_be();
        if new == old {
            return;
        }
        let (mut behind_ethernet, from) = (0u64, (&raw const new).cast());
        // SAFETY: the context is valid, and no pointer into the packet exists. The first helper
        // writes eight bytes, and the last reads two.
        unsafe {
            helper::bpf_skb_load_bytes(
                self.0.cast(),
                ETHERNET,
                (&raw mut behind_ethernet).cast(),
                8,
            );
            // As in `set_window`.
            let header = if behind_ethernet == start { ETHERNET } else { 0 };
            if self.network() == Network::Ipv6 {
                helper::bpf_skb_store_bytes(self.0, header, from, 2, BPF_F_RECOMPUTE_CSUM.into());
            } else if helper::bpf_l3_csum_replace(
                self.0,
                header + IPV4_CHECKSUM,
                old.into(),
                new.into(),
                2,
            ) == 0
            {
                helper::bpf_skb_store_bytes(self.0, header, from, 2, NO_FLAGS);
            }
        }
    }

    /// The kernel's own figure knows a tunnel's inner headers, but before 6.19
    /// it leaves out every repeated header at ingress.
    #[inline(always)]
    pub fn size(self) -> Size {
        let len = self.len();
        if self.gso_size() == 0 {
            return Size { bytes: len, segments: 1 };
        }
        let packed = self.gso_packed();
        Size { bytes: (packed as u32).max(self.wire_len()), segments: (packed >> 32) as u32 }
    }

    /// Out of line, so that the header walk does not multiply the verifier's
    /// paths through the caller. BPF functions return one register.
    #[inline(never)]
    fn gso_packed(self) -> u64 {
        let byte = |offset| self.network_bytes::<1>(offset).map(|[byte]| byte);
        let size = match self.gso_size() {
            GSO_BY_FRAGS => Size { bytes: self.len(), segments: self.gso_segs().max(1) },
            gso_size => Size::of(self.len(), gso_size, self.network(), byte),
        };
        core::hint::black_box(u64::from(size.segments) << 32 | u64::from(size.bytes))
    }

    /// The socket's hash, the NIC's, or else one of addresses and ports. All
    /// fragments of a datagram hash alike.
    #[inline(always)]
    pub fn flow_hash(self) -> u32 {
        // SAFETY: the context is valid.
        unsafe { helper::bpf_get_hash_recalc(self.0) }
    }

    #[inline(always)]
    pub fn set_hash(self, hash: u32) {
        // SAFETY: the context is valid.
        unsafe { helper::bpf_set_hash(self.0, hash) };
    }

    /// The kernel works the hash out again if it needs one.
    #[inline(always)]
    pub fn forget_hash(self) {
        // SAFETY: the context is valid.
        unsafe { helper::bpf_set_hash_invalid(self.0) };
    }

    /// Sets ECN's congestion mark, if the sender understands it.
    #[inline(always)]
    pub fn mark_congestion(self) -> bool {
        // SAFETY: the context is valid.
        unsafe { helper::bpf_skb_ecn_set_ce(self.0) == 1 }
    }

    /// Sets the departure time, on the monotonic clock. Only on an IP packet
    /// does it survive a redirect or a veth.
    #[inline(always)]
    pub fn set_departure(self, nanos: u64) {
        // SAFETY: the context is valid.
        if unsafe { helper::bpf_skb_set_tstamp(self.0, nanos, MONOTONIC.into()) } != 0 {
            self.set_tstamp(nanos);
        }
    }

    #[inline(always)]
    pub fn departure(self) -> Option<u64> {
        Some(self.tstamp()).filter(|nanos| *nanos != 0 && self.tstamp_type() == MONOTONIC)
    }

    /// Leaves no timestamp for the pacer to wait for.
    #[inline(always)]
    pub fn clear_departure(self) {
        if self.tstamp() != 0 {
            // SAFETY: the context is valid.
            unsafe { helper::bpf_skb_set_tstamp(self.0, 0, 0) };
            self.set_tstamp(0);
        }
    }

    #[inline(always)]
    pub fn tag(self) -> Tag {
        let is_present = self.vlan_present() != 0;
        Tag {
            is_foreign: is_present && self.vlan_proto() != u32::from(DOT1Q.to_be()),
            tci: if is_present { self.vlan_tci() as u16 } else { 0 },
            is_present,
        }
    }

    #[inline(always)]
    pub fn push_tag(self, tci: u16) -> bool {
        // SAFETY: the context is valid, and no pointer into the packet exists.
        unsafe { helper::bpf_skb_vlan_push(self.raw(), DOT1Q.to_be(), tci) == 0 }
    }

    #[inline(always)]
    pub fn pop_tag(self) -> bool {
        // SAFETY: as in `push_tag`.
        unsafe { helper::bpf_skb_vlan_pop(self.raw()) == 0 }
    }

    #[inline(always)]
    pub fn is_arp(self) -> bool {
        self.protocol() == u32::from(ARP.to_be())
    }

    #[inline(always)]
    pub fn set_mac(self, offset: u32, address: MacAddr) -> bool {
        self.store(offset, &address.octets())
    }

    /// The same, at an even offset that the checksum at `checksum` covers.
    #[inline(always)]
    pub fn replace_summed_mac(self, offset: u32, checksum: u32, old: MacAddr, new: MacAddr) {
        for shift in [0, 16, 32] {
            let [old, new] = [old, new].map(|it| u64::from(u16::from_le((it.0 >> shift) as u16)));
            // SAFETY: as in `push_tag`.
            unsafe { helper::bpf_l4_csum_replace(self.0, checksum, old, new, 2) };
        }
        self.set_mac(offset, new);
    }

    #[inline(always)]
    pub fn store<const N: usize>(self, offset: u32, bytes: &[u8; N]) -> bool {
        let from = bytes.as_ptr().cast();
        // SAFETY: as in `push_tag`; the helper reads N bytes.
        unsafe { helper::bpf_skb_store_bytes(self.raw(), offset, from, N as u32, NO_FLAGS) == 0 }
    }

    #[inline(always)]
    pub fn resize(self, len: u32) -> bool {
        // SAFETY: as in `push_tag`.
        unsafe { helper::bpf_skb_change_tail(self.raw(), len, NO_FLAGS) == 0 }
    }

    /// Sends a copy out of a link. A qdisc that drops it does its own counting.
    #[inline(always)]
    pub fn send_copy(self, ifindex: u32) -> bool {
        // SAFETY: as in `push_tag`.
        unsafe { helper::bpf_clone_redirect(self.raw(), ifindex, NO_FLAGS) >= 0 }
    }

    #[inline(always)]
    pub fn is_for_another_host(self) -> bool {
        self.pkt_type() == PACKET_OTHERHOST
    }

    #[inline(always)]
    pub fn claim_for_host(self) {
        // SAFETY: the context is valid.
        unsafe { helper::bpf_skb_change_type(self.raw(), PACKET_HOST) };
    }
}

/// Says whether the packet is TCP, and has filled `out` if so.
#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn weir_parse_tcp(ctx: *mut __sk_buff, out: *mut Segment) -> u32 {
    let skb = Skb(ctx);
    // SAFETY: the verifier lets only null be passed, or memory of the type's size.
    let Some(out) = (unsafe { out.as_mut() }) else { return 0 };
    let Some(segment) = Segment::parse(skb.network(), &skb) else { return 0 };
    *out = segment;
    1
}

impl Headers for Skb {
    #[inline(always)]
    fn words<const N: usize>(&self, offset: u32) -> Option<[u32; N]> {
        self.load(offset)
    }

    #[inline(always)]
    fn byte(&self, offset: u32) -> Option<u8> {
        self.load(offset).map(|[byte]| byte)
    }
}

/// The verdict that sends the packet out of another interface.
#[inline(always)]
pub fn redirect(ifindex: u32) -> i32 {
    // SAFETY: the helper only notes the index.
    unsafe { helper::bpf_redirect(ifindex, 0) as i32 }
}

#[inline(always)]
pub fn monotonic_nanos() -> u64 {
    // SAFETY: the helper has no conditions.
    unsafe { helper::bpf_ktime_get_ns() }
}
