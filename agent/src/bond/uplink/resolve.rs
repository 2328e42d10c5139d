//! From what the node config calls an uplink's links to the links themselves.

use std::fs;

use weir_api::names::Mac;
use weir_dataplane::bond::{MAX_MEMBERS, MemberIndex};
use weir_net::link::{IfIndex, Link};

/// The link with this name, altname, MAC or PCI address.
pub fn find<'a>(selector: &str, links: &'a [Link]) -> Option<&'a Link> {
    let first = |test: &dyn Fn(&Link) -> bool| links.iter().find(|link| test(link));
    let named =
        first(&|link| link.name == selector || link.altnames.iter().any(|it| it == selector));
    named.or_else(|| match selector.parse::<Mac>().ok() {
        // A VLAN, bridge or bond borrows the address of a link beneath it.
        mac @ Some(_) => first(&|link| link.permanent_mac == mac).or_else(|| {
            let is_beneath = |link: &Link| links.iter().any(|it| it.controller == Some(link.index));
            first(&|link| link.mac == mac && link.parent().is_none() && !is_beneath(link))
        }),
        None => {
            let address = selector.to_ascii_lowercase();
            let addresses = [format!("0000:{address}"), address];
            first(&|link| pci_address(link).is_some_and(|found| addresses.contains(&found)))
        }
    })
}

/// A virtio NIC sits on a bus of its own, one step beneath the PCI device.
fn pci_address(link: &Link) -> Option<String> {
    let device = link.device.as_ref()?;
    if !device.starts_with("virtio") {
        return Some(device.clone());
    }
    let path = fs::canonicalize(format!("/sys/bus/virtio/devices/{device}")).ok()?;
    Some(path.parent()?.file_name()?.to_str()?.to_owned())
}

/// A member index for each of at most [`MAX_MEMBERS`] links, found or not. A link keeps
/// the index that it has, and a new one avoids one that is just being left, so
/// that editing the list moves no traffic that it need not.
pub fn member_indexes(
    wanted: &[Option<IfIndex>],
    current: [Option<IfIndex>; MAX_MEMBERS],
) -> Vec<MemberIndex> {
    let kept =
        |link: &Option<IfIndex>| link.and(MemberIndex::all().find(|it| current[it.get()] == *link));
    let taken: Vec<_> = wanted.iter().filter_map(kept).collect();
    let mut free: Vec<_> =
        MemberIndex::all().filter(|member_index| !taken.contains(member_index)).collect();
    free.sort_by_key(|member_index| current[member_index.get()].is_some());
    let mut free = free.into_iter();
    wanted.iter().filter_map(|link| kept(link).or_else(|| free.next())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_are_found_by_any_of_their_names() {
        let mac = "02:00:00:00:00:0a".parse().ok();
        let link = |index, name: &str| Link {
            index: IfIndex(index),
            name: name.to_owned(),
            mac,
            ..Link::default()
        };
        let nic = Link {
            altnames: vec!["enp3s0f0np0".to_owned()],
            device: Some("0000:3b:00.0".to_owned()),
            controller: Some(IfIndex(1)),
            ..link(3, "eth0")
        };
        let links = [link(1, "br0"), Link { peer: Some(IfIndex(3)), ..link(2, "eth0.5") }, nic];
        for selector in ["eth0", "enp3s0f0np0", "02:00:00:00:00:0A", "0000:3B:00.0", "3b:00.0"] {
            assert_eq!(find(selector, &links), Some(&links[2]), "{selector}");
        }
        assert_eq!(find("eth1", &links), None);
    }

    #[test]
    fn an_edited_list_leaves_links_their_indexes() {
        let link = |index| Some(IfIndex(index));
        let current = [link(7), link(8), None, None, None, None, None, None];
        assert_eq!(
            member_indexes(&[link(9), None, link(7)], current),
            [2, 3, 0].map(MemberIndex::wrapping)
        );
    }
}
