//! The package's unit, under a real systemd.

use std::fs;

use weir_tests::{agent::ADDRESS, http, prelude::*, systemd::Systemd};

use crate::{packages::deb_to_install, shaping::ensure_held};

const UNIT: &str = "weir-agent.service";
/// By default, systemd gives up on a unit that starts more often than this in 10 s.
const START_LIMIT: u32 = 5;

pub fn cases() -> Vec<Case> {
    [case!(limits_outlast_a_kill_a_restart_and_a_stop), case!(the_unit_waits_for_a_late_address)]
        .map(|case| case.cluster().needs(Need::Systemd))
        .into()
}

/// A systemd on which the package is installed, with `environment` as its `/etc/default/weir`.
fn boot_and_install(environment: &str) -> Result<Systemd> {
    let deb = deb_to_install()?;
    let systemd = Systemd::boot()?;
    fs::write("/etc/default/weir", environment)?;
    systemd.run("dpkg", &format!("--log=/dev/null --force-confold --install {}", deb.display()))?;
    // Many build machines have a policy that keeps packages from starting services.
    systemd.systemctl("start multi-user.target")?;
    Ok(systemd)
}

fn limits_outlast_a_kill_a_restart_and_a_stop() -> Result<()> {
    let node = Node::new()?;
    let peer = node.peer()?;
    let systemd = boot_and_install("")?;
    let first = wait_for_agent(&systemd, ADDRESS, "")?;
    ensure_confined(&systemd, &first)?;
    let limited_pod = |name| -> Result<Pod> {
        let mut pod = Pod::new(name)?.egress("10M").ingress("20M");
        node.add(&Conflist::chained(), &mut pod)?;
        Ok(pod)
    };
    let ensure_limited = |pod: &Pod| {
        ensure_held(pod.to(&peer), 10e6)?;
        ensure_held(peer.to(pod), 20e6)
    };
    let old = limited_pod("old")?;
    ensure_limited(&old)?;

    systemd.systemctl(&format!("kill --signal KILL {UNIT}"))?;
    let second = wait_for_agent(&systemd, ADDRESS, &first).context("after a kill")?;
    let new = limited_pod("new")?;
    ensure_held(new.to(&peer), 10e6).context("after a kill")?;

    systemd.systemctl(&format!("restart {UNIT}"))?;
    wait_for_agent(&systemd, ADDRESS, &second).context("after a restart")?;
    for pod in [&old, &new] {
        ensure!(node.metrics()?.of(pod, "weir_pod_limit_enforced", &[])? == 2.0, "{}", pod.name);
    }
    ensure_limited(&old).context("after a restart")?;

    systemd.systemctl(&format!("stop {UNIT}"))?;
    ensure_limited(&old).context("after a stop")?;
    let state = systemd.property(UNIT, "ActiveState")?;
    ensure!(state == "inactive", "a stop left the unit {state}");
    Ok(())
}

fn the_unit_waits_for_a_late_address() -> Result<()> {
    let node = Node::new()?;
    let (address, listen) = ("198.19.0.1", "198.19.0.1:9718");
    let systemd = boot_and_install(&format!("WEIR_LISTEN={listen}\n"))?;
    let has_failed = eventually("the unit fails for good, or passes the start limit", || {
        let has_failed = systemd.property(UNIT, "ActiveState")? == "failed";
        let restarts: u32 = systemd.property(UNIT, "NRestarts")?.parse()?;
        ensure!(has_failed || restarts > START_LIMIT, "{restarts} restarts");
        Ok(has_failed)
    })?;
    ensure!(!has_failed, "systemd has given up on the unit");

    node.ip(&format!("address add {address} dev lo"))?;
    wait_for_agent(&systemd, listen, "").map(drop)
}

/// Waits until an agent other than the process `old` is ready, and gives its PID.
fn wait_for_agent(systemd: &Systemd, address: &str, old: &str) -> Result<String> {
    eventually("the agent is ready", || {
        let pid = systemd.property(UNIT, "MainPID")?;
        ensure!(pid != "0" && pid != old, "the unit's process is {pid}");
        http::get(address, "/readyz")?.success()?;
        Ok(pid)
    })
}

/// The process has the unit's capabilities and no others, and can gain none.
fn ensure_confined(systemd: &Systemd, pid: &str) -> Result<()> {
    let status = systemd.run("cat", &format!("/proc/{pid}/status"))?;
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).context(name);
    let held = u64::from_str_radix(field("CapEff:\t")?, 16)?.count_ones() as usize;
    let allowed = systemd.property(UNIT, "CapabilityBoundingSet")?;
    ensure!(held == allowed.split(' ').count(), "{held} capabilities, and not {allowed}");
    ensure!(field("NoNewPrivs:\t")? == "1", "the agent can gain privileges");
    Ok(())
}
