//! Claiming a bond's member links, and giving them back as they were.
//!
//! A claim is a mark in the link's alias, which names the attachment and holds
//! the link's former state. It goes on first and comes off last, and it travels
//! with the link: a NIC that the kernel returns from a dead namespace, perhaps
//! under another name, still says how to restore it.

use std::{
    os::fd::{AsFd, AsRawFd},
    sync::Mutex,
};

use weir_api::{
    bond::{Member, MemberOrigin},
    names::{AttachmentId, IfName, Mac},
};

use crate::{
    NetError, Result,
    address::Subnet,
    link::{self, Link},
    netlink::Netlink,
    netns::Netns,
    receive, sysctl, tc,
};

/// With the mark's format version.
const MARK_PREFIX: &str = "weir1 ";
const MAX_ALIAS_BYTES: usize = 255;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mark {
    pub owner: AttachmentId,
    /// Without its addresses, and without an alias too long to fit.
    pub former: Member,
}

impl Mark {
    pub fn of(link: &Link) -> Option<Self> {
        Self::in_alias(&link.alias)
    }

    pub fn in_alias(alias: &str) -> Option<Self> {
        let (owner, former) = alias.strip_prefix(MARK_PREFIX)?.split_once(' ')?;
        Some(Self { owner: owner.parse().ok()?, former: serde_json::from_str(former).ok()? })
    }

    /// The former state, with what did not fit if `recorded` has this member.
    pub(crate) fn completed_by(self, recorded: &[Member]) -> Member {
        recorded.iter().find(|it| it.name == self.former.name).cloned().unwrap_or(self.former)
    }

    fn text(owner: AttachmentId, member: &Member) -> String {
        let with_alias = |alias: &str| {
            let former =
                Member { alias: alias.to_owned(), addresses: Vec::new(), ..member.clone() };
            format!("{MARK_PREFIX}{owner} {}", serde_json::json!(former))
        };
        Some(with_alias(&member.alias))
            .filter(|text| text.len() <= MAX_ALIAS_BYTES)
            .unwrap_or_else(|| with_alias(""))
    }
}

/// Notes what DEL will have to restore. `netns` is where the link is now.
pub fn inspect(netns: &Netns, name: &IfName, origin: MemberOrigin) -> Result<Member> {
    let netlink = netns.netlink()?;
    let link = netlink.existing_link(name)?;
    let disabled = netns.run(|| sysctl::get(&sysctl::ipv6(&link.name, "disable_ipv6")))??;
    let addresses = netlink.addresses()?.into_iter();
    let addresses = addresses.filter(|address| address.link == link.index && address.configured);
    Ok(Member {
        name: name.clone(),
        mac: link.mac,
        mtu: link.mtu,
        origin,
        up: link.up,
        arp: link.arp,
        ipv6: disabled.as_deref() != Some("1"),
        addresses: addresses.map(|address| address.net).collect(),
        alias: link.alias,
    })
}

/// Marks the link, and leaves it in the pod, down.
pub fn claim(owner: AttachmentId, member: &Member, pod: &Netns) -> Result<Link> {
    let inside = pod.netlink()?;
    let host = (member.origin == MemberOrigin::Host).then(Netlink::open).transpose()?;
    let from = host.as_ref().unwrap_or(&inside);
    let mut change =
        link::change(from.existing_link(&member.name)?.index).alias(Mark::text(owner, member));
    if host.is_some() {
        // In one message, so that of two pods that race for a link only the
        // winner marks it.
        change = change.setns_by_fd(pod.as_fd().as_raw_fd());
    }
    from.set_link(format_args!("claim the member {}", member.name), change.down().build())?;
    inside.existing_link(&member.name)
}

/// Brings a claimed link up with nothing to say for itself.
pub fn prepare(pod: &Netns, link: &Link, mtu: u32, mac: Option<Mac>) -> Result<()> {
    let (netlink, name) = (pod.netlink()?, &link.name);
    if let Some(mac) = mac.filter(|mac| link.mac != Some(*mac)) {
        let action = format_args!("give {name} the MAC {mac} (failOverMac 1 needs no change)");
        netlink.set_link(action, link::change(link.index).address(mac.0.to_vec()).build())?;
    }
    let change = link::change(link.index).mtu(mtu).arp(false);
    netlink.set_link(format_args!("give {name} the MTU {mtu}"), change.build())?;
    pod.run(|| sysctl::set(&sysctl::ipv6(name, "disable_ipv6"), "1"))??;
    netlink.set_up(link)
}

/// Gives back the marked links in `netns` for which `former` has a state to
/// restore. `home` is the host, if `netns` is not.
pub(crate) fn give_back(
    netns: &Netns,
    home: Option<&Netns>,
    former: impl Fn(Mark) -> Option<Member>,
) -> Result<Vec<NetError>> {
    // The agent's sweep and its search for strays can meet on one link.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let netlink = netns.netlink()?;
    let marked = |link: Link| Mark::of(&link).and_then(&former).map(|former| (link, former));
    let members: Vec<_> = netlink.links()?.into_iter().filter_map(marked).collect();
    // All go down first: a macvlan refuses a MAC that a sibling still uses.
    let mut outcomes: Vec<_> = members.iter().map(|(link, _)| quieten(&netlink, link)).collect();
    for (link, former) in &members {
        outcomes.push(receive::reset(netns, &netlink, (link.index, &link.name)));
        outcomes.push(restore_settings(&netlink, link, former));
        outcomes.push(match home.filter(|_| former.origin == MemberOrigin::Host) {
            // The host's turn comes next, and finishes the job.
            Some(home) => {
                let change = link::change(link.index).setns_by_fd(home.as_fd().as_raw_fd());
                netlink.set_link(format_args!("return {} to the host", link.name), change.build())
            }
            None => finish(netns, &netlink, link, former),
        });
    }
    Ok(outcomes.into_iter().filter_map(Result::err).collect())
}

fn quieten(netlink: &Netlink, link: &Link) -> Result<()> {
    let change = link::change(link.index).down().build();
    netlink.set_link(format_args!("take {} down", link.name), change)?;
    tc::strip_link(netlink, link)
}

fn restore_settings(netlink: &Netlink, link: &Link, former: &Member) -> Result<()> {
    let mut change = link::change(link.index).mtu(former.mtu).arp(former.arp);
    if let Some(mac) = former.mac.filter(|mac| link.mac != Some(*mac)) {
        change = change.address(mac.0.to_vec());
    }
    netlink.set_link(format_args!("restore the MAC and MTU of {}", link.name), change.build())
}

/// The mark comes off even if a step fails: the link is then as good as it
/// will get, and must be free for the next pod.
fn finish(netns: &Netns, netlink: &Netlink, link: &Link, former: &Member) -> Result<()> {
    let mut link = link.clone();
    let mut outcome = Ok(());
    // A name from inside a pod, such as net1, means nothing on the host.
    if former.origin == MemberOrigin::Host && link.name != former.name.as_str() {
        let change = link::change(link.index).name(former.name.as_str()).build();
        outcome = (netlink.set_link(format_args!("rename {} back", link.name), change))
            .map(|()| link.name = former.name.to_string());
    }
    let disabled = if former.ipv6 { "0" } else { "1" };
    let key = sysctl::ipv6(&link.name, "disable_ipv6");
    outcome = outcome.and(netns.run(|| sysctl::set(&key, disabled)).flatten());
    if former.up {
        outcome = outcome.and(netlink.set_up(&link));
    }
    for address in &former.addresses {
        outcome = outcome.and(netlink.add_address(&link, *address, Subnet::OnLink));
    }
    let change = link::change(link.index).alias(&former.alias).build();
    outcome.and(netlink.set_link(format_args!("release the member {}", link.name), change))
}
