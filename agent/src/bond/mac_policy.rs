//! `failOverMac`: which link should have which address. Pure.

use weir_api::{bond::MacPolicy, names::Mac};
use weir_net::link::Link;

/// The addresses to set, in order. `spares` are those that the members came with.
pub fn changes<'a>(
    policy: MacPolicy,
    bond: &'a Link,
    members: &[&'a Link],
    active: Option<&'a Link>,
    spares: &[Mac],
) -> Vec<(&'a Link, Mac)> {
    let members = || members.iter().copied();
    let wanted: Vec<_> = match (policy, active) {
        (MacPolicy::None, _) => members().map(|link| (link, bond.mac)).collect(),
        (_, None) => Vec::new(),
        (MacPolicy::Active, Some(active)) => vec![(bond, active.mac)],
        (MacPolicy::Follow, Some(active)) => {
            let standbys = || members().filter(|link| link.index != active.index);
            let is_free =
                |mac: &Option<Mac>| *mac != bond.mac && standbys().all(|link| link.mac != *mac);
            let free = spares.iter().map(|mac| Some(*mac)).filter(is_free);
            // The old member first: some NICs refuse an address that a sibling has.
            let holders = standbys().filter(|link| link.mac == bond.mac);
            holders.zip(free).chain([(active, bond.mac)]).collect()
        }
    };
    let mut changes = Vec::new();
    for (link, mac) in wanted {
        if let Some(mac) = mac
            && link.mac != Some(mac)
        {
            changes.push((link, mac));
        }
    }
    changes
}

#[cfg(test)]
mod tests {
    use weir_net::link::IfIndex;

    use super::*;

    /// The bond is link 0. It and its first member have address 1, and the second, which
    /// has just become active, has address 2.
    fn after_a_switch(policy: MacPolicy) -> Vec<(u32, u8)> {
        let link = |index, mac| Link {
            index: IfIndex(index),
            mac: Some(Mac([mac; 6])),
            ..Link::default()
        };
        let (bond, old, new) = (link(0, 1), link(1, 1), link(2, 2));
        let changes =
            changes(policy, &bond, &[&old, &new], Some(&new), &[Mac([1; 6]), Mac([2; 6])]);
        changes.iter().map(|(link, mac)| (link.index.0, mac.0[0])).collect()
    }

    #[test]
    fn each_policy_moves_the_addresses_its_own_way() {
        assert_eq!(after_a_switch(MacPolicy::None), [(2, 1)]);
        assert_eq!(after_a_switch(MacPolicy::Active), [(0, 2)]);
        assert_eq!(after_a_switch(MacPolicy::Follow), [(1, 2), (2, 1)]);
    }
}
