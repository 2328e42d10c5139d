//! Takes what the agent made out of the kernel and off the disk.

use std::{fs, io, path::Path};

use anyhow::{Context, Result, bail};
use weir_api::{
    lease::Leases,
    record::{Kind, Record},
    store,
};
use weir_net::{
    link_record::LinkRecords,
    netlink::Netlink,
    presence::{self, Presence},
    tc, teardown,
};

use super::uninstall::Failures;
use crate::{
    bond,
    cli::Dirs,
    cluster::ClusterFile,
    kernel,
    reconcile::{Overrides, Takeover},
    sole::SoleAgent,
};

/// Frees every pod of Weir's programs, qdiscs and ifbs. Bonds are taken apart;
/// every other interface keeps working.
pub fn pods(_sole: &SoleAgent, dirs: &Dirs, force: bool, failures: &mut Failures) {
    let run_dir = dirs.run();
    // The programs go first: without its qdisc, a pod's packets would be policed.
    failures.note(unpin_all(&dirs.bpf().all_links()).context("cannot detach the programs"));
    for id in failures.note(run_dir.record_ids()).unwrap_or_default() {
        let record = run_dir.load_record(id).inspect_err(|error| eprintln!("warning: {error}"));
        let freed = record.ok().flatten().as_ref().map_or(Ok(()), |it| free(dirs, it, force));
        // The record of a pod that could not be freed stays, for another try.
        failures.note(freed.and_then(|()| Ok(run_dir.remove_record(id)?)));
    }
    failures.note(kernel::unpin_tracers(&dirs.bpf()));
    failures.note(bond::give_back_uplinks(&dirs.bpf()));
    failures.note(remove_tree(&dirs.bpf().maps()));
    // The host's IPAM plugins may not run here, which is no reason to stay installed.
    for error in teardown::release_orphaned_leases(&run_dir, &dirs.bpf(), &dirs.state_dir) {
        eprintln!("warning: {error}");
    }
}

fn free(dirs: &Dirs, record: &Record, force: bool) -> Result<()> {
    let free = || {
        let links = LinkRecords::of(&dirs.run()).load_for(record);
        match presence::locate(&record.netns, links.as_ref())? {
            Presence::Here(netns) => tc::strip(
                &Netlink::open()?,
                &netns,
                &record.interface,
                links.and_then(|links| links.interface),
            )?,
            Presence::Unreachable if !force => bail!(
                "its namespace {:?} cannot be seen from here; mount its folder, or give --force",
                record.netns.path
            ),
            Presence::Unreachable | Presence::Gone => {}
        }
        let is_bonded = matches!(record.kind, Kind::Bonded(_));
        is_bonded
            .then(|| teardown::unwire(&dirs.run(), record).pop())
            .flatten()
            .map_or(Ok(()), |error| Err(anyhow::Error::from(error)))
    };
    free().with_context(|| format!("cannot free {} of {}", record.interface, record.pod_name()))
}

fn unpin_all(dir: &Path) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        if path.is_dir() { unpin_all(&path) } else { kernel::unpin(&path) }?;
    }
    fs::remove_dir(dir)
}

/// Removes Weir's own files, and each folder that is then empty. A folder that
/// a flag names may hold someone else's too.
pub fn folders(dirs: &Dirs) -> Result<()> {
    let run_dir = dirs.run();
    remove_tree(&run_dir.records())?;
    remove_tree(&LinkRecords::of(&run_dir).0)?;
    let shared = [run_dir.agent_dirs(), run_dir.socket(), run_dir.last_good_config()];
    let own = [Overrides::FILE, ClusterFile::FILE, Takeover::FILE].map(|it| dirs.run_dir.join(it));
    for path in shared.iter().chain(&own) {
        store::remove(path)?;
    }
    let leases = Leases::in_state_dir(&dirs.state_dir);
    for dir in [leases.dir(), &dirs.state_dir, &dirs.run_dir, &dirs.bpf_dir] {
        fs::remove_dir(dir).ok();
    }
    Ok(())
}

fn remove_tree(dir: &Path) -> Result<()> {
    match fs::remove_dir_all(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome.with_context(|| format!("cannot remove {}", dir.display())),
    }
}
