//! Undoing the wiring, for DEL and for the agent's sweep. Each function may be
//! repeated, copes with wiring that was never finished, and carries on past
//! errors, which it returns.

use std::{io, path::Path};

use weir_api::{
    lease::Leases,
    names::AttachmentId,
    paths::RunDir,
    record::{Kind, Record},
};

use crate::{NetError, Result, ipam, netlink::Netlink, netns::Netns, veth};

/// Removes the links that ADD made, whether or not the namespace still exists.
pub fn unwire(record: &Record) -> Vec<NetError> {
    if matches!(record.kind, Kind::Chained | Kind::Adopted) {
        return Vec::new();
    }
    let mut errors = Vec::new();
    let netns = Netns::find(&record.netns).map_err(|error| errors.push(error)).ok().flatten();
    errors.extend(unwire_unrecorded(record.id(), netns.as_ref()));
    errors
}

/// Does the same for an attachment whose record is lost or damaged.
pub fn unwire_unrecorded(id: AttachmentId, pod: Option<&Netns>) -> Vec<NetError> {
    let sockets = [Some(Netlink::open()), pod.map(Netns::netlink)];
    (sockets.into_iter().flatten())
        .filter_map(|netlink| netlink.and_then(|netlink| delete_pair(&netlink, id)).err())
        .collect()
}

fn delete_pair(netlink: &Netlink, id: AttachmentId) -> Result<()> {
    match netlink.link_by_name(veth::outer_name(id).as_str())? {
        Some(link) if link.is_kind("veth") => netlink.delete_link(&link),
        _ => Ok(()),
    }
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

/// Releases each lease in the state dir that has no record: after a sweep, a
/// reboot, or a DEL that IPAM failed. It runs IPAM plugins, so it can block for
/// their time-outs, and needs the host's file system.
pub fn release_orphaned_leases(run_dir: &RunDir, state_dir: &Path) -> Vec<NetError> {
    let leases = Leases::in_state_dir(state_dir);
    match leases.ids() {
        Err(error) => vec![NetError::new("release addresses", io::Error::other(error))],
        Ok(ids) => (ids.into_iter())
            .filter(|id| matches!(run_dir.record(*id).try_exists(), Ok(false)))
            .filter_map(|id| release_lease(&leases, id).err())
            .collect(),
    }
}
