//! Plain earliest departure time, as a baseline: one clock for the pod, no
//! burst, and a tail drop two seconds out. Cilium shapes by the same rule.

use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result};
use aya::maps::{Array, IterableMap, MapData};
use weir_api::rate::Rate;

use super::{Attr, BPF_PROG_TYPE_SCHED_CLS, EXIT, instruction, load, pin, set};

const HORIZON_NANOS: i32 = 2_000_000_000;
const KTIME_GET_NS: i32 = 5;
const TC_ACT_OK: i32 = 0;
const TC_ACT_SHOT: i32 = 2;
/// Offsets in `struct __sk_buff`.
const TSTAMP: i16 = 152;
const WIRE_LEN: i16 = 160;

/// Pins at `path` a TC egress program that stamps packets for `fq`.
pub fn pin_at(path: &str, rate: Rate) -> Result<()> {
    let clock = Array::<MapData, u64>::create(1, 0)?;
    let bytes_per_second = rate.bits_per_second() / 8;
    let code = [
        // r6 = skb, r0 = now, r7 = &clock
        instruction(0xbf, 6, 1, 0, 0),
        instruction(0x85, 0, 0, 0, KTIME_GET_NS),
        instruction(0x18, 7, 2, 0, clock.map().fd().as_fd().as_raw_fd()),
        0,
        // r2 = max(skb->tstamp, now)
        instruction(0x79, 2, 6, TSTAMP, 0),
        instruction(0x3d, 2, 0, 1, 0),
        instruction(0xbf, 2, 0, 0, 0),
        // r3 = clock + skb->wire_len / rate
        instruction(0x61, 3, 6, WIRE_LEN, 0),
        instruction(0x27, 3, 0, 0, 1_000_000_000),
        instruction(0x18, 4, 0, 0, bytes_per_second as i32),
        instruction(0, 0, 0, 0, (bytes_per_second >> 32) as i32),
        instruction(0x3f, 3, 4, 0, 0),
        instruction(0x79, 4, 7, 0, 0),
        instruction(0x0f, 3, 4, 0, 0),
        // if r3 <= r2, clock = r2 and the packet goes as it is
        instruction(0x2d, 3, 2, 3, 0),
        instruction(0x7b, 7, 2, 0, 0),
        set(0, TC_ACT_OK),
        EXIT,
        // if r3 - now >= the horizon, drop it
        instruction(0xbf, 4, 3, 0, 0),
        instruction(0x1f, 4, 0, 0, 0),
        set(0, TC_ACT_SHOT),
        instruction(0x35, 4, 0, 3, HORIZON_NANOS),
        // clock = skb->tstamp = r3
        instruction(0x7b, 7, 3, 0, 0),
        instruction(0x7b, 6, 3, TSTAMP, 0),
        set(0, TC_ACT_OK),
        EXIT,
    ];
    let program =
        load(BPF_PROG_TYPE_SCHED_CLS, &code, Attr::default()).context("load the EDT program")?;
    pin(&program, path)
}
