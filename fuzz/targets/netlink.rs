//! What comes out of a pod's namespace: netlink's messages, a link's alias, and the list of
//! packet sockets.

#![no_main]

use weir_net::{
    changes::Changes,
    link::{IfIndex, Link},
    netlink,
    nsid::NetnsId,
    taps,
    tc::filter::Filter,
};
use weir_wiring::claim::OwnerAlias;

libfuzzer_sys::fuzz_target!(|datagram: &[u8]| {
    let mut changes = Changes::default();
    changes.add(Some(NetnsId(7)), datagram);
    assert!(changes.host_links.is_empty(), "a pod's event was taken for the host's");
    assert!(changes.namespaces.iter().all(|netns| *netns == NetnsId(7)));
    changes.add(None, datagram);

    for filter in netlink::messages(datagram).filter_map(|(_, body)| Filter::parse(body)) {
        assert!(filter.handle != 0 && (filter.is_bpf || !filter.is_ours()));
    }
    let table = String::from_utf8_lossy(datagram);
    assert!(!taps::lists(&table, IfIndex(2)) || table.contains("0003"));

    for link in netlink::messages(datagram).filter_map(|(_, body)| Link::parse(body)) {
        assert!(link.vlan_tag().is_none() || link.is_kind("vlan"));
        if let Some(alias) = OwnerAlias::parse(&link.alias) {
            assert!(alias.former.addresses.is_empty(), "an alias gave an address");
        }
    }
});
