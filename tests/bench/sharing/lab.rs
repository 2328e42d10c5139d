//! Pods behind one slow link, which is shared by Weir, by one `htb`, or by nothing.

use std::{fmt::Write, thread};

use anyhow::{Result, ensure};
use serde::Serialize;
use weir_api::{
    pool_status::{PoolListing, PoolType},
    protocol::Request,
    rate::Direction,
    sharing::Class,
};
use weir_tests::{
    conflist::Conflist,
    node::Node,
    ns::Ns,
    peer::Peer,
    pod::Pod,
    slow_link::SlowLink,
    traffic::Route,
    wait::{eventually, millis},
};

/// What `auto` would make of the link's speed.
const CAPACITY: f64 = 0.95;
/// The round trip to the senders of ingress.
const INGRESS_PATH: u64 = 5;
/// At 0, TCP sizes its packets by their rate. The kernel starts it at 9.
const TSO_SIZING: &str = "ipv4/tcp_tso_rtt_log";
/// The first pods, which have a budget where a scene gives their namespace one.
pub const TEAM: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Scheme {
    Weir,
    /// The link's own FIFO
    None,
    /// One htb on the node's link, with a class for each pod and fq_codel in each
    Htb,
}

/// One pod's terms. Rates are parts of the capacity.
#[derive(Debug, Clone, Copy, Default)]
pub struct Terms {
    pub class: Class,
    pub guarantee: f64,
    pub limit: Option<f64>,
}

impl Terms {
    pub const fn of(class: Class) -> Self {
        Self { class, guarantee: 0.0, limit: None }
    }
}

pub struct Lab {
    pub node: Node,
    pub link: SlowLink,
    pub pods: Vec<Pod>,
    /// In bits per second.
    pub capacity: f64,
    pub scheme: Scheme,
    pub direction: Direction,
    /// The qdisc in each of `htb`'s classes.
    pub leaf: &'static str,
    far: Peer,
    /// How many of the pods have terms from `weirctl set`.
    changed: usize,
}

impl Lab {
    pub fn start() -> Result<Self> {
        let node = Node::new()?;
        node.write_config("{}")?;
        node.start_agent()?;
        let link = SlowLink::new(&node, 1e8)?;
        let has_fq_codel = Ns::new("probe")?.tc("qdisc add dev lo root fq_codel").is_ok();
        Ok(Self {
            far: link.far(millis(INGRESS_PATH))?,
            leaf: if has_fq_codel { "fq_codel" } else { "pfifo limit 1000" },
            pods: Vec::new(),
            capacity: 0.0,
            scheme: Scheme::None,
            direction: Direction::Egress,
            changed: 0,
            node,
            link,
        })
    }

    pub fn set_speed(&mut self, bits_per_second: f64) -> Result<()> {
        self.capacity = bits_per_second * CAPACITY;
        self.link.set_speed(bits_per_second)
    }

    /// Over the link, in the direction that is shared.
    pub fn route(&self, pod: usize) -> Route<'_> {
        match self.direction {
            Direction::Egress => self.pods[pod].to(&self.link.near),
            // The delay line is a thread that copies every packet, and carries under 1 Gbit/s.
            Direction::Ingress if self.capacity > 5e8 => self.link.near.to(&self.pods[pod]),
            Direction::Ingress => self.far.to(&self.pods[pod]),
        }
    }

    /// Gives the first pods their `terms`. `budget` is that of the first [`TEAM`].
    pub fn arrange(&mut self, terms: &[Terms], budget: Option<f64>) -> Result<()> {
        while self.pods.len() < terms.len() {
            let namespace = if self.pods.len() < TEAM { "team" } else { "default" };
            let mut pod = Pod::numbered()?.in_namespace(namespace);
            pod.prepare_tcp(false)?;
            self.node.add(&Conflist::chained(), &mut pod)?;
            pod.to(&self.link.near).reach()?;
            self.pods.push(pod);
        }
        self.configure_weir(terms, budget)?;
        // The first arrangement finds no qdisc to delete.
        self.node.tc(&format!("qdisc del dev {} root", self.link.device)).ok();
        if self.scheme == Scheme::Htb {
            self.add_htb(terms, budget)?;
        }
        // The last scene's queues empty, and its pools forget it.
        thread::sleep(millis(300));
        Ok(())
    }

    fn configure_weir(&mut self, terms: &[Terms], budget: Option<f64>) -> Result<()> {
        let (direction, is_weir) = (self.direction, self.scheme == Scheme::Weir);
        let rate = |part: f64| (part * self.capacity).round() as u64;
        let mut config = "version: 1\n".to_owned();
        if is_weir {
            writeln!(config, "link: {{{direction}: {}}}", rate(1.0))?;
        }
        if let Some(budget) = budget.filter(|_| is_weir).map(rate) {
            let limits = format!("perNamespace: {{{direction}: {budget}}}");
            writeln!(config, "limits: {{{limits}, excludeNamespaces: [default]}}")?;
        }
        self.node.write_config(&config)?;
        for pod in &self.pods[..std::mem::take(&mut self.changed)] {
            self.node.weirctl(&format!("unset {}", pod.full_name()))?;
        }
        for (index, terms) in terms.iter().enumerate().filter(|_| is_weir) {
            if terms.class != Class::Normal || terms.guarantee != 0.0 || terms.limit.is_some() {
                let limit = terms.limit.map_or("unlimited".to_owned(), |it| rate(it).to_string());
                self.node.weirctl(&format!(
                    "set {} --class {} --{direction}-guarantee {} --{direction} {limit}",
                    self.pods[index].full_name(),
                    terms.class,
                    rate(terms.guarantee),
                ))?;
                self.changed = index + 1;
            }
        }
        let members = |kind| match kind {
            PoolType::Namespace => TEAM,
            _ => self.pods.len(),
        };
        eventually("the pools are as configured", || {
            let pools = self.node.ask::<PoolListing>(Request::Pools)?.pools;
            let count = usize::from(is_weir) * (1 + usize::from(budget.is_some()));
            ensure!(pools.len() == count && pools.iter().all(|it| it.direction == direction));
            ensure!(pools.iter().all(|it| it.members.len() == members(it.r#type)));
            let capacity = pools.first().map(|it| it.capacity_bits_per_second.bits_per_second());
            ensure!(capacity.is_none_or(|capacity| capacity == rate(1.0)));
            for pod in self.pods.iter().take(terms.len()).filter(|_| !is_weir) {
                ensure!(!pod.has_pacer(None)?);
            }
            Ok(())
        })?;
        // Returns once the agent has been through every pod's change.
        self.pods
            .iter()
            .take(terms.len())
            .try_for_each(|pod| Ok(self.node.check(&Conflist::chained(), pod)?))
    }

    /// A class's rate is its guarantee, and its quantum is its weight. The pods get the packet
    /// size that Weir would give them, since `htb` does not split packets either.
    fn add_htb(&self, terms: &[Terms], budget: Option<f64>) -> Result<()> {
        let (device, leaf) = (&self.link.device, self.leaf);
        let rate = |part: f64| format!("{:.0}bit", (part * self.capacity).max(8000.0));
        let burst = (self.capacity / 4000.0).max(3028.0).round();
        let class = |parent: &str, id: &str, own: f64, most: f64, weight: u64| {
            format!(
                "class add dev {device} parent {parent} classid {id} htb rate {} ceil {} \
                 burst {} cburst {burst} quantum {}\n",
                rate(own),
                rate(most),
                if own > 0.0 { burst } else { 1514.0 },
                1514 * weight
            )
        };
        let mut script = format!("qdisc add dev {device} root handle 1: htb default 3\n");
        script += &class("1:", "1:1", 1.0, 1.0, 8);
        script += &class("1:1", "1:2", 0.0, budget.unwrap_or(1.0), 8);
        script += &class("1:1", "1:3", 0.0, 1.0, 64);
        for (index, (pod, terms)) in self.pods.iter().zip(terms).enumerate() {
            let parent = if index < TEAM && budget.is_some() { "1:2" } else { "1:1" };
            let id = format!("1:{:x}", index + 16);
            let most = terms.limit.unwrap_or(1.0);
            script += &class(parent, &id, terms.guarantee, most, terms.class.weight());
            writeln!(script, "qdisc add dev {device} parent {id} {leaf}")?;
            let source = format!("match ip src {}/32", pod.v4());
            writeln!(
                script,
                "filter add dev {device} parent 1: protocol ip prio 1 u32 {source} flowid {id}"
            )?;
            pod.sysctl(TSO_SIZING, "0")?;
        }
        self.node.tc_batch(&script)
    }

    /// Undoes what [`Scheme::Htb`] has done in the pods.
    pub fn set_scheme(&mut self, scheme: Scheme) -> Result<()> {
        if self.scheme == Scheme::Htb {
            self.pods.iter().try_for_each(|pod| pod.sysctl(TSO_SIZING, "9"))?;
        }
        self.scheme = scheme;
        Ok(())
    }
}
