//! From what the node config calls an uplink's links to the links themselves.

use std::fs;

use weir_api::{
    annotations::{Annotations, UPLINK_PREFIX},
    bond::MAX_MEMBERS,
    names::{Mac, UplinkName},
    networks::UplinkConfig,
};
use weir_dataplane::bond::{MAX_SEATS, Seat};
use weir_net::link::IfIndex;

use crate::bond::facts::Facts;

/// The Node's annotation, or else the config's list.
pub fn selectors(
    name: &UplinkName,
    config: &UplinkConfig,
    node: &Annotations,
) -> Result<Vec<String>, String> {
    let key = format!("{UPLINK_PREFIX}{name}");
    let annotated = node.get(&key).map(|list| {
        let items = list.split(',').map(str::trim).filter(|item| !item.is_empty());
        items.take(MAX_MEMBERS + 1).map(str::to_owned).collect::<Vec<_>>()
    });
    match annotated.filter(|items| !items.is_empty()).unwrap_or_else(|| config.links.clone()) {
        items if items.is_empty() => {
            Err(format!("it has no links in the node config, and the Node has no annotation {key}"))
        }
        items if items.len() > MAX_MEMBERS => {
            Err(format!("the Node's annotation {key} names more than {MAX_MEMBERS} links"))
        }
        items => Ok(items),
    }
}

/// The link with this name, altname, MAC or PCI address.
pub fn find<'a>(selector: &str, links: &'a [Facts]) -> Option<&'a Facts> {
    let first = |test: &dyn Fn(&Facts) -> bool| links.iter().find(|link| test(link));
    let named =
        first(&|link| link.name == selector || link.altnames.iter().any(|it| it == selector));
    named.or_else(|| match selector.parse::<Mac>().ok() {
        // A VLAN, bridge or bond borrows the address of a link beneath it.
        mac @ Some(_) => first(&|link| link.permanent_mac == mac).or_else(|| {
            let is_beneath =
                |link: &Facts| links.iter().any(|it| it.controller == Some(link.index));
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
fn pci_address(link: &Facts) -> Option<String> {
    let device = link.device.as_ref()?;
    if !device.starts_with("virtio") {
        return Some(device.clone());
    }
    let path = fs::canonicalize(format!("/sys/bus/virtio/devices/{device}")).ok()?;
    Some(path.parent()?.file_name()?.to_str()?.to_owned())
}

/// A seat for each of at most [`MAX_SEATS`] links, found or not. A link keeps
/// the seat that it has, and a newcomer avoids one that is just being left, so
/// that editing the list moves no traffic that it need not.
pub fn seats(wanted: &[Option<IfIndex>], held: [Option<IfIndex>; MAX_SEATS]) -> Vec<Seat> {
    let kept = |link: &Option<IfIndex>| link.and(Seat::all().find(|it| held[it.index()] == *link));
    let taken: Vec<_> = wanted.iter().filter_map(kept).collect();
    let mut free: Vec<_> = Seat::all().filter(|seat| !taken.contains(seat)).collect();
    free.sort_by_key(|seat| held[seat.index()].is_some());
    let mut free = free.into_iter();
    wanted.iter().filter_map(|link| kept(link).or_else(|| free.next())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_are_found_by_any_of_their_names() {
        let mac = "02:00:00:00:00:0a".parse().ok();
        let link = |index, name: &str| Facts {
            index: IfIndex(index),
            name: name.to_owned(),
            mac,
            ..Facts::default()
        };
        let nic = Facts {
            altnames: vec!["enp3s0f0np0".to_owned()],
            device: Some("0000:3b:00.0".to_owned()),
            controller: Some(IfIndex(1)),
            ..link(3, "eth0")
        };
        let links = [link(1, "br0"), Facts { peer: Some(IfIndex(3)), ..link(2, "eth0.5") }, nic];
        for selector in ["eth0", "enp3s0f0np0", "02:00:00:00:00:0A", "0000:3B:00.0", "3b:00.0"] {
            assert_eq!(find(selector, &links), Some(&links[2]), "{selector}");
        }
        assert_eq!(find("eth1", &links), None);
    }

    #[test]
    fn an_edited_list_leaves_links_in_their_seats() {
        let link = |index| Some(IfIndex(index));
        let held = [link(7), link(8), None, None, None, None, None, None];
        assert_eq!(seats(&[link(9), None, link(7)], held), [2, 3, 0].map(Seat::wrapping));
    }
}
