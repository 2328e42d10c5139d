//! What holds when the agent dies or is replaced, and when its node misbehaves.

mod absence;
mod access;
mod faults;
mod lifecycle;
mod programs;
mod proof;
mod repair;
mod storms;

use weir_tests::{prelude::*, traffic::Route};

/// The limit of every pod here, in bits a second.
const LIMIT: f64 = 1e6;

pub fn cases() -> Vec<Case> {
    [
        lifecycle::cases(),
        absence::cases(),
        proof::cases(),
        faults::cases(),
        access::cases(),
        repair::cases(),
        storms::cases(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn limited(name: &str) -> Result<Pod> {
    Ok(Pod::new(name)?.egress("1M").ingress("1M"))
}

fn add_limited(node: &Node, list: &Conflist, name: &str) -> Result<Pod> {
    let mut pod = limited(name)?;
    node.add(list, &mut pod)?;
    Ok(pod)
}

/// Traffic flows at about [`LIMIT`]. With no limit even an emulated
/// machine carries this much in a small part of the time.
fn ensure_held(route: Route<'_>) -> Result<()> {
    const BYTES: u64 = 120_000;
    let start = std::time::Instant::now();
    let flow = Tcp::lasting(secs(120)).start(route)?;
    flow.wait_for_more(BYTES)?;
    let rate = flow.received() as f64 * 8.0 / start.elapsed().as_secs_f64();
    ensure!(rate < 1.1 * LIMIT, "{rate:.0} bit/s passed a limit of {LIMIT}");
    let received = flow.stop()?.received;
    println!("{:.2} of the limit", received.mean() / LIMIT);
    ensure!(received.mean() >= least_load() * LIMIT, "far under a limit of {LIMIT}: {received:?}");
    Ok(())
}

fn wait_for_problem(node: &Node, words: &str) -> Result<()> {
    eventually(&format!("the agent reports {words:?}"), || {
        let problems = node.status()?.problems.join("\n");
        ensure!(problems.contains(words), "{problems}");
        Ok(())
    })
}

fn ensure_refused<T>(outcome: Result<T>, words: &str) -> Result<()> {
    let error = format!("{:#}", outcome.err().with_context(|| format!("no error for {words:?}"))?);
    ensure!(error.contains(words), "{words:?} is not in: {error}");
    Ok(())
}
