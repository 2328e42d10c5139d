//! The demo, with the sandbox standing in for the user's machine.

use std::{fs, os::unix::process::CommandExt as _, process::Command};

use nix::sys::signal::{Signal, kill, killpg};
use weir_tests::prelude::*;

pub fn cases() -> Vec<Case> {
    vec![
        // Under `htb`, shares are only as quick as the agent is given a CPU.
        case!(shows_each_shaper_and_the_metrics).host_only().exclusive(),
        case!(leaves_nothing_when_interrupted).host_only(),
    ]
}

fn shows_each_shaper_and_the_metrics() -> Result<()> {
    let before = traces()?;
    let shown = Command::new(binary("weir-demo")).text()?;
    ensure!(shown.matches("latency under load").count() == 3, "{shown}");
    ensure!(shown.contains("times the limit"), "the stock plugin's burst is missing: {shown}");
    ensure!(shown.contains("weir_pod_transmit_bytes_total{"), "{shown}");
    ensure!(shown.matches("cut: outage").count() == 3, "{shown}");
    let shared = shown.lines().rfind(|line| line.contains("high sends")).context("no scene")?;
    let rates: Vec<f64> = shared.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    ensure!(rates[1] > rates[0], "the high pod does not get its share: {shown}");
    all_is_as(&before)
}

fn leaves_nothing_when_interrupted() -> Result<()> {
    let before = traces()?;
    for signal in [Signal::SIGINT, Signal::SIGKILL] {
        // Tests that a script runs in the background inherit an ignored SIGINT.
        let mut command = Command::new("env");
        command.arg("--default-signal=INT").arg(binary("weir-demo")).process_group(0);
        let mut demo = Daemon::spawn(signal.as_str(), &mut command)?;
        eventually("traffic flows", || demo.log().find("second 1").context("no figure yet"))?;
        ensure!(traces()?.contains(&"process weir-agent".to_owned()));
        match signal {
            // A terminal sends Ctrl-C to the whole group.
            Signal::SIGINT => killpg(demo.pid(), signal)?,
            _ => kill(demo.pid(), signal)?,
        }
        demo.wait()?;
        all_is_as(&before)?;
        ensure!(!demo.log().contains("Weir, as"), "the demo went on after {signal}");
    }
    Ok(())
}

fn all_is_as(before: &[String]) -> Result<()> {
    eventually("nothing is left", || {
        let mut left = traces()?;
        left.retain(|trace| !before.contains(trace));
        ensure!(left.is_empty(), "{left:?}");
        Ok(())
    })
}

/// The machine's processes, mounts, links, pins and run-time files.
fn traces() -> Result<Vec<String>> {
    let mut traces = Vec::new();
    for entry in fs::read_dir("/proc")? {
        let name = fs::read_to_string(entry?.path().join("comm"));
        traces.extend(name.map(|name| format!("process {}", name.trim())));
    }
    traces.extend(fs::read_to_string("/proc/self/mountinfo")?.lines().map(str::to_owned));
    for dir in ["/run", "/run/netns", "/run/tmp", "/sys/class/net", "/sys/fs/bpf", "/var/lib"] {
        for entry in fs::read_dir(dir)? {
            traces.push(entry?.path().display().to_string());
        }
    }
    Ok(traces)
}
