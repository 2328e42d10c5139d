//! iperf3 between pods. Rates are those that the receiver saw.

use std::{
    io::{BufRead, BufReader, Lines},
    ops::Range,
    process::{Child, ChildStdout, Stdio},
};

use weir_tests::prelude::*;

use super::release::Release;

/// Far above every limit in these tests, and light on the machine.
const OFFERED: &str = "200M";

/// The arguments with which `receiver` fetches data from the server in `sender`.
fn pull(release: &Release, sender: &str, receiver: &str) -> Result<String> {
    let (namespace, name) = sender.split_once('/').unwrap_or(("default", sender));
    let pod = release.get(&format!("pod -n {namespace} {name}"))?;
    let address = pod["status"]["podIP"].as_str().context("the pod has no address")?;
    Ok(format!("exec {receiver} -- iperf3 --client {address} --reverse --bitrate {OFFERED}"))
}

/// Bits per second over two seconds. `sender` may be `NAMESPACE/POD`.
pub fn rate(release: &Release, sender: &str, receiver: &str) -> Result<f64> {
    measure(release, &pull(release, sender, receiver)?)
}

/// The same, with `sender` as the client of the server at `address`.
pub fn rate_to(release: &Release, sender: &str, address: &str) -> Result<f64> {
    let (namespace, name) = sender.split_once('/').unwrap_or(("default", sender));
    let client = format!("iperf3 --client {address} --bitrate {OFFERED}");
    measure(release, &format!("exec -n {namespace} {name} -- {client}"))
}

fn measure(release: &Release, client: &str) -> Result<f64> {
    let args = format!("{client} --time 2 --json");
    // The server takes a moment to recover from its last client.
    eventually("iperf3 runs", || {
        let report: Value = serde_json::from_str(&release.kubectl(&args)?)?;
        report["end"]["sum_received"]["bits_per_second"].as_f64().context(report.to_string())
    })
}

/// The bounds leave room for how iperf3 times so short a transfer on a busy machine.
pub fn held_to(limit: f64) -> Range<f64> {
    0.6 * limit..1.2 * limit
}

pub fn ensure_held(release: &Release, sender: &str, receiver: &str, limit: f64) -> Result<()> {
    let rate = rate(release, sender, receiver)?;
    let is_held = held_to(limit).contains(&rate);
    ensure!(is_held, "{sender} sent {rate:.0} bit/s to {receiver}; the limit is {limit}");
    Ok(())
}

/// One connection, read second by second.
pub struct Transfer {
    kubectl: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Transfer {
    pub fn start(release: &Release, sender: &str, receiver: &str) -> Result<Self> {
        let pull = pull(release, sender, receiver)?;
        let args = format!("{pull} --time 90 --format k --forceflush --pidfile /tmp/client.pid");
        // A new pod is ready before its server listens.
        eventually("iperf3 connects", || {
            let mut command = release.command("kubectl");
            command.args(args.split(' ')).stdout(Stdio::piped()).stderr(Stdio::null());
            let mut kubectl = command.spawn()?;
            let mut lines = BufReader::new(kubectl.stdout.take().context("no output")?).lines();
            if !lines.any(|line| line.is_ok_and(|line| line.contains("connected to"))) {
                bail!("iperf3 ended with {}", kubectl.wait()?);
            }
            Ok(Self { kubectl, lines })
        })
    }

    pub fn next_second(&mut self) -> Result<f64> {
        loop {
            let line = self.lines.next().context("the transfer has ended")??;
            if let Some((head, _)) = line.split_once(" Kbits/sec") {
                return Ok(head.rsplit(' ').next().unwrap_or(head).parse::<f64>()? * 1e3);
            }
        }
    }

    /// Reads on until two seconds in a row lie in `range`, and gives the mean of
    /// all that it read. A change that takes more than ten seconds fails.
    pub fn settle(&mut self, range: Range<f64>) -> Result<f64> {
        let mut seen: Vec<f64> = Vec::new();
        while !seen.last_chunk::<2>().is_some_and(|last| last.iter().all(|r| range.contains(r))) {
            ensure!(seen.len() < 12, "not yet {range:?}: {seen:?}");
            seen.push(self.next_second().with_context(|| format!("never {range:?}: {seen:?}"))?);
        }
        Ok(seen.iter().sum::<f64>() / seen.len() as f64)
    }

    /// Gives the mean of the whole transfer, which is iperf3's last line.
    pub fn stop(mut self, release: &Release, receiver: &str) -> Result<f64> {
        // Ending `kubectl` would leave iperf3 running in the pod.
        let script = r#"kill "$(cat /tmp/client.pid)""#;
        release.command("kubectl").args(["exec", receiver, "--", "sh", "-c", script]).text()?;
        let mean = std::iter::from_fn(|| self.next_second().ok()).last();
        self.kubectl.wait()?;
        mean.context("iperf3 gave no summary")
    }
}
