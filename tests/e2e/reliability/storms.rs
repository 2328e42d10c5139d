//! ADD and DEL beside an agent that is busy, slow or stalled.

use std::{fs, thread};

use nix::{
    sys::{
        signal::{Signal, kill},
        stat::Mode,
    },
    unistd::mkfifo,
};
use weir_api::{names::AttachmentId, protocol::Request};
use weir_tests::{harness::is_emulated, inventory::Inventory, prelude::*, sandbox};

use super::{add_limited, ensure_held, ensure_refused};

/// The plugin sees no limit in the call, and so is least willing to wait.
const NODE_DEFAULT: &str = "limits: {default: {ingress: 1M, egress: 1M}}";

pub fn cases() -> Vec<Case> {
    vec![
        case!(an_add_beside_many_dels_returns_with_its_limit).host_and_newest(),
        case!(an_add_waits_for_an_agent_that_is_slow_but_working).host_only(),
        case!(a_del_that_gave_up_does_not_undo_the_next_add).host_only(),
        case!(a_failed_request_is_logged).host_only(),
    ]
}

fn requests(node: &Node, op: &str, result: &str) -> Result<f64> {
    let metrics = node.metrics()?;
    let samples = metrics.matching("weir_agent_requests_total", &[("op", op), ("result", result)]);
    Ok(samples.iter().map(|sample| sample.value).sum())
}

/// Asked at once, with no retry.
fn ensure_enforced(node: &Node, pod: &Pod) -> Result<()> {
    let status = node.attachment(pod)?;
    ensure!(status.ingress.enforced && status.egress.enforced, "{status:?}");
    Ok(())
}

fn an_add_beside_many_dels_returns_with_its_limit() -> Result<()> {
    let (node, list) = (Node::new()?, Conflist::chained());
    node.write_config(NODE_DEFAULT)?;
    node.start_agent()?;
    let peer = node.peer()?;
    let before = Inventory::take(&node, &[])?;
    let count = if is_emulated() { 6 } else { 60 };
    let pods = (0..count).map(|number| add_limited(&node, &list, &format!("old-{number}")));
    let (mut pods, mut new) = (pods.collect::<Result<Vec<_>>>()?, Pod::new("new")?);

    thread::scope(|scope| {
        let dels: Vec<_> =
            pods.iter_mut().map(|pod| scope.spawn(|| node.del(&list, pod))).collect();
        eventually("the first DEL is through", || {
            dels.iter().find(|del| del.is_finished()).context("none is")
        })?;
        node.add(&list, &mut new)?;
        ensure_enforced(&node, &new)?;
        dels.into_iter().try_for_each(|del| anyhow::Ok(del.join().ok().context("a DEL panicked")??))
    })?;
    ensure_held(new.to(&peer))?;
    ensure_held(peer.to(&new))?;
    ensure!(requests(&node, "release", "ok")? == f64::from(count), "{}", node.agent_log());

    node.del(&list, &mut new)?;
    eventually("nothing is left", || Inventory::take(&node, &[])?.same_as(&before))
}

/// The agent reads its programs from a pipe, which stays empty for longer than the
/// plugin allows a silent agent.
fn an_add_waits_for_an_agent_that_is_slow_but_working() -> Result<()> {
    let (node, list, pipe) = (Node::new()?, Conflist::chained(), sandbox::scratch("programs"));
    mkfifo(&pipe, Mode::S_IRWXU)?;
    node.write_config(NODE_DEFAULT)?;
    node.spawn_agent(Agent::default().args(&format!("--programs {}", pipe.display())))?;
    eventually("the agent listens", || Ok(fs::metadata(node.run_dir().socket())?))?;
    let mut pod = Pod::new("web")?;
    thread::scope(|scope| {
        let add = scope.spawn(|| node.add(&list, &mut pod));
        thread::sleep(secs(4));
        let has_given_up = add.is_finished();
        fs::write(&pipe, include_bytes!("../../../dataplane-ebpf/weir.bpf.o"))?;
        ensure!(!has_given_up, "ADD returned before the programs were loaded");
        Ok(add.join().ok().context("ADD panicked")??)
    })?;
    ensure_enforced(&node, &pod)
}

fn a_del_that_gave_up_does_not_undo_the_next_add() -> Result<()> {
    let (node, list) = (Node::start()?, Conflist::routed());
    let peer = node.peer()?;
    let mut pod = add_limited(&node, &list, "web")?;
    kill(node.agent_pid()?, Signal::SIGSTOP)?;
    node.del(&list, &mut pod)?;
    node.add(&list, &mut pod)?;
    kill(node.agent_pid()?, Signal::SIGCONT)?;

    eventually("the late release is passed over", || {
        ensure!(requests(&node, "release", "abandoned")? == 1.0);
        ensure!(pod.has_pacer(Some("eth0"))?, "the pod has no pacer");
        ensure_enforced(&node, &pod)
    })?;
    ensure_held(pod.to(&peer))?;
    ensure!(requests(&node, "release", "error")? == 0.0);
    ensure!(node.agent_log().contains("gave up"), "{}", node.agent_log());
    Ok(())
}

fn a_failed_request_is_logged() -> Result<()> {
    let (node, id) = (Node::start()?, AttachmentId([7; 16]));
    ensure_refused(node.ask::<Value>(Request::Apply { id }), "there is no record")?;
    let log = node.agent_log();
    let line = log.lines().find(|line| line.contains("a request failed")).context(log.clone())?;
    ensure!(line.contains("apply") && line.contains("there is no record"), "{line}");
    Ok(())
}
