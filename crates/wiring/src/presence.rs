//! Whether a pod's namespace still exists.
//!
//! A path that leads nowhere proves nothing: the folder may not be mounted, or a
//! mount may not have propagated. The proof is the host's number for the
//! namespace, which is free or another's only once the namespace has ended.

use std::{
    fs,
    path::{Path, PathBuf},
};

use weir_api::record::{NetnsCookie, NetnsRef};
use weir_net::{Result, netlink::Netlink, netns::Netns, nsid};

use crate::link_record::LinkRecord;

/// Where containerd, CRI-O and Docker mount namespaces. `/var/run` is mostly `/run`.
pub const FOLDERS: [&str; 4] =
    ["/run/netns", "/var/run/netns", "/run/docker/netns", "/var/run/docker/netns"];

#[derive(Debug)]
pub enum Presence {
    Here(Netns),
    /// It cannot be opened, and may well be alive.
    Unreachable,
    Gone,
}

/// The calling thread must be in the node's own namespace.
pub fn locate(wanted: &NetnsRef, links: Option<&LinkRecord>) -> Result<Presence> {
    if let Some(netns) = Netns::find(wanted)? {
        return Ok(Presence::Here(netns));
    }
    let (host, own_cookie) = (Netlink::open()?, Netns::current()?.cookie()?);
    // The numbers that the namespace could still have.
    let mut suspects = nsid::list(&host)?;
    match links {
        Some(links) if links.host != own_cookie => return Ok(Presence::Unreachable),
        Some(links) => suspects.retain(|id| *id == links.nsid),
        // With no number to go by, the folder must at least be seen to work.
        None if wanted.path.exists() || open_all(siblings(&wanted.path)).next().is_none() => {
            return Ok(Presence::Unreachable);
        }
        None => {}
    }
    if links.is_some() && suspects.is_empty() {
        return Ok(Presence::Gone);
    }
    for (_, netns, cookie) in open_all(siblings(&wanted.path).chain(mounted(&[]))) {
        if cookie == wanted.cookie {
            return Ok(Presence::Here(netns));
        }
        if let Some(id) = nsid::get(&host, &netns)? {
            suspects.remove(&id);
        }
    }
    Ok(if suspects.is_empty() { Presence::Gone } else { Presence::Unreachable })
}

fn files_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The files in the runtimes' [`FOLDERS`], and in `more`.
pub fn mounted(more: &[PathBuf]) -> impl Iterator<Item = PathBuf> {
    FOLDERS.iter().map(Path::new).chain(more.iter().map(PathBuf::as_path)).flat_map(files_in)
}

/// The paths that the same runtime would give other namespaces.
fn siblings(path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let is_of_process = path.starts_with("/proc");
    let folder = if is_of_process { Path::new("/proc") } else { path.parent().unwrap_or(path) };
    files_in(folder).map(move |file| if is_of_process { file.join("ns/net") } else { file })
}

/// Those of `paths` that are network namespaces. Namespaces come and go, and
/// leave plain files behind.
pub fn open_all(
    paths: impl Iterator<Item = PathBuf>,
) -> impl Iterator<Item = (PathBuf, Netns, NetnsCookie)> {
    paths.filter_map(|path| {
        let netns = Netns::open(&path).ok()?;
        let cookie = netns.cookie().ok()?;
        Some((path, netns, cookie))
    })
}
