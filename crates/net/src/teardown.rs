//! Undoing the wiring, for DEL and for the agent's sweep. Each function may be
//! repeated, copes with wiring that was never finished, and carries on past
//! errors, which it returns.

use std::{
    io,
    path::{Path, PathBuf},
};

use weir_api::{
    bond::{BondRecord, Member},
    lease::{Lease, Leases},
    names::AttachmentId,
    paths::{BpfDir, RunDir},
    record::{Kind, Record},
};

use crate::{
    NetError, Result, ipam,
    link::Link,
    member::{self, Mark},
    netlink::Netlink,
    netns::Netns,
    veth,
};

/// Removes the links that ADD made and gives back those that it claimed,
/// whether or not the namespace still exists.
pub fn unwire(record: &Record) -> Vec<NetError> {
    let id = record.id();
    let bond = match &record.kind {
        Kind::Chained | Kind::Adopted => return Vec::new(),
        Kind::Routed { .. } => return errors([on_host(|host| delete_pair(host, id))]),
        Kind::Bonded(bond) => &**bond,
    };
    let (pod, found) = match Netns::find(&record.netns) {
        Ok(pod) => (pod, Ok(())),
        Err(error) => (None, Err(error)),
    };
    let in_pod = |work: &dyn Fn(&Netlink) -> Result<()>| {
        pod.as_ref().map_or(Ok(()), |pod| work(&pod.netlink()?))
    };
    let mut errors = errors(match bond {
        BondRecord::Links { .. } => [found, in_pod(&|pod| delete_pair(pod, id))],
        BondRecord::Kernel { .. } => [
            found,
            in_pod(&|pod| delete_if("bond", pod, pod.link_by_name(record.interface.as_str())?)),
        ],
        BondRecord::Uplink { route_table, .. } => [
            on_host(|host| delete_pair(host, id)),
            found.and(route_table.map_or(Ok(()), |table| in_pod(&|pod| pod.delete_rules(table)))),
        ],
    });
    if !bond.members().is_empty() {
        errors.extend(return_members(id, pod.as_ref(), bond.members()));
    }
    errors
}

/// Does the same for an attachment whose record is lost or damaged, by the
/// links' names and marks.
pub fn unwire_unrecorded(id: AttachmentId, pod: Option<&Netns>) -> Vec<NetError> {
    let in_pod = |pod: &Netns| {
        let pod = pod.netlink()?;
        delete_pair(&pod, id)?;
        let is_ours = |link: &Link| Mark::of(link).is_some_and(|mark| mark.owner == id);
        match pod.links()?.into_iter().find(is_ours).and_then(|member| member.controller) {
            Some(bond) => delete_if("bond", &pod, pod.link_by_index(bond)?),
            None => Ok(()),
        }
    };
    let mut errors = errors([on_host(|host| delete_pair(host, id)), pod.map_or(Ok(()), in_pod)]);
    errors.extend(return_members(id, pod, &[]));
    errors
}

/// Restores the links in `netns` that are still marked by a bond whose record
/// or namespace is gone. A dead pod's NICs can return to the host long after
/// its record was swept.
pub fn restore_strays(run_dir: &RunDir, netns: &Netns) -> Vec<NetError> {
    let former = |mark: Mark| match run_dir.load_record(mark.owner).ok()? {
        Some(Record { netns, kind: Kind::Bonded(bond), .. }) => {
            matches!(Netns::find(&netns), Ok(None)).then(|| mark.completed_by(bond.members()))
        }
        _ => Some(mark.former),
    };
    member::give_back(netns, None, former).unwrap_or_else(|error| vec![error])
}

fn return_members(id: AttachmentId, pod: Option<&Netns>, recorded: &[Member]) -> Vec<NetError> {
    let host = match Netns::current() {
        Ok(host) => host,
        Err(error) => return vec![error],
    };
    let former = |mark: Mark| (mark.owner == id).then(|| mark.completed_by(recorded));
    let turns = pod.map(|pod| (pod, Some(&host))).into_iter().chain([(&host, None)]);
    turns
        .map(|(netns, home)| member::give_back(netns, home, former))
        .flat_map(|outcome| outcome.unwrap_or_else(|error| vec![error]))
        .collect()
}

fn errors(outcomes: impl IntoIterator<Item = Result<()>>) -> Vec<NetError> {
    outcomes.into_iter().filter_map(Result::err).collect()
}

fn on_host(work: impl FnOnce(&Netlink) -> Result<()>) -> Result<()> {
    work(&Netlink::open()?)
}

fn delete_pair(netlink: &Netlink, id: AttachmentId) -> Result<()> {
    delete_if("veth", netlink, netlink.link_by_name(veth::outer_name(id).as_str())?)
}

fn delete_if(kind: &str, netlink: &Netlink, link: Option<Link>) -> Result<()> {
    link.filter(|link| link.is_kind(kind)).map_or(Ok(()), |link| netlink.delete_link(&link))
}

/// Releases the attachment's lease, if the state dir holds one. The file stays
/// until the IPAM plugin has agreed.
pub fn release_lease(leases: &Leases, id: AttachmentId) -> Result<()> {
    let release = || -> std::result::Result<(), Box<dyn std::error::Error + Send + Sync>> {
        if let Some(lease) = leases.load(id)? {
            ipam::call(&lease, "DEL", None)?;
        }
        Ok(leases.remove(id)?)
    };
    release().map_err(|error| NetError::new("release an address", io::Error::other(error)))
}

/// The leases in the state dir that have no record: after a sweep, a reboot, or
/// a DEL that IPAM failed. A record can be lost under a running pod, so its
/// folder of pins must be gone too.
pub fn orphaned_leases(run_dir: &RunDir, bpf_dir: &BpfDir, leases: &Leases) -> Vec<Lease> {
    let is_absent = |path: PathBuf| matches!(path.try_exists(), Ok(false));
    (leases.ids().into_iter().flatten())
        .filter(|id| is_absent(run_dir.record(*id)) && is_absent(bpf_dir.links(*id)))
        .filter_map(|id| leases.load(id).ok()?)
        .collect()
}

/// Releases those leases, for the agent. It runs IPAM plugins, so it can block
/// for their time-outs. In a container a plugin would not find its own state,
/// and would report success: there the leases are left to the CNI plugin.
pub fn release_orphaned_leases(
    run_dir: &RunDir,
    bpf_dir: &BpfDir,
    state_dir: &Path,
) -> Vec<NetError> {
    let leases = Leases::in_state_dir(state_dir);
    let orphans = orphaned_leases(run_dir, bpf_dir, &leases).into_iter();
    let orphans = orphans.filter(|lease| lease.plugin.root == ipam::own_root());
    errors(orphans.map(|lease| release_lease(&leases, lease.id())))
}
