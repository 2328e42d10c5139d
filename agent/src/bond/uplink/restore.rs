//! Leaving a host's link as it was before an uplink took it.

use anyhow::Result;
use rtnetlink::packet_route::link::LinkFlags;
use weir_api::paths::BpfDir;
use weir_bpf::MmapArrays;
use weir_dataplane::bond::{BONDS, Bond, MemberIndex, MemberMask};
use weir_net::{
    link::{self, IfIndex},
    netlink::Netlink,
    tc::filter::{self, TcAttachType},
};

use crate::bond::members::member_links;

/// Takes off a link what is not pinned: clsact filters and promiscuous mode.
pub fn restore_link(
    host: &Netlink,
    bond: &Bond,
    member_index: MemberIndex,
    index: IfIndex,
) -> Result<()> {
    let ours = MemberMask(bond.promiscuous.get() as u8);
    if let Some(link) = link::by_index(host, index)? {
        filter::remove_ours(host, index, TcAttachType::Ingress)?;
        if ours.has(member_index) {
            link::set_flags(host, &link, LinkFlags::Promisc, LinkFlags::empty())?;
        }
    }
    bond.promiscuous.set(ours.without(MemberMask::only(member_index)).0.into());
    Ok(())
}

pub fn restore_links(host: &Netlink, bond: &Bond) -> Result<()> {
    let present = MemberIndex::all()
        .zip(member_links(bond))
        .filter_map(|(member_index, link)| Some((member_index, link?)));
    present
        .map(|(member_index, link)| restore_link(host, bond, member_index, link))
        .fold(Ok(()), Result::and)
}

/// For uninstalling: takes off every uplink's links what removing the pins
/// does not. No agent may be running.
pub fn restore_uplinks(dir: &BpfDir) -> Result<()> {
    if !dir.map(BONDS).exists() {
        return Ok(());
    }
    let (bonds, host) = (MmapArrays::uplink_bonds(dir)?, &Netlink::open()?);
    bonds.iter().map(|bond| restore_links(host, bond)).fold(Ok(()), Result::and)
}
