//! Takes what the agent made out of the kernel and off the disk.

use std::{fs, io, path::Path};

use anyhow::{Context, Result, bail};
use weir_api::{
    lease::Leases,
    record::{Kind, Record},
    store,
};
use weir_bpf::pins;
use weir_dataplane::maps::Owner;
use weir_net::link::IfIndex;
use weir_wiring::{
    link_record::LinkRecords,
    presence::{self, Presence},
    teardown,
};

use super::uninstall::Failures;
use crate::{bond, controller, dirs::Dirs, k8s::resources, lock::InstanceLock, sharing::meters};

/// Frees every pod of Weir's programs, qdiscs and ifbs. Bonds are taken apart;
/// every other interface keeps working.
pub fn pods(_lock: &InstanceLock, dirs: &Dirs, force: bool, failures: &mut Failures) {
    let run_dir = dirs.run();
    // The programs go first: without its qdisc, a pod's packets would be policed.
    failures.note(pins::unpin_all(&dirs.bpf().all_links()).context("cannot detach the programs"));
    // A pod of release 0.1.0 has its interface's index in the maps alone.
    let owners = pins::owners(&dirs.bpf()).unwrap_or_default();
    for id in failures.note(run_dir.record_ids()).unwrap_or_default() {
        let record = run_dir.load_record(id).inspect_err(|error| eprintln!("warning: {error}"));
        let freed =
            record.ok().flatten().as_ref().map_or(Ok(()), |it| free(dirs, it, &owners, force));
        // The record of a pod that could not be freed stays, for another try.
        failures.note(freed.and_then(|()| Ok(run_dir.remove_record(id)?)));
    }
    failures.note(weir_bpf::unpin_tracers(&dirs.bpf()));
    failures.note(bond::restore_uplinks(&dirs.bpf()));
    failures.note(meters::remove_filters(&dirs.bpf()));
    failures.note(remove_tree(&dirs.bpf().maps()));
    // The host's IPAM plugins may not run here, which is no reason to stay installed.
    for error in teardown::release_orphaned_leases(&run_dir, &dirs.bpf(), &dirs.state_dir) {
        eprintln!("warning: {error}");
    }
}

fn free(dirs: &Dirs, record: &Record, owners: &[Owner], force: bool) -> Result<()> {
    let free = || {
        let links = LinkRecords::of(&dirs.run()).load_for(record);
        let owner = owners.iter().find(|it| {
            it.attachment == record.id().0 && it.created_micros == record.created_micros
        });
        let index = owner.map(|owner| IfIndex(owner.ifindex));
        let netns = match presence::locate(&record.netns, links.as_ref())? {
            Presence::Here(netns) => Some(netns),
            Presence::Unreachable if !force => bail!(
                "its namespace {:?} cannot be seen from here; mount its folder, or give --force",
                record.netns.path
            ),
            Presence::Unreachable | Presence::Gone => None,
        };
        teardown::strip(record.id(), netns, &record.interface, index, links.as_ref())?;
        if matches!(record.kind, Kind::Bonded(_))
            && let Some(error) = teardown::unwire(&dirs.run(), record).pop()
        {
            return Err(error.into());
        }
        anyhow::Ok(())
    };
    free().with_context(|| format!("cannot free {} of {}", record.interface, record.pod_name()))
}

/// Removes Weir's own files, and each folder that is then empty. A folder that
/// a flag names may hold someone else's too.
pub fn folders(dirs: &Dirs) -> Result<()> {
    let run_dir = dirs.run();
    remove_tree(&run_dir.records())?;
    remove_tree(&LinkRecords::of(&run_dir).0)?;
    let shared = [run_dir.agent_dirs(), run_dir.socket(), run_dir.last_good_config()];
    let own = controller::FILES.map(|it| dirs.run_dir.join(it));
    for path in shared.iter().chain(&own) {
        store::remove(path)?;
    }
    store::remove(&resources::marker(&dirs.state_dir))?;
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
