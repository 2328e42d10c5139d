use std::fs;

use serde_json::json;
use tempfile::TempDir;
use tokio::sync::oneshot;
use weir_api::{record::Phase, store};
use weir_net::link::IfIndex;
use weir_policy::cluster::{Cluster, PodInfo};

use super::{
    commands::ControllerHandle,
    fake::{Call, Fake, Trouble},
    *,
};
use crate::attachment::{apply::Stage, drift::Drift, search::Candidate};

type Answer = oneshot::Receiver<Result<(), Refusal>>;

/// A controller with real files, a fake kernel, and a clock that the test moves.
struct Rig {
    controller: Controller<Fake>,
    now: Instant,
    dir: TempDir,
}

fn record(name: &str) -> Record {
    serde_json::from_value(json!({
        "containerId": name, "interface": "eth0", "network": "n", "createdMicros": 1,
        "netns": {"path": format!("/run/netns/{name}"), "cookie": 1}, "phase": "ready",
        "kind": {"type": "chained"}, "pod": {"namespace": "shop", "name": name}, "podUid": name,
    }))
    .unwrap()
}

fn id(name: &str) -> AttachmentId {
    record(name).id()
}

impl Rig {
    /// With these pods in place, and nothing left to do.
    fn new(pods: &[&str]) -> Self {
        let (dir, now) = (tempfile::tempdir().unwrap(), Instant::now());
        let run_dir = RunDir(dir.path().into());
        store::create_private_dir(&run_dir.records()).unwrap();
        fs::write(dir.path().join("config.yaml"), "{}").unwrap();
        let config = ConfigFile::open(Some(dir.path().join("config.yaml")), &run_dir).unwrap();
        let (cluster, status) =
            (ClusterState::load(&run_dir, None, now), StatusStore::new().unwrap());
        for pod in pods {
            run_dir.save_record(&record(pod)).unwrap();
        }
        let controller =
            Controller::new(Fake::default(), run_dir, config, cluster, status.into(), now);
        let mut rig = Self { controller, now, dir };
        assert_eq!(rig.run_for(0).len(), pods.len());
        rig
    }

    fn send(&mut self, command: fn(AttachmentId, Reply<()>) -> Command, pod: &str) -> Answer {
        let (reply, answer) = oneshot::channel();
        self.controller.handle(command(id(pod), reply), self.now);
        answer
    }

    fn add(&mut self, pod: &str) -> Answer {
        self.controller.run_dir.save_record(&record(pod)).unwrap();
        self.send(Command::Apply, pod)
    }

    fn del(&mut self, pod: &str) -> Answer {
        self.controller
            .run_dir
            .save_record(&Record { phase: Phase::Releasing, ..record(pod) })
            .unwrap();
        self.send(Command::Release, pod)
    }

    fn set_cluster(&mut self, cluster: Cluster) {
        self.controller.handle(Command::Cluster(Arc::new(Some(cluster).into())), self.now);
    }

    fn trouble(&mut self, pod: &str, trouble: Trouble) {
        self.controller.backend.trouble.insert(id(pod), trouble);
    }

    fn step(&mut self) -> Vec<Call> {
        self.controller.step(self.now);
        self.controller.backend.calls.drain(..).collect()
    }

    fn run_for(&mut self, millis: u64) -> Vec<Call> {
        let (end, mut calls) = (self.now + Duration::from_millis(millis), Vec::new());
        while self.controller.next_due() <= end {
            self.now = self.now.max(self.controller.next_due());
            calls.extend(self.step());
        }
        self.now = end;
        calls
    }

    fn swept(&self) -> u64 {
        self.controller.status.counters.swept.get()
    }
}

#[test]
fn an_add_goes_ahead_of_dels_and_is_answered_only_when_applied() {
    let mut rig = Rig::new(&["a", "b", "c"]);
    let mut dels = ["a", "b", "c"].map(|pod| rig.del(pod));
    let mut add = rig.add("new");
    assert!(add.try_recv().is_err());
    assert_eq!(rig.step(), [Call::Apply(id("new"), Stage::Essential, None)]);
    assert_eq!(add.try_recv(), Ok(Ok(())));
    assert_eq!(rig.step(), [Call::Apply(id("new"), Stage::Remainder, None)]);

    let calls = rig.run_for(0);
    assert!(
        calls.len() == 3 && calls.iter().all(|call| matches!(call, Call::Release(_))),
        "{calls:?}"
    );
    assert!(
        dels.iter_mut().all(|del| del.try_recv() == Ok(Ok(()))),
        "DEL must not wait for a detach"
    );
    assert_eq!(rig.run_for(400), [Call::Detach; 3]);
}

#[test]
fn an_add_has_a_default_that_was_written_just_before() {
    let mut rig = Rig::new(&[]);
    fs::write(rig.dir.path().join("config.yaml"), "limits: {default: {egress: 10M}}").unwrap();
    rig.add("new");
    assert_eq!(rig.step(), [Call::Apply(id("new"), Stage::Essential, Some(10_000_000))]);
}

#[test]
fn a_del_and_an_add_of_one_attachment_keep_their_order() {
    let mut rig = Rig::new(&["a"]);
    let (mut del, mut add) = (rig.del("a"), rig.add("a"));
    assert_eq!(rig.step(), [Call::Release(id("a")), Call::Apply(id("a"), Stage::Essential, None)]);
    assert_eq!((del.try_recv(), add.try_recv()), (Ok(Ok(())), Ok(Ok(()))));

    let (mut add, mut del) = (rig.add("a"), rig.del("a"));
    assert_eq!(rig.run_for(0), [Call::Release(id("a"))]);
    assert!(add.try_recv().unwrap().is_err() && del.try_recv().unwrap().is_ok());
}

#[test]
fn a_failure_is_tried_again_soon_and_then_more_slowly() {
    let mut rig = Rig::new(&["other"]);
    rig.trouble("a", Trouble::ApplyFails);
    let mut add = rig.add("a");
    let tries: Vec<_> = [0, 99, 1, 199, 1].map(|millis| rig.run_for(millis).len()).into();
    assert_eq!(tries, [1, 0, 1, 0, 1]);
    assert_eq!(add.try_recv().unwrap().unwrap_err().message, "the kernel says no");
    let shown = rig.controller.status.attachment(id("a")).unwrap();
    assert_eq!(shown.status.conditions[0].reason, Reason::ApplyFailed);
}

#[test]
fn the_agent_is_unready_only_while_every_attachment_fails() {
    let mut rig = Rig::new(&["a", "b"]);
    let mut readiness_with = |trouble: &[(&str, Trouble)]| {
        rig.controller.backend.trouble = trouble.iter().map(|(pod, it)| (id(pod), *it)).collect();
        rig.run_for(1000);
        rig.controller.status.readiness()
    };
    assert_eq!(readiness_with(&[("a", Trouble::ApplyFails)]), Readiness::Ready);
    assert_eq!(
        readiness_with(&[("a", Trouble::ApplyFails), ("b", Trouble::Unreachable)]),
        Readiness::Failing
    );
    assert_eq!(readiness_with(&[]), Readiness::Ready);
    assert_eq!(Rig::new(&[]).controller.status.readiness(), Readiness::Ready);
}

#[test]
fn only_a_pod_that_is_proven_gone_is_swept() {
    let mut rig = Rig::new(&["hidden", "dead"]);
    rig.trouble("hidden", Trouble::Unreachable);
    rig.trouble("dead", Trouble::Gone);
    assert_eq!(
        rig.run_for(60_000),
        [Call::Release(id("dead")), Call::Unwire(id("dead")), Call::Detach]
    );
    assert_eq!(
        (rig.swept(), rig.controller.run_dir.record_ids().unwrap()),
        (1, vec![id("hidden")])
    );
}

/// The record and the namespace both go between two looks at the folder.
#[test]
fn a_pod_that_had_its_del_is_not_swept() {
    let mut rig = Rig::new(&["a"]);
    rig.controller.run_dir.remove_record(id("a")).unwrap();
    rig.trouble("a", Trouble::Gone);
    rig.controller
        .handle(Command::Drift(Drift { hooks: [id("a")].into(), ..Drift::default() }), rig.now);
    assert_eq!((rig.step(), rig.swept()), (vec![Call::Release(id("a"))], 0));
}

#[test]
fn a_record_that_vanishes_without_a_del_loosens_nothing() {
    let mut rig = Rig::new(&["a"]);
    rig.controller.run_dir.remove_record(id("a")).unwrap();
    assert!(!rig.run_for(5000).contains(&Call::Release(id("a"))));
    assert_eq!(rig.controller.status.settings().conditions[0].reason, Reason::MissingRecord);
}

fn cluster(is_terminating: bool) -> Cluster {
    let pod = PodInfo {
        uid: "a".into(),
        addresses: vec![[10, 0, 0, 7].into()],
        is_terminating,
        ..PodInfo::default()
    };
    Cluster { pods: [("shop/a".parse().unwrap(), pod)].into(), ..Cluster::default() }
}

#[test]
fn a_running_pod_is_adopted_unless_it_is_being_deleted() {
    for is_terminating in [true, false] {
        let mut rig = Rig::new(&[]);
        let Record { netns, interface: name, .. } = record("a");
        let link = Candidate {
            netns,
            name,
            index: IfIndex(2),
            addresses: Vec::new(),
            mac: None,
            is_dummy: false,
            host_end: None,
            leads_out: true,
        };
        rig.controller.backend.interface = Some(link);
        rig.set_cluster(cluster(is_terminating));
        assert_eq!(rig.run_for(30_000).is_empty(), is_terminating);
    }
}

#[test]
fn many_changes_of_the_cluster_are_one_command_and_replan_only_what_they_touch() {
    let (mut rig, (handle, commands)) = (Rig::new(&["a", "b"]), ControllerHandle::new());
    for rate in ["1M", "2M", "3M"] {
        let mut cluster = cluster(false);
        for pod in cluster.pods.values_mut() {
            pod.annotations.insert("kubernetes.io/egress-bandwidth".into(), rate.into());
        }
        handle.set_cluster(cluster);
    }
    rig.controller.handle(commands.try_recv().unwrap(), rig.now);
    assert!(commands.try_recv().is_err());
    assert_eq!(rig.run_for(0), [Call::Apply(id("a"), Stage::Full, Some(3_000_000))]);
}
