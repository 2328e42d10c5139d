//! The ifbs that hold a pacer for a link that cannot take one itself.

use std::io;

use nix::errno::Errno;
use rtnetlink::{
    LinkMessageBuilder, LinkUnspec,
    packet_route::link::{AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InfoKind, LinkAttribute},
};

use weir_api::names::AttachmentId;

use crate::{
    NetError, Result,
    link::{self, IfIndex, Link},
    netlink::Netlink,
    netns::Netns,
    nftables,
};

/// An attachment's ifb has this name in the pod, and on the host.
pub fn name(id: AttachmentId) -> String {
    format!("weirq{:.10}", id.to_string())
}

/// The name under which release 0.1.0 made an ifb in the pod, for the link `served`.
pub fn former_name(served: IfIndex) -> String {
    format!("weirq{served}")
}

pub fn get(netlink: &Netlink, name: &str) -> Result<Option<Link>> {
    Ok(link::by_name(netlink, name)?.filter(|link| link.is_kind("ifb")))
}

/// Makes an ifb, and leaves it down.
pub fn add(netlink: &Netlink, name: &str, served: &Link) -> Result<Link> {
    let ifb = LinkMessageBuilder::<LinkUnspec>::new_with_info_kind(InfoKind::Ifb)
        .name(name)
        .mtu(served.mtu)
        .txqueuelen(1000);
    link::add(netlink, format_args!("create the ifb {name}"), ifb.build())?;
    let gone = || NetError::new(format_args!("find {name}"), io::Error::from(Errno::ENODEV));
    get(netlink, name)?.ok_or_else(gone)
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

/// Removes the rule that forwards to the ifb, and then the ifb, if that is there.
pub fn remove(netns: &Netns, netlink: &Netlink, name: &str) -> Result<()> {
    let Some(ifb) = get(netlink, name)? else { return Ok(()) };
    nftables::remove_forwarding(netns, name)?;
    link::delete(netlink, &ifb)
}
