//! The numbers by which one network namespace knows the others.
//!
//! A namespace keeps its number for as long as it lives, and no longer. The next
//! namespace that needs one may then get the same.

use std::{
    collections::BTreeSet,
    os::fd::{AsFd, AsRawFd},
};

use nix::errno::Errno;
use rtnetlink::packet_route::{
    RouteNetlinkMessage,
    nsid::{NsidAttribute, NsidMessage},
};
use serde::{Deserialize, Serialize};

use crate::{
    NetError, Result,
    error::unless,
    netlink::{self, Netlink},
    netns::Netns,
};

const NETNSA_NSID: u16 = 1;
/// Asks the kernel to pick a number.
const ANY: i32 = -1;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NetnsId(pub u32);

impl NetnsId {
    /// From the body of a message about a namespace's number.
    pub(crate) fn parse(body: &[u8]) -> Option<Self> {
        let value = netlink::attribute(body.get(4..)?, NETNSA_NSID)?;
        netlink::number(value).filter(|id| id.cast_signed() >= 0).map(Self)
    }
}

fn about(netns: &Netns) -> NsidMessage {
    let mut message = NsidMessage::default();
    message.attributes.push(NsidAttribute::Fd(netns.as_fd().as_raw_fd().cast_unsigned()));
    message
}

/// What the socket's namespace calls `other`, if it has a number for it.
pub fn get(netlink: &Netlink, other: &Netns) -> Result<Option<NetnsId>> {
    let query = RouteNetlinkMessage::GetNsId(about(other));
    Ok(netlink
        .request("read a namespace's ID", query, 0)?
        .iter()
        .find_map(|body| NetnsId::parse(body.bytes())))
}

/// The same, giving it one if need be, as the kernel does for a veth's peer.
pub fn get_or_assign(netlink: &Netlink, other: &Netns) -> Result<NetnsId> {
    const ACTION: &str = "give a namespace an ID";
    if let Some(id) = get(netlink, other)? {
        return Ok(id);
    }
    let mut message = about(other);
    message.attributes.push(NsidAttribute::Id(ANY));
    unless(&[Errno::EEXIST], netlink.request(ACTION, RouteNetlinkMessage::NewNsId(message), 0))?;
    get(netlink, other)?.ok_or_else(|| NetError::new(ACTION, Errno::ENOENT))
}

/// The numbers that are in use.
pub fn list(netlink: &Netlink) -> Result<BTreeSet<NetnsId>> {
    let query = RouteNetlinkMessage::GetNsId(NsidMessage::default());
    Ok(netlink
        .dump("list namespaces' IDs", query)?
        .iter()
        .filter_map(|body| NetnsId::parse(body.bytes()))
        .collect())
}
