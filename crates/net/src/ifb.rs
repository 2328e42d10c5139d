//! The ifb that holds a pacer inside a pod.

use std::io;

use nix::errno::Errno;
use rtnetlink::{
    LinkMessageBuilder, LinkUnspec,
    packet_route::link::{AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InfoKind, LinkAttribute},
};

use crate::{
    NetError, Result,
    link::{self, IfIndex, Link},
    netlink::Netlink,
};

/// The ifb that queues ingress for the link `served`, if there is one.
pub fn get(netlink: &Netlink, served: IfIndex) -> Result<Option<Link>> {
    Ok(link::by_name(netlink, &ifb_name(served))?.filter(|link| link.is_kind("ifb")))
}

/// Makes that ifb, and leaves it down.
pub fn add(netlink: &Netlink, served: &Link) -> Result<Link> {
    let name = ifb_name(served.index);
    let ifb = LinkMessageBuilder::<LinkUnspec>::new_with_info_kind(InfoKind::Ifb)
        .name(name.as_str())
        .mtu(served.mtu)
        .txqueuelen(1000);
    link::add(netlink, format_args!("create the ifb {name}"), ifb.build())?;
    let gone = || NetError::new(format_args!("find {name}"), io::Error::from(Errno::ENODEV));
    get(netlink, served.index)?.ok_or_else(gone)
}

/// Sets the ifb up, with no IPv6 address of its own.
pub fn set_up(netlink: &Netlink, ifb: &Link) -> Result<()> {
    if ifb.is_up() {
        return Ok(());
    }
    let no_address = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
    let change = link::change(ifb.index)
        .append_extra_attribute(LinkAttribute::AfSpecUnspec(vec![no_address]));
    match link::set(netlink, format_args!("turn off IPv6 on {}", ifb.name), change.build()) {
        Err(error) if !error.is(Errno::EAFNOSUPPORT) => Err(error),
        _ => link::set(
            netlink,
            format_args!("set {} up", ifb.name),
            link::change(ifb.index).up().build(),
        ),
    }
}

pub fn remove(netlink: &Netlink, served: IfIndex) -> Result<()> {
    get(netlink, served)?.map_or(Ok(()), |ifb| link::delete(netlink, &ifb))
}

fn ifb_name(served: IfIndex) -> String {
    format!("weirq{served}")
}
