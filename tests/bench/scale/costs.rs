//! The costs that must not grow with the number of pods.

use std::time::Instant;

use serde::Serialize;
use weir_tests::{agent::ADDRESS, http, prelude::*, stats};

use super::{fleet::Fleet, usage::Usage};
use crate::table::{Table, figure};

const SAMPLES: usize = 31;
const SENDS: u32 = 2000;

pub const TABLE: Table = Table(&[
    ("pods", 5),
    ("ADD ms", 8),
    ("scrape ms", 9),
    ("send ns", 8),
    ("restart s", 9),
    ("RSS MiB", 8),
    ("maps MiB", 8),
]);

/// Times are medians.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Costs {
    pub pods: usize,
    /// Pods whose limits hold in both directions.
    pub enforced: f64,
    /// One more pod's routed ADD, with IPAM.
    pub add_ms: f64,
    pub scrape_ms: f64,
    /// A 64-byte UDP send, which carries the packet from a pod to the peer.
    pub send_ns: f64,
    pub restart_s: f64,
    pub usage: Usage,
}

fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

fn median(samples: usize, measure: impl FnMut(usize) -> Result<f64>) -> Result<f64> {
    Ok(stats::median(&(0..samples).map(measure).collect::<Result<Vec<_>>>()?))
}

fn send_seconds(pod: &Pod, peer: &Ns) -> Result<f64> {
    pod.to(peer).reach()?;
    let (sender, _receiver, target) = pod.to(peer).udp()?;
    let send = |_| sender.send_to(&[0; 64], target).map(drop);
    Ok(seconds(|| Ok((0..SENDS).try_for_each(send)?))? / f64::from(SENDS))
}

impl Costs {
    pub fn measure(fleet: &Fleet<'_>, peer: &Ns) -> Result<Self> {
        let Fleet { node, pods } = fleet;
        let scrape = || http::get(ADDRESS, "/metrics")?.success().map(drop);
        let restart = |_| {
            node.kill_agent();
            seconds(|| node.start_agent())
        };
        let sender = |sample| &pods[sample * pods.len() / SAMPLES];
        let costs = Self {
            pods: pods.len(),
            enforced: node.metrics()?.get("weir_pod_limit_enforced", &[])? / 2.0,
            add_ms: median(SAMPLES, |_| fleet.visit(0))?,
            scrape_ms: median(SAMPLES, |_| seconds(scrape))? * 1e3,
            send_ns: median(SAMPLES, |sample| send_seconds(sender(sample), peer))? * 1e9,
            usage: Usage::of(node)?,
            restart_s: median(3, restart)?,
        };
        let Self { add_ms, scrape_ms, send_ns, restart_s, ref usage, .. } = costs;
        let figures = [add_ms, scrape_ms, send_ns, restart_s, usage.resident_mib, usage.maps_mib];
        TABLE.row([pods.len().to_string()].into_iter().chain(figures.map(figure)));
        Ok(costs)
    }
}
