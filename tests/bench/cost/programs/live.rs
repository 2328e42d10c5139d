//! Programs that a test run cannot take down their real path, timed by the
//! kernel's statistics. Those figures include a reading of the clock, and caches
//! as real work leaves them.

use anyhow::{Context, Result, ensure};
use aya::sys::{Stats, enable_stats};
use weir_api::bond_status::{Detection, LinkState};
use weir_dataplane::bond::TRACERS;
use weir_tests::{
    conflist::Conflist,
    lan::{Lan, Nic},
    needs::Need,
    node::Node,
    pod::Pod,
    wait::eventually,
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

/// The mean of the program's runs during `work`, in nanoseconds.
pub fn mean_during(id: u32, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let before = read_again(id)?;
    work()?;
    let after = read_again(id)?;
    let runs = after.run_count() - before.run_count();
    ensure!(runs > 0, "{} did not run", after.name_as_str().unwrap_or_default());
    Ok((after.run_time() - before.run_time()).as_nanos() as f64 / runs as f64)
}
