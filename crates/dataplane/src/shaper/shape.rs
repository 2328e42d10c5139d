//! A limit, worked out into the thresholds that the per-packet code compares
//! against.

use bytemuck::{Pod, Zeroable};

use crate::{maps::Way, time::Span, wire};

/// The standing delay that queue management allows.
pub(super) const TARGET: Span = Span::from_millis(5);

const DEFAULT_BURST: Span = Span::from_millis(10);
/// Less than this cannot make up for a late timer, and rate would be lost.
const MIN_BURST: Span = Span::from_millis(1);
/// `htb` keeps no more than a minute of credit.
const MAX_BURST: Span = Span::from_millis(60_000);
/// A drop leaves a flow enough packets for fast retransmit.
const MIN_PACKETS_TO_DROP: u32 = 6;

/// The qdisc behind a hook.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Pacer(u32);

impl Pacer {
    /// No qdisc of Weir's: the hook leaves packets as they are.
    pub const NONE: Self = Self(0);
    pub const FQ: Self = Self(1);
    pub const HTB: Self = Self(2);
}

/// One direction's limit. All zeros is no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Shape {
    pub bits_per_second: u64,
    /// The burst: how far an idle clock falls behind.
    pub credit: Span,
    /// The longest backlog that any flow may add to. Some get up to twice as much.
    pub horizon: Span,
    /// The backlog allowed where there is no queue. On egress it absorbs a GSO
    /// packet that is cut up behind the pacer, and a timer that fires late.
    pub(super) tolerance: Span,
    /// The sparse lane's budget, and one flow's.
    pub(super) sparse_credit: Span,
    pub(super) stale: Span,
    /// The longest frame that is not GSO.
    pub(super) frame_bytes: u32,
    /// The most that one flow may have queued.
    pub(super) flow_bytes: u32,
    /// The same for a flow that does not slow down.
    pub(super) unresponsive_bytes: u32,
    pub pacer: Pacer,
}

impl Shape {
    /// `bits_per_second` must be at least 1,000.
    pub fn new(
        way: Way,
        bits_per_second: u64,
        burst_bits: Option<u64>,
        mtu: u32,
        pacer: Pacer,
    ) -> Self {
        let frame_bytes = mtu + wire::ETHERNET;
        let time = |bytes: u32| Span::of_bits(u64::from(bytes) * 8, bits_per_second);
        let millis = Span::from_millis;
        // A sender in the pod waits for its queue, so that may hold a few initial
        // windows. A remote one would time out, and send them all again.
        let least_packets = if way == Way::Egress { 48 } else { 6 };
        // 50 ms, unless that is thousands of packets or too few.
        let horizon = time(4096 * frame_bytes)
            .clamp(millis(20), millis(50))
            .max(time(least_packets * frame_bytes).min(millis(2000)));
        let sparse_credit = time(2 * frame_bytes).max(millis(1)).times(super::FLOW_SHARE);
        // A remote sender's packets come whole, and can each be half the horizon.
        let quarters = if way == Way::Egress { 2 } else { 3 };
        let flow_bytes = horizon.halved(2).times(quarters).bytes_at(bits_per_second);
        Self {
            bits_per_second,
            credit: burst_bits
                .map_or(DEFAULT_BURST, |bits| Span::of_bits(bits, bits_per_second))
                .clamp(MIN_BURST, MAX_BURST),
            horizon,
            tolerance: match way {
                Way::Ingress => horizon.halved(1),
                Way::Egress => time(64 << 10) + millis(20),
            },
            sparse_credit,
            // Every CPU can add one largest packet past the horizon.
            stale: horizon.times(4) + sparse_credit + time(16 << 20),
            frame_bytes,
            flow_bytes,
            // TCP in the pod queues only a few packets, and its share of the rate is
            // its share of the queue.
            unresponsive_bytes: match way {
                Way::Egress => TARGET.halved(1).bytes_at(bits_per_second).max(4 * frame_bytes),
                Way::Ingress => {
                    TARGET.bytes_at(bits_per_second).max(MIN_PACKETS_TO_DROP * frame_bytes)
                }
            }
            .min(flow_bytes),
            pacer,
        }
    }

    /// No limit, in front of a pacer that still has packets to release.
    pub fn draining(pacer: Pacer) -> Self {
        Self { pacer, ..Self::default() }
    }

    #[inline(always)]
    pub const fn is_limited(&self) -> bool {
        self.bits_per_second != 0
    }

    #[inline(always)]
    pub fn cost(&self, bytes: u32) -> Span {
        Span::to_send(bytes, self.bits_per_second)
    }

    /// How many segments a sender may put in one packet: 0.5 ms of the rate.
    /// Neither pacer splits a packet, and a whole 64 KiB lasts half a second at
    /// 1M.
    pub fn gso_segments(&self) -> u32 {
        (Span::from_millis(1).halved(1).bytes_at(self.bits_per_second) / self.frame_bytes.max(1))
            .max(2)
    }

    #[inline(always)]
    pub(super) const fn bytes_to_drop(&self) -> u32 {
        self.frame_bytes.wrapping_mul(MIN_PACKETS_TO_DROP)
    }
}
