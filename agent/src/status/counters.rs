//! Counts of what the agent itself does.

use std::fmt::Display;

use prometheus::{IntCounter, IntCounterVec, Opts, core::Collector, proto::MetricFamily};
use tracing::warn;

/// Something that the agent keeps in place.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum RepairKind {
    Hook,
    Qdisc,
    Ifb,
    /// An uplink's link, or its promiscuous mode.
    Uplink,
}

pub struct AgentCounters {
    pub requests: IntCounterVec,
    repairs: IntCounterVec,
    pub swept: IntCounter,
}

impl AgentCounters {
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

    /// Logs and counts the parts that had to be made again.
    pub fn note_repairs(&self, whose: impl Display, parts: &[RepairKind]) {
        for kind in parts.iter().map(<&str>::from) {
            warn!(kind, "repaired a part of {whose} that was removed or displaced");
            self.repairs.with_label_values(&[kind]).inc();
        }
    }

    pub fn collect(&self) -> Vec<MetricFamily> {
        [self.requests.collect(), self.repairs.collect(), self.swept.collect()].concat()
    }
}
