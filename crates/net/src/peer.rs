//! Finding the other end of a pod's interface.

use crate::{
    Result,
    link::{self, Link},
    netlink::Netlink,
    netns::Netns,
    nsid,
};

/// The far end of a pod's veth or netkit.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum HostEnd {
    OnHost(Link),
    /// A bond's port.
    InPod(Link),
}

/// `None` for anything but a pair whose peer is on the host or in the pod.
///
/// The previous plugin's result is not consulted: some plugins misuse its
/// fields. Nor is the peer's ifindex enough, since ifindexes repeat across
/// namespaces.
pub fn host_end(
    host: &Netlink,
    netns: &Netns,
    pod: &Netlink,
    link: &Link,
) -> Result<Option<HostEnd>> {
    let Some(peer) = link.peer.filter(|_| link.is_pair()) else { return Ok(None) };
    if link.peer_netns.is_none() {
        return Ok(link::by_index(pod, peer)?.map(HostEnd::InPod));
    }
    let Some(end) = link::by_index(host, peer)? else { return Ok(None) };
    let leads_back = end.kind == link.kind
        && end.peer == Some(link.index)
        && end.peer_netns.is_some()
        && end.peer_netns == nsid::get(host, netns)?;
    Ok(leads_back.then_some(HostEnd::OnHost(end)))
}
