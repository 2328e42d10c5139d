//! Counts of what the agent itself does.

use prometheus::{IntCounter, IntCounterVec, Opts, core::Collector, proto::MetricFamily};

pub struct Telemetry {
    pub requests: IntCounterVec,
    pub repairs: IntCounterVec,
    pub swept: IntCounter,
}

impl Telemetry {
    pub fn new() -> prometheus::Result<Self> {
        let counters = |name, help, labels| IntCounterVec::new(Opts::new(name, help), labels);
        Ok(Self {
            requests: counters(
                "weir_agent_requests_total",
                "Requests on the agent's socket, from the CNI plugin and weirctl.",
                &["op", "result"],
            )?,
            repairs: counters(
                "weir_agent_repairs_total",
                "Parts of the dataplane that something else removed or displaced, and the agent put back.",
                &["kind"],
            )?,
            swept: IntCounter::new(
                "weir_agent_swept_total",
                "Attachments cleaned up because their namespace went away without a DEL.",
            )?,
        })
    }

    pub fn collect(&self) -> Vec<MetricFamily> {
        [self.requests.collect(), self.repairs.collect(), self.swept.collect()].concat()
    }
}
