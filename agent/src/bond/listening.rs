//! What a pod on an uplink listens for, so that it is spared the other broadcasts.

use std::net::IpAddr;

use anyhow::Result;
use weir_dataplane::bond::{Filtering, Listener, MAX_LISTEN_KEYS, MacAddr, topic::ListenKey};
use weir_net::{address, link::Link, multicast, netlink::Netlink, netns::Netns};

/// An address that is still tentative counts: its owner must hear of a duplicate.
pub fn update(listener: &Listener, netns: &Netns, pod: &Netlink, own: &Link) -> Result<()> {
    listener.update(|| {
        let addresses = address::list(pod)?.into_iter().filter(|it| it.link == own.index);
        let of_addresses = addresses.map(|address| match address.net.addr() {
            IpAddr::V4(address) => ListenKey::ipv4(address.octets()),
            IpAddr::V6(address) => {
                let [.., a, b, c] = address.octets();
                ListenKey::ipv6([a, b, c])
            }
        });
        let groups = multicast::memberships(netns)?.into_iter().filter(|it| it.link == own.index);
        let of_groups = groups.filter_map(|group| ListenKey::group(MacAddr::new(group.address.0)));
        let mut keys = Vec::new();
        for key in of_addresses.chain(of_groups) {
            if keys.len() <= MAX_LISTEN_KEYS && !keys.contains(&key) {
                keys.push(key);
            }
        }
        let takes_all = own.is_promiscuous || own.is_allmulti;
        Ok((if takes_all { Filtering::AllGroups } else { Filtering::On }, keys))
    })
}
