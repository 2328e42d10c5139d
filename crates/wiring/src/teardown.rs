//! Undoing the wiring, for DEL and for the agent's sweep. Each function may be
//! repeated, copes with wiring that was never finished, and carries on past
//! errors, which it returns.

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use weir_api::{
    bond::{BondRecord, Member, MemberOrigin},
    lease::{Lease, Leases},
    names::{AttachmentId, IfName},
    paths::{BpfDir, RunDir},
    record::{Kind, Record},
    store::StoreError,
};
use weir_net::{
    NetError, Result,
    link::{self, IfIndex, Link},
    netlink::Netlink,
    netns::Netns,
    route,
};

use crate::{
    claim::{Claim, OwnerAlias},
    endpoint::{Endpoint, Host},
    ipam,
    link_record::{LinkRecord, LinkRecords},
    member::{self, Location},
    veth,
};

/// ADD writes the link record a moment before the record.
const ADD_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a dead pod's NICs are waited for. A socket that lingers in its
/// namespace keeps them for minutes.
const MEMBER_TIMEOUT: Duration = Duration::from_secs(3600);

/// Removes the links that ADD made and gives back those that it claimed,
/// whether or not the namespace still exists.
pub fn unwire(run_dir: &RunDir, record: &Record) -> Vec<NetError> {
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
            in_pod(&|pod| delete_if("bond", pod, link::by_name(pod, record.interface.as_str())?)),
        ],
        BondRecord::Uplink { route_table, .. } => [
            on_host(|host| delete_pair(host, id)),
            found.and(
                route_table.map_or(Ok(()), |table| in_pod(&|pod| route::delete_rules(pod, table))),
            ),
        ],
    });
    if !bond.members().is_empty() {
        let claims = LinkRecords::of(run_dir).claims_for(record);
        errors.extend(restore_members(run_dir, id, pod.as_ref(), &claims));
    }
    errors
}

/// Takes off an interface what the agent put on it, but for the pins. `netns` is the
/// pod's, if it is still there.
pub fn strip(
    id: AttachmentId,
    netns: Option<Netns>,
    interface: &IfName,
    index: Option<IfIndex>,
    links: Option<&LinkRecord>,
) -> Result<()> {
    let (host, index) = (Host::open()?, index.or(links.and_then(|links| links.interface)));
    if let Some(netns) = netns
        && let Some(mut endpoint) = Endpoint::open(&host, netns, interface, index)?
    {
        let opened = links.map_or(Ok(()), |links| endpoint.open_siblings(links));
        endpoint.strip(id, links).and(opened)?;
    }
    host.remove_ifb(id)
}

/// Does what [`unwire`] does for an attachment whose record is lost or damaged. With no link
/// record either, no link is moved: the kernel returns real NICs by itself.
pub fn unwire_unrecorded(run_dir: &RunDir, id: AttachmentId, pod: Option<&Netns>) -> Vec<NetError> {
    let claims = LinkRecords::of(run_dir).load(id).map(|links| links.members).unwrap_or_default();
    let in_pod = |pod: &Netns| {
        let pod = pod.netlink()?;
        delete_pair(&pod, id)?;
        let is_ours = |link: &Link| OwnerAlias::parse(&link.alias).is_some_and(|it| it.owner == id);
        match link::list(&pod)?.into_iter().find(is_ours).and_then(|member| member.controller) {
            Some(bond) => delete_if("bond", &pod, link::by_index(&pod, bond)?),
            None => Ok(()),
        }
    };
    let mut errors = errors([on_host(|host| delete_pair(host, id)), pod.map_or(Ok(()), in_pod)]);
    errors.extend(restore_members(run_dir, id, pod, &claims));
    errors
}

/// Afterwards the link record lists only the members that may yet come back.
fn restore_members(
    run_dir: &RunDir,
    id: AttachmentId,
    pod: Option<&Netns>,
    claims: &[Claim],
) -> Vec<NetError> {
    let host = match Netns::current() {
        Ok(host) => host,
        Err(error) => return vec![error],
    };
    let (mut errors, mut awaited) = (Vec::new(), claims.to_vec());
    let in_pod = pod.map(|pod| Location::Pod { pod, host: &host });
    for location in in_pod.into_iter().chain([Location::Host(&host)]) {
        let pick = |links: &[Link]| {
            let mut found = Vec::new();
            for claim in claims {
                let link = match location {
                    Location::Pod { .. } => claim.find_in_pod(id, links),
                    Location::Host(_) => claim.find_on_host(id, links),
                };
                if let Some(link) = link {
                    awaited.retain(|other| other != claim);
                    found.push((link.clone(), id, claim.clone()));
                }
            }
            found
        };
        errors.extend(member::restore(location, pick).unwrap_or_else(|error| vec![error]));
    }
    awaited.retain(Claim::outlives_its_pod);
    let link_records = LinkRecords::of(run_dir);
    if errors.is_empty()
        && let Some(links) = link_records.load(id)
        && links.members != awaited
        && link_records.save(id, &LinkRecord { members: awaited, ..links }).is_err()
    {
        // With a full run dir, a member that comes late has only its alias.
        let _ = link_records.remove(id);
    }
    errors
}

/// Removes the attachment's files, but for a link record that still awaits a
/// member. The record goes last.
pub fn remove_records(run_dir: &RunDir, id: AttachmentId) -> std::result::Result<(), StoreError> {
    let link_records = LinkRecords::of(run_dir);
    if link_records.load(id).is_none_or(|links| links.members.is_empty()) {
        link_records.remove(id)?;
    }
    run_dir.remove_record(id)
}

/// Restores the members that have come back to the host from a dead pod, which
/// can be long after its record was swept, and removes link records that have
/// outlived their use.
pub fn restore_orphaned_members(run_dir: &RunDir) -> Vec<NetError> {
    let (link_records, mut errors) = (LinkRecords::of(run_dir), Vec::new());
    for id in link_records.ids() {
        if !matches!(run_dir.record(id).try_exists(), Ok(false)) {
            continue;
        }
        let claims = link_records.load(id).map(|links| links.members).unwrap_or_default();
        let age = link_records.path(id).metadata().and_then(|file| file.modified());
        let age = age.ok().and_then(|modified| modified.elapsed().ok()).unwrap_or_default();
        if age > if claims.is_empty() { ADD_TIMEOUT } else { MEMBER_TIMEOUT } {
            let _ = link_records.remove(id);
        } else if claims.iter().any(Claim::outlives_its_pod) {
            errors.extend(restore_members(run_dir, id, None, &claims));
        }
    }
    let pick = |links: &[Link]| {
        let restorable = |link: &Link| {
            let OwnerAlias { owner, former } = OwnerAlias::parse(&link.alias)?;
            let record = run_dir.load_record(owner).ok().flatten();
            let claims = record.iter().flat_map(|record| link_records.claims_for(record));
            let mut claims = claims.filter(|claim| claim.find_on_host(owner, links) == Some(link));
            let claim = match (claims.next(), &record) {
                // A DEL is moving it.
                (Some(_), Some(record)) if !matches!(Netns::find(&record.netns), Ok(None)) => {
                    return None;
                }
                (Some(claim), _) => claim,
                (None, _) => Claim::by_alias(member::left_down(&former)),
            };
            Some((link.clone(), owner, claim))
        };
        links.iter().filter_map(restorable).collect()
    };
    let restored = Netns::current().and_then(|host| member::restore(Location::Host(&host), pick));
    errors.extend(restored.unwrap_or_else(|error| vec![error]));
    errors
}

/// Frees the links in a pod that still have the alias of a bond with no record.
/// They stay in the pod.
pub fn restore_orphaned_members_in(run_dir: &RunDir, pod: &Netns) -> Vec<NetError> {
    let restorable = |link: &Link| {
        let OwnerAlias { owner, former } = OwnerAlias::parse(&link.alias)?;
        let claim = Claim::by_alias(Member { origin: MemberOrigin::Pod, ..former });
        (!run_dir.record(owner).exists()).then(|| (link.clone(), owner, claim))
    };
    let pick = |links: &[Link]| links.iter().filter_map(restorable).collect();
    let restored =
        Netns::current().and_then(|host| member::restore(Location::Pod { pod, host: &host }, pick));
    restored.unwrap_or_else(|error| vec![error])
}

fn errors(outcomes: impl IntoIterator<Item = Result<()>>) -> Vec<NetError> {
    outcomes.into_iter().filter_map(Result::err).collect()
}

fn on_host(work: impl FnOnce(&Netlink) -> Result<()>) -> Result<()> {
    work(&Netlink::open()?)
}

fn delete_pair(netlink: &Netlink, id: AttachmentId) -> Result<()> {
    delete_if("veth", netlink, link::by_name(netlink, veth::outer_name(id).as_str())?)
}

fn delete_if(kind: &str, netlink: &Netlink, link: Option<Link>) -> Result<()> {
    link.filter(|link| link.is_kind(kind)).map_or(Ok(()), |link| link::delete(netlink, &link))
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
