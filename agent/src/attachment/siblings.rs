//! Finding the other links that a pod's primary CNI has made, where no CNI result lists
//! them: the pod was adopted, or their plugin runs after Weir.
//!
//! A secondary network's veth looks just the same, and must not fall under the primary
//! interface's limits. So only the names that primary CNIs are known to use count.

use anyhow::Result;
use weir_net::{link, peer::HostEnd};
use weir_wiring::{endpoint::Endpoint, link_record::LinkRecord};

/// EKS's links for the other address family, and for further network cards.
const PREFIXES: [&str; 3] = ["v4if", "v6if", "mNicIf"];

/// Adds them to `links`, and says whether any is new. They stay there by index, so
/// renaming one does not free it.
pub fn find(endpoint: &Endpoint<'_>, links: &mut LinkRecord) -> Result<bool> {
    if !matches!(endpoint.peer, Some(HostEnd::OnHost(_))) {
        return Ok(false);
    }
    let mut is_any_new = false;
    for link in link::list(&endpoint.netlink)? {
        if link.is_pair()
            && link.peer_netns == endpoint.link.peer_netns
            && PREFIXES.iter().any(|prefix| link.name.starts_with(prefix))
        {
            is_any_new |= links.add_sibling(link.index);
        }
    }
    Ok(is_any_new)
}
