//! Reading Ethernet frames.

use core::mem::MaybeUninit;

use aya_ebpf::{bindings::xdp_md, helpers::generated as helper, programs::XdpContext};
use bytemuck::Pod;
use weir_dataplane::bond::Frame;

use crate::skb::Skb;

/// `TC_ACT_STOLEN`: the frame has served its purpose, and is no drop. tcx has no such verdict and
/// hands the frame on, so this is only for one that does no harm there.
pub const CONSUMED: i32 = 4;

impl Frame for Skb {
    #[inline(always)]
    fn read<T: Pod>(self, offset: u32) -> Option<T> {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: the helper fills all its bytes, with zeros if it fails, and any are a `T`.
        unsafe {
            let (to, len) = (value.as_mut_ptr().cast(), size_of::<T>() as u32);
            let status = helper::bpf_skb_load_bytes(self.raw().cast(), offset, to, len);
            (status == 0).then(|| value.assume_init())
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
    fn read<T: Pod>(self, offset: u32) -> Option<T> {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: the helper fills all its bytes if it succeeds, and any are a `T`.
        unsafe {
            let (to, len) = (value.as_mut_ptr().cast(), size_of::<T>() as u32);
            (helper::bpf_xdp_load_bytes(self.0, offset, to, len) == 0).then(|| value.assume_init())
        }
    }
}
