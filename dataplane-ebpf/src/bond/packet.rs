//! Reading Ethernet frames.

use core::mem::MaybeUninit;

use aya_ebpf::{bindings::xdp_md, helpers::generated as helper, programs::XdpContext};
use weir_dataplane::bond::Frame;

use crate::skb::Skb;

/// `TC_ACT_STOLEN`: the frame has served its purpose, and is no drop.
pub const CONSUMED: i32 = 4;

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
