//! Which frames a link takes in beyond its own. These settings outlive the
//! process that makes them.

#![expect(unsafe_code, reason = "no crate in use wraps SIOCADDMULTI")]

use std::{
    collections::BTreeSet,
    fs, io,
    os::{fd::AsRawFd, unix::net::UnixDatagram},
};

use nix::errno::Errno;
use rtnetlink::packet_route::link::LinkFlags;
use weir_api::names::Mac;

use crate::{
    NetError, Result,
    link::{self, IfIndex, Link},
    netlink::Netlink,
    netns::Netns,
};

/// One line of a namespace's table of multicast addresses.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Membership {
    pub link: IfIndex,
    pub address: Mac,
    /// Added by [`set_groups`] or `ip maddress`, and not by a socket.
    pub is_static: bool,
}

impl Membership {
    fn parse(line: &str) -> Option<Self> {
        let [index, _, _, fixed, hex] = *line.split_whitespace().collect::<Vec<_>>() else {
            return None;
        };
        let [_, _, octets @ ..] = u64::from_str_radix(hex, 16).ok()?.to_be_bytes();
        let link = IfIndex(index.parse().ok()?);
        Some(Self { link, address: Mac(octets), is_static: fixed != "0" })
    }
}

pub fn memberships(netns: &Netns) -> Result<Vec<Membership>> {
    let table = (netns.run(|| fs::read_to_string("/proc/thread-self/net/dev_mcast"))?)
        .map_err(|error| NetError::new("list multicast addresses", error))?;
    Ok(table.lines().filter_map(Membership::parse).collect())
}

/// Makes `wanted` the link's static multicast addresses. `table` is what
/// [`memberships`] gave.
pub fn set_groups(
    netns: &Netns,
    link: &Link,
    table: &[Membership],
    wanted: &BTreeSet<Mac>,
) -> Result<()> {
    let (index, name) = (link.index, link.name.as_str());
    let held = table.iter().filter(|entry| entry.link == index && entry.is_static);
    let held: BTreeSet<_> = held.map(|entry| entry.address).collect();
    if held == *wanted {
        return Ok(());
    }
    let change = |socket: UnixDatagram| {
        (held.difference(wanted).map(|address| (libc::SIOCDELMULTI, address)))
            .chain(wanted.difference(&held).map(|address| (libc::SIOCADDMULTI, address)))
            .try_for_each(|(request, address)| change_group(&socket, request, name, *address))
    };
    (netns.run(UnixDatagram::unbound)?.and_then(change))
        .map_err(|error| NetError::new(format_args!("set the multicast filter of {name}"), error))
}

fn change_group(socket: &UnixDatagram, request: u64, name: &str, address: Mac) -> io::Result<()> {
    // `struct ifreq`: the name, and a socket address of no family.
    let mut ifreq = [0u8; size_of::<libc::ifreq>()];
    ifreq.iter_mut().zip(name.bytes().take(libc::IFNAMSIZ - 1)).for_each(|(to, byte)| *to = byte);
    ifreq[libc::IFNAMSIZ + 2..][..6].copy_from_slice(&address.0);
    // SAFETY: the kernel copies one `struct ifreq` from the pointer.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), request as _, ifreq.as_ptr()) };
    Ok(Errno::result(status).map(drop)?)
}

/// Takes off a bond's member all that the agent had it listen to.
pub fn reset(netns: &Netns, netlink: &Netlink, link: &Link) -> Result<()> {
    link::set_flags(netlink, link, LinkFlags::Promisc | LinkFlags::Allmulti, LinkFlags::empty())?;
    set_groups(netns, link, &memberships(netns)?, &BTreeSet::new())
}
