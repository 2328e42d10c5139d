//! Taking a bond's member links, and restoring them as they were.

use std::{
    os::fd::{AsFd, AsRawFd},
    sync::Mutex,
};

use rtnetlink::packet_route::{
    RouteNetlinkMessage,
    link::{LinkAttribute, LinkFlags, Prop},
};
use weir_api::{
    bond::{Member, MemberOrigin},
    names::{AttachmentId, IfName, Mac},
};
use weir_net::{
    NetError, Result,
    address::{self, Subnet},
    link::{self, Link},
    multicast,
    netlink::Netlink,
    netns::Netns,
    sysctl, tc,
};

use crate::claim::{Claim, OwnerAlias};

/// Notes what DEL will have to restore. `netns` is where the link is now.
pub fn inspect(netns: &Netns, name: &IfName, origin: MemberOrigin) -> Result<Claim> {
    let netlink = netns.netlink()?;
    let link = link::existing(&netlink, name)?;
    let disabled = netns.run(|| sysctl::get(&sysctl::ipv6(&link.name, "disable_ipv6")))??;
    let addresses = address::list(&netlink)?.into_iter();
    let addresses = addresses.filter(|address| address.link == link.index && address.configured);
    let former = Member {
        name: name.clone(),
        mac: link.mac,
        mtu: link.mtu,
        origin,
        up: link.is_up(),
        arp: !link.is(LinkFlags::Noarp),
        ipv6: disabled.as_deref() != Some("1"),
        addresses: addresses.map(|address| address.net).collect(),
        alias: link.alias.clone(),
    };
    Ok(Claim::new(former, &link))
}

/// Gives the link its owner's alias, and leaves it in the pod, down.
pub fn claim(owner: AttachmentId, member: &Member, pod: &Netns) -> Result<Link> {
    let inside = pod.netlink()?;
    let host = (member.origin == MemberOrigin::Host).then(Netlink::open).transpose()?;
    let from = host.as_ref().unwrap_or(&inside);
    let mut change = link::change(link::existing(from, &member.name)?.index)
        .alias(OwnerAlias::text(owner, member));
    if host.is_some() {
        // In one message, so that of two pods that race for a link only the
        // winner marks it.
        change = change.setns_by_fd(pod.as_fd().as_raw_fd());
    }
    link::set(from, format_args!("claim the member {}", member.name), change.down().build())?;
    link::existing(&inside, &member.name)
}

/// Brings a claimed link up with nothing to say for itself.
pub fn prepare(pod: &Netns, link: &Link, mtu: u32, mac: Option<Mac>) -> Result<()> {
    let (netlink, name) = (pod.netlink()?, &link.name);
    if let Some(mac) = mac.filter(|mac| link.mac != Some(*mac)) {
        let action = format_args!("give {name} the MAC {mac} (failOverMac 1 needs no change)");
        link::set(&netlink, action, link::change(link.index).address(mac.0.to_vec()).build())?;
    }
    let change = link::change(link.index).mtu(mtu).arp(false);
    link::set(&netlink, format_args!("give {name} the MTU {mtu}"), change.build())?;
    pod.run(|| sysctl::set(&sysctl::ipv6(name, "disable_ipv6"), "1"))??;
    link::set_up(&netlink, link)
}

/// Where a link is while it is restored.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Location<'a> {
    Pod { pod: &'a Netns, host: &'a Netns },
    Host(&'a Netns),
}

/// Restores the links that `pick` finds, each as its claim says. One that came
/// from the host is moved there, and must then be restored there too.
pub(crate) fn restore(
    location: Location<'_>,
    pick: impl FnOnce(&[Link]) -> Vec<(Link, AttachmentId, Claim)>,
) -> Result<Vec<NetError>> {
    // The agent's sweep and its search for orphans can meet on one link.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let (Location::Pod { pod: netns, .. } | Location::Host(netns)) = location;
    let netlink = netns.netlink()?;
    let members = pick(&link::list(&netlink)?);
    // All go down first: a macvlan refuses a MAC that a sibling still uses.
    let mut outcomes: Vec<_> = members.iter().map(|(link, ..)| set_down(&netlink, link)).collect();
    for (link, owner, claim) in &members {
        let former = &claim.former;
        outcomes.push(multicast::reset(netns, &netlink, link));
        outcomes.push(restore_settings(&netlink, link, former));
        outcomes.push(remove_altnames(&netlink, link, claim.added_altnames(link)));
        outcomes.push(match (location, former.origin) {
            (Location::Pod { host, .. }, MemberOrigin::Host) => {
                move_to_host(&netlink, link, *owner, former, host)
            }
            // Its addresses were the pod's.
            (Location::Host(_), MemberOrigin::Pod) => {
                finish(netns, &netlink, link, &left_down(former))
            }
            _ => finish(netns, &netlink, link, former),
        });
    }
    Ok(outcomes.into_iter().filter_map(Result::err).collect())
}

/// What a pod could have left on a link by itself. The kernel takes a link down,
/// and takes its addresses off, as it returns it to the host.
pub(crate) fn left_down(former: &Member) -> Member {
    Member { up: false, addresses: Vec::new(), ..former.clone() }
}

/// An uplink's links may be chosen by altname.
fn remove_altnames(netlink: &Netlink, link: &Link, names: Vec<String>) -> Result<()> {
    if names.is_empty() {
        return Ok(());
    }
    let names = LinkAttribute::PropList(names.into_iter().map(Prop::AltIfName).collect());
    let change = link::change(link.index).append_extra_attribute(names).build();
    let action = format_args!("remove the altnames of {}", link.name);
    netlink.request(action, RouteNetlinkMessage::DelLinkProp(change), 0).map(drop)
}

/// The link arrives with the name that it left with, and with the alias by which
/// the host's turn knows it, whatever the pod has made of both.
fn move_to_host(
    netlink: &Netlink,
    link: &Link,
    owner: AttachmentId,
    former: &Member,
    host: &Netns,
) -> Result<()> {
    let action = format_args!("return {} to the host", former.name);
    link::set(
        netlink,
        action,
        link::change(link.index).alias(OwnerAlias::text(owner, former)).build(),
    )?;
    let change = link::change(link.index).name(former.name.as_str());
    link::set(netlink, action, change.setns_by_fd(host.as_fd().as_raw_fd()).build())
}

fn set_down(netlink: &Netlink, link: &Link) -> Result<()> {
    let change = link::change(link.index).down().build();
    link::set(netlink, format_args!("take {} down", link.name), change)?;
    tc::strip_link(netlink, link)
}

fn restore_settings(netlink: &Netlink, link: &Link, former: &Member) -> Result<()> {
    let mut change = link::change(link.index).mtu(former.mtu).arp(former.arp);
    if let Some(mac) = former.mac.filter(|mac| link.mac != Some(*mac)) {
        change = change.address(mac.0.to_vec());
    }
    link::set(netlink, format_args!("restore the MAC and MTU of {}", link.name), change.build())
}

/// The alias comes off even if a step fails: the link is then as good as it
/// will get, and must be free for the next pod.
fn finish(netns: &Netns, netlink: &Netlink, link: &Link, former: &Member) -> Result<()> {
    let mut link = link.clone();
    let mut outcome = Ok(());
    // A name from inside a pod, such as net1, means nothing on the host.
    if former.origin == MemberOrigin::Host && link.name != former.name.as_str() {
        let change = link::change(link.index).name(former.name.as_str()).build();
        outcome = (link::set(netlink, format_args!("rename {} back", link.name), change))
            .map(|()| link.name = former.name.to_string());
    }
    let disabled = if former.ipv6 { "0" } else { "1" };
    let key = sysctl::ipv6(&link.name, "disable_ipv6");
    outcome = outcome.and(netns.run(|| sysctl::set(&key, disabled)).flatten());
    if former.up {
        outcome = outcome.and(link::set_up(netlink, &link));
    }
    for address in &former.addresses {
        outcome = outcome.and(address::add(netlink, &link, *address, Subnet::OnLink));
    }
    let change = link::change(link.index).alias(&former.alias).build();
    outcome.and(link::set(netlink, format_args!("release the member {}", link.name), change))
}
