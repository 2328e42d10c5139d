//! The TC programs that shape and count. An attachment's stub calls each
//! with its slot; see `weir_dataplane::maps::Hook` for where they run.

use aya_ebpf::{Global, macros::classifier, programs::TcContext};
use aya_log_ebpf::debug;
use weir_dataplane::{
    Direction,
    maps::{Attachment, DropReason, Flags, Slot, Subnet, class},
    shaper::{Pacer, Packet, Release, ShaperConfig, Verdict, tag},
    time::{Instant, Ticks},
    wire::{Network, Size},
};

use crate::{
    maps,
    skb::{self, DROP, NEXT, Skb},
};

/// Stands in for the [`tag`] on a frame that is not IP, which loses its departure
/// time in a veth. It is in the flow hash, above the bits by which `fq` tells
/// flows apart. Release 0.1.0 tags every packet so.
const CHARGED_HASH: u32 = 0x9d15_2c00;
const FLOW_BITS: u32 = 0x3ff;
/// Before 6.7, `fq` sends this priority without looking at the timestamp.
const TC_PRIO_CONTROL: u32 = 7;

/// See `weir_dataplane::maps::IFB_BY_ACTION`.
#[unsafe(no_mangle)]
static IFB_BY_ACTION: Global<u32> = Global::new(0);

#[classifier]
pub fn weir_pod_out(ctx: TcContext) -> i32 {
    let Some(context) = PacketContext::new(&ctx, Direction::Egress) else { return NEXT };
    let has_host_end = context.attachment.flags.contains(Flags::HOST_IN);
    if !context.pace(has_host_end) {
        return DROP;
    }
    if !has_host_end {
        remove_tags(context.skb);
        context.count();
    }
    NEXT
}

#[classifier]
pub fn weir_host_in(ctx: TcContext) -> i32 {
    let Some(context) = PacketContext::new(&ctx, Direction::Egress) else { return NEXT };
    remove_tags(context.skb);
    if context.config().is_limited()
        && let Some(state) = maps::state(context.slot, context.direction)
    {
        context.report_release();
        if context.is_limited() && !context.config().backstop(state, context.size.bytes, now()) {
            context.count_drop(DropReason::Backstop);
            return DROP;
        }
    }
    if context.attachment.flags.contains(Flags::HOST_IN) {
        context.count();
    }
    NEXT
}

#[classifier]
pub fn weir_host_out(ctx: TcContext) -> i32 {
    let Some(context) = PacketContext::new(&ctx, Direction::Ingress) else { return NEXT };
    if !context.pace(true) {
        return DROP;
    }
    if context.config().pacer != Pacer::NONE {
        context.add_tag();
    }
    NEXT
}

#[classifier]
pub fn weir_pod_in(ctx: TcContext) -> i32 {
    let Some(context) = PacketContext::new(&ctx, Direction::Ingress) else { return NEXT };
    if context.attachment.ifb != 0 {
        // Another program may have ended the chain for the last packet.
        maps::swap_for_ifb(context.slot, false);
    }
    let is_tagged = take_hash_tag(context.skb) || context.skb.departure().is_some_and(tag::is_on);
    let verdict = if is_tagged && context.attachment.flags.contains(Flags::HOST_OUT) {
        context.report_release();
        NEXT
    } else if context.is_limited() {
        context.shape_in_pod()
    } else {
        NEXT
    };
    // What returns from the ifb skips this hook, so it is counted on the way in.
    if verdict != DROP {
        context.count();
    }
    verdict
}

#[classifier]
pub fn weir_pod_queue(ctx: TcContext) -> i32 {
    let slot = Skb::new(&ctx).take_slot();
    let ifb = maps::attachment(slot).map_or(0, |attachment| attachment.ifb);
    let is_for_ifb = maps::swap_for_ifb(slot, false) && ifb != 0;
    if IFB_BY_ACTION.load() != 0 {
        is_for_ifb.into()
    } else if is_for_ifb {
        skb::redirect(ifb)
    } else {
        NEXT
    }
}

/// Whether the hash says that the host end has charged the packet. The hash is
/// then wiped.
#[inline(always)]
fn take_hash_tag(skb: Skb) -> bool {
    let is_tagged = skb.hash() & !FLOW_BITS == CHARGED_HASH;
    if is_tagged {
        skb.forget_hash();
    }
    is_tagged
}

/// For what leaves a pod: one pod must not vouch for a packet to another.
#[inline(always)]
fn remove_tags(skb: Skb) {
    take_hash_tag(skb);
    if let Some(departure) = skb.departure()
        && tag::is_on(departure)
    {
        skb.set_departure(tag::remove(departure));
    }
}

#[inline(always)]
fn now() -> Instant {
    Instant::from_nanos(skb::monotonic_nanos())
}

/// One packet's pass through one hook.
struct PacketContext {
    skb: Skb,
    attachment: &'static Attachment,
    slot: Slot,
    direction: Direction,
    size: Size,
}

impl PacketContext {
    #[inline(always)]
    fn new(ctx: &TcContext, direction: Direction) -> Option<Self> {
        let skb = Skb::new(ctx);
        let slot = skb.take_slot();
        Some(Self { skb, attachment: maps::attachment(slot)?, slot, direction, size: skb.size() })
    }

    #[inline(always)]
    fn config(&self) -> &'static ShaperConfig {
        &self.attachment.shapers[self.direction as usize]
    }

    #[inline(always)]
    fn is_limited(&self) -> bool {
        self.config().is_limited()
            && !maps::bypassed()
            && !(self.attachment.flags.contains(Flags::UNSHAPED)
                && self.peer().is_some_and(maps::is_unshaped))
    }

    #[inline(always)]
    fn peer(&self) -> Option<Subnet> {
        let is_destination = u32::from(self.direction == Direction::Egress);
        let (ip_version, address) = match self.skb.network() {
            Network::Ipv4 => {
                let [a, b, c, d] = self.skb.network_bytes(12 + 4 * is_destination)?;
                (4, [a, b, c, d, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0])
            }
            Network::Ipv6 => (6, self.skb.network_bytes(8 + 16 * is_destination)?),
            Network::Other => return None,
        };
        Some(Subnet { slot: self.slot, ip_version, address })
    }

    /// Readies a packet for the pacer behind this hook. False means drop it.
    #[inline(always)]
    fn pace(&self, is_reported: bool) -> bool {
        if self.config().pacer == Pacer::NONE {
            return true;
        }
        if !self.is_limited() {
            self.send_now(class::QDISC);
            return true;
        }
        self.queue(is_reported)
    }

    /// Asks the shaper, and passes its verdict on to the pacer.
    #[inline(always)]
    fn queue(&self, is_reported: bool) -> bool {
        let Some(state) = maps::state(self.slot, self.direction) else { return true };
        let release = match self.config().pacer {
            Pacer::FQ => Release::OnTime,
            _ if is_reported => Release::Reported,
            _ => Release::Estimated,
        };
        let nanos = skb::monotonic_nanos();
        let now = Instant::from_nanos(nanos);
        if self.config().admit_idle(state, self.size.bytes, release, now) {
            // `fq` keeps order only among packets of one hash.
            if release == Release::OnTime {
                self.skb.flow_hash();
            }
            self.send_now(class::QDISC);
            return true;
        }
        let Some(flows) = maps::flows(self.slot, self.direction) else { return true };
        let packet = Packet { bytes: self.size.bytes, flow_hash: self.skb.flow_hash() };
        let segments = u64::from(self.size.segments);
        let mark = || {
            let marked = self.skb.mark_congestion();
            if marked {
                maps::count(self.slot, self.direction, |counters| counters.ecn_marked += segments);
            }
            marked
        };
        match self.config().decide(state, flows, packet, release, now, mark) {
            Verdict::Sparse => self.send_now(class::SPARSE),
            Verdict::Bulk(wait) => {
                self.skb.set_departure(nanos + wait.nanos());
                self.set_class(class::BULK);
                if wait > Ticks::ZERO {
                    maps::count(self.slot, self.direction, |counters| {
                        counters.throttled += segments
                    });
                }
            }
            Verdict::Drop(reason) => {
                self.count_drop(reason);
                return false;
            }
        }
        true
    }

    /// Tells the pod's end that a packet that has been paced is charged.
    #[inline(always)]
    fn add_tag(&self) {
        if self.skb.network() == Network::Other {
            return self.skb.set_hash(CHARGED_HASH | self.skb.hash() & FLOW_BITS);
        }
        let departure = match self.skb.tstamp() {
            // `fq` would put a packet with an earlier time ahead of its own flow.
            0 if self.config().pacer == Pacer::FQ => skb::monotonic_nanos(),
            0 => tag::UNTIMED,
            departure => departure,
        };
        self.skb.set_departure(tag::add(departure));
    }

    /// Holds ingress that missed the host end to the limit: in the pod's ifb,
    /// or by policing until the agent has made one.
    #[inline(always)]
    fn shape_in_pod(&self) -> i32 {
        if self.attachment.ifb != 0 {
            maps::swap_for_ifb(self.slot, true);
            return if self.queue(false) { NEXT } else { DROP };
        }
        let Some(state) = maps::state(self.slot, self.direction) else { return NEXT };
        if state.note_miss() {
            maps::wake_agent(self.slot);
        }
        if self.config().police(state, self.size.bytes, now()) {
            return NEXT;
        }
        self.count_drop(DropReason::Policed);
        DROP
    }

    #[inline(always)]
    fn send_now(&self, class: u32) {
        self.skb.clear_departure();
        self.set_class(class);
    }

    #[inline(always)]
    fn set_class(&self, class: u32) {
        if self.config().pacer == Pacer::HTB {
            self.skb.set_priority(class);
        } else if self.skb.priority() & 0xf == TC_PRIO_CONTROL {
            self.skb.set_priority(self.skb.priority() - 1);
        }
    }

    /// Tells the shaper that a bulk packet has come through `htb`.
    #[inline(always)]
    fn report_release(&self) {
        if self.config().pacer == Pacer::HTB
            && let Some(departure) = self.skb.departure()
            && departure != tag::UNTIMED
            && let Some(state) = maps::state(self.slot, self.direction)
        {
            state.report_release(Instant::from_nanos(departure), now());
        }
    }

    #[inline(always)]
    fn count(&self) {
        maps::add_volume(self.slot, self.direction, self.size);
    }

    #[inline(always)]
    fn count_drop(&self, reason: DropReason) {
        maps::count(self.slot, self.direction, |counters| {
            counters.drops[reason as usize] += u64::from(self.size.segments);
        });
        log_drop(self.slot.0, self.direction as u8, reason as u8, self.size.bytes);
    }
}

/// The level is a constant by the time that the verifier sees this, so it
/// removes the body unless debug output is on.
#[inline(never)]
fn log_drop(slot: u32, direction: u8, reason: u8, bytes: u32) {
    debug!((), "drop: slot {} way {} reason {} bytes {}", slot, direction, reason, bytes);
}
