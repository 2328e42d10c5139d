//! The rig that the end-to-end tests, the demo and the benchmarks share: real
//! binaries, driven as a runtime drives them, in a throwaway [`sandbox`].
//!
//! ```no_run
//! use weir_tests::prelude::*;
//!
//! fn egress_is_limited() -> Result<()> {
//!     let node = Node::start()?;
//!     let peer = node.peer()?;
//!     let mut pod = Pod::new("web")?.egress("10M");
//!     node.add(&Conflist::chained(), &mut pod)?;
//!     let report = Tcp::lasting(secs(3)).flows(4).run(pod.to(&peer))?;
//!     ensure!(report.received.mean() < 10e6);
//!     Ok(())
//! }
//! ```

pub mod agent;
pub mod api_server;
pub mod bpf;
pub mod cgroup;
pub mod cluster;
pub mod cni;
pub mod conflist;
pub mod cores;
mod delay_line;
pub mod harness;
pub mod http;
pub mod inventory;
pub mod kill;
pub mod lan;
pub mod metrics;
pub mod needs;
pub mod nft;
pub mod node;
pub mod ns;
pub mod peer;
pub mod pod;
pub mod podman;
pub mod process;
pub mod prometheus;
pub mod relay;
pub mod release;
pub mod sandbox;
pub mod seccomp;
pub mod shaper;
pub mod slow_link;
pub mod stats;
mod steal;
pub mod systemd;
pub mod traffic;
pub mod transcript;
pub mod unpacked;
pub mod wait;

/// What nearly every case uses.
pub mod prelude {
    pub use anyhow::{Context, Result, bail, ensure};
    pub use serde_json::{Value, json};

    pub use crate::{
        agent::Agent,
        case,
        cni::{CniError, PluginCall},
        conflist::{self, Conflist},
        harness::Case,
        needs::Need,
        node::Node,
        ns::Ns,
        peer::Path,
        pod::Pod,
        process::{CommandExt, Daemon, binary},
        traffic::{Congestion, Flood, Numbered, Requests, Tcp, least_load},
        wait::{eventually, eventually_within, first_conclusive, millis, secs},
    };
}
