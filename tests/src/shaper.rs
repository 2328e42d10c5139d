//! Weir and the shapers that it is compared with, set up the same way.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde_json::json;
use weir_api::rate::{Direction, Rate};

use crate::{
    bpf::edt,
    conflist::{self, Conflist},
    needs::Need,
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
    /// The cake qdisc, where Weir has its queue
    Cake,
    /// fq with plain departure times and a 2 s horizon, where Weir has its queue
    Edt,
}

/// A pod behind `ptp`, whose traffic in one direction is measured.
#[derive(Debug)]
pub struct LimitedPod {
    pub pod: Pod,
    list: Conflist,
    direction: Direction,
}

/// A pod's limit in the direction that is measured, and any in the other.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub direction: Direction,
    pub rate: Rate,
    pub back: Option<Rate>,
}

impl Limits {
    fn each(self) -> impl Iterator<Item = (Direction, Rate)> {
        Direction::BOTH.into_iter().filter_map(move |way| {
            Some((way, if way == self.direction { self.rate } else { self.back? }))
        })
    }
}

impl Shaper {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Weir => "weir",
            Self::Stock => "stock",
            Self::Tuned => "tuned",
            Self::Cake => "cake",
            Self::Edt => "edt",
        }
    }

    /// What it takes that not every kernel has.
    pub const fn need(self) -> Option<Need> {
        match self {
            Self::Weir | Self::Stock | Self::Tuned => None,
            Self::Cake => Some(Need::Cake),
            Self::Edt => Some(Need::Fq),
        }
    }

    pub fn add_pod(self, node: &Node, direction: Direction, rate: Rate) -> Result<LimitedPod> {
        self.limit(node, Pod::new("web")?, Limits { direction, rate, back: None })
    }

    /// Adds `pod` with `limits`.
    pub fn limit(self, node: &Node, mut pod: Pod, limits: Limits) -> Result<LimitedPod> {
        let mut tuned = json!({});
        for (direction, rate) in limits.each() {
            pod =
                pod.annotation(&format!("kubernetes.io/{direction}-bandwidth"), &rate.to_string());
            let rate = rate.bits_per_second();
            tuned[format!("{direction}Rate")] = json!(rate);
            tuned[format!("{direction}Burst")] = json!((rate / 100).max(LEAST_BURST_BITS));
        }
        if self == Self::Tuned {
            pod = pod.capability("bandwidth", tuned);
        }
        let plugin = match self {
            Self::Weir => Some(conflist::weir()),
            Self::Stock | Self::Tuned => Some(conflist::bandwidth()),
            Self::Cake | Self::Edt => None,
        };
        let limited = LimitedPod::add(node, pod, plugin, limits.direction)?;
        if self == Self::Weir {
            // It returns once the hooks that may follow an ADD are there too.
            node.check(&limited.list, &limited.pod)?;
        }
        for (direction, rate) in limits.each() {
            self.enforce(node, &limited.pod, direction, rate)?;
        }
        Ok(limited)
    }

    /// Sets up a shaper that has no plugin, and makes sure of Weir.
    fn enforce(self, node: &Node, pod: &Pod, direction: Direction, rate: Rate) -> Result<()> {
        let (ns, link): (&Ns, _) = match direction {
            Direction::Egress => (pod, pod.interface.as_str()),
            Direction::Ingress => (node, pod.host_end().context("the pod has no host end")?),
        };
        match self {
            Self::Stock | Self::Tuned => {}
            Self::Weir => {
                let attachment = node.attachment(pod)?;
                ensure!(attachment.direction(direction).enforced, "not enforced: {attachment:?}");
            }
            Self::Cake => {
                let bits = rate.bits_per_second();
                ns.tc(&format!("qdisc add dev {link} root cake bandwidth {bits}bit"))?;
            }
            Self::Edt => {
                let path = "/sys/fs/bpf/edt";
                edt::pin_at(path, rate)?;
                ns.tc(&format!("qdisc add dev {link} root fq horizon 2s buckets 32768"))?;
                ns.tc(&format!("qdisc add dev {link} clsact"))?;
                ns.tc(&format!("filter add dev {link} egress bpf direct-action pinned {path}"))?;
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

impl LimitedPod {
    /// Adds `pod` as it is, with `plugin` chained after `ptp`.
    pub fn add(
        node: &Node,
        mut pod: Pod,
        plugin: Option<serde_json::Value>,
        direction: Direction,
    ) -> Result<Self> {
        let list = Conflist::new([conflist::ptp(conflist::ipam())].into_iter().chain(plugin));
        node.add(&list, &mut pod)?;
        Ok(Self { pod, list, direction })
    }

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
