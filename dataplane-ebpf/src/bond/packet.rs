//! Reading and changing Ethernet frames.

use core::mem::MaybeUninit;

use aya_ebpf::{bindings::xdp_md, helpers::generated as helper, programs::XdpContext};
use weir_dataplane::bond::{Address, Frame};

use crate::skb::Skb;

/// `TC_ACT_STOLEN`: the frame has served its purpose, and is no drop.
pub const CONSUMED: i32 = 4;

const DOT1Q: u16 = 0x8100;
const PACKET_HOST: u32 = 0;
const PACKET_OTHERHOST: u32 = 3;
/// `BPF_F_RECOMPUTE_CSUM` is not wanted: no checksum covers this header.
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

impl Frame for Skb {
    #[inline(always)]
    fn bytes<const N: usize>(self, offset: u32) -> Option<[u8; N]> {
        let mut bytes = MaybeUninit::<[u8; N]>::uninit();
        // SAFETY: the helper fills all N bytes, with zeros if it fails.
        unsafe {
            let to = bytes.as_mut_ptr().cast();
            let status = helper::bpf_skb_load_bytes(self.raw().cast(), offset, to, N as u32);
            (status == 0).then(|| bytes.assume_init())
        }
    }
}

impl Skb {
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
    pub fn set_source(self, address: Address) -> bool {
        let octets = address.octets();
        let from = octets.as_ptr().cast();
        // SAFETY: as in `push_tag`; the helper reads six bytes.
        unsafe { helper::bpf_skb_store_bytes(self.raw(), 6, from, 6, NO_FLAGS) == 0 }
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

#[derive(Clone, Copy)]
pub struct Xdp(*mut xdp_md);

impl Xdp {
    #[inline(always)]
    pub fn new(ctx: &XdpContext) -> Self {
        Self(ctx.ctx)
    }
}

impl Frame for Xdp {
    #[inline(always)]
    fn bytes<const N: usize>(self, offset: u32) -> Option<[u8; N]> {
        let mut bytes = MaybeUninit::<[u8; N]>::uninit();
        // SAFETY: the helper fills all N bytes if it succeeds.
        unsafe {
            let status =
                helper::bpf_xdp_load_bytes(self.0, offset, bytes.as_mut_ptr().cast(), N as u32);
            (status == 0).then(|| bytes.assume_init())
        }
    }
}
