//! Failing over inside the driver's own report of a lost carrier.
//!
//! The programs run as the function returns, so an agent that they wake reads
//! the link's new state and not its old one.

use aya_ebpf::{helpers::bpf_probe_read_kernel, macros::fexit, programs::FExitContext};
use weir_dataplane::bond::{Bond, Device, MemberIndex};

use super::maps;
use crate::skb::monotonic_nanos;

/// Only the agent and other members' drivers compete for the word.
const ATTEMPTS: usize = 4;

#[fexit(function = "netif_carrier_off")]
pub fn weir_link_lost(ctx: FExitContext) -> i32 {
    report(&ctx, false);
    0
}

#[fexit(function = "netif_carrier_on")]
pub fn weir_link_found(ctx: FExitContext) -> i32 {
    report(&ctx, true);
    0
}

#[inline(always)]
fn report(ctx: &FExitContext, has_carrier: bool) -> Option<()> {
    let member = maps::device(device(ctx.arg(0))?)?;
    let bond = maps::bond(member.bond())?;
    for _ in 0..ATTEMPTS {
        if try_commit(bond, member.member_index(), has_carrier) {
            break;
        }
    }
    maps::wake_agent(member);
    Some(())
}

/// Out of line, and with an answer that the verifier cannot foresee, so that
/// the attempts do not multiply its paths.
#[inline(never)]
fn try_commit(bond: &Bond, member_index: MemberIndex, has_carrier: bool) -> bool {
    let (old, new) = bond.on_carrier(member_index, has_carrier);
    core::hint::black_box(bond.commit(old, new, monotonic_nanos()))
}

/// `device` is a `struct net_device`.
#[inline(always)]
fn device(device: *const u8) -> Option<Device> {
    let offsets = maps::offsets()?;
    let field = |base: *const u8, offset: u16| base.wrapping_add(offset.into());
    // SAFETY: the helper checks each address, and any bytes are a number.
    unsafe {
        let ifindex: u32 =
            bpf_probe_read_kernel(field(device, offsets.device_ifindex).cast()).ok()?;
        let net: *const u8 =
            bpf_probe_read_kernel(field(device, offsets.device_net).cast()).ok()?;
        let netns_cookie = bpf_probe_read_kernel(field(net, offsets.net_cookie).cast()).ok()?;
        Some(Device { netns_cookie, ifindex: ifindex.into() })
    }
}
