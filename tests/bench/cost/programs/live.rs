//! Programs that a test run cannot take down their real path, timed by the
//! kernel's statistics. Those figures include a reading of the clock, and caches
//! as real work leaves them.

use anyhow::{Context, Result, ensure};
use aya::sys::{Stats, enable_stats};
use weir_api::{
    annotations,
    bond_status::{Detection, LinkState},
};
use weir_dataplane::{bond::TRACERS, maps::Hook};
use weir_tests::{
    conflist::Conflist,
    lan::{Lan, Nic},
    needs::Need,
    node::Node,
    pod::Pod,
    traffic::Tcp,
    wait::{eventually, millis},
};

use super::{
    Method, ROUNDS, Timing, bonds,
    loaded::{Loaded, read_again},
};

/// Each round cuts the active link, and mends it. The links are taps, whose far
/// ends notice nothing, so every call that is timed is about a member.
pub fn tracers(node: &Node, lan: &Lan) -> Result<Vec<Timing>> {
    if let Err(why) = Need::Fentry.probe() {
        println!("Skipped the tracing programs: {why}");
        return Ok(Vec::new());
    }
    let cables = lan.cables(node, Nic::Tap)?;
    let (list, mut pod) = (Conflist::bonded(&cables), Pod::new("traced")?);
    bonds::add(node, &list, &mut pod, &cables)?;
    eventually("the agent traces", || {
        node.bond(&pod)?.detection.contains(&Detection::Tracing).then_some(()).context("not yet")
    })?;
    let programs = Loaded::find(node)?.programs;
    let [lost, found] = TRACERS.map(|(name, _)| name);
    let id = |name| {
        let program = programs.iter().rfind(|it| it.name_as_str() == Some(name));
        anyhow::Ok(program.with_context(|| format!("{name} is not loaded"))?.id())
    };

    let stats = enable_stats(Stats::RunTime)?;
    let (mut cuts, mut mends) = (Vec::new(), Vec::new());
    for round in 0..ROUNDS {
        let (active, standby) = (&cables[round % 2], &cables[1 - round % 2]);
        cuts.push(mean_during(id(lost)?, || active.cut())?);
        node.wait_until_active(&pod, standby)?;
        mends.push(mean_during(id(found)?, || active.mend())?);
        node.wait_for_link(&pod, active, LinkState::Up)?;
    }
    drop(stats);
    node.del(&list, &mut pod)?;
    Ok(vec![
        Timing { program: lost, case: "a failover", method: Method::Live, nanos: cuts },
        Timing { program: found, case: "a link returns", method: Method::Live, nanos: mends },
    ])
}

/// What `host_in` takes for the ACKs of a download at the limit, without steering and with it.
/// Two pods take turns.
pub fn acks(node: &Node) -> Result<Option<[Timing; 2]>> {
    if let Err(why) = Need::Tcx.probe() {
        println!("Skipped the ACKs, since a pod that is not steered has no hook for them: {why}");
        return Ok(None);
    }
    let (list, peer, program) = (Conflist::chained(), node.peer()?, Hook::HostIn.program());
    let add = |case, steers| {
        let mut pod =
            Pod::numbered()?.ingress("100M").annotation(annotations::STEER_WINDOWS, steers);
        let stubs = Loaded::stubs_of(node, || {
            node.add(&list, &mut pod)?;
            // Some hooks follow the ADD.
            Tcp::lasting(millis(300)).run(peer.to(&pod)).map(drop)
        })?;
        let timing = Timing { program, case, method: Method::Live, nanos: Vec::new() };
        anyhow::Ok((pod, stubs.nth(program, 0)?.info.id(), timing))
    };
    let mut pods = [add("an ACK", "false")?, add("an ACK, steered", "true")?];
    let stats = enable_stats(Stats::RunTime)?;
    for _ in 0..ROUNDS {
        for (pod, stub, timing) in &mut pods {
            let download = || Tcp::lasting(millis(300)).flows(4).run(peer.to(pod)).map(drop);
            timing.nanos.push(mean_during(*stub, download)?);
        }
    }
    drop(stats);
    ensure!(
        node.attachment(&pods[1].0)?.ingress.traffic.steered_packets > 0,
        "nothing was steered"
    );
    for (pod, ..) in &mut pods {
        node.del(&list, pod)?;
    }
    Ok(Some(pods.map(|(.., timing)| timing)))
}

/// The mean of the program's runs during `work`, in nanoseconds.
fn mean_during(id: u32, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let before = read_again(id)?;
    work()?;
    let after = read_again(id)?;
    let runs = after.run_count() - before.run_count();
    ensure!(runs > 0, "{} did not run", after.name_as_str().unwrap_or_default());
    Ok((after.run_time() - before.run_time()).as_nanos() as f64 / runs as f64)
}
