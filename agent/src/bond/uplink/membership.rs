//! Which of the host's links are an uplink's members.

use anyhow::Result;
use rtnetlink::packet_route::link::LinkFlags;
use tracing::warn;
use weir_api::text::Quoted;
use weir_dataplane::bond::{MemberIndex, MemberMask};
use weir_net::link::{self, IfIndex, Link};
use weir_policy::uplinks::UplinkSpec;

use super::{resolve, restore::restore_link};
use crate::{
    bond::{
        members::{MemberAttacher, member_links},
        spec::{BondSpec, MemberName},
    },
    status::counters::RepairKind,
};

/// The links that are named and that no other uplink has.
fn find_links<'a>(
    attacher: &mut MemberAttacher<'_>,
    links: &'a [Link],
    desired: &UplinkSpec,
) -> Vec<(String, Option<&'a Link>)> {
    let arrays = attacher.datapath.bonds.arrays;
    let selectors = match &desired.selectors {
        Ok(selectors) => selectors,
        Err(problem) => {
            attacher.problems.push(problem.clone());
            let current = member_links(attacher.bond());
            let kept = links.iter().filter(|link| current.contains(&Some(link.index)));
            return kept.map(|link| (link.name.clone(), Some(link))).collect();
        }
    };
    let others = arrays.uplinks().filter(|(id, _)| *id != attacher.id);
    let taken: Vec<_> =
        others.flat_map(|(id, _)| member_links(arrays.bond(id))).flatten().collect();
    let mut found: Vec<(String, Option<&Link>)> = Vec::new();
    for selector in selectors {
        let link = resolve::find(selector, links);
        let problem = match link {
            None => "is not on this node",
            Some(_) if found.iter().any(|(_, other)| *other == link) => {
                attacher.problems.push(format!("the link {} is named twice", Quoted(selector)));
                continue;
            }
            Some(link) if taken.contains(&link.index) => "belongs to another uplink",
            Some(link) if link.mac.is_none() || link.is(LinkFlags::Loopback) => "is not Ethernet",
            Some(link) => {
                found.push((link.name.clone(), Some(link)));
                continue;
            }
        };
        attacher.problems.push(format!("the link {} {problem}", Quoted(selector)));
        found.push((selector.clone(), None));
    }
    found
}

/// Fills in `spec`'s members from the host's `links`.
pub fn add_members(
    attacher: &mut MemberAttacher<'_>,
    links: &[Link],
    spec: &mut BondSpec,
    desired: &UplinkSpec,
    last: Option<&BondSpec>,
) {
    let (found, current) = (find_links(attacher, links, desired), member_links(attacher.bond()));
    let wanted: Vec<_> = found.iter().map(|(_, link)| link.map(|link| link.index)).collect();
    let primary = spec.options.primary.as_ref().and_then(|it| resolve::find(it, links));
    for ((name, link), index) in found.into_iter().zip(resolve::member_indexes(&wanted, current)) {
        let permanent_mac = link.and_then(|link| link.permanent_mac.or(link.mac));
        spec.names.push(MemberName { index, name, permanent_mac });
        let Some(link) = link else { continue };
        let is_new = current[index.get()] != Some(link.index);
        if is_new && let Some(old) = current[index.get()] {
            remove_member(attacher, index, old);
        }
        let added = attacher.add_member(index, link, last.and_then(|last| last.member(index)));
        match added.and_then(|member| set_promisc(attacher, index, link, is_new).map(|()| member)) {
            Ok(member) => {
                spec.members[index.get()] = Some(member);
                if is_new && last.is_some() {
                    attacher.created.push(RepairKind::Uplink);
                }
            }
            Err(error) => attacher.problems.push(format!("{error:#}")),
        }
        if primary == Some(link) {
            spec.primary = Some(index);
        }
    }
}

/// A NIC drops the pods' addresses and VLANs unless it is promiscuous. It is
/// brought up only when it is new: an operator may take it down later.
fn set_promisc(
    attacher: &mut MemberAttacher<'_>,
    index: MemberIndex,
    link: &Link,
    is_new: bool,
) -> Result<()> {
    let mut flags = if is_new { LinkFlags::Up } else { LinkFlags::empty() };
    if !link.is(LinkFlags::Promisc) {
        let ours = &attacher.bond().promiscuous;
        ours.set(MemberMask(ours.get() as u8).with(index).0.into());
        flags |= LinkFlags::Promisc;
        if !is_new {
            attacher.created.push(RepairKind::Uplink);
        }
    }
    if !link.is(flags) {
        link::set_flags(attacher.netlink, link, flags, flags)?;
    }
    Ok(())
}

/// Lets go of a link, which may be gone. It carries on past errors.
pub fn remove_member(attacher: &MemberAttacher<'_>, index: MemberIndex, link: IfIndex) {
    let restored = restore_link(attacher.netlink, attacher.bond(), index, link);
    if let Err(error) = restored.and(attacher.remove_member(index, link)) {
        warn!("cannot let go of an uplink's link: {error:#}");
    }
}
