//! Passing on to a bond's links what a pod, or a chained plugin, has set on its interface.
//!
//! The kernel's bond refuses a setting that its members cannot follow. A veth takes any, so such
//! a setting is undone afterwards, and reported.

use std::collections::BTreeSet;

use anyhow::Result;
use rtnetlink::packet_route::link::LinkFlags;
use weir_api::{bond::MacPolicy, names::Mac};
use weir_dataplane::bond::{Bond, BondFlags, MemberIndex};
use weir_net::{
    link::{self, Link},
    multicast,
    netlink::Netlink,
    netns::Netns,
};

use super::{announce_set::AnnounceSet, mac_policy};

/// The most multicast addresses copied to a member.
const MAX_GROUPS: usize = 1024;
/// A link under this loses its IPv6 settings, and would come back with IPv6 on.
const IPV6_MIN_MTU: u32 = 1280;

/// A bond's interface, its port and its members, as they are now.
pub struct BondLinks<'a> {
    pub netns: &'a Netns,
    pub pod: &'a Netlink,
    /// For the port and the members, which on an uplink are the host's.
    pub outer: &'a Netlink,
    pub bond: &'a Bond,
    pub own: &'a Link,
    pub port: &'a Link,
    pub members: Vec<(MemberIndex, Link)>,
}

/// What stands in the way of the pod's settings.
#[derive(Debug, Default)]
pub struct Obstacles {
    /// Each setting that has just been undone, and why.
    pub undone: Vec<String>,
    /// A member that carries less than the interface sends.
    pub narrow_member: Option<String>,
}

fn set_mtu(netlink: &Netlink, link: &Link, mtu: u32) -> weir_net::Result<()> {
    let change = link::change(link.index).mtu(mtu).build();
    link::set(netlink, format_args!("give {} the MTU {mtu}", link.name), change)
}

impl BondLinks<'_> {
    fn members(&self) -> impl Iterator<Item = &Link> {
        self.members.iter().map(|(_, link)| link)
    }

    /// The port keeps the last MTU that was followed.
    fn wanted_mtu(&self) -> u32 {
        self.own.mtu.max(self.port.mtu.min(IPV6_MIN_MTU))
    }

    fn undo_mtu(&self, cause: impl std::fmt::Display, obstacles: &mut Obstacles) -> Result<()> {
        set_mtu(self.pod, self.own, self.port.mtu)?;
        let (asked, kept) = (self.own.mtu, self.port.mtu);
        obstacles.undone.push(format!("the MTU {asked} is put back to {kept}: {cause}"));
        Ok(())
    }

    /// For a bond over the pod's own links.
    pub fn pass_on_mtu(&self, obstacles: &mut Obstacles) -> Result<()> {
        let mtu = self.wanted_mtu();
        if mtu == self.port.mtu {
            for member in self.members().filter(|member| member.mtu < mtu) {
                if let Err(error) = set_mtu(self.outer, member, mtu) {
                    obstacles.narrow_member =
                        Some(format!("{error}, so larger packets are lost on it"));
                }
            }
            return Ok(());
        }
        for (done, member) in self.members().enumerate() {
            if let Err(error) = set_mtu(self.outer, member, mtu) {
                self.members().take(done).try_for_each(|it| set_mtu(self.outer, it, it.mtu))?;
                return self.undo_mtu(error, obstacles);
            }
        }
        Ok(set_mtu(self.outer, self.port, mtu)?)
    }

    /// For a pod on an uplink, whose links are the host's to change. `most` is the node config's.
    pub fn follow_mtu_within(&self, most: u32, obstacles: &mut Obstacles) -> Result<()> {
        let (mut mtu, narrowest) = (self.wanted_mtu(), self.members().min_by_key(|link| link.mtu));
        let most = narrowest.map_or(most, |link| link.mtu.min(most));
        if mtu > self.port.mtu.max(most) {
            mtu = self.port.mtu;
            self.undo_mtu(format_args!("the uplink carries at most {most}"), obstacles)?;
        } else if mtu != self.port.mtu {
            set_mtu(self.outer, self.port, mtu)?;
        }
        if let Some(Link { name, mtu: carried, .. }) =
            narrowest.filter(|it| it.mtu < mtu.min(self.own.mtu))
        {
            obstacles.narrow_member = Some(format!(
                "its MTU is {mtu}, but {name} has {carried}, so larger packets are lost on it"
            ));
        }
        Ok(())
    }

    /// A pod on an uplink that could choose its MAC could take any other host's traffic.
    pub fn keep_mac(&self, mac: Mac, obstacles: &mut Obstacles) -> Result<()> {
        if let Some(asked) = self.own.mac.filter(|asked| *asked != mac) {
            link::set_mac(self.pod, self.own, mac)?;
            obstacles.undone.push(format!(
                "the MAC {asked} is put back to {mac}: on an uplink, only ADD can choose it, by the capability mac"
            ));
        }
        Ok(())
    }

    /// Says whether an address changed.
    pub fn apply_policy(&self, policy: MacPolicy, spares: &[Mac]) -> Result<bool> {
        let active = self.bond.state().active();
        let active = self.members.iter().find(|(index, _)| Some(*index) == active).map(|it| &it.1);
        let members: Vec<_> = self.members().collect();
        let changes = mac_policy::changes(policy, self.own, &members, active, spares);
        for (link, mac) in &changes {
            link::set_mac(self.pod, link, *mac)?;
        }
        Ok(!changes.is_empty())
    }

    /// Every member listens for all that the bond does, so a switch has no
    /// filter to move, and works without the agent.
    ///
    /// No event tells of a group that the pod joins, hence all multicast. The
    /// list is for NICs that may not do that, such as an untrusted VF.
    pub fn copy_filters(&self, policy: MacPolicy, announce_set: &AnnounceSet) -> Result<()> {
        // A NIC also filters VLANs, and replies to an address that only probes.
        let needs_all = self.own.is_promiscuous
            || announce_set.interfaces.iter().any(|it| it.mac.is_some() || !it.tags.is_empty())
            || (policy == MacPolicy::None && self.bond.has(BondFlags::PROBES));
        let mask = LinkFlags::Promisc | LinkFlags::Allmulti;
        let flags = if needs_all { mask } else { LinkFlags::Allmulti };
        let table = multicast::memberships(self.netns)?;
        let joined = table.iter().filter(|entry| entry.link == self.own.index);
        let groups: BTreeSet<_> = joined.map(|entry| entry.address).take(MAX_GROUPS).collect();
        for link in self.members() {
            if link.flags & mask != flags {
                link::set_flags(self.pod, link, mask, flags)?;
            }
            multicast::set_groups(self.netns, link, &table, &groups)?;
        }
        Ok(())
    }

    /// A veth has carrier while its other end is up. Says whether it came back.
    pub fn set_carrier(&self) -> Result<bool> {
        let has_link = self.bond.state().active().is_some();
        if self.port.is_up() != has_link {
            let flags = if has_link { LinkFlags::Up } else { LinkFlags::empty() };
            link::set_flags(self.outer, self.port, LinkFlags::Up, flags)?;
        }
        Ok(has_link && !self.port.is_up())
    }
}
