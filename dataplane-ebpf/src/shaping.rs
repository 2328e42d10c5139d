//! The TC programs that shape and count. An attachment's stub calls each
//! with its slot; see `weir_dataplane::maps::Hook` for where they run.

use aya_ebpf::{Global, macros::classifier, programs::TcContext};
use weir_dataplane::{
    Direction,
    maps::{Attachment, DropReason, Flags, Slot, class},
    shaper::{Pacer, Release, ShaperConfig, tag},
    time::Instant,
    wire::{Network, Size},
};

use crate::{
    bond, controls, maps, peers,
    queueing::{self, Job, Outcome, Scope, Shaper},
    sharing::{self, Seen, locality},
    skb::{self, DROP, NEXT, Skb},
    steering,
};

/// Stands in for the [`tag`] on a frame that is not IP, which loses its departure
/// time in a veth. It is in the flow hash, above the bits by which `fq` tells
/// flows apart. Release 0.1.0 tags every packet so.
const CHARGED_HASH: u32 = 0x9d15_2c00;
const FLOW_BITS: u32 = 0x3ff;
/// Before 6.7, `fq` sends this priority without looking at the timestamp.
const TC_PRIO_CONTROL: u32 = 7;

/// `fq` drops a packet that is due later than this.
const PAST_FQ_HORIZON_NANOS: u64 = 3_600_000_000_000;

/// See `weir_dataplane::maps::IFB_BY_ACTION`.
#[unsafe(no_mangle)]
static IFB_BY_ACTION: Global<u32> = Global::new(0);

#[classifier]
pub fn weir_pod_out(ctx: TcContext) -> i32 {
    let Some(context) = PacketContext::new(&ctx, Direction::Egress) else { return NEXT };
    if context.has(Flags::EGRESS_AT_HOST) {
        return NEXT;
    }
    let has_host_in = context.has(Flags::HOST_IN);
    if !has_host_in && !context.control(Flags::EGRESS_CONTROLS) {
        return DROP;
    }
    let passes = match context.config().pacer {
        Pacer::NONE => context.police(context.scope(), DropReason::Policed),
        _ => context.pace(has_host_in),
    };
    if !passes {
        return context.refuse_to_sender();
    }
    if context.has(Flags::STEER_IN_POD) {
        context.steer();
    }
    if !has_host_in {
        remove_tags(context.skb);
        context.count();
    }
    NEXT
}

#[classifier]
pub fn weir_host_in(ctx: TcContext) -> i32 {
    let Some(context) = PacketContext::new(&ctx, Direction::Egress) else { return NEXT };
    if context.has(Flags::HOST_IN) && !context.control(Flags::EGRESS_CONTROLS) {
        return DROP;
    }
    if context.config().is_limited() && !context.hold_egress_at_host() {
        return DROP;
    }
    remove_tags(context.skb);
    if context.has(Flags::STEER_AT_HOST) {
        context.steer();
    }
    if context.has(Flags::HOST_IN) {
        context.count();
    }
    NEXT
}

#[classifier]
pub fn weir_host_out(ctx: TcContext) -> i32 {
    let Some(context) = PacketContext::new(&ctx, Direction::Ingress) else { return NEXT };
    if bond::is_tick(context.skb) {
        return NEXT;
    }
    if !context.control(Flags::INGRESS_CONTROLS_AT_HOST) {
        return DROP;
    }
    if context.has(Flags::LINK) {
        locality::learn(context.skb, context.slot);
    }
    if context.config().is_limited() && !context.has(Flags::HOST_OUT) {
        let is_limited = context.scope().has(Scope::LIMIT);
        return if !is_limited || context.police_ahead_of_queue() { NEXT } else { DROP };
    }
    if context.config().pacer == Pacer::NONE {
        return NEXT;
    }
    let has_pod_in = !context.has(Flags::NO_POD_IN);
    if !context.pace(has_pod_in) {
        return DROP;
    }
    if has_pod_in {
        context.add_tag();
    } else {
        context.count();
    }
    NEXT
}

#[classifier]
pub fn weir_pod_in(ctx: TcContext) -> i32 {
    let Some(context) = PacketContext::new(&ctx, Direction::Ingress) else { return NEXT };
    // The hook is about to be removed.
    if context.has(Flags::IFB_OUT | Flags::NO_POD_IN) {
        return NEXT;
    }
    let queue = if context.attachment.ifb != 0 {
        // Another program may have ended the chain for the last packet.
        maps::swap_for_ifb(context.slot, false);
        Queue::Own
    } else if context.has(Flags::QUEUE_ON_TAP) {
        Queue::Side
    } else {
        Queue::Selective
    };
    PacketContext { queue, ..context }.take_ingress()
}

#[classifier]
pub fn weir_ifb_out(ctx: TcContext) -> i32 {
    let Some(context) = PacketContext::new(&ctx, Direction::Ingress) else { return NEXT };
    let context = PacketContext { queue: Queue::Side, ..context };
    if !context.has(Flags::IFB_OUT) {
        // The hook is about to be used or removed, or release 0.1.0 is back.
        context.skb.clear_departure();
        context.skb.set_priority(class::SIDE_QDISC | class::DIRECT);
        return NEXT;
    }
    context.take_ingress()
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

/// Whether the hash says that the host end has charged the packet.
#[inline(always)]
fn has_hash_tag(skb: Skb) -> bool {
    skb.hash() & !FLOW_BITS == CHARGED_HASH
}

/// The same, and such a hash is then wiped.
#[inline(always)]
fn take_hash_tag(skb: Skb) -> bool {
    let is_tagged = has_hash_tag(skb);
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

/// Where the pacer behind a hook is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Queue {
    /// On the hook's own link.
    Own,
    /// On an ifb or a tap that every packet passes.
    Side,
    /// On an ifb that gets only the packets whose priority names it.
    Selective,
}

/// One packet's pass through one hook.
#[derive(Clone, Copy)]
struct PacketContext {
    skb: Skb,
    attachment: &'static Attachment,
    slot: Slot,
    direction: Direction,
    size: Size,
    queue: Queue,
}

impl PacketContext {
    #[inline(always)]
    fn new(ctx: &TcContext, direction: Direction) -> Option<Self> {
        let skb = Skb::new(ctx);
        let slot = skb.take_slot();
        let attachment = maps::attachment(slot)?;
        Some(Self { skb, attachment, slot, direction, size: skb.size(), queue: Queue::Own })
    }

    /// Whether the attachment has any of `flags`.
    #[inline(always)]
    fn has(&self, flags: Flags) -> bool {
        self.attachment.flags.intersects(flags)
    }

    #[inline(always)]
    fn config(&self) -> &'static ShaperConfig {
        &self.attachment.shapers[self.direction as usize]
    }

    /// Applies the controls if `flag` says that this hook does. False means drop it.
    #[inline(always)]
    fn control(&self, flag: Flags) -> bool {
        !self.has(flag) || controls::apply(self.skb, self.slot, self.direction, self.size.segments)
    }

    /// The clocks that the packet pays.
    #[inline(always)]
    fn scope(&self) -> Scope {
        if self.has(Flags::pools(self.direction)) {
            sharing::scope(self.skb, self.slot, self.direction, self.direction)
        } else if self.config().is_limited() && !self.is_exempt() {
            Scope::LIMIT
        } else {
            Scope::NONE
        }
    }

    /// Whether no limit applies to the packet's peer.
    #[inline(always)]
    fn is_exempt(&self) -> bool {
        maps::bypassed()
            || self.has(Flags::UNSHAPED) && peers::is_unshaped(self.skb, self.slot, self.direction)
    }

    /// For a packet that the pod sends.
    #[inline(always)]
    fn steer(&self) {
        let mut clock = Scope::NONE;
        if self.has(Flags::pools(Direction::Ingress)) {
            let scope = sharing::scope(self.skb, self.slot, Direction::Ingress, self.direction);
            let mut job = Job::new(self.slot, Direction::Ingress, self.size, scope);
            clock = sharing::prepare(&mut job, Seen::Elsewhere);
        } else if self.attachment.shapers[Direction::Ingress as usize].is_limited()
            && !self.is_exempt()
        {
            clock = Scope::LIMIT;
        }
        if clock != Scope::NONE
            && let Some(shaper) = sharing::shaper(self.slot, Direction::Ingress, clock)
        {
            return steering::steer(self.skb, self.slot, shaper);
        }
        steering::leave_alone(self.skb, self.slot);
    }

    /// Readies a packet for the pacer behind this hook. False means drop it.
    #[inline(always)]
    fn pace(&self, is_reported: bool) -> bool {
        let scope = self.scope();
        if scope == Scope::NONE {
            self.send_now(class::DIRECT);
            return true;
        }
        self.queue(scope, is_reported)
    }

    /// Asks the shapers, and passes their verdict on to the pacer.
    #[inline(always)]
    fn queue(&self, scope: Scope, is_reported: bool) -> bool {
        let mut job = Job::new(self.slot, self.direction, self.size, scope);
        job.release = match self.config().pacer {
            Pacer::FQ => Release::OnTime,
            _ if is_reported => Release::Reported,
            _ => Release::Estimated,
        };
        let (outcome, class) = if scope.has_pool() {
            // With no agent to set their rates, the shares' classes are of no use. The limit's is.
            let is_stale = job.release != Release::OnTime && sharing::is_htb_stale(job.nanos);
            let outcome = self.share(
                &mut job,
                is_reported,
                #[inline(always)]
                |slowest, shaper, job| {
                    if is_stale && slowest != Scope::LIMIT {
                        return queueing::police(shaper, job, DropReason::Policed);
                    }
                    queueing::decide(self.skb, shaper, job, self.direction)
                },
            );
            let has_limit = !self.has(Flags::pools_only(self.direction));
            (outcome, if is_stale { class::BULK } else { job.scope.class(has_limit) })
        } else {
            let Some(state) = maps::state(self.slot, self.direction) else { return true };
            let shaper = Shaper { config: self.config(), state };
            (queueing::decide(self.skb, shaper, &job, self.direction), class::BULK)
        };
        match outcome {
            Outcome::DROPPED => return false,
            Outcome::DIRECT => {
                // `fq` keeps order only among packets of one hash.
                if job.release == Release::OnTime {
                    self.skb.flow_hash();
                }
                self.send_now(class::DIRECT);
            }
            Outcome::SPARSE if class == class::EXEMPT => self.send_now(class::DIRECT),
            Outcome::SPARSE => self.send_now(class::SPARSE),
            bulk => {
                self.skb.set_departure(job.nanos + bulk.wait_nanos());
                self.set_class(class);
            }
        }
        true
    }

    /// Has the slowest of the job's clocks `decide`, and charges the others. `is_reported` says
    /// whether `host_in` comes behind the queue.
    #[inline(always)]
    fn share(
        &self,
        job: &mut Job,
        is_reported: bool,
        decide: impl FnOnce(Scope, Shaper, &Job) -> Outcome,
    ) -> Outcome {
        let seen = match self.direction {
            Direction::Ingress => Seen::OnArrival,
            Direction::Egress if is_reported => Seen::Elsewhere,
            Direction::Egress => Seen::IfPassed,
        };
        let slowest = sharing::prepare(job, seen);
        if slowest == Scope::NONE {
            return Outcome::DIRECT;
        }
        let Some(shaper) = sharing::shaper(self.slot, self.direction, slowest) else {
            return Outcome::DIRECT;
        };
        let outcome = decide(slowest, shaper, job);
        sharing::settle(job, slowest, outcome, seen);
        outcome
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

    /// The verdict on a packet that the pod may not send. A qdisc tells the sender that a
    /// packet has left even if its filter drops it, so TCP would count that as lost. `fq`'s own
    /// drop makes TCP slow down and send the packet later.
    #[inline(always)]
    fn refuse_to_sender(&self) -> i32 {
        if self.has(Flags::POD_OUT_ON_PACER) && self.config().pacer == Pacer::FQ {
            self.skb.set_departure(skb::monotonic_nanos() + PAST_FQ_HORIZON_NANOS);
            return NEXT;
        }
        DROP
    }

    /// False means drop it.
    #[inline(always)]
    fn hold_egress_at_host(&self) -> bool {
        let scope = self.scope();
        if scope == Scope::NONE {
            return true;
        }
        if self.has(Flags::EGRESS_AT_HOST) {
            return match self.config().pacer {
                Pacer::NONE => self.police(scope, DropReason::Policed),
                _ => Self { queue: Queue::Selective, ..*self }.queue(scope, false),
            };
        }
        if self.has(Flags::HOST_IN) {
            self.report_release(|| scope);
            if scope.has_pool() && !sharing::pass_host_end(self.slot, scope, self.size.bytes) {
                return self.police(scope, DropReason::Backstop);
            }
        }
        let state = maps::state(self.slot, self.direction).filter(|_| scope.has(Scope::LIMIT));
        let Some(state) = state else { return true };
        self.passes(self.config().backstop(state, self.size.bytes, now()), DropReason::Backstop)
    }

    /// Counts ingress in the pod, and holds to the limit what the host end has not.
    #[inline(always)]
    fn take_ingress(&self) -> i32 {
        let is_in_hash = match self.has(Flags::MOVING_POD_IN) {
            true => has_hash_tag(self.skb),
            false => take_hash_tag(self.skb),
        };
        let is_tagged = is_in_hash || self.skb.departure().is_some_and(tag::is_on);
        let is_charged = is_tagged && self.has(Flags::HOST_OUT);
        if is_charged {
            self.report_release(|| self.scope());
        }
        if !self.control(Flags::INGRESS_CONTROLS_IN_POD) {
            return DROP;
        }
        let scope = if is_charged { Scope::NONE } else { self.scope() };
        if scope != Scope::NONE {
            if !self.shape_in_pod(scope) {
                return DROP;
            }
        } else if self.queue == Queue::Side {
            self.send_now(class::DIRECT);
        }
        // What returns from an ifb skips every hook, so it is counted on the way in.
        if !self.has(Flags::LINK_COUNTS_INGRESS) {
            self.count();
        }
        NEXT
    }

    /// Holds ingress that missed the host end to the limit: in the pod's queue,
    /// or by policing while there is none. False means drop it.
    #[inline(always)]
    fn shape_in_pod(&self, scope: Scope) -> bool {
        let Some(state) = maps::state(self.slot, self.direction) else { return true };
        let is_time_to_ask = self.has(Flags::HOST_OUT) && state.note_miss();
        if self.attachment.ifb != 0 {
            maps::swap_for_ifb(self.slot, true);
        } else if !self.has(Flags::POD_QUEUE) {
            if is_time_to_ask {
                maps::wake_agent(self.slot);
            }
            return self.police(scope, DropReason::Policed);
        }
        self.queue(scope, false)
    }

    #[inline(always)]
    fn police(&self, scope: Scope, reason: DropReason) -> bool {
        if scope == Scope::NONE {
            return true;
        }
        let mut job = Job::new(self.slot, self.direction, self.size, scope);
        self.share(&mut job, false, |_, shaper, job| queueing::police(shaper, job, reason))
            != Outcome::DROPPED
    }

    #[inline(always)]
    fn police_ahead_of_queue(&self) -> bool {
        let Some(state) = maps::state(self.slot, self.direction) else { return true };
        let fits = self.config().police_ahead_of_queue(state, self.size.bytes, now());
        self.passes(fits, DropReason::Backstop)
    }

    /// Returns `fits`, and counts a drop if it is false.
    #[inline(always)]
    fn passes(&self, fits: bool, reason: DropReason) -> bool {
        if !fits {
            maps::count_drop(self.slot, self.direction, reason, self.size);
        }
        fits
    }

    #[inline(always)]
    fn send_now(&self, class: u32) {
        self.skb.clear_departure();
        self.set_class(class);
    }

    #[inline(always)]
    fn set_class(&self, class: u32) {
        let qdisc = if self.queue == Queue::Own { class::QDISC } else { class::SIDE_QDISC };
        if self.config().pacer == Pacer::HTB {
            self.skb.set_priority(qdisc | class);
        } else if self.queue == Queue::Selective {
            self.skb.set_priority(qdisc);
        } else if self.skb.priority() & 0xf == TC_PRIO_CONTROL {
            self.skb.set_priority(self.skb.priority() - 1);
        }
    }

    /// Tells the shapers that a bulk packet has come through `htb`.
    #[inline(always)]
    fn report_release(&self, scope: impl FnOnce() -> Scope) {
        if self.config().pacer == Pacer::HTB
            && let Some(departure) = self.skb.departure()
            && departure != tag::UNTIMED
            && let Some(state) = maps::state(self.slot, self.direction)
        {
            state.report_release(Instant::from_nanos(departure), now());
            if self.has(Flags::pools(self.direction)) {
                sharing::report_release(self.slot, self.direction, scope(), departure);
            }
        }
    }

    #[inline(always)]
    fn count(&self) {
        maps::add_volume(self.slot, self.direction, self.size);
        if self.has(Flags::UNSHAPED | Flags::PEER_GROUPS) {
            peers::count(
                self.skb,
                self.slot,
                self.direction,
                self.size.bytes,
                self.attachment.flags,
            );
        }
    }
}
