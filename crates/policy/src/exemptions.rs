//! Which peers an attachment's limits leave alone.

use std::collections::BTreeMap;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use weir_dataplane::maps::Peers;

/// The longest prefix that has a peer decides. A peer in none is limited.
pub type Exemptions = BTreeMap<IpNet, Peers>;

/// Exempts the peers in `unshaped`, and also all outside of `shaped` unless that is empty.
pub fn combine<'a>(unshaped: impl Iterator<Item = &'a IpNet>, shaped: &[IpNet]) -> Exemptions {
    let mut table: Exemptions = unshaped.map(|subnet| (subnet.trunc(), Peers::Exempt)).collect();
    if shaped.is_empty() {
        return table;
    }
    let is_exempt = |subnet: &&IpNet| table.keys().any(|exempt| exempt.contains(*subnet));
    let limited: Vec<_> = shaped.iter().filter(|it| !is_exempt(it)).map(IpNet::trunc).collect();
    table.insert(Ipv4Net::default().into(), Peers::Exempt);
    table.insert(Ipv6Net::default().into(), Peers::Exempt);
    table.extend(limited.into_iter().map(|subnet| (subnet, Peers::Limited)));
    table
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr};

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn address(top: u8) -> IpAddr {
        Ipv4Addr::new(top, 0, 0, 0).into()
    }

    fn subnets() -> impl Strategy<Value = Vec<IpNet>> {
        let subnet = |(top, len)| IpNet::new(address(top), len).unwrap();
        prop::collection::vec((any::<u8>(), 0..5u8).prop_map(subnet), 0..4)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_longest_prefix_says_what_the_lists_do(unshaped in subnets(), shaped in subnets()) {
            let table = combine(unshaped.iter(), &shaped);
            for peer in (0..=255).map(address).chain(["fd00::1".parse().unwrap()]) {
                let is_in = |list: &[IpNet]| list.iter().any(|subnet| subnet.contains(&peer));
                let found = table.iter().filter(|(subnet, _)| subnet.contains(&peer));
                let found = found.max_by_key(|(subnet, _)| subnet.prefix_len()).map(|it| *it.1);
                let is_exempt = is_in(&unshaped) || (!shaped.is_empty() && !is_in(&shaped));
                prop_assert_eq!(found == Some(Peers::Exempt), is_exempt, "{}", peer);
            }
        }
    }
}
