//! A pod for each run. All are made before the first run starts, and stay until
//! the sandbox ends, so that no run shares the CPU with another's set-up.

use anyhow::Result;
use weir_tests::{
    node::Node,
    ns::Ns,
    peer::Peer,
    pod::Pod,
    sandbox,
    shaper::{LimitedPod, Limits, Shaper},
};

use super::{
    bulk,
    figures::Part,
    incast,
    plan::{Row, Workload},
    quic, replies, short, video,
};
use crate::budget::Budget;

pub struct Lab {
    pub node: Node,
    /// For every row without a long path. Its link has no queue for them to share.
    near_peer: Ns,
}

/// One shaper at one row.
pub struct Stage<'a> {
    pub row: &'a Row,
    pub shaper: Shaper,
    limited: LimitedPod,
    near_peer: &'a Ns,
    far_peer: Option<Peer>,
}

impl Lab {
    pub fn start() -> Result<Self> {
        // Each incast has 100 sockets.
        sandbox::allow_many_files()?;
        let node = Node::start()?;
        let near_peer = node.peer()?;
        near_peer.prepare_tcp(false)?;
        Ok(Self { node, near_peer })
    }

    /// A row's shapers are next to each other, so that noise hits them alike.
    pub fn stages<'a>(&'a self, rows: &'a [Row], shapers: &[Shaper]) -> Result<Vec<Stage<'a>>> {
        let mut runs = Vec::new();
        for row in rows {
            runs.extend(shapers.iter().map(|&shaper| (row, shaper)));
        }
        let few = Budget { weight: 4.0, jobs: None };
        few.run(&runs, |_| 1.0, |&(row, shaper)| self.stage(row, shaper)).into_iter().collect()
    }

    fn stage<'a>(&'a self, row: &'a Row, shaper: Shaper) -> Result<Stage<'a>> {
        let limits = Limits { direction: row.direction, rate: row.rate, back: row.back_rate() };
        let limited = shaper.limit(&self.node, Pod::numbered()?, limits)?;
        let ecn = matches!(row.workload, Workload::Path { ecn: true, .. });
        limited.pod.prepare_tcp(ecn)?;
        let mut far_peer = None;
        if let Some(path) = row.path() {
            far_peer.insert(self.node.seeded_peer(path, row.draw().seed())?).prepare_tcp(ecn)?;
        }
        Ok(Stage { row, shaper, limited, near_peer: &self.near_peer, far_peer })
    }
}

impl Stage<'_> {
    pub fn measure(&self) -> Result<Vec<Part>> {
        let row = self.row;
        let route = self.limited.route(self.far_peer.as_deref().unwrap_or(self.near_peer));
        route.reach()?;
        match row.workload {
            Workload::Video { large_keys } => video::measure(row, route, large_keys),
            Workload::Replies { kept, beside_bulk } => {
                replies::measure(row, route, kept, beside_bulk)
            }
            Workload::Incast => incast::measure(row, route),
            Workload::Short => short::measure(row, route),
            Workload::Duplex { .. } => bulk::duplex(row, route),
            Workload::Path { .. } => bulk::download(row, route),
            Workload::Quic => quic::measure(row, route),
            Workload::Low => bulk::low(row, route),
        }
    }
}
