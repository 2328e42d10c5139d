//! Leaving a host's link as it was before an uplink took it.

use anyhow::Result;
use rtnetlink::packet_route::link::LinkFlags;
use weir_api::paths::BpfDir;
use weir_dataplane::bond::{BONDS, Bond, Seat, Seats};
use weir_net::{link::IfIndex, netlink::Netlink, tc::filter::Side};

use super::held;
use crate::kernel::Tables;

/// Takes off a link what is not pinned: clsact filters and promiscuous mode.
pub fn give_back(host: &Netlink, bond: &Bond, seat: Seat, index: IfIndex) -> Result<()> {
    let ours = Seats(bond.promiscuous.get() as u8);
    if let Some(link) = host.link_by_index(index)? {
        let filters = host.filters(index, Side::Ingress)?;
        for filter in filters.iter().filter(|filter| filter.is_ours()) {
            host.delete_filter(index, Side::Ingress, filter)?;
            host.remove_unused_clsact(index)?;
        }
        if ours.has(seat) {
            host.set_flags((index, &link.name), LinkFlags::Promisc, LinkFlags::empty())?;
        }
    }
    bond.promiscuous.set(ours.without(Seats::only(seat)).0.into());
    Ok(())
}

pub fn give_back_all(host: &Netlink, bond: &Bond) -> Result<()> {
    let seated = Seat::all().zip(held(bond)).filter_map(|(seat, link)| Some((seat, link?)));
    seated.map(|(seat, link)| give_back(host, bond, seat, link)).fold(Ok(()), Result::and)
}

/// For uninstalling: takes off every uplink's links what removing the pins
/// does not. No agent may be running.
pub fn give_back_uplinks(dir: &BpfDir) -> Result<()> {
    if !dir.map(BONDS).exists() {
        return Ok(());
    }
    let (tables, host) = (Tables::open(dir)?, &Netlink::open()?);
    tables.uplinks().map(|(id, _)| give_back_all(host, tables.bond(id))).fold(Ok(()), Result::and)
}
