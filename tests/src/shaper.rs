//! Weir and the shapers that it is compared with, set up the same way.

use anyhow::Result;
use serde::Serialize;
use serde_json::json;
use weir_api::rate::{Direction, Rate};

use crate::{
    conflist::{self, Conflist},
    node::Node,
    ns::Ns,
    pod::Pod,
    traffic::Route,
};

/// `tbf` drops every frame that is larger than its burst.
const LEAST_BURST_BITS: u64 = 2 * 1514 * 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Shaper {
    Weir,
    /// The bandwidth plugin, with the burst that containerd gives it
    Stock,
    /// The bandwidth plugin, with a burst of 10 ms
    Tuned,
}

/// A pod behind `ptp`, limited in one direction.
#[derive(Debug)]
pub struct LimitedPod {
    pub pod: Pod,
    list: Conflist,
    direction: Direction,
}

impl Shaper {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Weir => "weir",
            Self::Stock => "stock",
            Self::Tuned => "tuned",
        }
    }

    pub fn add_pod(self, node: &Node, direction: Direction, rate: Rate) -> Result<LimitedPod> {
        let annotation = format!("kubernetes.io/{direction}-bandwidth");
        let mut pod = Pod::new("web")?.annotation(&annotation, &rate.to_string());
        if self == Self::Tuned {
            let rate = rate.bits_per_second();
            let burst = (rate / 100).max(LEAST_BURST_BITS);
            let limit =
                json!({format!("{direction}Rate"): rate, format!("{direction}Burst"): burst});
            pod = pod.capability("bandwidth", limit);
        }
        let plugin = match self {
            Self::Weir => conflist::weir(),
            Self::Stock | Self::Tuned => conflist::bandwidth(),
        };
        let list = Conflist::new([conflist::ptp(conflist::ipam()), plugin]);
        node.add(&list, &mut pod)?;
        Ok(LimitedPod { pod, list, direction })
    }
}

impl LimitedPod {
    /// Between the pod and `peer`, in the limited direction.
    pub fn route<'a>(&'a self, peer: &'a Ns) -> Route<'a> {
        match self.direction {
            Direction::Egress => self.pod.to(peer),
            Direction::Ingress => peer.to(&self.pod),
        }
    }

    pub fn remove(mut self, node: &Node) -> Result<()> {
        node.del(&self.list, &mut self.pod)?;
        self.pod.remove()
    }
}
