//! Undoing one attachment: for DEL, for GC and for a failed ADD. It carries on
//! past errors, and the record goes last, so that it can always be repeated.

use std::{fs, io, path::PathBuf};

use weir_api::{
    client::ClientError,
    lease::{Lease, Leases},
    names::AttachmentId,
    paths::{BpfDir, DEFAULT_BPF_DIR, DEFAULT_STATE_DIR, RunDir},
    record::{Kind, Phase, Record},
    store::{self, AgentDirs},
};
use weir_net::{netns::Netns, teardown};

use crate::{agent::Agent, error::warn, ipam};

/// Where the agent last said that it keeps its state.
pub fn agent_dirs(run_dir: &RunDir) -> AgentDirs {
    store::load(&run_dir.agent_dirs()).map_err(warn).ok().flatten().unwrap_or_else(|| AgentDirs {
        bpf_dir: DEFAULT_BPF_DIR.into(),
        state_dir: DEFAULT_STATE_DIR.into(),
    })
}

/// What the call knows of an attachment, beyond its record.
#[derive(Debug, Default)]
pub struct Hints {
    pub netns: Option<PathBuf>,
    /// The config's IPAM plugin.
    pub lease: Option<Lease>,
    /// Whether there may be links to remove even if there is no record.
    pub wired: bool,
}

pub fn detach(run_dir: &RunDir, agent: &Agent<'_>, id: AttachmentId, hints: &Hints) {
    ipam::wait_for_orphan(run_dir, id);
    let loaded = run_dir.load_record(id).map_err(warn);
    let damaged = loaded.is_err();
    let record = loaded.ok().flatten();
    if let Some(record) = &record {
        // The agent is told as well, so a full run dir is no obstacle.
        let releasing = Record { phase: Phase::Releasing, ..record.clone() };
        run_dir.save_record(&releasing).unwrap_or_else(warn);
    }
    let dirs = agent_dirs(run_dir);
    if let Err(error) = agent.release(id) {
        if !matches!(error, ClientError::Unreachable { .. }) {
            warn(error);
        }
        unpin(&BpfDir(dirs.bpf_dir), id);
    }

    let errors = match &record {
        Some(record) => teardown::unwire(record),
        None if damaged || hints.wired => {
            let netns = hints.netns.as_deref().and_then(|path| Netns::open(path).ok());
            teardown::unwire_unrecorded(id, netns.filter(|it| it.cookie().is_ok()).as_ref())
        }
        None => Vec::new(),
    };
    errors.iter().for_each(warn);
    release_address(&Leases::in_state_dir(&dirs.state_dir), id, record.as_ref(), hints);
    // What could not be undone stays on record, for the next DEL or the sweep.
    if errors.is_empty() {
        run_dir.remove_record(id).unwrap_or_else(warn);
    }
}

/// Programs would otherwise follow a NIC back to the host.
fn unpin(bpf_dir: &BpfDir, id: AttachmentId) {
    let links = bpf_dir.links(id);
    match fs::remove_dir_all(&links) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            warn(format_args!("cannot remove {links:?}: {error}"));
        }
        _ => {}
    }
}

fn release_address(leases: &Leases, id: AttachmentId, record: Option<&Record>, hints: &Hints) {
    let chained = record.is_some_and(|it| matches!(it.kind, Kind::Chained | Kind::Adopted));
    let Some(lease) = hints.lease.as_ref().filter(|_| !chained) else {
        return teardown::release_lease(leases, id).unwrap_or_else(warn);
    };
    match weir_net::ipam::call(lease, "DEL", hints.netns.as_deref()) {
        Ok(_) => leases.remove(id).unwrap_or_else(warn),
        Err(error) => {
            warn(error);
            // DEL succeeds all the same, so the runtime will not try again.
            if record.is_some_and(|record| record.phase != Phase::Wiring) {
                leases.save(lease).unwrap_or_else(warn);
            }
        }
    }
}
