use proptest::prelude::*;
use weir_api::{condition::Effect, node_config::Mode, rate::Rate};

use super::{
    Place::{HostEnd, PodEnd},
    *,
};
use weir_dataplane::maps::Hook::{HostIn, HostOut, IfbOut, PodIn, PodOut};

const EGRESS: usize = Direction::Egress as usize;
const INGRESS: usize = Direction::Ingress as usize;
const POD_IFB: Resource = Resource::Ifb(Direction::Ingress);
const HOST_IFB: Resource = Resource::Ifb(Direction::Egress);

fn plan(ingress: Option<u64>, egress: Option<u64>) -> Plan {
    let mut plan = Plan::default();
    plan.directions.ingress.limit = ingress.map(|bits| Rate::clamped(bits).into());
    plan.directions.egress.limit = egress.map(|bits| Rate::clamped(bits).into());
    plan
}

fn both() -> Plan {
    plan(Some(1_000_000), Some(2_000_000))
}

fn veth() -> Observed {
    Observed {
        pacer: Pacer::FQ,
        mtu: 1500,
        far_end: FarEnd::HostEnd,
        has_tcx: true,
        ..Observed::default()
    }
}

fn failing(resource: Resource, reason: Reason) -> Observed {
    Observed { failures: vec![(resource, Condition::new(reason, "no"))], ..veth() }
}

fn hooks(desired: &Desired) -> Vec<Hook> {
    let mut hooks: Vec<_> = (desired.resources.iter())
        .filter_map(|it| if let Resource::Hook(hook) = it { Some(*hook) } else { None })
        .collect();
    hooks.sort();
    hooks
}

fn reasons(desired: &Desired) -> Vec<(Reason, Option<Direction>)> {
    desired.conditions.iter().map(|it| (it.reason, it.direction)).collect()
}

#[test]
fn a_pod_with_no_limit_in_force_is_only_counted() {
    for plan in [plan(None, None), Plan { mode: Mode::Observe, ..both() }] {
        let desired = Desired::new(&plan, &veth()).unwrap();
        assert_eq!(desired.resources, [Resource::Hook(HostIn), Resource::Hook(PodIn)]);
        assert_eq!(desired.entry, Attachment { flags: Flags::HOST_IN, ..Attachment::default() });
    }
}

#[test]
fn ingress_is_queued_in_the_pod_only_where_it_misses_a_host_end() {
    let has_ifb = |observed| Desired::new(&both(), &observed).unwrap().resources.contains(&POD_IFB);
    assert!(!has_ifb(veth()));
    assert!(has_ifb(Observed { needs_pod_queue: true, ..veth() }));
    assert!(has_ifb(Observed { far_end: FarEnd::Unknown, ..veth() }));
}

#[test]
fn a_waiting_add_gets_both_limits_with_two_hooks() {
    let first = Desired::new(&both(), &Observed { is_add_waiting: true, ..veth() }).unwrap();
    assert!(first.is_partial);
    assert_eq!(hooks(&first), [PodOut, PodIn]);
    let rest = Desired::new(&both(), &Observed { entry: first.entry, ..veth() }).unwrap();
    assert!(!rest.is_partial);
    assert_eq!(hooks(&rest), [PodOut, HostIn, HostOut, PodIn]);
    assert_eq!(first.entry.shapers, rest.entry.shapers);
    assert!(!first.entry.flags.contains(Flags::HOST_IN), "the pod's end must count until then");
}

#[test]
fn another_programs_qdisc_moves_egress_to_the_host_or_else_to_a_policer() {
    let mut observed = failing(Resource::Pacer(PodEnd), Reason::ForeignQdisc);
    let on_host = Desired::new(&both(), &observed).unwrap();
    assert!(
        on_host.resources.contains(&HOST_IFB)
            && on_host.entry.flags.contains(Flags::EGRESS_AT_HOST)
    );
    assert_eq!(reasons(&on_host), [(Reason::QueueMoved, Some(Direction::Egress))]);

    observed.failures.push((HOST_IFB, Condition::new(Reason::ForeignFilter, "no")));
    for far_end in [FarEnd::HostEnd, FarEnd::ProgrammedHostEnd, FarEnd::Unknown] {
        let policed = Desired::new(&both(), &Observed { far_end, ..observed.clone() }).unwrap();
        let egress = policed.entry.shapers[EGRESS];
        assert_eq!((egress.bits_per_second, egress.pacer), (2_000_000, Pacer::NONE));
        assert_eq!(reasons(&policed), [(Reason::NoEgressQueue, Some(Direction::Egress))]);
        assert_eq!(hooks(&policed).contains(&PodOut), far_end != FarEnd::HostEnd);
    }
}

#[test]
fn another_programs_qdisc_moves_ingress_into_the_pod() {
    let desired =
        Desired::new(&both(), &failing(Resource::Pacer(HostEnd), Reason::ForeignQdisc)).unwrap();
    assert_eq!(desired.entry.flags & Flags::of(Direction::Ingress), Flags::POD_QUEUE);
    assert!(desired.entry.shapers[INGRESS].is_limited() && hooks(&desired).contains(&HostOut));
}

#[test]
fn without_tcx_a_pod_with_no_limit_gets_nothing() {
    let desired = Desired::new(&plan(None, None), &Observed { has_tcx: false, ..veth() }).unwrap();
    assert_eq!(desired, Desired::default());
    assert!(Direction::BOTH.iter().all(|it| desired.is_counted_by_link(*it)));
}

#[test]
fn without_tcx_the_pods_ingress_is_hooked_only_once_it_has_a_qdisc() {
    let with = |far_end, has_ingress_qdisc| {
        let observed = Observed { has_tcx: false, far_end, has_ingress_qdisc, ..veth() };
        hooks(&Desired::new(&plan(Some(1_000_000), None), &observed).unwrap())
    };
    assert_eq!(with(FarEnd::HostEnd, false), [HostOut]);
    assert_eq!(with(FarEnd::HostEnd, true), [HostOut, PodIn]);
    assert_eq!(with(FarEnd::Unknown, false), [IfbOut]);
    assert_eq!(with(FarEnd::Unknown, true), [PodIn]);
}

#[test]
fn an_upgrade_lets_the_former_ifb_drain() {
    let entry = Attachment { ifb: 7, ..Desired::new(&both(), &veth()).unwrap().entry };
    let desired = Desired::new(&both(), &Observed { entry, ..veth() }).unwrap();
    assert!(desired.drain_time.is_some() && desired.entry.ifb == 0);
    assert!(desired.unwanted().all(|it| it != Resource::FormerIfb));
}

#[test]
fn a_passing_error_removes_nothing_and_loosens_nothing() {
    let desired =
        Desired::new(&both(), &failing(Resource::Pacer(PodEnd), Reason::ApplyFailed)).unwrap();
    let sound = Desired::new(&both(), &veth()).unwrap();
    assert_eq!(desired.entry, sound.entry);
    assert!(desired.unwanted().eq(sound.unwanted()));
}

#[test]
fn without_an_ifb_ingress_is_queued_on_a_vms_tap_or_else_policed() {
    let mut observed =
        Observed { far_end: FarEnd::Unknown, ..failing(POD_IFB, Reason::ForeignFilter) };
    let on_tap = Desired::new(&both(), &observed).unwrap();
    assert!(on_tap.entry.flags.contains(Flags::QUEUE_ON_TAP) && on_tap.conditions.is_empty());

    observed
        .failures
        .push((Resource::Pacer(Place::Tap), Condition::new(Reason::ForeignFilter, "no")));
    let policed = Desired::new(&both(), &observed).unwrap();
    assert_eq!(reasons(&policed), [(Reason::NoIngressQueue, Some(Direction::Ingress))]);
    assert!(policed.entry.shapers[INGRESS].is_limited());
    assert_eq!(hooks(&policed), [PodOut, PodIn]);
}

#[test]
fn counting_moves_into_the_pod_or_to_the_link() {
    let programmed = Observed { far_end: FarEnd::ProgrammedHostEnd, ..veth() };
    assert_eq!(hooks(&Desired::new(&plan(None, None), &programmed).unwrap()), [PodOut, PodIn]);
    let blocked =
        Observed { has_tcx: false, ..failing(Resource::Hook(HostIn), Reason::ForeignFilter) };
    let desired = Desired::new(&plan(None, Some(1_000_000)), &blocked).unwrap();
    assert_eq!(hooks(&desired), [PodOut]);
    assert_eq!(Direction::BOTH.map(|it| desired.is_counted_by_link(it)), [true, false]);
}

#[test]
fn a_lifted_limit_keeps_its_queue_until_it_has_drained() {
    let limited = Desired::new(&both(), &veth()).unwrap();
    let draining =
        Desired::new(&plan(None, None), &Observed { entry: limited.entry, ..veth() }).unwrap();
    assert!(draining.drain_time.is_some() && !draining.entry.shapers[EGRESS].is_limited());
    assert!(draining.unwanted().all(|it| !limited.resources.contains(&it)));
    let drained = Desired::new(&plan(None, None), &Observed { entry: draining.entry, ..veth() });
    assert_eq!(drained, Desired::new(&plan(None, None), &veth()));
}

proptest! {
    #![proptest_config(crate::seeded())]

    /// Whatever fails: nothing is asked for again, everything made can be removed, and
    /// a limit is in the maps or else reported.
    #[test]
    fn no_limit_is_lost_in_silence(
        limits in any::<[Option<u32>; 2]>(),
        flags: [bool; 4],
        far_end in prop::sample::select(&[FarEnd::Unknown, FarEnd::HostEnd, FarEnd::ProgrammedHostEnd]),
        failures in prop::collection::vec((0..Resource::ALL.len(), 0..3usize), 0..8),
    ) {
        let [ingress, egress] = limits.map(|limit| limit.map(u64::from));
        let (plan, [has_tcx, has_ingress_qdisc, needs_pod_queue, is_add_waiting]) = (plan(ingress, egress), flags);
        let kinds = [Reason::ApplyFailed, Reason::ForeignQdisc, Reason::ForeignFilter];
        let failures = failures.iter().map(|(at, kind)| (Resource::ALL[*at], Condition::new(kinds[*kind], "no")));
        let (is_add_waiting, failures) = (is_add_waiting && has_tcx, failures.collect());
        let observed = Observed { far_end, has_tcx, has_ingress_qdisc, needs_pod_queue, is_add_waiting, failures, ..veth() };
        let Ok(desired) = Desired::new(&plan, &observed) else {
            prop_assert!(!observed.failures.is_empty());
            return Ok(());
        };
        for resource in &desired.resources {
            prop_assert!(observed.failures.iter().all(|(failed, _)| failed != resource));
            prop_assert!(Desired::default().unwanted().any(|it| it == *resource));
        }
        let has = |hook, flag| hooks(&desired).contains(&hook) && desired.entry.flags.contains(flag);
        let shaped = [
            has(PodIn, Flags::empty()) || has(IfbOut, Flags::IFB_OUT) || has(HostOut, Flags::HOST_OUT),
            has(PodOut, Flags::empty()) || has(HostIn, Flags::EGRESS_AT_HOST),
        ];
        for direction in Direction::BOTH {
            let rate = plan.enforced(direction).map_or(0, |limit| limit.rate.bits_per_second());
            prop_assert_eq!(desired.entry.shapers[direction as usize].bits_per_second, rate);
            let is_reported = desired.conditions.iter().any(|it| {
                it.direction == Some(direction) && it.reason.effect() == Some(Effect::NotEnforced)
            });
            prop_assert!(rate == 0 || shaped[direction as usize] || is_reported);
        }
    }
}

#[test]
fn one_hook_that_is_there_anyway_steers_if_there_is_one() {
    let steering = |egress, observed: Observed| {
        let plan = Plan { steers_windows: true, ..plan(Some(1_000_000), egress) };
        let desired = Desired::new(&plan, &observed).unwrap();
        let flag = desired.entry.flags & Flags::STEER;
        assert_eq!(desired.resources.contains(&Resource::WindowTable), !flag.is_empty());
        (flag, hooks(&desired), reasons(&desired))
    };
    let (at_host, in_pod, none) = (Flags::STEER_AT_HOST, Flags::STEER_IN_POD, Flags::empty());
    assert_eq!(steering(None, veth()), (at_host, vec![HostIn, HostOut, PodIn], vec![]));
    let waiting = Observed { is_add_waiting: true, ..veth() };
    assert_eq!(steering(Some(1000), waiting), (in_pod, vec![PodOut, PodIn], vec![]));
    let macvlan = Observed { far_end: FarEnd::Unknown, ..veth() };
    assert_eq!(steering(None, macvlan.clone()), (in_pod, vec![PodOut, PodIn], vec![]));
    let old_veth = Observed { has_tcx: false, ..veth() };
    assert_eq!(steering(None, old_veth), (at_host, vec![HostIn, HostOut], vec![]));
    let old_macvlan = Observed { has_tcx: false, ..macvlan };
    assert_eq!(steering(None, old_macvlan), (none, vec![IfbOut], vec![]));

    let (flag, _, reasons) = steering(None, failing(Resource::WindowTable, Reason::ApplyFailed));
    assert_eq!((flag, reasons), (none, vec![(Reason::NoSteering, Some(Direction::Ingress))]));
}

#[test]
fn a_pool_shapes_without_a_limit_and_only_a_budget_cuts_packets() {
    let pooled = |link, budget| {
        let mut pooling = Pooling { link: Some(PoolName::Node), ..Pooling::default() };
        pooling.capacities.egress = [link, budget].map(Rate::new);
        Desired::new(&plan(None, None), &Observed { pooling, ..veth() }).unwrap()
    };
    let on_link = pooled(50_000_000, 0);
    assert_eq!(on_link.entry.flags, Flags::HOST_IN | Flags::EGRESS_LINK | Flags::EGRESS_POOLS_ONLY);
    assert!(
        on_link.resources.contains(&Resource::Pacer(PodEnd)) && on_link.gso_segments() > 65_535
    );
    assert!(!on_link.resources.contains(&Resource::Pacer(HostEnd)));
    assert_eq!(pooled(50_000_000, 10_000_000).gso_segments(), 2);

    let left =
        Desired::new(&plan(None, None), &Observed { entry: on_link.entry, ..veth() }).unwrap();
    assert!(left.drain_time.is_some() && left.entry.flags == Flags::HOST_IN);
}
