//! Undoing one attachment: for DEL, for GC and for a failed ADD. It carries on
//! past errors, and the record goes last, so that it can always be repeated.

use std::{collections::BTreeSet, fs, io, path::PathBuf};

use weir_api::{
    client::ClientError,
    lease::{Lease, Leases},
    names::{AttachmentId, IfName},
    paths::{BpfDir, DEFAULT_BPF_DIR, DEFAULT_STATE_DIR, RunDir},
    record::{Kind, Phase, Record},
    store::{self, AgentDirs},
};
use weir_net::netns::Netns;
use weir_wiring::{ipam::Failure, link_record::LinkRecords, teardown};

use crate::{agent::Agent, env::Key, error::warn, ipam};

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
    pub unreleased: Unreleased,
}

/// What becomes of a lease that its IPAM plugin fails to release.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Unreleased {
    /// In the state dir, to be tried again: DEL succeeds all the same, so the
    /// runtime will not.
    #[default]
    Keep,
    /// After a failed ADD, where the plugin most likely refuses its config.
    Forget,
}

pub fn detach(run_dir: &RunDir, agent: &Agent<'_>, key: &Key, hints: &Hints) {
    let (id, dirs) = (key.id(), agent_dirs(run_dir));
    let leases = Leases::in_state_dir(&dirs.state_dir);
    ipam::wait_for_orphan(run_dir, id);
    let loaded = run_dir.load_record(id).map_err(warn);
    let damaged = loaded.is_err();
    let record = loaded.ok().flatten();
    if let Some(record) = &record {
        // The agent is told as well, so a full run dir is no obstacle.
        let releasing = Record { phase: Phase::Releasing, ..record.clone() };
        run_dir.save_record(&releasing).unwrap_or_else(warn);
        detach_children(run_dir, agent, record, hints.unreleased);
    } else if key.is_primary() {
        for interface in lost_children(run_dir, &leases, key, damaged) {
            let hints = Hints { netns: hints.netns.clone(), wired: true, ..Hints::default() };
            detach(run_dir, agent, &Key { interface, ..key.clone() }, &hints);
        }
    }

    let open_netns = || match &record {
        Some(record) => Netns::find(&record.netns).ok().flatten(),
        None => Netns::open(hints.netns.as_deref()?).ok().filter(|it| it.cookie().is_ok()),
    };
    if let Err(error) = agent.release(id) {
        if !matches!(error, ClientError::Unreachable { .. }) {
            warn(error);
        }
        unpin(&BpfDir(dirs.bpf_dir), id);
        let link_records = LinkRecords::of(run_dir);
        let links = record.as_ref().map_or(link_records.load(id), |it| link_records.load_for(it));
        teardown::strip(id, open_netns(), &key.interface, None, links.as_ref())
            .unwrap_or_else(warn);
    }
    let errors = match &record {
        Some(record) => teardown::unwire(run_dir, record),
        None if damaged || hints.wired => {
            teardown::unwire_unrecorded(run_dir, id, open_netns().as_ref())
        }
        None => Vec::new(),
    };
    errors.iter().for_each(warn);
    release_address(&leases, id, record.as_ref(), hints);
    // What could not be undone stays on record, for the next DEL or the sweep.
    if errors.is_empty() {
        teardown::remove_records(run_dir, id).unwrap_or_else(warn);
    }
}

/// Undoes the interfaces that `weir/interfaces` added, last first.
pub fn detach_children(
    run_dir: &RunDir,
    agent: &Agent<'_>,
    parent: &Record,
    unreleased: Unreleased,
) {
    for interface in parent.children.iter().rev() {
        let key = Key { container_id: parent.container_id.clone(), interface: interface.clone() };
        // ADD may not have got this far, or have found the name taken.
        let is_ours = match run_dir.load_record(key.id()) {
            Ok(None) => {
                teardown::remove_records(run_dir, key.id()).unwrap_or_else(warn);
                let leases = Leases::in_state_dir(&agent_dirs(run_dir).state_dir);
                teardown::release_lease(&leases, key.id()).unwrap_or_else(warn);
                false
            }
            Ok(Some(child)) => child.parent == Some(parent.id()),
            Err(_) => true,
        };
        if is_ours {
            let netns = Some(parent.netns.path.clone()).filter(|path| path.exists());
            detach(run_dir, agent, &key, &Hints { netns, unreleased, ..Hints::default() });
        }
    }
}

/// The extra interfaces of a primary one whose record is damaged, or went with
/// a reboot.
fn lost_children(run_dir: &RunDir, leases: &Leases, key: &Key, damaged: bool) -> BTreeSet<IfName> {
    let records = if damaged { run_dir.record_ids().unwrap_or_default() } else { Vec::new() };
    let recorded = (records.into_iter().filter_map(|id| run_dir.load_record(id).ok()?))
        .filter(|record| record.parent == Some(key.id()))
        .map(|record| record.interface);
    let leased = (leases.ids().into_iter().flatten())
        .filter(|id| !run_dir.record(*id).exists())
        .filter_map(|id| leases.load(id).ok()?)
        .filter(|lease| lease.interface != key.interface)
        .filter(|lease| lease.container_id == key.container_id)
        .map(|lease| lease.interface);
    recorded.chain(leased).collect()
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
    let keep = match weir_wiring::ipam::call(lease, "DEL", hints.netns.as_deref()) {
        Ok(_) => false,
        Err(error) => {
            let hung = matches!(error.failure, Failure::TimedOut(_));
            warn(error);
            if record.is_none() {
                return;
            }
            hung || hints.unreleased == Unreleased::Keep
        }
    };
    if keep { leases.save(lease) } else { leases.remove(id) }.unwrap_or_else(warn);
}
