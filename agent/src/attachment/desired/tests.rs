use proptest::prelude::*;
use weir_api::{node_config::Mode, rate::Rate};

use super::{Place::PodEnd, Resource::GsoCap, *};
use weir_dataplane::maps::Hook::{HostIn, HostOut, PodIn, PodOut};

const EGRESS: usize = Direction::Egress as usize;
const INGRESS: usize = Direction::Ingress as usize;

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
    Observed { pacer: Pacer::FQ, mtu: 1500, has_host_end: true, ..Observed::default() }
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
    let has_ifb =
        |observed| Desired::new(&both(), &observed).unwrap().resources.contains(&Resource::Ifb);
    assert!(!has_ifb(veth()));
    assert!(has_ifb(Observed { needs_pod_queue: true, ..veth() }));
    assert!(has_ifb(Observed { has_host_end: false, ..veth() }));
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
fn another_programs_qdisc_leaves_egress_to_the_backstop() {
    let desired =
        Desired::new(&both(), &failing(Resource::Pacer(PodEnd), Reason::ForeignQdisc)).unwrap();
    let egress = desired.entry.shapers[EGRESS];
    assert_eq!((egress.bits_per_second, egress.pacer), (2_000_000, Pacer::NONE));
    assert_eq!(reasons(&desired), [(Reason::ForeignQdisc, Some(Direction::Egress))]);
    assert!(desired.unwanted().any(|it| it == GsoCap));
    assert!(desired.entry.shapers[INGRESS].is_limited());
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
fn without_an_ifb_ingress_is_policed() {
    let observed = Observed { has_host_end: false, ..failing(Resource::Ifb, Reason::ApplyFailed) };
    let desired = Desired::new(&both(), &observed).unwrap();
    assert_eq!(reasons(&desired), [(Reason::NoIngressQueue, Some(Direction::Ingress))]);
    assert!(desired.entry.shapers[INGRESS].is_limited());
    assert_eq!(hooks(&desired), [PodOut, PodIn]);
}

#[test]
fn counting_moves_into_the_pod_or_fails() {
    let blocked = failing(Resource::Hook(HostIn), Reason::ForeignFilter);
    assert_eq!(hooks(&Desired::new(&plan(None, None), &blocked).unwrap()), [PodOut, PodIn]);
    let blocked = failing(Resource::Hook(PodIn), Reason::ForeignFilter);
    assert_eq!(
        Desired::new(&plan(None, None), &blocked).unwrap_err().reason,
        Reason::ForeignFilter
    );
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
        flags: [bool; 3],
        failures in prop::collection::vec((0..Resource::ALL.len(), 0..3usize), 0..4),
    ) {
        let [ingress, egress] = limits.map(|limit| limit.map(u64::from));
        let (plan, [has_host_end, needs_pod_queue, is_add_waiting]) = (plan(ingress, egress), flags);
        let kinds = [Reason::ApplyFailed, Reason::ForeignQdisc, Reason::ForeignFilter];
        let failures = failures.iter().map(|(at, kind)| (Resource::ALL[*at], Condition::new(kinds[*kind], "no")));
        let observed = Observed { has_host_end, needs_pod_queue, is_add_waiting, failures: failures.collect(), ..veth() };
        let Ok(desired) = Desired::new(&plan, &observed) else {
            prop_assert!(!observed.failures.is_empty());
            return Ok(());
        };
        for resource in &desired.resources {
            prop_assert!(observed.failures.iter().all(|(failed, _)| failed != resource));
            prop_assert!(Desired::default().unwanted().any(|it| it == *resource));
        }
        for (direction, hook) in [(Direction::Ingress, PodIn), (Direction::Egress, PodOut)] {
            let rate = plan.enforced(direction).map_or(0, |limit| limit.rate.bits_per_second());
            let holds = desired.entry.shapers[direction as usize].bits_per_second == rate
                && (rate == 0 || desired.resources.contains(&Resource::Hook(hook)));
            prop_assert!(holds || desired.conditions.iter().any(|it| it.direction == Some(direction)));
        }
    }
}
