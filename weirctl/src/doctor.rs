//! The checks of `weirctl doctor`. They change nothing on the node, and each
//! makes do with files and pins when the agent does not answer.

mod agent;
mod cni;
mod evidence;
mod ipam;
mod kernel;
mod leftovers;
mod limits;
mod sharing;

use serde::Serialize;

pub use self::evidence::Evidence;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    /// The agent answers, and has accepted its config
    Agent,
    /// The watch of the API server works
    Kubernetes,
    /// The kernel has what Weir needs
    Kernel,
    /// The pins are on the host's BPF file system
    Bpffs,
    /// The plugin is in each bin dir, and runs
    Binary,
    /// The active CNI config calls the plugin
    Conflist,
    /// Multus passes pods' limits on
    Multus,
    /// Nothing else shapes pods
    Shapers,
    /// No shared segment gets its addresses from host-local
    Ipam,
    /// Each limit that was asked for holds
    Limits,
    /// Each shared link is found, is as fast as its capacity, and has room for its guarantees
    Sharing,
}

impl Check {
    /// At least one finding.
    pub fn run(self, evidence: &Evidence) -> Vec<Finding> {
        match self {
            Self::Agent => agent::health(evidence),
            Self::Kubernetes => vec![agent::kubernetes(evidence)],
            Self::Kernel => vec![kernel::features(evidence)],
            Self::Bpffs => vec![kernel::bpffs(evidence)],
            Self::Binary => cni::binary(evidence),
            Self::Conflist => cni::conflist(evidence),
            Self::Multus => cni::multus(evidence),
            Self::Shapers => cni::shapers(evidence),
            Self::Ipam => ipam::host_local(evidence),
            Self::Limits => limits::enforced(evidence),
            Self::Sharing => sharing::pools(evidence),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Ok,
    /// The check does not apply here, or cannot tell.
    Skipped,
    /// It may be what the operator wants.
    Warning,
    Failed,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub state: State,
    pub detail: String,
    /// Present for a warning and a failure.
    pub remedy: Option<String>,
}

impl Finding {
    fn ok(detail: impl ToString) -> Self {
        Self { state: State::Ok, detail: detail.to_string(), remedy: None }
    }

    pub fn skipped(detail: impl ToString) -> Self {
        Self { state: State::Skipped, ..Self::ok(detail) }
    }

    fn warning(detail: impl ToString, remedy: &str) -> Self {
        Self { state: State::Warning, ..Self::failed(detail, remedy) }
    }

    fn failed(detail: impl ToString, remedy: &str) -> Self {
        Self { state: State::Failed, detail: detail.to_string(), remedy: Some(remedy.to_owned()) }
    }

    /// The `findings`, or `self` if there are none.
    fn unless(self, findings: Vec<Self>) -> Vec<Self> {
        if findings.is_empty() { vec![self] } else { findings }
    }
}
